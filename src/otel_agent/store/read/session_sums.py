"""A long session's figures, added up by the database. They equal those that `analysis.session.figures` gives."""

from typing import Any, NamedTuple

import sqlalchemy as sa

from otel_agent.store.db.rows import epoch_ms
from otel_agent.store.db.schema import llm_calls, llm_chats, spans, tool_calls
from otel_agent.store.read.filters import status_now

_chats, _calls, _tools = llm_chats.c, llm_calls.c, tool_calls.c


class ChatLine(NamedTuple):
    id: int
    parent_id: int | None
    span_id: str
    helper: str | None
    is_running: bool
    calls: int | None
    tool_calls: int | None
    ts: str
    start_us: int
    end_us: int


class CallSums(NamedTuple):
    """None where no call has the figure."""

    sub_agent: str | None  # its chat's span id
    model: str | None
    calls: int
    input: int | None
    output: int | None  # without reasoning
    cache_read: int | None
    cache_write: int | None
    reasoning: int | None
    cost_usd: float | None
    unpriced: int
    without_usage: int
    cache_saved_usd: float | None
    unknown_savings: int
    replayed: int
    timed_output: int | None
    timed_us: int | None


def _interval(ts: str, extra_us: int | None, us: int) -> tuple[int, int]:
    start = epoch_ms(ts) * 1000 + (extra_us or 0)
    return start, start + max(0, us)


def _times(columns: Any) -> tuple[Any, ...]:
    us = sa.func.coalesce(columns.latency_ms, 0) * 1000 + sa.func.coalesce(
        columns.latency_extra_us, 0
    )
    return columns.ts, columns.ts_extra_us, us


def _count(*conditions: Any) -> Any:
    return sa.func.count(sa.case((sa.and_(*conditions), 1)))


def chat_lines(connection: sa.Connection, session_id: str) -> list[ChatLine]:
    """In order of start."""
    own = _chats["id", "parent_chat_id", "span_id", "helper_name"]
    counts = (status_now(connection) == "running", _chats.llm_calls_count, _chats.tool_calls_count)
    query = sa.select(*own, *counts, *_times(_chats)).where(_chats.session_id == session_id)
    lines = (ChatLine(*row[:8], *_interval(*row[7:])) for row in connection.execute(query).all())  # type: ignore[call-arg]
    return sorted(lines, key=lambda line: (line.start_us, line.id))


def call_sums(connection: sa.Connection, session_id: str) -> list[CallSums]:
    output, total = _calls.output_tokens, sa.func.sum
    reasoning = sa.case((_calls.reasoning_tokens > output, output), else_=_calls.reasoning_tokens)
    is_cached, us = (
        sa.or_(_calls.cache_read_tokens != 0, _calls.cache_write_tokens != 0),
        _times(_calls)[2],
    )
    nested = sa.select(_chats.span_id).where(
        _chats.session_id == session_id, _chats.parent_chat_id.is_not(None)
    )
    keys = (
        sa.case((_calls.chat_span_id.in_(nested), _calls.chat_span_id)).label("sub_agent"),
        sa.func.coalesce(_calls.response_model, _calls.request_model).label("named_model"),
    )
    query = sa.select(
        *(
            *keys,
            sa.func.count(),
            total(_calls.input_tokens),
            total(output - sa.func.coalesce(reasoning, 0)),
        ),
        *(total(_calls.cache_read_tokens), total(_calls.cache_write_tokens), total(reasoning)),
        *(total(_calls.estimated_cost_usd), _count(_calls.unpriced != 0)),
        _count(
            output.is_(None), sa.or_(_calls.unpriced != 0, _calls.estimated_cost_usd.is_not(None))
        ),
        *(
            total(sa.case((is_cached, _calls.cache_saved_usd))),
            _count(is_cached, _calls.cache_saved_usd.is_(None)),
        ),
        _count(_calls.replayed != 0),
        *(total(sa.case((sa.and_(output != 0, us > 0), value))) for value in (output, us)),
    )
    query = query.where(_calls.session_id == session_id).group_by(*(key.name for key in keys))
    return list(map(CallSums._make, connection.execute(query.order_by(sa.func.min(_calls.ts)))))


def intervals(
    connection: sa.Connection, session_id: str, kind: str
) -> list[tuple[str, int, int, Any]]:
    """For each call, tool or span: its chat's span id, its start and its end. For a tool, also how it was timed."""
    table, chat = {
        "call": (llm_calls, _calls.chat_span_id),
        "tool": (tool_calls, _tools.parent_span_id),
    }.get(kind, (spans, spans.c.chat_span_id))
    timing = sa.case(
        (
            _tools.latency_ms.is_not(None),
            sa.case((_tools.inferred == 1, "inferred"), else_="measured"),
        ),
        (_tools.revision.is_not(None), "open"),
    )
    query = sa.select(chat, *_times(table.c), timing if table is tool_calls else sa.null())
    rows: Any = connection.execute(query.where(table.c.session_id == session_id)).all()
    return [(chat_id, *_interval(ts, extra_us, us), how) for chat_id, ts, extra_us, us, how in rows]
