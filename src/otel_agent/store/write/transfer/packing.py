"""Reading rows out of a store, in the form in which they travel."""

from typing import Any

import sqlalchemy as sa

from otel_agent.store.db.rows import INTERRUPTED, RUNNING, Row
from otel_agent.store.db.schema import llm_chats
from otel_agent.store.read.ra_h import in_sessions
from otel_agent.store.write.transfer.bundle import REST, TABLES, portable_row


def read_rows(connection: sa.Connection, session_id: str) -> dict[str, dict[Any, Row]]:
    """Return the rows of a session, by kind and then by row id. NULL columns are left out."""
    rows: dict[str, dict[Any, Row]] = {}
    for kind in TABLES:
        stored = connection.execute(_select_of_session(kind, session_id)).mappings()
        rows[kind] = {row["id"]: portable_row(kind, row) for row in stored}
    _name_parents_by_position(rows["chat"])
    _mark_running_as_interrupted(chats=rows["chat"], calls=rows["call"])
    return rows


def read_rest(connection: sa.Connection) -> list[tuple[str, Row]]:
    """Return the rows that belong to no session, each with its kind."""
    rows = []
    for kind, table in REST.items():
        for row in connection.execute(table.select().order_by(table.c.id)).mappings():
            rows.append((kind, portable_row(kind, row)))
    return rows


def _select_of_session(kind: str, session_id: str) -> sa.Select[Any]:
    """Return the query for a session's rows of one kind. Comments and scores go by their trace."""
    table = TABLES[kind]
    traces = sa.select(llm_chats.c.trace_id).where(in_sessions(llm_chats, [session_id]))
    if kind == "comment":  # which has no row id
        return sa.select(table.c.trace_id.label("id"), table).where(table.c.trace_id.in_(traces))
    query = sa.select(table).order_by(table.c.id)
    if kind == "score":
        return query.where(table.c.trace_id.in_(traces))
    return query.where(in_sessions(table, [session_id]))


def _name_parents_by_position(chats: dict[Any, Row]) -> None:
    """Replace each parent's row id by its position, or drop it if the parent is not among these."""
    positions = {row_id: position for position, row_id in enumerate(chats, start=1)}
    for chat in chats.values():
        parent_id = chat.pop("parent_chat_id", None)
        if parent_id in positions:
            chat["parent_chat_id"] = positions[parent_id]


def _mark_running_as_interrupted(chats: dict[Any, Row], calls: dict[Any, Row]) -> None:
    """Mark what still runs as interrupted, since it will never end in another store."""
    for chat in chats.values():
        if chat.get("status") == "running":
            chat["status"] = "interrupted"
            chat["success"] = 0
    for call in calls.values():
        if call.get("outcome") == RUNNING:
            call["outcome"] = INTERRUPTED
