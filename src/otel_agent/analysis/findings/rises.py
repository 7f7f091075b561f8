"""Agents whose requests have come to cost much more, most often with a new version."""

import math
import statistics
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from otel_agent.analysis.findings.agent_runs import AgentRun, Timelines
from otel_agent.analysis.findings.occurrences import Occurrence
from otel_agent.analysis.noise import Sample, is_within_noise
from otel_agent.analysis.words import dollars, mean

KIND = "cost_rise"
ADVICE = "Compare a request with an earlier one, and see in its profile what has grown."

_MIN_FACTOR = 2
_MIN_FACTOR_OF_MEDIANS = 1.5  # so that one runaway is no rise
_MIN_REQUESTS = 3  # of each version
# Without a new version, other work alone could make a small rise.
_MIN_FACTOR_WITHOUT_A_CHANGE = 3
_MIN_REQUESTS_WITHOUT_A_CHANGE = 10
_MAX_SHARE_OF_THE_OLD_SETUP = 0.2  # above that, the agent chooses between the two
_MAX_PAUSE = 10  # requests of other setups, within one stint


class _Setup(NamedTuple):
    version: str | None  # None for prompts that are filled in for each request
    model: str | None


class _Stint(NamedTuple):
    """The requests of one setup, until it was given up. A rollback starts another stint."""

    setup: _Setup
    runs: list[AgentRun]


class _Rise(NamedTuple):
    title: str
    old_cost_usd: float  # for a request
    runs: list[AgentRun]


def occurrences(timelines: Timelines, since: str | None, earliest: str) -> list[Occurrence]:
    """Return an occurrence for each request of a rise, the oldest first.

    `since` is the start of the period. A rise that began before `earliest` has become the norm.
    """
    found: list[Occurrence] = []
    reported: set[int] = set()
    # A sub-agent's rise is not reported again if its request's agent has it too.
    for runs in sorted(timelines.all(), key=lambda runs: runs[0].own_chat_id != runs[0].chat_id):
        priced = [run for run in runs if run.ended_well and run.cost_usd]
        rises = [rise for rise in _with_new_versions(priced) if rise.runs[0].ts >= earliest]
        if since and not rises:
            rises = list(_since_the_period_began(priced, since))
        for rise in rises:
            if not reported.issuperset(run.chat_id for run in rise.runs):
                found += _occurrences_of(rise)
        reported.update(run.chat_id for rise in rises for run in rise.runs)
    return sorted(found, key=lambda one: (one.ts, one.chat_id))


def _with_new_versions(runs: list[AgentRun]) -> list[_Rise]:
    """Set each stint against the one before. A rise lasts while later ones stay as dear."""
    rises: list[_Rise] = []
    lasting: list[_Rise] = []
    previous: _Stint | None = None
    stints = _stints(runs)
    stint_counts = Counter(stint.setup for stint in stints)
    for current in stints:
        cost = _mean_cost(current.runs)
        still_dear = [rise for rise in lasting if cost >= _MIN_FACTOR * rise.old_cost_usd]
        for rise in still_dear:
            rise.runs.extend(current.runs)
        if len(current.runs) < _MIN_REQUESTS:
            continue
        if previous and not _has_replaced(previous, current, stint_counts):
            continue
        lasting = still_dear
        if previous and _is_a_rise(previous.runs, current.runs, _MIN_FACTOR):
            rises.append(_rise(previous.runs, current.runs, _cause(previous.setup, current.setup)))
            lasting.append(rises[-1])
        previous = current
    return rises


def _stints(runs: list[AgentRun]) -> list[_Stint]:
    """Divide runs into stints, in the order in which those began."""
    uses = Counter(run.version for run in runs)
    stints: list[_Stint] = []
    latest: dict[_Setup, _Stint] = {}
    last_index: dict[_Setup, int] = {}
    for index, run in enumerate(runs):
        is_a_version = run.is_named_version or uses[run.version] >= _MIN_REQUESTS
        setup = _Setup(run.version if is_a_version else None, run.model)
        if setup not in latest or index - last_index[setup] > _MAX_PAUSE:
            latest[setup] = _Stint(setup, [])
            stints.append(latest[setup])
        latest[setup].runs.append(run)
        last_index[setup] = index
    return stints


