"""Where a session's tokens went."""

from collections.abc import Sequence

from msgspec import Struct, structs

from otel_agent.analysis.session import figures
from otel_agent.analysis.session.compressions import compressions
from otel_agent.analysis.session.figures import Tokens, known_sum
from otel_agent.analysis.session.tree import ChatNode, Session
from otel_agent.store.read.records import Billed, CallRecord


class ModelUse(Struct):
    model: str | None
    llm_calls: int | None
    total_tokens: int | None
    cost_usd: float | None
    unpriced_calls: int


class Use(Struct, kw_only=True):
    chats: int
    llm_calls: int | None
    tool_calls: int
    models: list[ModelUse]
    total_tokens: int | None
    tokens: Tokens
    calls_without_usage: int
    cost_usd: float | None
    unpriced_calls: int
    cache_saved_usd: float | None
    tokens_per_second: float | None  # of output, with reasoning, over the time of the calls


class SubAgent(Use):
    helper: str | None


class Compressions(Struct):
    count: int
    messages_removed: int | None
    tokens_saved: int | None
    mean_ratio: float | None
    incomplete: bool  # for some of them a figure is unknown


class Info(Use):
    """The figures are those of the whole session, with its sub-agents."""

    session_id: str
    ts: str
    requests: int
    sub_agents: list[SubAgent]
    compression: Compressions | None


def info(session: Session) -> Info:
    helpers = figures.grouped(
        (chat for chat in session.chats if chat.parent), lambda chat: chat.record.helper_name
    )
    sub_agents = [
        SubAgent(helper, **structs.asdict(_use(chats))) for helper, chats in helpers.items()
    ]
    own = (
        session.id,
        session.chats[0].record.ts,
        len(session.requests),
        sub_agents,
        _compressions(session),
    )
    return Info(*own, **structs.asdict(_use(session.chats)))


def _use(chats: Sequence[ChatNode]) -> Use:
    items = figures.billed(chats)
    by_model = figures.grouped(items, lambda item: item.model)
    models = [
        ModelUse(
            model, _calls(used), figures.tokens(used).total, *structs.astuple(figures.bill(used))
        )
        for model, used in by_model.items()
    ]
    tokens = figures.tokens(items)
    writing = [
        call
        for chat in chats
        for call in chat.calls
        if call.output_tokens and call.end_us > call.start_us
    ]
    seconds = sum(call.end_us - call.start_us for call in writing) / 1e6
    return Use(
        chats=len(chats),
        llm_calls=_calls(items),
        tool_calls=sum(chat.tool_count for chat in chats),
        models=sorted(models, key=lambda use: -(use.total_tokens or 0)),
        total_tokens=tokens.total,
        tokens=tokens,
        calls_without_usage=sum(map(figures.lacks_usage, items)),
        cache_saved_usd=figures.cache_saved(items),
        tokens_per_second=round(sum(call.output_tokens or 0 for call in writing) / seconds, 1)
        if writing
        else None,
        **structs.asdict(figures.bill(items)),
    )


def _calls(items: Sequence[Billed]) -> int | None:
    return len(items) if all(isinstance(item, CallRecord) for item in items) else None


def _compressions(session: Session) -> Compressions | None:
    if not (found := compressions(session)):
        return None
    ratios = [one.ratio for one in found if one.ratio is not None]
    return Compressions(
        len(found),
        known_sum(one.messages_removed for one in found),
        known_sum(one.tokens_saved for one in found),
        round(sum(ratios) / len(ratios), 3) if ratios else None,
        any(None in (one.messages_removed, one.tokens_saved) for one in found),
    )
