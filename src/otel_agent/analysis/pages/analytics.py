"""Usage over the whole store, by every grouping at once."""

from msgspec import Struct

from otel_agent.analysis.reports.usage_totals import Group, UsageTotals, usages
from otel_agent.store.db.rows import epoch_ms, timestamp
from otel_agent.store.db.snapshots import Snapshot
from otel_agent.store.read import usage_sums as queries
from otel_agent.store.read.day_cache import DayCache
from otel_agent.store.read.filters import Period
from otel_agent.store.read.usage_sums import By
from otel_agent.store.write.losses import Loss

_HOUR_MS, _DAY_MS = 3_600_000, 86_400_000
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
    losses: list[Loss] = []


def analytics(store: Snapshot, period: Period, days: DayCache) -> Analytics:
    cache = days if days.works_on(store) else None
    first, last = (epoch_ms(ts or "") for ts in queries.first_and_last(store, period))
    bucket: By = "hour" if last - first <= _MOST_HOURS * _HOUR_MS else "day"
    # Sessions are many, and would multiply the groups of a single pass.
    timed, helpers, models, tools = usages(store, [bucket, "helper", "model", "tool"], period, cache)
    (sessions,) = usages(store, ["session"], period, cache)
    tables = (helpers, models, sessions, tools)
    breakdowns = [Breakdown(one.by, one.groups[:_MOST_GROUPS], len(one.groups[_MOST_GROUPS:])) for one in tables]
    over_time = [point for point in _over_time(timed, first, last) if point.until > (period.since or "")]
    return Analytics(period.since, period.until, timed.total, bucket, over_time, breakdowns)


def _over_time(timed: UsageTotals, first_ms: int, last_ms: int) -> list[Point]:
    """Quiet hours and days have a point too, and there are enough of them to make a chart."""
    step, length, ending = (_HOUR_MS, 13, ":00Z") if timed.by == "hour" else (_DAY_MS, 10, "")
    last, groups = last_ms // step, {group.key: group for group in timed.groups}
    first = max(0, last - _MOST_POINTS, min(first_ms // step, last - _LEAST_POINTS + 1))
    points = []
    for number in range(first, last + 1) if groups else ():
        since, until = (timestamp(edge * step * 10**6) for edge in (number, number + 1))
        group = groups.get(key := since[:length] + ending)
        figures = (group.chats, group.cost_usd, group.unpriced_calls) if group else (0, 0.0, 0)
        points.append(Point(key, since, until, *figures))
    return points
