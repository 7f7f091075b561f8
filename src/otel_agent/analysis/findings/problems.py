"""The problems that recur across sessions, ranked by the money and the time that they waste."""

import bisect
import math
import time
from collections import Counter
from datetime import UTC, datetime
from typing import Literal, NamedTuple, get_args

from msgspec import Struct

from otel_agent.analysis.cache_files import Progress
from otel_agent.analysis.findings import CHECKS, cache, evidence, rises, states
from otel_agent.analysis.findings.about_tools import cause_of_errors
from otel_agent.analysis.findings.agent_runs import AgentRun, Timelines
from otel_agent.analysis.findings.cache import FindingCache
from otel_agent.analysis.findings.evidence import Evidence
from otel_agent.analysis.findings.occurrences import FAILED, Occurrence, title_of
from otel_agent.analysis.findings.versions import VersionChange, change_between
from otel_agent.analysis.session.figures import grouped, known_sum
from otel_agent.analysis.usage import buckets
from otel_agent.analysis.words import excerpt
from otel_agent.spans import derived_id
from otel_agent.store.db.snapshots import Snapshot
from otel_agent.store.read import groups, loading, totals
from otel_agent.store.read.chat_states import ChatState
from otel_agent.store.read.periods import Period
from otel_agent.store.read.totals import Totals

_ADVICE = {check.kind: check.advice for check in CHECKS}
_ADVICE[FAILED] = "Read the error in an example, and handle it where it is raised."
_ADVICE[rises.KIND] = rises.ADVICE

Sort = Literal["waste", "cost"]  # by its share of the cost and the time, or by its dollars

_STATES = get_args(states.State)
_DAYS_AS_NEW = 1
_MAX_EXAMPLES = 3
_MAX_AGENTS = 5
_MAX_OLDER_CHATS = 5000  # that are checked only to learn when a problem began
_MIN_MS = 1000  # for a request; less is not worth ranking by


class Example(Struct):
    chat_id: int
    step: str
    ts: str
    session_id: str
    trace_id: str | None
    user_message: str
    cost_usd: float | None  # that the problem wasted there
    ms: int | None
    unpriced_calls: int


class FirstSeen(Struct):
    chat_id: int
    ts: str
    model: str | None
    prompt_version: str | None


class TrendPoint(buckets.Bucket):
    requests: int


class Problem(Struct):
    key: str  # by which the list of chats selects those that have it
    kind: str
    title: str
    advice: str
    state: states.State
    state_detail: str  # such as "not seen in the 20 requests since prompt v2"
    version_change: VersionChange | None  # with which it began, went or came back
    requests: int
    agent_requests: int  # all that its agents had in the period
    sessions: int
    helpers: list[str]
    cost_usd: float | None
    unpriced_requests: int  # that have calls of unknown cost, so it may be more
    ms: int | None
    # In as long a period just before. It is None if there is no such period, or it is unchecked.
    requests_before: int | None
    trend: list[TrendPoint]
    first_seen: FirstSeen  # at any time
    ts: str  # of the latest
    examples: list[Example]


class Problems(Struct):
    since: str | None
    until: str | None
    problems: list[Problem]  # one page of them
    total: int
    checked_chats: int  # in the period, and that meet its conditions
    tests_left_out: int  # chats of scenarios, replays and reruns
    unchecked_chats: int  # in the period, so the figures are still too low
    unchecked_older_chats: int  # so a problem may have begun earlier


class Affected(NamedTuple):
    chat_ids: list[int]
    unchecked_chats: int  # which may have the problem too


class _Unchecked(NamedTuple):
    in_period: list[ChatState]
    older: list[ChatState]  # the latest first


class _Cause(NamedTuple):
    """The occurrences of one problem, the oldest first."""

    in_period: list[Occurrence]
    ever: list[Occurrence]
    standing: states.Standing
    agent_requests: int


