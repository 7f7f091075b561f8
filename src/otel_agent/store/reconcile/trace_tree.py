"""The stored spans of a trace, as a tree."""

import enum
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import sqlalchemy as sa
from msgspec import Struct

from otel_agent.base import attributes as attr
from otel_agent.store.db.rows import Key, Origin, Row, duration_us, start_us
from otel_agent.store.db.schema import llm_calls, llm_chats, spans, tool_calls
from otel_agent.store.db.statements import execute_for_values


class Kind(enum.Enum):
    CHAT = enum.auto()
    CALL = enum.auto()
    TOOL = enum.auto()
    OTHER = enum.auto()


CHAT = Kind.CHAT
CALL = Kind.CALL
TOOL = Kind.TOOL
OTHER = Kind.OTHER


class Layout(NamedTuple):
    """The table of one kind of span, and its names for the columns that differ among tables."""

    table: sa.Table
    parent: str  # the span right above
    chat: str
    name: str


LAYOUTS = {
    CHAT: Layout(llm_chats, "parent_span_id", "parent_chat_span_id", "helper_name"),
    CALL: Layout(llm_calls, "parent_span_id", "chat_span_id", "operation"),
    TOOL: Layout(tool_calls, "direct_parent_span_id", "parent_span_id", "tool_name"),
    OTHER: Layout(spans, "parent_span_id", "chat_span_id", "name"),
}


class Node(Struct, eq=False):
    """One span. Apart from the first and the last, its fields are columns of its row."""

    kind: Kind
    parent: str | None
    chat: str | None
    name: str | None
    id: int | None  # None for a row that is about to be stored
    trace_id: str
    span_id: str
    ts: str
    ts_extra_us: int | None = None
    latency_ms: int | None = None
    latency_extra_us: int | None = None
    waited_ms: int | None = None
    session_id: str | None = None
    user_id: str | None = None
    scope: str | None = None
    error: str | None = None
    success: int | None = None
    status: str | None = None
    borrows: str | None = None
    workflow_key: str | None = None
    asks_key: str | None = None
    answers_key: str | None = None
    cut: int | None = None
    output_tokens: int | None = None
    tool_call_id: str | None = None
    server: str | None = None
    inferred: int | None = None
    start_us: int = 0

    def __post_init__(self) -> None:
        self.start_us = start_us(self.ts, self.ts_extra_us)

    @property
    def key(self) -> Key:
        return self.trace_id, self.span_id

    @property
    def end_us(self) -> int:
        waited_us = 1000 * (self.waited_ms or 0)
        return self.start_us + duration_us(self.latency_ms, self.latency_extra_us) + waited_us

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
    def has_no_span(self) -> bool:
        """Whether we made the row from a log record, or inferred it from messages."""
        return self.from_log or bool(self.inferred)

    @property
    def has_lost_its_usage(self) -> bool:
        """Whether its sender ran out of room for attributes, and dropped the token counts."""
        return bool(self.cut) and self.output_tokens is None

    def overlaps(self, other: "Node") -> bool:
        return self._lasts_until(other.start_us) and other._lasts_until(self.start_us)

    def _lasts_until(self, time_us: int) -> bool:
        return self.latency_ms is None or time_us <= self.end_us


class Trace(dict[str, Node]):
    """The spans of one trace, by their ids."""

    def of(self, *kinds: Kind) -> list[Node]:
        return [node for node in self.values() if node.kind in kinds]

    def parent_of(self, node: Node) -> Node | None:
        return self.get(node.parent or "")

    def above(self, node: Node) -> Iterator[Node]:
        """Yield the ancestors of a span that have arrived, the nearest first."""
        seen = {node}  # parents may form a loop
        parent = self.parent_of(node)
        while parent and parent not in seen:
            yield parent
            seen.add(parent)
            parent = self.parent_of(parent)

    def chats_above(self, node: Node) -> list[Node]:
        return [above for above in self.above(node) if above.kind is CHAT]


def _column_names(layout: Layout) -> tuple[str, ...]:
    alike_in_all_tables = Node.__struct_fields__[4:-1]
    return layout.parent, layout.chat, layout.name, *alike_in_all_tables


_QUERIES: dict[Kind, Any] = {
    kind: sa.select(*(layout.table.c.get(name, sa.null()) for name in _column_names(layout)))
    for kind, layout in LAYOUTS.items()
}


def load(
    connection: sa.Connection, trace_ids: Collection[str], unwritten_chats: dict[Key, Row]
) -> dict[str, Trace]:
    """Read some traces, and add the chats that are about to be written to them."""
    traces = {trace_id: Trace() for trace_id in trace_ids}
    for kind, query in _QUERIES.items():
        by_trace = LAYOUTS[kind].table.c.trace_id
        for values in execute_for_values(connection, query, by_trace, list(trace_ids)):
            node = Node(kind, *values)
            traces[node.trace_id][node.span_id] = node
    names = _column_names(LAYOUTS[CHAT])
    for (trace_id, span_id), row in unwritten_chats.items():
        if trace_id in traces:
            columns: list[Any] = [row.get(name) for name in names]
            traces[trace_id][span_id] = Node(CHAT, *columns)
    return traces
