"""The form in which rows travel between stores: their kinds, their columns and their types."""

from typing import Any, NamedTuple

import sqlalchemy as sa
from msgspec import Struct

from otel_agent.protocols import lenient_json
from otel_agent.store.db import schema
from otel_agent.store.db.rows import Row, as_int

# The table for each kind of row that a session has
TABLES = {
    "chat": schema.llm_chats,
    "call": schema.llm_calls,
    "tool_call": schema.tool_calls,
    "span": schema.spans,
    "comment": schema.eval_comments,
    "score": schema.scores,
}
# The table for each kind of row that belongs to no session. A run's id travels only for its
# results to refer to.
REST = {
    "scenario_run": schema.eval_runs,
    "scenario_result": schema.eval_results,
    "proxy_key": schema.proxy_keys,
}
# These columns of a session's rows mean nothing in another store.
_LOCAL_COLUMNS = ("id", "process", "run_id", "recorder", "proxy_recorder")


class Bundle(Struct):
    """The rows and the content of one session. Without a `session_id`, it holds the `REST`.

    A chat's `parent_chat_id` is its parent's position among the bundle's chats, counted from 1.
    """

    session_id: str | None
    rows: dict[str, list[Row]]  # by kind
    messages: list[Row] = []
    links: list[Row] = []
    bodies: list[Row] = []


class ColumnType(NamedTuple):
    python_type: type
    is_required: bool


def _portable_columns(kind: str, table: sa.Table) -> dict[str, ColumnType]:
    return {
        column.name: ColumnType(column.type.python_type, is_required=not column.nullable)
        for column in table.columns
        if kind in REST or column.name not in _LOCAL_COLUMNS
    }


# The columns that travel, for each kind of row
COLUMNS = {kind: _portable_columns(kind, table) for kind, table in (TABLES | REST).items()}


def portable_row(kind: str, stored: Any) -> Row:
    """Return the columns of a stored row that travel, each of its proper type, without NULLs."""
    row = {}
    for name, column in COLUMNS[kind].items():
        value = stored[name]
        # SQLite lets another writer put anything anywhere.
        if type(value) is not column.python_type:
            value = _convert(value, column)
        if value is not None:
            row[name] = value
    return row


def _convert(value: object, column: ColumnType) -> object:
    """Return what stands for a value that is not of its column's type."""
    if column.python_type is int:
        return as_int(value)
    if column.python_type is float:
        return lenient_json.money(value)
    if column.is_required:
        return ""
    return None
