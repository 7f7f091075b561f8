"""Where a session's tokens went."""

from collections.abc import Mapping, Sequence

from msgspec import Struct, structs

from otel_agent.analysis.session import figures
from otel_agent.analysis.session.compressions import compressions
from otel_agent.analysis.session.figures import Tokens, known_sum
from otel_agent.analysis.session.tree import ChatNode, Session
from otel_agent.store.read.totals import Totals


class ModelUse(Struct):
    model: str | None
    llm_calls: int | None
    total_tokens: int | None
    cost_usd: float | None
    unpriced_calls: int


class Use(Struct, kw_only=True):
    """What some chats used."""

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
    """What a whole session used, with its sub-agents."""

    session_id: str
    ts: str
    requests: int
    sub_agents: list[SubAgent]
    compression: Compressions | None


def info(session: Session) -> Info:
    """Add up a session by model, by kind of token and by sub-agent."""
    nested = (chat for chat in session.chats if chat.parent)
    by_agent = figures.grouped(nested, lambda chat: chat.record.helper_name)
    return Info(
        session_id=session.id,
        ts=session.chats[0].record.ts,
        requests=len(session.requests),
        sub_agents=[
            SubAgent(agent, **structs.asdict(_use_of_chats(chats)))
            for agent, chats in by_agent.items()
        ],
        compression=_compressions(session),
        **structs.asdict(_use_of_chats(session.chats)),
    )


def _use_of_chats(chats: Sequence[ChatNode]) -> Use:
    items = figures.grouped(figures.billed(chats), lambda item: item.model)
    by_model = {model: figures.add_up(some) for model, some in items.items()}
    return use_of(by_model, chats=len(chats), tool_calls=sum(chat.tool_count for chat in chats))


def use_of(by_model: Mapping[str | None, Totals], *, chats: int, tool_calls: int) -> Use:
    """Describe some chats, given the totals of each model that they used."""
    models = [
        ModelUse(
            model=model,
            llm_calls=totals.exact_llm_calls,
            total_tokens=Tokens.of(totals).total,
            cost_usd=totals.cost_usd,
            unpriced_calls=totals.unpriced_calls,
        )
        for model, totals in by_model.items()
    ]
    whole = Totals.sum(by_model.values())
    tokens = Tokens.of(whole)
    return Use(
        chats=chats,
        llm_calls=whole.exact_llm_calls,
        tool_calls=tool_calls,
        models=sorted(models, key=lambda use: (-(use.total_tokens or 0), use.model or "")),
        total_tokens=tokens.total,
        tokens=tokens,
        calls_without_usage=whole.calls_without_usage or 0,
        cost_usd=whole.cost_usd,
        unpriced_calls=whole.unpriced_calls,
        cache_saved_usd=whole.exact_cache_saved_usd,
        tokens_per_second=_tokens_per_second(whole),
    )


def _tokens_per_second(totals: Totals) -> float | None:
    if not totals.timed_us:
        return None
    return round((totals.timed_output_tokens or 0) / (totals.timed_us / 1e6), 1)


def _compressions(session: Session) -> Compressions | None:
    found = compressions(session)
    if not found:
        return None
    ratios = [one.ratio for one in found if one.ratio is not None]
    return Compressions(
        count=len(found),
        messages_removed=known_sum(one.messages_removed for one in found),
        tokens_saved=known_sum(one.tokens_saved for one in found),
        mean_ratio=round(sum(ratios) / len(ratios), 3) if ratios else None,
        incomplete=any(None in (one.messages_removed, one.tokens_saved) for one in found),
    )
