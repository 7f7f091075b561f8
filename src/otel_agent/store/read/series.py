"""The figures of each hour or day, for charts."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import sqlalchemy as sa

from otel_agent.store.db.schema import llm_calls, llm_chats
from otel_agent.store.read.day_cache import DayCache, rows_of
from otel_agent.store.read.filters import FIELDS, STORED_STATUS, Period
from otel_agent.store.read.sessions import UNPRICED

_chats, _calls = llm_chats.c, llm_calls.c
_count, _sum = sa.func.count, sa.func.sum
_TOKENS = ("input_tokens", "cache_write_tokens", "cache_read_tokens")


class Part(NamedTuple):
    """Some chats of one stretch of time. None is unknown."""

    piece: str
    key: str | None
    is_mixed: bool  # they used several models, so each of those has a part of its own too
    chats: int
    ended: int
    errors: int
    latencies: str | None  # in ms, with commas between them
    llm_calls: int | None
    cost_usd: float | None
    unpriced_calls: int
    input_tokens: int | None
    cache_write_tokens: int | None
    cache_read_tokens: int | None


def parts(
    connection: sa.Connection, size: str, split: str | None, period: Period, cache: DayCache | None
) -> tuple[list[Part], list[Part]]:
    """Those that add up to the whole, and those that add up to each model or agent."""
    mixed = sa.func.coalesce(_chats.models_count, 1) > 1 if split == "model" else sa.false()
    piece, key = (
        period.piece(_chats.ts, size).label("piece"),
        (FIELDS[split] if split else sa.null()).label("named"),
    )
    own = (_chats.llm_calls_count, _chats.estimated_cost_usd, UNPRICED, *_chats[_TOKENS])
    query = sa.select(
        piece,
        key,
        mixed.label("mixed"),
        *_outcomes(STORED_STATUS, _chats.latency_ms),
        *map(_sum, own),
    )
    query = query.group_by("piece", "named", "mixed")

    def of_chats(part: Period) -> Any:
        return query.where(*part.chats(connection))

    def of_calls(part: Period) -> Any:
        model = sa.func.coalesce(_calls.response_model, _calls.request_model).label("named")
        figures = [
            _count(),
            *(_sum(_calls[name]) for name in ("estimated_cost_usd", "unpriced", *_TOKENS)),
        ]
        labelled = (figure.label(f"sum_{number}") for number, figure in enumerate(figures))
        each: Any = sa.select(
            piece, model, STORED_STATUS.label("outcome"), _chats.latency_ms, *labelled
        )
        each = each.where(
            _chats.models_count > sa.literal_column("1"), _calls.chat_span_id == _chats.span_id
        )
        each = each.where(*part.chats(connection)).group_by(
            _chats.id, "named", "piece", "outcome", _chats.latency_ms
        )
        one = each.subquery().c
        sums = (*_outcomes(one.outcome, one.latency_ms), *map(_sum, list(one)[4:]))
        return sa.select(one.piece, one.named, sa.false(), *sums).group_by(one.piece, one.named)

    name: Hashable = ("series", size, split, period.zone)
    whole = list(map(Part._make, rows_of(connection, name, of_chats, period, cache)))
    single = [part for part in whole if not part.is_mixed]
    by_calls = (
        rows_of(connection, (name, "calls"), of_calls, period, cache)
        if len(single) < len(whole)
        else []
    )
    return whole, [*single, *map(Part._make, by_calls)]


def _outcomes(status: Any, latency_ms: Any) -> tuple[Any, ...]:
    """A chat that was killed has neither an outcome nor a latency."""
    has_ended = status.in_(["ok", "error", "limited"])
    latencies = sa.func.aggregate_strings(sa.cast(sa.cast(latency_ms, sa.BigInteger), sa.Text), ",")
    return (
        _count(),
        _count(sa.case((has_ended, 1))),
        _count(sa.case((status == "error", 1))),
        latencies,
    )