def problems(
    store: Snapshot,
    path: str,
    period: Period,
    part: slice,
    seconds: float | None = None,
    progress: Progress | None = None,
    sort: Sort = "waste",
) -> Problems:
    """Return a part of the period's problems, the worst first.

    With `seconds`, it checks new chats only for about that long, and the next look goes on.
    """
    before = period.before(datetime.now(UTC))
    with cache.opened(store, path) as findings:
        unchecked = _check(findings, period, seconds, progress)
        known = evidence.gather(store, findings.file, period, before)
    if before and unchecked.older and unchecked.older[0].ts >= (before.since or ""):
        before = None

    whole = totals.of_chats(store, period.chats(store))
    causes = _ranked_causes(known, period, whole)
    if sort == "cost":
        causes.sort(key=lambda cause: -sum(one.cost_usd or 0 for one in cause.in_period))
    steps: list[buckets.Bucket] = []
    if causes:
        first = min(cause.in_period[0].ts for cause in causes)
        last = max(cause.in_period[-1].ts for cause in causes)
        _, steps = buckets.covering(period, first, last)
    return Problems(
        since=period.since,
        until=period.until,
        problems=[_problem(store, cause, before, steps) for cause in causes[part]],
        total=len(causes),
        checked_chats=max(0, whole.chats - len(unchecked.in_period)),
        tests_left_out=groups.count_tests_left_out(store, period),
        unchecked_chats=len(unchecked.in_period),
        unchecked_older_chats=len(unchecked.older),
    )


def requests_with(
    store: Snapshot, path: str, period: Period, key: str, seconds: float | None
) -> Affected:
    """Return the period's requests that have the problem with this key."""
    with cache.opened(store, path) as findings:
        unchecked = len(_check(findings, period, seconds, progress=None).in_period)
        known = evidence.gather(store, findings.file, period, period.before(datetime.now(UTC)))
    for ever in _by_cause(known):
        if _key_of(ever) == key:
            return Affected(sorted({one.chat_id for one in _within(ever, period)}), unchecked)
    return Affected([], unchecked)


def _by_cause(known: Evidence) -> list[list[Occurrence]]:
    return list(grouped(known.occurrences, lambda one: (one.kind, one.cause)).values())


def _key_of(ever: list[Occurrence]) -> str:
    first = ever[0]
    # The title of a rise has figures, which change with every request.
    identity = first.step if first.kind == rises.KIND else first.cause
    return f"{first.kind}-{derived_id(identity, size=4):08x}"


def _check(
    findings: FindingCache, period: Period, seconds: float | None, progress: Progress | None
) -> _Unchecked:
    """Check the period's chats, and then older ones if that is quick. Return the rest."""
    deadline = time.monotonic() + (seconds or math.inf)
    waiting = findings.unchecked_in_store()
    if period.until:
        waiting = [chat for chat in waiting if chat.ts < period.until]
    in_period = [chat for chat in waiting if chat.ts >= (period.since or "")]
    older = waiting[len(in_period) :]

    in_period = findings.check(in_period, deadline, progress)
    is_bounded = seconds or len(older) <= _MAX_OLDER_CHATS
    if is_bounded and time.monotonic() < deadline:
        older = findings.check(older, deadline, progress)
    return _Unchecked(in_period, older)


def _ranked_causes(known: Evidence, period: Period, whole: Totals) -> list[_Cause]:
    """Rank the causes by their share of the period's cost and time. Fixed ones come last."""
    causes = []
    for ever in _by_cause(known):
        in_period = _within(ever, period)
        if in_period:
            causes.append(_judged(in_period, ever, known.timelines, period))

    def weight(cause: _Cause) -> tuple[bool, float, int]:
        share = 0.0
        if whole.cost_usd:
            share += sum(one.cost_usd or 0 for one in cause.in_period) / whole.cost_usd
        if whole.latency_ms:
            times = (one.ms or 0 for one in cause.in_period)
            share += sum(ms for ms in times if ms >= _MIN_MS) / whole.latency_ms
        return cause.standing.state != "fixed", share, len(cause.in_period)

    return sorted(causes, key=weight, reverse=True)


def _judged(
    in_period: list[Occurrence], ever: list[Occurrence], timelines: Timelines, period: Period
) -> _Cause:
    """Work out a problem's state. It is fixed only if it is fixed in each agent that had it."""
    since = period.since or ""
    is_new = ever[0].ts >= max(since, evidence.days_before(period.until, _DAYS_AS_NEW))
    affected = {one.chat_id for one in ever}
    agent_requests = {one.chat_id for one in in_period}
    standings = []
    agents = Counter(timelines.key_of(one.chat_id, one.agent) for one in in_period)
    for agent, _ in agents.most_common():
        runs = timelines.of(agent)
        agent_requests.update(run.chat_id for run in runs if run.ts >= since)
        telling = _able_to_show(ever[0], runs, affected)
        standing = states.standing(telling, affected, is_new=is_new, since=since)
        if telling and telling[-1] is not runs[-1]:
            detail = f"{standing.detail}, counting only requests that could show it"
            standing = standing._replace(detail=detail)
        standings.append(standing)
    latest = in_period[-1]
    its_runs = timelines.of(timelines.key_of(latest.chat_id, latest.agent))
    if not any(run.chat_id == latest.chat_id for run in reversed(its_runs)):  # it is still running
        standings.insert(0, states.standing([], affected, is_new=is_new, since=since))
    worst = min(standings, key=lambda standing: _STATES.index(standing.state))
    return _Cause(in_period, ever, worst, len(agent_requests))


