"""The page of analytics: a period's usage over time, and by every grouping at once."""

from typing import Literal

from msgspec import Struct

from otel_agent.analysis.pages import profiles
from otel_agent.analysis.pages.profiles import AgentProfile
from otel_agent.analysis.profile import periods
from otel_agent.analysis.profile.summary import Summary
from otel_agent.analysis.usage import trends, usage_totals
from otel_agent.analysis.usage.budgets import BudgetUse
from otel_agent.analysis.usage.usage_totals import Group, UsageTotals, usages
from otel_agent.rules.budget_rules import ATTRIBUTE_PREFIX
from otel_agent.store.db.snapshots import Snapshot
from otel_agent.store.read.day_cache import DayCache
from otel_agent.store.read.groups import GROUPINGS, TESTS, By
from otel_agent.store.read.periods import TIME_UNITS, Period
from otel_agent.store.write.losses import Loss

_MAX_GROUPS = 15
_MAX_PROFILES = 6
_CALLS_READ_WITHOUT_A_LIMIT = 2000
_TOOL_ORDERS = {
    "calls": "tool_calls",
    "failures": "failures",
    "time": "tool_ms",
    "cost": "cost_usd",
}


class Choices(Struct):
    by: str | None = None  # a field or an attribute, whose table comes first
    split: Literal["model", "agent"] | None = None
    bucket: Literal["hour", "day"] | None = None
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
    tests: Group | None  # the part of the total that scenarios, replays and reruns made
    has_tests_apart: bool  # the charts and the profiles then leave them out
    tool_calls_outside_chats: int  # which the table of tools has, and the total lacks
    profiles: list[AgentProfile] = []  # of the dearest agents
    # While the chats are first read, the time that this has come to. No tool has a cost until then.
    profiling_at: str | None = None
    losses: list[Loss] = []
    budgets: list[BudgetUse] = []  # the most used of each rule, as they stand now
    more_budgets: int = 0


class _Profiled(Struct):
    """Holds as much of a period's profiles as there was time for."""

    summary: Summary | None = None
    agents: list[AgentProfile] = []
    reached: str | None = None


def analytics(
    store: Snapshot, address: str, period: Period, cache: DayCache, chosen: Choices, seconds: float
) -> Analytics:
    """Gather the charts and tables of the page. It may take `seconds` to read new chats."""
    charts = trends.trends(store, _real_traffic(period), chosen.split, chosen.bucket, cache)
    few_values = ["helper", "model", "tool", "prompt_version"]
    agents, models, tools, versions = usages(store, few_values, period, cache)
    profiled = _profiled(store, address, period, cache, agents, seconds)
    if profiled.summary:
        usage_totals.add_tool_costs(tools, profiled.summary)
    # Sessions are many, and would multiply the groups of a single pass.
    sessions, users = usages(store, ["session", "user"], period, cache)
    tools.groups.sort(key=lambda group: -(getattr(group, _TOOL_ORDERS[chosen.tools]) or 0))

    tables = [agents, models, sessions, tools]
    for table in (versions, users):
        if any(group.key not in (None, TESTS) for group in table.groups):
            tables.append(table)
    if chosen.by and chosen.by.strip():
        by = _grouping_named(chosen.by.strip())
        first = [table for table in tables if table.by == by] or usages(store, [by], period)
        tables = first + [table for table in tables if table.by != by]
    tool_runs = tools.total.tool_calls or 0
    days = None
    if charts.bucket == "hour":
        (by_day,) = usages(store, ["day"], period, cache)
        days = Breakdown(by_day.by, by_day.groups, more=0)
    return Analytics(
        since=period.since,
        until=period.until,
        total=agents.total,
        bucket=charts.bucket,
        over_time=charts.total.over_time,
        breakdowns=[_breakdown(table) for table in tables],
        tz=agents.tz,
        trends=charts,
        days=days,
        tests=agents.tests,
        has_tests_apart=period.tests == "apart",
        tool_calls_outside_chats=max(0, tool_runs - (agents.total.tool_calls or 0)),
        profiles=profiled.agents,
        profiling_at=profiled.reached,
    )


def _grouping_named(name: str) -> By:
    """Return the grouping by a chat's field, or else by the attribute of this name."""
    if name == "agent":
        return "helper"
    if name in ("user_id", "user.id"):
        return "user"
    if name in GROUPINGS and name not in TIME_UNITS and name != "key":
        return name
    return ATTRIBUTE_PREFIX + name.removeprefix(ATTRIBUTE_PREFIX)


def _real_traffic(period: Period) -> Period:
    return period.without_tests() if period.tests == "apart" else period


def _profiled(
    store: Snapshot,
    address: str,
    period: Period,
    cache: DayCache,
    agents: UsageTotals,
    seconds: float,
) -> _Profiled:
    """Work out the profile of the period and of its dearest agents, if there is time for that."""
    is_small = (agents.total.llm_calls or agents.total.chats) <= _CALLS_READ_WITHOUT_A_LIMIT
    limit = None if is_small else seconds
    found = _Profiled()
    with periods.opened(store, address, days=cache, seconds=limit) as reader:
        try:
            found.summary = reader.summary(period)
            for agent in agents.groups[:_MAX_PROFILES]:
                if agent.key != TESTS:
                    found.agents.append(profiles.of_agent(reader, _real_traffic(period), agent.key))
        except periods.OutOfTime as late:
            found.reached = late.reached
    return found


def _breakdown(table: UsageTotals) -> Breakdown:
    """Keep the first few groups of a table. Tests, and the tool that fails most, stay too."""
    shown = table.groups[:_MAX_GROUPS]
    shown += [group for group in table.groups[_MAX_GROUPS:] if group.key == TESTS]
    worst = max(table.groups, key=lambda group: getattr(group, "failures", 0), default=None)
    if worst and worst not in shown:
        shown.append(worst)
    return Breakdown(table.by, shown, more=len(table.groups) - len(shown))