def _has_replaced(old: _Stint, new: _Stint, stint_counts: Counter[_Setup]) -> bool:
    """Whether a stint is a change. An agent may as well choose its prompt or model each time."""
    earlier = sum(run.ts < new.runs[0].ts for run in old.runs)
    if earlier < _MIN_REQUESTS or old.setup == new.setup:
        return False
    if new.runs[0].is_named_version and old.setup.version != new.setup.version:
        return True  # even while the old one serves too, as in a gradual release
    if stint_counts[old.setup] > 1 and stint_counts[new.setup] > 1:
        return False
    later = len(old.runs) - earlier
    return later <= _MAX_SHARE_OF_THE_OLD_SETUP * (later + len(new.runs))


def _cause(old: _Setup, new: _Setup) -> str:
    if old.version == new.version:
        return f"since it uses {new.model}"
    prompt = f"prompt {new.version}" if new.version else "a new prompt"
    if old.model == new.model:
        return f"since {prompt}"
    return f"since {prompt} and {new.model}"


def _since_the_period_began(runs: list[AgentRun], since: str) -> Iterator[_Rise]:
    before = [run for run in runs if run.ts < since]
    now = runs[len(before) :]
    has_enough = min(len(before), len(now)) >= _MIN_REQUESTS_WITHOUT_A_CHANGE
    if has_enough and _is_a_rise(before, now, _MIN_FACTOR_WITHOUT_A_CHANGE):
        yield _rise(before, now, "as before this period")


def _is_a_rise(old: list[AgentRun], new: list[AgentRun], factor: float) -> bool:
    old_costs, new_costs = _costs(old), _costs(new)
    if statistics.fmean(new_costs) < factor * statistics.fmean(old_costs):
        return False
    if statistics.median(new_costs) < _MIN_FACTOR_OF_MEDIANS * statistics.median(old_costs):
        return False
    # Costs vary by factors, so it is their logarithms that spread evenly.
    old_sample = Sample.of([math.log(cost) for cost in old_costs])
    new_sample = Sample.of([math.log(cost) for cost in new_costs])
    return not is_within_noise([old_sample], [new_sample])


def _rise(old: list[AgentRun], new: list[AgentRun], cause: str) -> _Rise:
    old_cost, new_cost = _mean_cost(old), _mean_cost(new)
    title = (
        f"{new[0].agent or 'An unnamed agent'} costs {mean(new_cost / old_cost)} times as much "
        f"for each request {cause}: {dollars(new_cost)}, up from {dollars(old_cost)}"
    )
    return _Rise(title, old_cost, list(new))


def _costs(runs: list[AgentRun]) -> list[float]:
    return [run.cost_usd or 0 for run in runs]


def _mean_cost(runs: list[AgentRun]) -> float:
    return statistics.fmean(_costs(runs))


def _occurrences_of(rise: _Rise) -> Iterator[Occurrence]:
    """Yield the requests of a rise. Each has wasted the share of its cost that the rise makes."""
    share = 1 - rise.old_cost_usd / _mean_cost(rise.runs)
    for run in rise.runs:
        yield Occurrence(
            chat_id=run.chat_id,
            ts=run.ts,
            kind=KIND,
            cause=rise.title,
            cost_usd=share * (run.cost_usd or 0),
            ms=None,
            unpriced_calls=0,
            session=run.session,
            agent=run.agent,
            model=run.model,
            prompt_version=run.version if run.is_named_version else None,
            step=f"chat-{run.own_chat_id}",
            is_a_test=run.is_a_test,
        )
