"""What the figures of a long session need, without reading its texts."""

from typing import Any, Literal, NamedTuple

import sqlalchemy as sa

from otel_agent.store.db.rows import duration_us, start_us
from otel_agent.store.db.schema import llm_calls, llm_chats, spans, tool_calls
from otel_agent.store.read import totals
from otel_agent.store.read.filters import CALL_MODEL, status_now
from otel_agent.store.read.totals import Totals

_chats = llm_chats.c
_calls = llm_calls.c
_tools = tool_calls.c
_TIME_COLUMNS = ("ts", "ts_extra_us", "latency_ms", "latency_extra_us")


class ChatOutline(NamedTuple):
    id: int
    parent_id: int | None
    span_id: str
    agent: str | None
    is_running: bool
    calls: int | None
    tool_calls: int | None
    ts: str
    start_us: int
    end_us: int
    waited_us: int


class CallGroup(NamedTuple):
    """The calls to one model, made either by requests themselves or by sub-agents of one name."""

    is_of_sub_agents: bool
    agent: str | None
    model: str | None
    totals: Totals


class StepTime(NamedTuple):
    chat_span_id: str
    start_us: int
    end_us: int
    timing: Literal["wait", "measured", "inferred", "open"] | None  # None if it has no time


def chat_outlines(connection: sa.Connection, session_id: str) -> list[ChatOutline]:
    """Return a session's chats in order of start."""
    query = sa.select(
        *_chats["id", "parent_chat_id", "span_id", "helper_name"],
        *_chats["llm_calls_count", "tool_calls_count", "waited_ms"],
        *_chats[_TIME_COLUMNS],
        status_now(connection).label("status"),
    )
    outlines = []
    for row in connection.execute(query.where(_chats.session_id == session_id)).all():
        start = start_us(row.ts, row.ts_extra_us)
        waited_us = 1000 * (row.waited_ms or 0)
        outline = ChatOutline(
            id=row.id,
            parent_id=row.parent_chat_id,
            span_id=row.span_id,
            agent=row.helper_name,
            is_running=row.status == "running",
            calls=row.llm_calls_count,
            tool_calls=row.tool_calls_count,
            ts=row.ts,
            start_us=start,
            end_us=start + max(0, duration_us(row.latency_ms, row.latency_extra_us)) + waited_us,
            waited_us=waited_us,
        )
        outlines.append(outline)
    return sorted(outlines, key=lambda chat: (chat.start_us, chat.id))


def call_groups(connection: sa.Connection, session_id: str) -> list[CallGroup]:
    """Add up a session's calls."""
    is_sub_agent = _chats.parent_chat_id.is_not(None)
    keys = [is_sub_agent, sa.case((is_sub_agent, _chats.helper_name)), CALL_MODEL]
    query = totals.query(keys, [_calls.session_id == session_id], from_calls=True)
    return [
        CallGroup(bool(is_of_sub_agents), agent, model, sums)
        for (is_of_sub_agents, agent, model), sums in totals.read(connection, query).items()
    ]


def call_times(connection: sa.Connection, session_id: str) -> list[StepTime]:
    timing = sa.case(
        (_calls.latency_ms.is_not(None), "measured"), (_calls.outcome == "running", "open")
    )
    return _times(connection, session_id, _calls.chat_span_id, timing)


def span_times(connection: sa.Connection, session_id: str) -> list[StepTime]:
    return _times(
        connection, session_id, spans.c.chat_span_id, sa.case((spans.c.kind == "wait", "wait"))
    )


def tool_times(connection: sa.Connection, session_id: str) -> list[StepTime]:
    has_ended = _tools.latency_ms.is_not(None)
    timing = sa.case(
        (sa.and_(has_ended, _tools.inferred == 1), "inferred"),
        (has_ended, "measured"),
        (_tools.revision.is_not(None), "open"),
    )
    return _times(connection, session_id, _tools.parent_span_id, timing)


def _times(
    connection: sa.Connection, session_id: str, chat_column: sa.Column[Any], timing: Any
) -> list[StepTime]:
    columns = chat_column.table.c
    query = sa.select(chat_column, timing, *columns[_TIME_COLUMNS])
    rows: Any = connection.execute(query.where(columns.session_id == session_id)).all()
    times = []
    for chat_span_id, how, ts, ts_extra_us, latency_ms, latency_extra_us in rows:
        start = start_us(ts, ts_extra_us)
        end = start + max(0, duration_us(latency_ms, latency_extra_us))
        times.append(StepTime(chat_span_id, start, end, how))
    return times
