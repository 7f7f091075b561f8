"""Whether a problem is new, ongoing, fixed or back, going by its agent's requests."""

import itertools
from collections import Counter
from collections.abc import Collection
from typing import Literal, NamedTuple

from otel_agent.analysis.findings.agent_runs import AgentRun
from otel_agent.analysis.words import count

State = Literal["back", "ongoing", "new", "fixed"]  # of several agents', the first counts

_MIN_CLEAN_REQUESTS = 5
# How likely so many requests without the problem may be by luck alone, at its earlier rate
_MAX_LUCK = 0.05
_MAX_LUCK_AFTER_A_CHANGE = 0.25
_CAUTION = 2  # clean requests that a rate is assumed to have, so that 1 of 1 is not "always"


class Standing(NamedTuple):
    """The state of a problem in one agent."""

    state: State
    detail: str
    # The last run before the change of version that explains the state, and the first after it
    change: tuple[AgentRun, AgentRun] | None = None


def standing(
    runs: list[AgentRun], affected: Collection[int], *, is_new: bool, since: str
) -> Standing:
    """Judge a problem by an agent's runs. `affected` are the ids of the requests that have it.

    A return before `since` is no longer news. Only requests that ended well can show a fix.
    """
    runs = [run for run in runs if run.ended_well or run.chat_id in affected]
    hits = [index for index, run in enumerate(runs) if run.chat_id in affected]
    state: State = "new" if is_new else "ongoing"
    if not hits:
        return Standing(state, "seen in a request that is still running")

    timeline = _Timeline(runs, hits)
    fixed = timeline.fix()
    if fixed:
        return fixed
    return timeline.relapse(since) or timeline.lasting(state)


class _Timeline:
    """An agent's runs, and the indexes of those that have the problem."""

    def __init__(self, runs: list[AgentRun], hits: list[int]) -> None:
        self._runs = runs
        self._hits = hits
        versions = [run.version for run in runs]
        self._uses = Counter(versions)
        self._start = versions.index(versions[hits[0]])  # of the version in which it began

    def fix(self) -> Standing | None:
        """Return the state if the requests since the last hit are too many to be luck."""
        last = self._hits[-1]
        clean = len(self._runs) - last - 1
        change = self._new_version(last, len(self._runs))
        if not self._is_convincing(clean, has_changed=change is not None, is_a_gap=False):
            return None
        if change is None:
            return Standing("fixed", f"not seen in the last {count(clean, 'request')}")
        return Standing("fixed", self._not_seen_since(change), self._around(change, last))

    def relapse(self, since: str) -> Standing | None:
        """Return the state if the problem had been fixed, and has come back since a time."""
        for previous, hit in reversed(list(itertools.pairwise(self._hits))):
            if self._runs[hit].ts < since:
                break
            clean = hit - previous - 1
            if clean < _MIN_CLEAN_REQUESTS:
                continue
            has_changed = self._new_version(previous, hit) is not None
            if self._is_convincing(clean, has_changed=has_changed, is_a_gap=True):
                return self._back(previous, hit)
        return None

    def lasting(self, state: State) -> Standing:
        """Return the state of a problem that is not known to be fixed."""
        last = self._hits[-1]
        clean = len(self._runs) - last - 1
        change = self._new_version(last, len(self._runs))
        if change is not None:
            detail = f"{self._not_seen_since(change)}, but it is too early to tell"
            return Standing(state, detail, self._around(change, last))
        if clean:
            detail = f"last seen {count(clean, 'request')} before the agent's latest"
        else:
            detail = "seen in the agent's latest request"
        if self._start and self._is_a_version(self._start) and self._is_a_version(self._start - 1):
            return Standing(state, detail, self._around(self._start, self._start - 1))
        return Standing(state, detail)

    def _back(self, previous: int, hit: int) -> Standing:
        version = self._runs[hit].version
        first = hit
        while first > previous and self._runs[first - 1].version == version:
            first -= 1
        if first <= previous + 1 or not self._is_a_version(first - 1):
            return Standing("back", f"back after {count(hit - previous - 1, 'request')} without it")
        return Standing("back", f"back since prompt {version}", self._around(first, first - 1))

    def _is_convincing(self, clean: int, *, has_changed: bool, is_a_gap: bool) -> bool:
        """Whether so many clean requests in a row, after the hits or between two, show a fix."""
        requests = self._hits[-1] - self._start + 1
        tries = 1
        if is_a_gap:
            requests -= clean
            tries = len(self._hits) - 1  # among many gaps, a long one comes by luck alone
        rate = len(self._hits) / (requests + _CAUTION)
        max_luck = _MAX_LUCK_AFTER_A_CHANGE if has_changed else _MAX_LUCK
        return clean >= _MIN_CLEAN_REQUESTS and tries * (1 - rate) ** clean < max_luck

    def _new_version(self, hit: int, end: int) -> int | None:
        """Return the first run of another version between a hit and an end, if there is one.

        A prompt that is filled in for each user is no version, so an unnamed one must prevail.
        """
        later = Counter(run.version for run in self._runs[hit + 1 : end])
        for index in range(hit + 1, end):
            run = self._runs[index]
            prevails = 2 * later[run.version] >= end - index and self._is_a_version(index)
            if run.version != self._runs[hit].version and (run.is_named_version or prevails):
                return index
            later[run.version] -= 1
        return None

    def _is_a_version(self, index: int) -> bool:
        run = self._runs[index]
        return run.is_named_version or self._uses[run.version] > 1

    def _not_seen_since(self, change: int) -> str:
        requests = count(len(self._runs) - change, "request")
        return f"not seen in the {requests} since prompt {self._runs[change].version}"

    def _around(self, change: int, before: int) -> tuple[AgentRun, AgentRun]:
        return self._runs[before], self._runs[change]
