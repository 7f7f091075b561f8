"""What a period's chats used and cost, in groups."""

import math
import operator
from collections.abc import Iterable, Sequence

from msgspec import Struct, structs

from otel_agent.analysis.cache_files import Progress
from otel_agent.analysis.profile import periods
from otel_agent.analysis.profile.summary import Summary
from otel_agent.analysis.session.figures import grouped, known_sum
from otel_agent.analysis.usage.budgets import BudgetUse, budget_use
from otel_agent.analysis.usage.tool_costs import ToolCosts
from otel_agent.rules.budget_rules import BudgetRule
from otel_agent.store.db.rows import epoch_ms
from otel_agent.store.db.snapshots import Snapshot
from otel_agent.store.read import score_groups, tool_runs
from otel_agent.store.read.budget_spending import Spending
from otel_agent.store.read.day_cache import DayCache
from otel_agent.store.read.groups import BY_TESTS, TESTS, By, GroupedTotals
from otel_agent.store.read.periods import TIME_UNITS, Period
from otel_agent.store.read.tool_runs import ToolRuns
from otel_agent.store.read.totals import Totals


class MeanScore(Struct):
    name: str
    mean: float
    count: int


class Group(Struct):
    """The totals of one group, as reports show them."""

    key: str | None
    chats: int
    requests: int | None  # None where a group holds only parts of requests
    llm_calls: int | None
    tool_calls: int | None
    input_tokens: int | None
    output_tokens: int | None
    cache_read_tokens: int | None
    cache_write_tokens: int | None
    total_tokens: int | None
    cost_usd: float | None
    unpriced_calls: int
    mean_cost_usd: float | None  # for each request, or else chat, whose whole cost is known
    cache_saved_usd: float | None
    unpriced_cache_chats: int  # which `cache_saved_usd` leaves out
    scores: list[MeanScore]  # the most frequent first


class ToolGroup(Group):
    """The runs of one tool. Its tokens and cost are those of its definition and its results."""

    failures: int
    failures_outside_chats: int  # which no list of chats shows
    tool_ms: int | None
    inferred_tools: bool


class UsageTotals(Struct):
    by: By
    since: str | None
    until: str | None
    groups: list[Group]
    total: Group
    tz: str
    tests: Group | None = None  # the part of the total that scenarios, replays and reruns made
    judge_cost_usd: float | None = None  # which no other figure includes
    unpriced_verdicts: int = 0
    budgets: list[BudgetUse] = []  # as they stand now, whatever the period


def usage(
    store: Snapshot,
    address: str,
    by: By,
    period: Period,
    budgets: Sequence[BudgetRule] = (),
    progress: Progress | None = None,
) -> UsageTotals:
    """Add up a period by one grouping, with the cost of judging it and the state of the budgets."""
    (found,) = usages(store, [by], period)
    if by == "tool":
        with periods.opened(store, address, progress=progress) as reader:
            add_tool_costs(found, reader.summary(period))
    found.budgets = budget_use(store, Spending(budgets))
    found.judge_cost_usd, found.unpriced_verdicts = score_groups.judge_cost(store, period)
    return found


def usages(
    store: Snapshot, groupings: Sequence[By], period: Period, cache: DayCache | None = None
) -> list[UsageTotals]:
    """Add up a period by several groupings, in one pass over its chats.

    The cost of each tool is unknown until `add_tool_costs` gives it.
    """
    totals = GroupedTotals(store, [*groupings, BY_TESTS], period, cache)
    whole = totals.total()
    of_tests = totals.by(BY_TESTS).get(TESTS)
    tests = _group(TESTS, of_tests) if of_tests else None
    scores = score_groups.GroupedScores(store, groupings, period, cache)
    found = []
    for by in groupings:
        if by == "tool":
            runs = tool_runs.by_tool(store, period, cache)
            groups = _tool_groups(totals.by(by), runs)
            total: Group = _with_runs(_group(None, whole), list(runs.values()))
        else:
            groups = _in_order(by, [_group(key, one) for key, one in totals.by(by).items()])
            total = _group(None, whole)
        if scores.total:
            total.scores = mean_scores(scores.total.values())
            for group in groups:
                group.scores = mean_scores(scores.groups[by].get(group.key, {}).values())
        zone = str(period.zone)
        found.append(UsageTotals(by, period.since, period.until, groups, total, zone, tests))
    return found


