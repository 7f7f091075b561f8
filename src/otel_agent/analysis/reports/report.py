"""The receipt: a row for each user request."""

from collections.abc import Sequence

from msgspec import Struct, structs

from otel_agent.analysis.session import figures
from otel_agent.analysis.session.tree import ChatNode, Session
from otel_agent.store.read import lookup
from otel_agent.store.read.filters import Condition
from otel_agent.store.read.periods import Period


class Figures(Struct, kw_only=True):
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
    request: int
    trace_id: str | None
    span_id: str | None
    ts: str
    user_message: str | None
    status: str | None
    sub_agents: int


class Report(Struct):
    session_id: str
    chats: list[ReceiptRow]
    total: Figures
    tool_calls_outside_chats: int
    replayed_calls: int


def report(session: Session, part: slice = slice(None)) -> Report:
    outside = sum(tool not in session.chat_of for tool in session.tools)
    rows = [_request(session, chat) for chat in session.requests[part]]
    replayed = sum(bool(call.replayed) for call in session.calls)
    return Report(session.id, rows, add_up(session, session.chats), outside, replayed)


def of_matching(session: Session, where: tuple[Condition, ...]) -> Report:
    """Of the requests that have a chat which matches."""
    period = Period(where=(*where, Condition("session", session.id)))
    ids = lookup.matching_requests(session.store, period)
    requests = [
        chat
        for chat in session.requests
        if any(member.record.id in ids for member in chat.family())
    ]
    chats = [member for chat in requests for member in chat.family()]
    replayed = sum(bool(call.replayed) for chat in chats for call in chat.calls)
    return Report(
        session.id,
        [_request(session, chat) for chat in requests],
        add_up(session, chats),
        0,
        replayed,
    )


def add_up(session: Session, chats: Sequence[ChatNode]) -> Figures:
    items = figures.billed(chats)
    return Figures(
        **structs.asdict(figures.bill(items)),
        **structs.asdict(figures.times(session, chats)),
        total_tokens=figures.Tokens.of(figures.add_up(items)).total,
        llm_calls=len(items) if all(chat.has_calls for chat in chats) else None,
        tool_calls=sum(chat.tool_count for chat in chats),
        inferred_tools=any(
            tool.inferred and tool.latency_ms is not None for chat in chats for tool in chat.tools
        ),
    )


def _request(session: Session, chat: ChatNode) -> ReceiptRow:
    record, family = chat.record, chat.family()
    message = next(
        (member.record.user_message for member in family if member.record.user_message), None
    )
    own = (
        chat.request,
        record.trace_id,
        record.span_id,
        record.ts,
        message,
        record.status,
        len(family) - 1,
    )
    return ReceiptRow(*own, **structs.asdict(add_up(session, family)))