def _able_to_show(problem: Occurrence, runs: list[AgentRun], affected: set[int]) -> list[AgentRun]:
    """Return the runs in which a problem would have shown, if it was still there."""
    if problem.kind == rises.KIND:  # a request of unknown cost may be as dear
        return [run for run in runs if run.cost_usd]
    if problem.kind != "tool_errors":
        return runs
    # A new version may do without the tool. In an old one, it has only not been needed.
    failing_versions = {run.version for run in runs if run.chat_id in affected}
    return [
        run
        for run in runs
        if run.chat_id in affected
        or run.version not in failing_versions
        or problem.cause in map(cause_of_errors, run.used_tools.splitlines())
    ]


def _within(occurrences: list[Occurrence], period: Period | buckets.Bucket) -> list[Occurrence]:
    start = bisect.bisect_left(occurrences, period.since or "", key=lambda one: one.ts)
    if not period.until:
        return occurrences[start:]
    end = bisect.bisect_left(occurrences, period.until, key=lambda one: one.ts)
    return occurrences[start:end]


def _count_requests(occurrences: list[Occurrence]) -> int:
    return len({one.chat_id for one in occurrences})


def _problem(
    store: Snapshot, cause: _Cause, before: Period | None, steps: list[buckets.Bucket]
) -> Problem:
    now = cause.in_period
    first = cause.ever[0]
    agents = Counter(one.agent for one in now if one.agent)
    problem = Problem(
        key=_key_of(cause.ever),
        kind=first.kind,
        title=title_of(first.cause),
        advice=_ADVICE[first.kind],
        state=cause.standing.state,
        state_detail=cause.standing.detail,
        version_change=_version_change(store, cause.standing),
        requests=_count_requests(now),
        agent_requests=cause.agent_requests,
        sessions=len({one.session for one in now}),
        helpers=[name for name, _ in agents.most_common(_MAX_AGENTS)],
        cost_usd=known_sum(one.cost_usd for one in now),
        unpriced_requests=0,
        ms=known_sum(one.ms for one in now),
        requests_before=None,
        trend=[
            TrendPoint(step.key, step.since, step.until, _count_requests(_within(now, step)))
            for step in steps
        ],
        first_seen=FirstSeen(first.chat_id, first.ts, first.model, first.prompt_version),
        ts=now[-1].ts,
        examples=_examples(store, now),
    )
    if problem.cost_usd is not None:
        problem.unpriced_requests = _count_requests([one for one in now if one.unpriced_calls])
    if before:
        problem.requests_before = _count_requests(_within(cause.ever, before))
    return problem


def _version_change(store: Snapshot, standing: states.Standing) -> VersionChange | None:
    if standing.change is None:
        return None
    old, new = standing.change
    return change_between(store, (old.version, new.version), (old.own_chat_id, new.own_chat_id))


def _examples(store: Snapshot, occurrences: list[Occurrence]) -> list[Example]:
    """Return the costliest requests, and the latest."""
    by_cost = sorted(occurrences, key=lambda one: (one.cost_usd or 0, one.ms or 0, one.ts))
    *costliest, spare = by_cost[::-1][:_MAX_EXAMPLES]
    candidates = [*costliest, occurrences[-1], spare]
    ids = list(dict.fromkeys(one.chat_id for one in candidates))[:_MAX_EXAMPLES]
    examples = []
    for chat in loading.read_chats(store, ids):
        own = [one for one in occurrences if one.chat_id == chat.id]
        example = Example(
            chat_id=own[0].chat_id,
            step=own[0].step,
            ts=chat.ts,
            session_id=chat.session_id,
            trace_id=chat.trace_id,
            user_message=excerpt(chat.user_message, 120),
            cost_usd=known_sum(one.cost_usd for one in own),
            ms=known_sum(one.ms for one in own),
            unpriced_calls=own[0].unpriced_calls,
        )
        examples.append(example)
    return examples