def mean_scores(scores: Iterable[tuple[str, float]]) -> list[MeanScore]:
    """Return the mean of each name's values, the most frequent name first."""
    means = []
    for name, named in grouped(scores, operator.itemgetter(0)).items():
        mean = math.fsum(value for _, value in named) / len(named)
        means.append(MeanScore(name, round(mean, 6), len(named)))
    return sorted(means, key=lambda score: (-score.count, score.name))


def _in_order(by: By, groups: list[Group]) -> list[Group]:
    """Sort times from the earliest, and anything else from the costliest. Tests come last."""
    groups.sort(key=lambda group: group.key or "")
    if by == "hour":  # one comes twice when the clocks go back
        groups.sort(key=lambda group: epoch_ms(group.key or ""))
    elif by not in TIME_UNITS:
        groups.sort(key=lambda group: (-(group.cost_usd or 0), -(group.total_tokens or 0)))
        groups.sort(key=lambda group: group.key == TESTS)
    return groups


def _group(key: str | None, totals: Totals) -> Group:
    saved = totals.cache_saved_usd
    return Group(
        key=key,
        chats=totals.chats,
        requests=totals.requests,
        llm_calls=totals.llm_calls,
        tool_calls=totals.tool_calls,
        input_tokens=totals.input_tokens,
        output_tokens=totals.output_tokens,
        cache_read_tokens=totals.cache_read_tokens,
        cache_write_tokens=totals.cache_write_tokens,
        total_tokens=totals.total_tokens,
        cost_usd=totals.cost_usd,
        unpriced_calls=totals.unpriced_calls,
        mean_cost_usd=totals.mean_cost_usd,
        cache_saved_usd=None if saved is None else round(saved, 12),
        unpriced_cache_chats=totals.unknown_savings,
        scores=[],
    )


def _tool_groups(chats: dict[str | None, Totals], runs: dict[str, ToolRuns]) -> list[Group]:
    """Return a group for each tool that ran, the most used first."""
    groups = [_tool_group(name, chats.get(name, Totals()), runs[name]) for name in runs]
    return sorted(groups, key=lambda group: (-(group.tool_calls or 0), group.key))


def _tool_group(name: str, its_chats: Totals, runs: ToolRuns) -> Group:
    """Return the group of one tool, as yet without tokens or a cost."""
    group = _group(name, Totals(chats=its_chats.chats, llm_calls=its_chats.llm_calls))
    group.cost_usd = None
    group.unpriced_calls = its_chats.unpriced_calls
    return _with_runs(group, [runs])


def add_tool_costs(tools: UsageTotals, profile: Summary) -> None:
    """Give each tool its own share of a period's profile, and add the tools that never ran."""
    costs = ToolCosts(profile)
    only_offered = costs.shares.keys() - {group.key for group in tools.groups}
    for name in sorted(only_offered, key=lambda name: (-costs.shares[name].usd, name)):
        tools.groups.append(_tool_group(name, Totals(), ToolRuns()))

    for group in tools.groups:
        if not group.chats and group.key not in costs.shares:  # it ran outside the period's chats
            continue
        own = costs.of(group.key, its_unpriced_calls=group.unpriced_calls)
        group.total_tokens = own.tokens
        group.cost_usd = own.cost_usd
        group.unpriced_calls = own.unpriced_calls
        # Its definition is also paid for by the chats that do not use it.
        if own.cost_usd is not None and profile.chats and not own.unpriced_calls:
            group.mean_cost_usd = round(own.cost_usd / profile.chats, 12)


def _with_runs(group: Group, tools: list[ToolRuns]) -> ToolGroup:
    group.tool_calls = sum(tool.runs for tool in tools)
    return ToolGroup(
        **structs.asdict(group),
        failures=sum(tool.failures for tool in tools),
        failures_outside_chats=sum(tool.failures_outside_chats for tool in tools),
        tool_ms=known_sum(tool.ms for tool in tools),
        inferred_tools=any(tool.inferred_runs for tool in tools),
    )
