"""The list of chats."""

from typing import Any

from msgspec import Struct

from otel_agent.analysis.findings import cache
from otel_agent.analysis.session.chat_in_session import can_be_read_whole, size_of
from otel_agent.analysis.session.figures import Bill, grouped
from otel_agent.analysis.words import excerpt
from otel_agent.store import comments, scores
from otel_agent.store.db.snapshots import Snapshot
from otel_agent.store.read import listing, loading
from otel_agent.store.read.listing import Listing
from otel_agent.store.read.records import ChatRecord
from otel_agent.store.read.totals import Totals
from otel_agent.store.scores import Score
from otel_agent.store.write.losses import Loss

_PREVIEW_CHARACTERS = 240
_SPANS_OF_CONTEXT = 10  # a guess at what is read with a chat of a long session


class Badge(Struct):
    kind: str
    message: str
    step: str


class ChatSummary(Struct, kw_only=True):
    """A chat's own figures, without its sub-agents'."""

    id: int
    ts: str
    session_id: str
    trace_id: str | None
    span_id: str | None
    parent_chat_id: int | None
    scenario_id: str | None
    helper: str | None
    model: str | None
    status: str | None
    cost_usd: float | None
    unpriced_calls: int
    total_tokens: int | None
    cache_read_share: float | None
    llm_calls: int | None
    tool_calls: int | None
    latency_ms: int | None
    replayed_calls: int
    user: str | None


class ChatRow(ChatSummary):
    user_message: str  # its start
    has_comment: bool
    findings: list[Badge] | None  # None until it is checked
    scores: list[Score]
    with_sub_agents: Bill | None = None


class ChatList(Struct):
    chats: list[ChatRow]
    before: int | None  # for the page before this one, if there is one
    after: int | None
    choices: dict[str, list[str]]
    losses: list[Loss] = []
    unchecked_chats: int = 0  # which may yet turn out to have the chosen problem


def summary(chat: ChatRecord) -> dict[str, Any]:
    """Return the fields of a chat's `ChatSummary`."""
    totals = Totals.of_record(chat)
    cache_read_share = None
    if chat.cache_read_tokens is not None and chat.all_input:
        cache_read_share = round(chat.cache_read_tokens / chat.all_input, 6)
    return {
        "id": chat.id,
        "ts": chat.ts,
        "session_id": chat.session_id,
        "trace_id": chat.trace_id,
        "span_id": chat.span_id,
        "parent_chat_id": chat.parent_chat_id,
        "scenario_id": chat.scenario_id,
        "helper": chat.helper_name,
        "model": chat.model,
        "status": chat.status,
        "cost_usd": totals.cost_usd,
        "unpriced_calls": totals.unpriced_calls,
        "total_tokens": chat.total_tokens,
        "cache_read_share": cache_read_share,
        "llm_calls": chat.llm_calls_count,
        "tool_calls": chat.tool_calls_count,
        "latency_ms": chat.latency_ms,
        "replayed_calls": chat.replayed_calls or 0,
        "user": chat.user_id,
    }


def page(
    store: Snapshot,
    path: str,
    chosen: Listing,
    *,
    limit: int,
    after: int | None,
    before: int | None,
    max_spans: int | None,
) -> ChatList:
    """Return the chats that come after one chat or before another, or else the first ones."""
    nearest = chosen.after(before or after, limit + 1, backwards=bool(before))
    ids = nearest[:limit]
    has_more = len(nearest) > limit
    if before:
        ids.reverse()
        has_previous, has_next = has_more, True
    else:
        has_previous, has_next = bool(after), has_more

    found = ChatList(rows(store, path, ids, max_spans), None, None, listing.choices(store))
    if ids and has_previous:
        found.before = ids[0]
    if ids and has_next:
        found.after = ids[-1]
    return found


def rows(store: Snapshot, path: str, ids: list[int], max_spans: int | None) -> list[ChatRow]:
    """Return the rows of some chats. To answer quickly, it checks at most `max_spans` new spans."""
    chats = loading.read_chats(store, ids)
    if not chats:
        return []
    commented = comments.read(store, (chat.trace_id for chat in chats))
    rated = scores.of_chats(store, ids)
    sub_agents = listing.cost_of_sub_agents(store, [chat.span_id for chat in chats])
    badges = _badges(store, path, chats, max_spans)
    found = []
    for chat in chats:
        row = ChatRow(
            user_message=excerpt(chat.user_message, _PREVIEW_CHARACTERS),
            has_comment=chat.trace_id in commented,
            findings=badges.get(chat.id),
            scores=rated.get(chat.id, []),
            **summary(chat),
        )
        if chat.id in sub_agents:
            family = Totals.sum([Totals.of_record(chat), sub_agents[chat.id]])
            row.with_sub_agents = Bill.of(family)
        found.append(row)
    return found


def _badges(
    store: Snapshot, path: str, chats: list[ChatRecord], max_spans: int | None
) -> dict[int | None, list[Badge]]:
    """Return the badges of those chats that are checked, or that can be within `max_spans`."""
    badges: dict[int | None, list[Badge]] = {}
    with cache.opened(store, path) as findings:
        to_check = []
        for name, shown in grouped(chats, lambda chat: chat.session_id).items():
            size = size_of(store, name)
            if can_be_read_whole(size):
                unchecked = findings.unchecked_in_session(name, findings.states.of_session(name))
                spans = size.spans
            else:
                unchecked = findings.unchecked_among([chat.id or 0 for chat in shown])
                spans = sum(_spans_to_read(chat) for chat in shown)
            if unchecked and max_spans is not None:
                if spans > max_spans:
                    continue
                max_spans -= spans
            to_check += unchecked
            badges |= {chat.id: [] for chat in shown}

        findings.check(to_check)
        for badge in findings.file.badges_of([chat_id or 0 for chat_id in badges]):
            badges[badge.chat_id].append(Badge(badge.kind, badge.title, badge.step))
    return badges


def _spans_to_read(chat: ChatRecord) -> int:
    return _SPANS_OF_CONTEXT + (chat.llm_calls_count or 0) + (chat.tool_calls_count or 0)
