"""The list of chats."""

from typing import Any

from msgspec import Struct

from otel_agent.analysis.pages.finding_cache import ChatFinding, Diagnosed, FindingCache
from otel_agent.analysis.session.chat_in_session import ChatInSession
from otel_agent.analysis.session.figures import Bill, known_sum
from otel_agent.analysis.words import excerpt
from otel_agent.store import comments, scores
from otel_agent.store.db.snapshots import Snapshot
from otel_agent.store.read import listing, sessions
from otel_agent.store.read.listing import Listing
from otel_agent.store.read.records import NO_SESSION, ChatRecord
from otel_agent.store.scores import Score
from otel_agent.store.write.losses import Loss

_PREVIEW = 240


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
    findings: list[Badge] | None  # None: not looked at yet
    scores: list[Score]
    with_sub_agents: Bill | None = None


class ChatList(Struct):
    chats: list[ChatRow]
    before: int | None  # for the page before this one, if there is one
    after: int | None
    choices: dict[str, list[str]]
    losses: list[Loss] = []


def summary(chat: ChatRecord) -> dict[str, Any]:
    """The fields of a `Summary`."""
    unpriced = (
        int(chat.estimated_cost_usd is None) if chat.unpriced_calls is None else chat.unpriced_calls
    )
    read, all_input = chat.cache_read_tokens, chat.all_input
    same = (
        "id",
        "ts",
        "trace_id",
        "span_id",
        "parent_chat_id",
        "scenario_id",
        "model",
        "status",
        "total_tokens",
    )
    return {name: getattr(chat, name) for name in (*same, "latency_ms")} | {
        "session_id": chat.session_id or NO_SESSION,
        "helper": chat.helper_name,
        "user": chat.user_id,
        "cost_usd": 0.0
        if chat.estimated_cost_usd is None and not unpriced
        else chat.estimated_cost_usd,
        "unpriced_calls": unpriced,
        "cache_read_share": round(read / all_input, 6) if read is not None and all_input else None,
        "replayed_calls": chat.replayed_calls or 0,
        "llm_calls": chat.llm_calls_count,
        "tool_calls": chat.tool_calls_count,
    }


def page(
    store: Snapshot,
    chosen: Listing,
    cache: FindingCache,
    *,
    limit: int,
    after: int | None,
    before: int | None,
    most_spans: int | None,
) -> ChatList:
    ids = chosen.after(before or after, limit + 1, backwards=bool(before))
    more, ids = len(ids) > limit, ids[:limit][:: -1 if before else 1]
    has_before, has_after = (more, True) if before else (bool(after), more)
    earlier, later = ids[0] if ids and has_before else None, ids[-1] if ids and has_after else None
    return ChatList(rows(store, ids, cache, most_spans), earlier, later, listing.choices(store))


def rows(
    store: Snapshot, ids: list[int], cache: FindingCache, most_spans: int | None
) -> list[ChatRow]:
    """So that it answers quickly, it reads only `most_spans` for findings that are not known yet."""
    records = sessions.read_chats(store, ids)
    commented = comments.read(store, (chat.trace_id for chat in records))
    rated = scores.of_chats(store, ids)
    below = listing.cost_of_sub_agents(store, [chat.span_id for chat in records])
    extents: dict[str, sessions.Extent] = {}
    seen: dict[object, Diagnosed] = {}
    listed = []
    for chat in records:
        around = ChatInSession(store, chat, extents)
        found = seen.get(around.key) or cache.known(around)
        if found is None and (most_spans is None or around.spans <= most_spans):
            found = seen[around.key] = cache.of(around)
            most_spans = most_spans and most_spans - around.spans
        preview, given = excerpt(chat.user_message, _PREVIEW), rated.get(chat.id, [])
        row = ChatRow(preview, chat.trace_id in commented, None, given, **summary(chat))
        if chat.id in below:
            usd, unpriced = below[chat.id]
            row.with_sub_agents = Bill(
                known_sum([row.cost_usd, usd]), row.unpriced_calls + unpriced
            )
        if found:
            row.findings = _badges(found.by_chat.get(chat.id, []))
            row.tool_calls = found.tool_counts.get(chat.id, row.tool_calls)
        listed.append(row)
    return listed


def _badges(findings: list[ChatFinding]) -> list[Badge]:
    """The first of each kind."""
    badges: dict[str, Badge] = {}
    for one in findings:
        badges.setdefault(one.kind, Badge(one.kind, one.message, one.steps[0]))
    return list(badges.values())
