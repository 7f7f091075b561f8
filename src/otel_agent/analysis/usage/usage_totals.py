"""Usage over the whole store, in groups."""

import math
import operator
from collections.abc import Iterable, Sequence

from msgspec import Struct

from otel_agent.analysis.session.figures import grouped
from otel_agent.analysis.usage.budgets import BudgetUse, budget_use
from otel_agent.rules.budget_rules import BudgetRule
from otel_agent.store.db.rows import epoch_ms
from otel_agent.store.db.snapshots import Snapshot
from otel_agent.store.read import usage_sums as queries
from otel_agent.store.read.budget_spending import Spending
from otel_agent.store.read.day_cache import DayCache
from otel_agent.store.read.filters import ATTRIBUTE, Condition, Period
from otel_agent.store.read.usage_sums import GROUPINGS, By, Sums, ToolSums

__all__ = [
    "ATTRIBUTE",
    "GROUPINGS",
    "Condition",
    "Group",
    "Period",
    "ToolGroup",
    "UsageTotals",
    "usage",
    "usages",
]


class MeanScore(Struct):
    name: str
    mean: float
    count: int


class Group(Struct):
    key: str | None
    chats: int
    llm_calls: int | None
    tool_calls: int | None
    input_tokens: int | None
    output_tokens: int | None
    cache_read_tokens: int | None
    cache_write_tokens: int | None
    total_tokens: int | None
    cost_usd: float | None
    unpriced_calls: int
    mean_cost_usd: float | None  # of the chats whose whole cost is known
    cache_saved_usd: float | None
    unpriced_cache_chats: int  # which `cache_saved_usd` leaves out
    scores: list[MeanScore]  # the most frequent first


_COUNTS = [
    name for name in Group.__struct_fields__ if name not in ("key", "scores") and "_usd" not in name
]


class ToolGroup(Group):
    """Its tokens and cost are those of the chats that used the tool."""

    failures: int
    tool_ms: int | None
    inferred_tools: bool


class UsageTotals(Struct):
    by: By
    since: str | None
    until: str | None
    groups: list[Group]
    total: Group
    tz: str
    judge_cost_usd: float | None = None  # which no other figure includes
    unpriced_verdicts: int = 0
    budgets: list[BudgetUse] = []  # as they stand now, whatever the period


def usage(
    store: Snapshot, by: By, period: Period, budgets: Sequence[BudgetRule] = ()
) -> UsageTotals:
    (found,) = usages(store, [by], period)
    found.budgets = budget_use(store, Spending(budgets))
    found.judge_cost_usd, found.unpriced_verdicts = queries.judging_cost(store, period)
    return found


def usages(
    store: Snapshot, groupings: Sequence[By], period: Period, cache: DayCache | None = None
) -> list[UsageTotals]:
    sums, whole = queries.by_groups(store, groupings, period, cache)
    runs = queries.tool_runs(store, period, cache) if "tool" in groupings else {}
    found = [_usage(by, period, sums[by], whole, runs) for by in groupings]
    rated = queries.scores_by_groups(store, groupings, period, cache)
    of_all = mean_scores(rated.total.values())
    for totals in found if of_all else ():
        totals.total.scores = of_all
        for group in totals.groups:
            group.scores = mean_scores(rated.groups[totals.by].get(group.key, {}).values())
    return found


def mean_scores(scores: Iterable[tuple[str, float]]) -> list[MeanScore]:
    named = grouped(scores, operator.itemgetter(0)).items()
    means = (
        MeanScore(name, round(math.fsum(one[1] for one in some) / len(some), 6), len(some))
        for name, some in named
    )
    return sorted(means, key=lambda score: (-score.count, score.name))


def _usage(
    by: By, period: Period, sums: dict[str | None, Sums], whole: Sums, runs: dict[str, ToolSums]
) -> UsageTotals:
    if by == "tool":
        groups: list[Group] = [
            _tool_group(name, sums.get(name, Sums()), [one]) for name, one in runs.items()
        ]
        groups.sort(key=lambda group: (-(group.tool_calls or 0), group.key))
        return UsageTotals(
            by,
            period.since,
            period.until,
            groups,
            _tool_group(None, whole, list(runs.values())),
            str(period.zone),
        )
    groups = sorted(
        (_group(key, one) for key, one in sums.items()), key=lambda group: group.key or ""
    )
    if by == "hour":  # one comes twice when the clocks go back
        groups.sort(key=lambda group: epoch_ms(group.key or ""))
    elif by != "day":
        groups.sort(key=lambda group: (-(group.cost_usd or 0), -(group.total_tokens or 0)))
    return UsageTotals(
        by, period.since, period.until, groups, _group(None, whole), str(period.zone)
    )


def _group(key: str | None, sums: Sums) -> Group:
    cost = 0.0 if sums.cost_usd is None and not sums.unpriced_calls else sums.cost_usd
    mean = (
        (sums.priced_cost_usd or 0) / sums.priced_chats
        if sums.priced_chats and cost is not None
        else None
    )
    cost, mean, saved = (
        None if usd is None else round(usd, 12) for usd in (cost, mean, sums.cache_saved_usd)
    )
    counts = {name: getattr(sums, name) for name in _COUNTS}
    return Group(key, **counts, cost_usd=cost, mean_cost_usd=mean, cache_saved_usd=saved, scores=[])


def _tool_group(name: str | None, sums: Sums, runs: list[ToolSums]) -> ToolGroup:
    group, timed = _group(name, sums), [one.ms for one in runs if one.ms is not None]
    group.tool_calls = sum(one.runs for one in runs)
    if name and not sums.chats:  # no chat says that it used the tool
        group.cost_usd = None
    return ToolGroup(
        **{field: getattr(group, field) for field in Group.__struct_fields__},
        failures=sum(one.failures for one in runs),
        tool_ms=sum(timed) if timed else None,
        inferred_tools=any(one.inferred_runs for one in runs),
    )
