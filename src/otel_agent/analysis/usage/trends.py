"""Cost, calls, errors, latency and cache hits over time, and against the period before."""

import math
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime

from msgspec import Struct, structs

from otel_agent.analysis.profile.periods import PeriodReader
from otel_agent.analysis.profile.summary import Summary
from otel_agent.analysis.session.figures import grouped
from otel_agent.analysis.usage import buckets
from otel_agent.analysis.usage.tool_costs import ToolCosts
from otel_agent.store.db.snapshots import Snapshot
from otel_agent.store.read.day_cache import DayCache
from otel_agent.store.read.groups import By, GroupedTotals, count_tests_left_out, first_and_last
from otel_agent.store.read.periods import Period
from otel_agent.store.read.totals import Totals

_AMOUNTS = ("cost_usd", "llm_calls", "median_ms", "p95_ms")
_RATES = ("error_rate", "cache_hit_rate")
_MAX_LINES = 30
_MAX_CHARTED_LINES = 6
_NOTHING = Totals(llm_calls=0)


class Measures(Struct, kw_only=True):
    chats: int
    cost_usd: float | None
    unpriced_calls: int
    llm_calls: int | None
    errors: int
    error_rate: float | None  # of the requests that have ended; for an agent or a model, of chats
    median_ms: float | None  # their latency
    p95_ms: float | None
    cache_hit_rate: float | None  # of the input tokens


class Point(Measures):
    key: str
    since: str
    until: str


class Line(Struct):
    """The measures of one group, or of all chats."""

    key: str | None
    now: Measures
    before: Measures | None
    change: dict[str, float]  # 0.5 is half as much again; for a rate, it is the difference
    over_time: list[Point]  # only for the costliest few


class TimeRange(Struct):
    since: str | None
    until: str | None


class Trends(Struct):
    bucket: buckets.Size
    split: By | None
    before: TimeRange | None
    total: Line
    lines: list[Line]  # for each group, the costliest first
    more: int
    tests_left_out: int = 0  # chats of scenarios, replays and reruns


def trends(
    store: Snapshot,
    period: Period,
    split: By | None,
    size: buckets.Size | None,
    cache: DayCache | None = None,
) -> Trends:
    """Measure a period over time, in all and for each group of `split`.

    Without a `size`, the buckets are hours for a short period and days for a long one.
    """
    steps: list[buckets.Bucket] = []
    extent = first_and_last(store, period)
    if extent:
        size, steps = buckets.covering(period, *extent, size)
    size = size or "hour"

    by = [size, split] if split else [size]
    now = GroupedTotals(store, by, period, cache, with_outcomes=True)
    found = Trends(size, split, None, _line(None, now.total(), None), [], 0)
    found.tests_left_out = count_tests_left_out(store, period, cache)
    earlier = None
    before = period.before(datetime.now(UTC))
    if before:
        earlier = GroupedTotals(store, by, before, cache, with_outcomes=True)
        found.before = TimeRange(before.since, before.until)
        found.total = _line(None, now.total(), earlier.total())
    found.total.over_time = _points(steps, now.by(size))

    if split:
        groups = now.by(split)
        found.lines = _lines(groups, earlier.by(split) if earlier else None)
        found.more = len(groups) - len(found.lines)
        over_time = now.by_all([split, size])
        for line in found.lines[:_MAX_CHARTED_LINES]:
            own = {step.key: over_time.get((line.key, step.key), _NOTHING) for step in steps}
            line.over_time = _points(steps, own)
    return found


def add_tool_costs(found: Trends, period: Period, reader: PeriodReader) -> None:
    """Give the line of each tool its own share, in place of the cost of the chats that used it."""
    summaries = reader.summaries(period)
    by_time = grouped(summaries, lambda chat: period.name_of(chat.ts, found.bucket))
    now = ToolCosts(Summary.sum(summaries.values()))
    over_time = {
        key: ToolCosts(Summary.sum(summaries[chat] for chat in chats))
        for key, chats in by_time.items()
    }
    before = None
    if found.before:
        earlier = structs.replace(period, since=found.before.since, until=found.before.until)
        before = ToolCosts(reader.summary(earlier))

    for line in found.lines:
        _set_tool_cost(line.now, line.key, now)
        for point in line.over_time:
            if point.key in over_time:
                _set_tool_cost(point, line.key, over_time[point.key])
        if line.before and before:
            _set_tool_cost(line.before, line.key, before)
            line.change = _change(line.now, line.before)
    found.lines.sort(key=lambda line: -(line.now.cost_usd or 0))


def _set_tool_cost(measures: Measures, tool: str | None, costs: ToolCosts) -> None:
    own = costs.of(tool, its_unpriced_calls=measures.unpriced_calls)
    measures.cost_usd = own.cost_usd
    measures.unpriced_calls = own.unpriced_calls


def _lines(
    groups: Mapping[str | None, Totals], earlier: Mapping[str | None, Totals] | None
) -> list[Line]:
    """Return the lines of the costliest groups."""
    keys = sorted(groups, key=lambda key: (-(groups[key].cost_usd or 0), key or ""))[:_MAX_LINES]
    if earlier is None:
        return [_line(key, groups[key], None) for key in keys]
    return [_line(key, groups[key], earlier.get(key, _NOTHING)) for key in keys]


def _line(key: str | None, totals: Totals, earlier: Totals | None) -> Line:
    now = _measures(totals)
    if earlier is None:
        return Line(key, now, before=None, change={}, over_time=[])
    before = _measures(earlier)
    return Line(key, now, before, _change(now, before), over_time=[])


def _points(
    steps: Sequence[buckets.Bucket], by_time: Mapping[str | None, Totals] | Mapping[str, Totals]
) -> list[Point]:
    points = []
    for step in steps:
        measures = _measures(by_time.get(step.key, _NOTHING))
        points.append(Point(**structs.asdict(step), **structs.asdict(measures)))
    return points


def _measures(totals: Totals) -> Measures:
    if not totals.chats:
        totals = _NOTHING
    latencies = sorted(int(ms) for ms in (totals.latencies or "").split(",") if ms)
    return Measures(
        chats=totals.chats,
        cost_usd=totals.cost_usd,
        unpriced_calls=totals.unpriced_calls,
        llm_calls=totals.llm_calls,
        errors=totals.failed_chats or 0,
        error_rate=_rate(totals.failed_chats, totals.ended_chats),
        median_ms=percentile(latencies, 0.5),
        p95_ms=percentile(latencies, 0.95),
        cache_hit_rate=_rate(totals.cache_read_tokens, totals.all_input_tokens),
    )


def _rate(part: int | None, whole: int | None) -> float | None:
    if part is None or not whole:
        return None
    return round(part / whole, 6)


def percentile(ordered: Sequence[float], share: float) -> float | None:
    """Return a percentile of sorted values. Between two of them, it is interpolated."""
    if not ordered:
        return None
    place = share * (len(ordered) - 1)
    low = ordered[math.floor(place)]
    high = ordered[math.ceil(place)]
    return round(low + (high - low) * (place % 1), 1)


def _change(now: Measures, before: Measures) -> dict[str, float]:
    """Return the change in each measure that is known both times."""
    change = {}
    for name in (*_AMOUNTS, *_RATES):
        new = getattr(now, name)
        old = getattr(before, name)
        if new is None or old is None:
            continue
        if name == "cost_usd" and (now.unpriced_calls or before.unpriced_calls):
            continue
        if name in _RATES:
            change[name] = round(new - old, 4)
        elif old:
            change[name] = round(new / old - 1, 4)
    return change
