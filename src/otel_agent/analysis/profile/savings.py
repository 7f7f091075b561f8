"""Trying the changes that fit a bill, and saying what to do about those that save enough."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from msgspec import Struct

from otel_agent.analysis import words
from otel_agent.analysis.profile import cache_rules, changes, tool_use
from otel_agent.analysis.profile.changes import Change, Changes
from otel_agent.analysis.profile.prompts import FRAMING_TOKENS
from otel_agent.analysis.profile.summary import Outcome, Summary

# Bills the same chats under each of several sets of changes.
Biller = Callable[[Sequence[Changes]], list[Outcome]]

MIN_SHARE = 0.05  # of the bill, that a change must save to be listed
_MAX_NAMES = 100

_CACHE_ON = Change(changes.CACHE, "on")
_CACHE_LONG = Change(changes.CACHE, "1h")
_CAP = Change(changes.CAP_RESULTS, number=1000)
_KEEP = Change(changes.KEEP_RESULTS, number=5)
_COMPACT = Change(changes.COMPACT_AT, number=50_000)


class Saving(Struct):
    """Holds a change, what it saves alone, and how to make it."""

    change: str
    saves_usd: float
    advice: str
    needs_test: bool  # it changes what the model sees, and so may change what the agent does


class Together(Struct):
    """Holds what all the listed changes save at once, which is less than their sum."""

    changes: list[str]
    saves_usd: float
    better_alone: str | None  # a change that saves more without the others


def worth_trying(summary: Summary) -> list[Change]:
    """Return the changes that could make a difference to a bill."""
    found = []
    if summary.has_cache_parameters:
        found.append(_CACHE_ON)
        if summary.chats > 1 or summary.longest_pause_us > cache_rules.USUAL_LIFETIME_US:
            found.append(_CACHE_LONG)
    unused = summary.unused_tools
    if any(summary.offered_tools[tool] >= tool_use.MIN_CALLS for tool in unused):
        found.append(Change(changes.DROP_TOOLS, "unused", tools=unused))
    if _tools_over_the_cap(summary):
        found.append(_CAP)
    if summary.most_results > (_KEEP.number or 0):
        found.append(_KEEP)
    if summary.longest_history > (_COMPACT.number or 0):
        found.append(_COMPACT)
    return found


def find(summary: Summary, bill: Biller) -> tuple[list[Saving], Together | None]:
    """Return the changes that save at least a twentieth, the best first, and their joint saving."""
    cost = summary.cost_usd
    if not cost:
        return [], None

    tried = worth_trying(summary)
    outcomes = dict(zip(tried, bill([(change,) for change in tried]), strict=True))
    alone = {change: cost - outcome.known_cost_usd for change, outcome in outcomes.items()}
    enough = MIN_SHARE * cost
    chosen = [change for change in tried if alone[change] >= enough]
    chosen = _with_the_better(chosen, alone, _CACHE_ON, _CACHE_LONG, by=enough)
    chosen = _with_the_better(chosen, alone, _KEEP, _COMPACT, by=0)

    together = 0.0
    if len(chosen) > 1:
        # Shortening the history breaks the cache, so beside the other changes it may be a loss.
        others = [change for change in chosen if change not in (_KEEP, _COMPACT)]
        saved: dict[Changes, float] = {(change,): usd for change, usd in alone.items()}
        unknown = list({tuple(chosen), tuple(others)} - saved.keys())
        unknown.sort(key=len)  # the same order each time, since that is part of a cache's key
        for several, outcome in zip(unknown, bill(unknown), strict=True):
            saved[several] = cost - outcome.known_cost_usd
        together = saved[tuple(chosen)]
        of_others = saved[tuple(others)]
        if together < of_others:
            chosen, together = others, of_others

    chosen.sort(key=lambda change: -alone[change])
    savings = [
        Saving(
            change=str(change),
            saves_usd=round(alone[change], 12),
            advice=_advice(change, summary, outcomes[change]),
            needs_test=change.name != changes.CACHE,
        )
        for change in chosen
    ]
    if len(savings) < 2:
        return savings, None
    # As when a prompt becomes too short to be cached
    better_alone = savings[0].change if savings[0].saves_usd > together else None
    names = [saving.change for saving in savings]
    return savings, Together(names, round(together, 12), better_alone)


def _with_the_better(
    chosen: list[Change], saved: dict[Change, float], first: Change, second: Change, *, by: float
) -> list[Change]:
    """Keep one of two changes that serve one purpose: the first, unless the second is better."""
    if first not in chosen or second not in chosen:
        return chosen
    worse = first if saved[second] > saved[first] + by else second
    return [change for change in chosen if change != worse]


def _tools_over_the_cap(summary: Summary) -> list[str]:
    """Return the tools with a result that the cap would cut, that with the largest first."""
    limit = (_CAP.number or 0) + FRAMING_TOKENS
    sizes = summary.largest_results
    return sorted((tool for tool in sizes if sizes[tool] > limit), key=lambda tool: -sizes[tool])


def _advice(change: Change, summary: Summary, outcome: Outcome) -> str:
    if change.name == changes.CACHE:
        return advice_on_the_cache(change, outcome)
    if change.name == changes.DROP_TOOLS:
        names = words.listed(change.tools, _MAX_NAMES)
        return f"Stop offering what no call has asked for: {names}."
    if change.name == changes.CAP_RESULTS:
        names = words.listed([tool or "an unnamed tool" for tool in _tools_over_the_cap(summary)])
        largest = max(summary.largest_results.values())
        return (
            f"Cut each result of {names} to {change.number:,} tokens, "
            f"and let the model ask for more. The largest has {largest:,}."
        )
    if change.name == changes.KEEP_RESULTS:
        return (
            f"Send only the last {change.number} tool results, "
            "and a short placeholder for each older one."
        )
    return f"Replace the history with a summary whenever it passes {change.number:,} tokens."


def advice_on_the_cache(change: Change, outcome: Outcome) -> str:
    """Say how to ask for the cache, for each model that has a fair part in the saving."""
    enough = MIN_SHARE * sum(outcome.saved_usd.values())
    models_by_advice = defaultdict(set)
    for route, saved in outcome.saved_usd.items():
        if saved >= enough:
            advice = cache_rules.advice(*route, is_long=change == _CACHE_LONG)
            models_by_advice[advice].add(route.model or "the model")
    sentences = [
        f"For {words.listed(sorted(models))}, {advice}"
        for advice, models in models_by_advice.items()
    ]
    return " ".join(sorted(sentences))
