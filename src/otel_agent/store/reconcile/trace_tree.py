"""The stored spans of traces that were not recorded here, as a tree."""

from collections.abc import Collection, Iterator
from typing import Any

import sqlalchemy as sa
from msgspec import Struct

from otel_agent.base import attributes as attr
from otel_agent.store.db.rows import Key, Origin, Row, epoch_ms
from otel_agent.store.db.schema import llm_calls, llm_chats, spans, tool_calls
from otel_agent.store.db.statements import among, in_batches

# For each table, its columns for: the span right above, the chat, and a name
COLUMNS = {
    llm_chats: ("parent_span_id", "parent_chat_span_id", "helper_name"),
    llm_calls: ("parent_span_id", "chat_span_id", "operation"),
    tool_calls: ("direct_parent_span_id", "parent_span_id", "tool_name"),
    spans: ("parent_span_id", "chat_span_id", "name"),
}
_SHARED = (
    "id",
    "trace_id",
    "span_id",
    "ts",
    "ts_extra_us",
    "latency_ms",
    "latency_extra_us",
    "session_id",
    "error",
)
_OF_SOME = (
    "scope",
    "borrows",
    "asks_key",
    "answers_key",
    "tool_call_id",
    "server",
    "inferred",
    "success",
    "workflow_key",
    "user_id",
)
_NAMES = {table: (*own, *_SHARED, *_OF_SOME) for table, own in COLUMNS.items()}
_QUERIES = {
    table: sa.select(*(table.c.get(name, sa.null()) for name in names)).where(
        among(table.c.trace_id)
    )
    for table, names in _NAMES.items()
}


class StoredSpan(Struct, eq=False):
    table: Any
    parent: str | None
    chat: str | None
    name: str | None
    id: int | None  # None: a chat that is about to be stored
    trace_id: str
    span_id: str
    ts: str
    ts_extra_us: int | None
    latency_ms: int | None
    latency_extra_us: int | None
    session_id: str | None
    error: str | None
    scope: str | None
    borrows: str | None
    asks_key: str | None
    answers_key: str | None
    tool_call_id: str | None
    server: str | None
    inferred: int | None
    success: int | None
    workflow_key: str | None
    user_id: str | None
    start_us: int = 0

    def __post_init__(self) -> None:
        self.start_us = epoch_ms(self.ts) * 1000 + (self.ts_extra_us or 0)

    @property
    def origin(self) -> Origin:
        return Origin.of(self.scope)

    @property
    def from_library(self) -> bool:
        return bool(self.scope)

    @property
    def from_log(self) -> bool:
        return (self.scope or "").startswith(attr.LOG_SCOPE)

    @property
    def is_made_up(self) -> bool:
        """Whether no span stands behind it."""
        return self.from_log or bool(self.inferred)

    @property
    def key(self) -> Key:
        return self.trace_id, self.span_id

    @property
    def end_us(self) -> int:
        return self.start_us + (self.latency_ms or 0) * 1000 + (self.latency_extra_us or 0)

    def overlaps(self, other: "StoredSpan") -> bool:
        return all(
            one.latency_ms is None or two.start_us <= one.end_us
            for one, two in ((self, other), (other, self))
        )


class Trace(dict[str, StoredSpan]):
    """By span id."""

    def of(self, *tables: sa.Table) -> list[StoredSpan]:
        return [node for node in self.values() if node.table in tables]

    def above(self, node: StoredSpan) -> Iterator[StoredSpan]:
        seen = {node}  # parents may form a loop
        while (parent := self.get(node.parent or "")) and parent not in seen:
            seen.add(node := parent)
            yield parent


def load(
    connection: sa.Connection, trace_ids: Collection[str], coming: dict[Key, Row]
) -> dict[str, Trace]:
    """`coming` are chats that have not been written yet."""
    traces = {trace_id: Trace() for trace_id in trace_ids}
    for table, query in _QUERIES.items():
        for values in in_batches(connection, query, trace_ids):
            node = StoredSpan(table, *values)
            traces[node.trace_id][node.span_id] = node
    for (trace_id, span_id), row in coming.items():
        if trace_id in traces:
            traces[trace_id][span_id] = StoredSpan(llm_chats, *map(row.get, _NAMES[llm_chats]))  # type: ignore[arg-type]
    return traces
