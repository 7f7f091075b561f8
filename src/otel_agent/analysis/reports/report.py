"""The receipt: a row for each user request."""

from collections.abc import Sequence

from msgspec import Struct, structs

from otel_agent.analysis.session import figures
from otel_agent.analysis.session.tree import ChatNode, Session
from otel_agent.store.read import lookup
from otel_agent.store.read.filters import Condition
from otel_agent.store.read.periods import Period


class Figures(Struct, kw_only=True):
    """Holds what some chats used. None is unknown."""

    cost_usd: float | None
    unpriced_calls: int
    total_tokens: int | None
    llm_calls: int | None
    tool_calls: int
    task_ms: int | None
    ai_ms: int | None
    tool_ms: int | None
    inferred_tools: bool  # so `tool_ms` is approximate


class ReceiptRow(Figures):
    """Holds one request, and what it used with its sub-agents."""

    request: int
    trace_id: str | None
    span_id: str | None
    ts: str
    user_message: str | None
    status: str | None
    sub_agents: int


class Report(Struct):
    """Holds a session's receipt."""

    session_id: str
    chats: list[ReceiptRow]
    total: Figures
    tool_calls_outside_chats: int
    replayed_calls: int


def report(session: Session, part: slice = slice(None)) -> Report:
    """Return a receipt with rows for a part of the requests, and the total of all."""
    return Report(
        session_id=session.id,
        chats=[_row(session, chat) for chat in session.requests[part]],
        total=add_up(session, session.chats),
        tool_calls_outside_chats=sum(1 for tool in session.tools if tool not in session.chat_of),
        replayed_calls=sum(1 for call in session.calls if call.replayed),
    )


def of_matching(session: Session, where: tuple[Condition, ...]) -> Report:
    """Return the receipt of the requests that have a chat which meets the conditions."""
    period = Period(where=(*where, Condition("session", session.id)))
    ids = lookup.matching_requests(session.store, period)
    rows = []
    chats = []
    for request in session.requests:
        family = request.family()
        if any(chat.record.id in ids for chat in family):
            rows.append(_row(session, request))
            chats += family
    calls = [call for chat in chats for call in chat.calls]
    return Report(
        session_id=session.id,
        chats=rows,
        total=add_up(session, chats),
        tool_calls_outside_chats=0,
        replayed_calls=sum(1 for call in calls if call.replayed),
    )


def add_up(session: Session, chats: Sequence[ChatNode]) -> Figures:
    """Return the figures of some chats."""
    totals = figures.totals_of(chats)
    times = figures.times(session, chats)
    tools = [tool for chat in chats for tool in chat.tools]
    return Figures(
        cost_usd=totals.cost_usd,
        unpriced_calls=totals.unpriced_calls,
        total_tokens=figures.Tokens.of(totals).total,
        llm_calls=totals.exact_llm_calls,
        tool_calls=sum(chat.tool_count for chat in chats),
        task_ms=times.task_ms,
        ai_ms=times.ai_ms,
        tool_ms=times.tool_ms,
        inferred_tools=any(tool.inferred and tool.latency_ms is not None for tool in tools),
    )


def _row(session: Session, request: ChatNode) -> ReceiptRow:
    record = request.record
    family = request.family()
    return ReceiptRow(
        request=request.request,
        trace_id=record.trace_id,
        span_id=record.span_id,
        ts=record.ts,
        user_message=_first_user_message(family),
        status=record.status,
        sub_agents=len(family) - 1,
        **structs.asdict(add_up(session, family)),
    )


def _first_user_message(chats: list[ChatNode]) -> str | None:
    for chat in chats:
        if chat.record.user_message:
            return chat.record.user_message
    return None
