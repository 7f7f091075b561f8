"""Usage over the whole store, by every grouping at once."""

from datetime import datetime

from msgspec import Struct

from otel_agent.analysis.reports.usage_totals import Group, UsageTotals, usages
from otel_agent.store.db.rows import epoch_ms, timestamp
from otel_agent.store.db.snapshots import Snapshot
from otel_agent.store.read import usage_sums as queries
from otel_agent.store.read.day_cache import DayCache
from otel_agent.store.read.filters import ATTRIBUTE, Period
from otel_agent.store.read.usage_sums import By
from otel_agent.store.write.losses import Loss

_HOUR_MS = 3_600_000
_LONGEST_MS = {"hour": _HOUR_MS, "day": 25 * _HOUR_MS}
_LAST_MS = 253_370_764_800_000  # the start of the year 9999
_MOST_HOURS = 72
_LEAST_POINTS, _MOST_POINTS = 24, 1100
_MOST_GROUPS = 15


class Point(Struct):
    key: str
    since: str
    until: str
    chats: int
    cost_usd: float | None
    unpriced_calls: int


class Breakdown(Struct):
    by: By
    groups: list[Group]  # the first few
    more: int


class Analytics(Struct):
    since: str | None
    until: str | None
    total: Group
    bucket: By
    over_time: list[Point]
    breakdowns: list[Breakdown]
    tz: str
    losses: list[Loss] = []


def analytics(store: Snapshot, period: Period, days: DayCache, attribute: str | None) -> Analytics:
    cache = days if days.works_on(store) else None
    first, last = (epoch_ms(ts or "") for ts in queries.first_and_last(store, period))
    bucket: By = "hour" if last - first <= _MOST_HOURS * _HOUR_MS else "day"
    # Sessions are many, and would multiply the groups of a single pass.
    timed, helpers, models, tools, versions = usages(
        store, [bucket, "helper", "model", "tool", "prompt_version"], period, cache
    )
    sessions, users = usages(store, ["session", "user"], period, cache)
    asked = usages(store, [ATTRIBUTE + attribute.strip().removeprefix(ATTRIBUTE)], period) if attribute else []
    tables = (
        *asked,
        helpers,
        models,
        sessions,
        tools,
        *(one for one in (versions, users) if any(group.key for group in one.groups)),
    )
    breakdowns = [Breakdown(one.by, one.groups[:_MOST_GROUPS], len(one.groups[_MOST_GROUPS:])) for one in tables]
    over_time = [point for point in _over_time(timed, period, first, last) if point.until > (period.since or "")]
    return Analytics(period.since, period.until, timed.total, bucket, over_time, breakdowns, timed.tz)


def _over_time(timed: UsageTotals, period: Period, first_ms: int, last_ms: int) -> list[Point]:
    """Quiet hours and days have a point too, and there are enough of them to make a chart."""
    groups = {group.key: group for group in timed.groups}
    points: list[Point] = []
    until_ms = (
        _start_ms(_start_ms(last_ms, timed.by, period) + _LONGEST_MS[timed.by], timed.by, period) if groups else 0
    )
    while until_ms > 0 and len(points) <= _MOST_POINTS and (until_ms > first_ms or len(points) < _LEAST_POINTS):
        since_ms = max(0, _start_ms(until_ms - 1, timed.by, period))
        since, until = timestamp(since_ms * 10**6), timestamp(until_ms * 10**6)
        group = groups.get(key := period.name_of(since, timed.by))
        figures = (group.chats, group.cost_usd, group.unpriced_calls) if group else (0, 0.0, 0)
        points.append(Point(key, since, until, *figures))
        until_ms = since_ms
    return points[::-1]


def _start_ms(at_ms: int, by: By, period: Period) -> int:
    """Of the day or the hour in the period's zone."""
    local = datetime.fromtimestamp(min(max(0, at_ms), _LAST_MS) // 1000, period.zone).replace(minute=0, second=0)
    return int((local.replace(hour=0, fold=0) if by == "day" else local).timestamp()) * 1000
