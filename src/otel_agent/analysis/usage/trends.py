"""Cost, calls, errors, latency and cache hits over time, with their change since the period before."""

import functools
import math
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any, Literal

from msgspec import Struct, structs

from otel_agent.analysis.session.figures import grouped, known_sum
from otel_agent.analysis.usage import buckets
from otel_agent.store.db.rows import text, whole
from otel_agent.store.db.snapshots import Snapshot
from otel_agent.store.read import series, usage_sums
from otel_agent.store.read.day_cache import DayCache
from otel_agent.store.read.filters import Period

Split = Literal["model", "agent"]

_RATES = ("error_rate", "cache_hit_rate")
_AMOUNTS = ("cost_usd", "llm_calls", "median_ms", "p95_ms")
_MAX_LINES, _MAX_CHARTED = 30, 6


class Measures(Struct, kw_only=True):
    chats: int
    cost_usd: float | None
    unpriced_calls: int
    llm_calls: int | None
    errors: int
    error_rate: float | None  # of the chats that have ended
    median_ms: float | None  # a chat's latency
    p95_ms: float | None
    cache_hit_rate: float | None  # of the input tokens


class Point(Measures):
    key: str
    since: str
    until: str


class Line(Struct):
    key: str | None
    now: Measures
    before: Measures | None
    change: dict[str, float]  # 0.5 is half as much again; for a rate, it is the difference
    over_time: list[Point]  # only for the costliest few


class Stretch(Struct):
    since: str | None
    until: str | None


class Trends(Struct):
    bucket: buckets.Size
    split: Split | None
    before: Stretch | None
    total: Line
    lines: list[Line]  # for each model or agent, the costliest first
    more: int


def trends(
    store: Snapshot,
    period: Period,
    split: Split | None,
    size: buckets.Size | None,
    cache: DayCache | None = None,
) -> Trends:
    first, last = usage_sums.first_and_last(store, period)
    size, steps = (
        buckets.covering(period, str(first), str(last), size) if first else (size or "hour", [])
    )
    whole, apart = series.parts(store, size, split, period, cache)
    before = period.before(datetime.now(UTC))
    earlier_whole, earlier_apart = (
        series.parts(store, size, split, before, cache) if before else ([], [])
    )
    name_of = functools.cache(period.name_of)

    def line(
        key: str | None, parts: list[series.Part], earlier: list[series.Part], is_charted: bool
    ) -> Line:
        now, then = _measures(parts), _measures(earlier) if before else None
        by_time = grouped(parts, lambda part: name_of(str(part.piece), size))
        points = (
            Point(**structs.asdict(step), **structs.asdict(_measures(by_time.get(step.key, []))))
            for step in (steps if is_charted else ())
        )
        return Line(key, now, then, _change(now, then) if then else {}, list(points))

    now, then = (
        grouped(parts if split else (), lambda part: text(part.key))
        for parts in (apart, earlier_apart)
    )
    keys = sorted(now, key=lambda key: (-sum(part.cost_usd or 0 for part in now[key]), key or ""))
    lines = [
        line(key, now[key], then.get(key, []), at < _MAX_CHARTED)
        for at, key in enumerate(keys[:_MAX_LINES])
    ]
    stretch = Stretch(before.since, before.until) if before else None
    return Trends(
        size, split, stretch, line(None, whole, earlier_whole, True), lines, len(keys) - len(lines)
    )


def percentile(ordered: Sequence[float], share: float) -> float | None:
    """Between two values, it lies in proportion."""
    if not ordered:
        return None
    place = share * (len(ordered) - 1)
    low, high = ordered[math.floor(place)], ordered[math.ceil(place)]
    return round(low + (high - low) * (place % 1), 1)


def _measures(parts: Sequence[series.Part]) -> Measures:
    sums: dict[str, Any] = {}
    for name in (
        "chats",
        "ended",
        "errors",
        "llm_calls",
        "unpriced_calls",
        *series.Part._fields[-3:],
    ):
        sums[name] = whole(known_sum(getattr(part, name) for part in parts)) if parts else 0
    cost, read = known_sum(part.cost_usd for part in parts), sums["cache_read_tokens"]
    sent = sum(sums[name] or 0 for name in series.Part._fields[-3:])
    latencies = sorted(
        int(ms) for part in parts if part.latencies for ms in part.latencies.split(",")
    )
    return Measures(
        **{name: sums[name] for name in ("chats", "llm_calls", "unpriced_calls", "errors")},
        cost_usd=0.0 if cost is None and not sums["unpriced_calls"] else cost,
        error_rate=round(sums["errors"] / sums["ended"], 6) if sums["ended"] else None,
        median_ms=percentile(latencies, 0.5),
        p95_ms=percentile(latencies, 0.95),
        cache_hit_rate=round(read / sent, 6) if sent and read is not None else None,
    )


def _change(now: Measures, then: Measures) -> dict[str, float]:
    """Only of what is known both times."""
    found = {}
    for name in (*_AMOUNTS, *_RATES):
        new, old = getattr(now, name), getattr(then, name)
        is_partial = name == "cost_usd" and (now.unpriced_calls or then.unpriced_calls)
        if new is not None and old is not None and not is_partial and (old or name in _RATES):
            found[name] = round(new - old if name in _RATES else new / old - 1, 4)
    return found
