"""Usage over the whole store, by every grouping at once."""

from typing import Literal

from msgspec import Struct

from otel_agent.analysis.usage import buckets, trends
from otel_agent.analysis.usage.budgets import BudgetUse
from otel_agent.analysis.usage.usage_totals import Group, UsageTotals, usages
from otel_agent.store.db.snapshots import Snapshot
from otel_agent.store.read.day_cache import DayCache
from otel_agent.store.read.filters import ATTRIBUTE, Period
from otel_agent.store.read.usage_sums import By
from otel_agent.store.write.losses import Loss

_MAX_GROUPS = 15
_TOOL_ORDERS = {
    "calls": "tool_calls",
    "failures": "failures",
    "time": "tool_ms",
    "cost": "cost_usd",
}


class Choices(Struct):
    by: str | None = None  # an attribute, for one more table
    split: trends.Split | None = None
    bucket: buckets.Size | None = None
    tools: Literal["calls", "failures", "time", "cost"] = "calls"  # the order of their table


class Breakdown(Struct):
    by: By
    groups: list[Group]  # the first few
    more: int


class Analytics(Struct):
    since: str | None
    until: str | None
    total: Group
    bucket: By
    over_time: list[trends.Point]
    breakdowns: list[Breakdown]
    tz: str
    trends: trends.Trends
    days: Breakdown | None  # where the charts are by the hour
    losses: list[Loss] = []
    budgets: list[BudgetUse] = []  # the most used of each rule, as they stand now
    more_budgets: int = 0


def analytics(store: Snapshot, period: Period, days: DayCache, chosen: Choices) -> Analytics:
    cache = days if days.works_on(store) else None
    found = trends.trends(store, period, chosen.split, chosen.bucket, cache)
    # Sessions are many, and would multiply the groups of a single pass.
    helpers, models, tools, versions = usages(
        store, ["helper", "model", "tool", "prompt_version"], period, cache
    )
    sessions, users = usages(store, ["session", "user"], period, cache)
    asked = (
        usages(store, [ATTRIBUTE + chosen.by.strip().removeprefix(ATTRIBUTE)], period)
        if chosen.by
        else []
    )
    named = [one for one in (versions, users) if any(group.key for group in one.groups)]
    daily = _breakdown(*usages(store, ["day"], period, cache)) if found.bucket == "hour" else None
    tools.groups.sort(key=lambda group: -(getattr(group, _TOOL_ORDERS[chosen.tools]) or 0))
    breakdowns = list(map(_breakdown, (*asked, helpers, models, sessions, tools, *named)))
    totals = (period.since, period.until, helpers.total)
    return Analytics(
        *totals, found.bucket, found.total.over_time, breakdowns, helpers.tz, found, daily
    )


def _breakdown(totals: UsageTotals) -> Breakdown:
    """The tool that fails most is always there."""
    shown = totals.groups[: None if totals.by == "day" else _MAX_GROUPS]
    worst = max(totals.groups, key=lambda group: getattr(group, "failures", 0), default=None)
    shown += [worst] if worst and worst not in shown else []
    return Breakdown(totals.by, shown, len(totals.groups) - len(shown))
