"""The problems that recur across sessions, ranked by the money and the time that they waste."""

import bisect
import math
import time
from collections import Counter
from datetime import UTC, datetime
from typing import NamedTuple

from msgspec import Struct

from otel_agent.analysis.cache_files import Progress
from otel_agent.analysis.findings import CHECKS, cache
from otel_agent.analysis.findings.cache import FindingCache
from otel_agent.analysis.findings.occurrences import FAILED, Occurrence, title_of
from otel_agent.analysis.session.figures import grouped, known_sum
from otel_agent.analysis.usage import buckets
from otel_agent.analysis.words import excerpt
from otel_agent.store.db.snapshots import Snapshot
from otel_agent.store.read import loading, lookup, totals
from otel_agent.store.read.chat_states import ChatState
from otel_agent.store.read.periods import Period

_ADVICE = {check.kind: check.advice for check in CHECKS}
_ADVICE[FAILED] = "Read the error in an example, and handle it where it is raised."

# The chat with the problem must meet these conditions itself, and not another chat of its request.
# Each comes with its field in an occurrence.
_OWN_CONDITIONS = {"agent": "agent", "helper": "agent", "model": "model"}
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
    kind: str
    title: str
    advice: str
    requests: int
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
    unchecked_chats: int  # in the period, so the figures are still too low
    unchecked_older_chats: int  # so a problem may have begun earlier


class _Unchecked(NamedTuple):
    in_period: list[ChatState]
    older: list[ChatState]  # the latest first


class _Cause(NamedTuple):
    """The occurrences of one problem, the oldest first."""

    in_period: list[Occurrence]
    ever: list[Occurrence]


def problems(
    store: Snapshot,
    path: str,
    period: Period,
    part: slice,
    seconds: float | None = None,
    progress: Progress | None = None,
) -> Problems:
    """Return a part of the period's problems, the worst first.

    With `seconds`, it checks new chats only for about that long, and the next look goes on.
    """
    before = period.before(datetime.now(UTC))
    with cache.opened(store, path) as findings:
        unchecked = _check(findings, period, seconds, progress)
        if period.where:
            found = _matching_occurrences(store, findings, period)
        else:
            found = findings.file.occurrences_since((before or period).since or "")
    if before and unchecked.older and unchecked.older[0].ts >= (before.since or ""):
        before = None

    causes = _ranked_causes(store, found, period)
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
        unchecked_chats=len(unchecked.in_period),
        unchecked_older_chats=len(unchecked.older),
    )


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


def _matching_occurrences(
    store: Snapshot, findings: FindingCache, period: Period
) -> list[Occurrence]:
    """Return the occurrences of all time that meet the period's conditions."""
    requests = lookup.matching_requests(store, Period(where=period.where))
    found = findings.file.occurrences_in(requests)
    for condition in period.where:
        if condition.name in _OWN_CONDITIONS:
            field = _OWN_CONDITIONS[condition.name]
            found = [one for one in found if (getattr(one, field) or "") == condition.value]
    return found


def _ranked_causes(store: Snapshot, found: list[Occurrence], period: Period) -> list[_Cause]:
    """Rank the causes by their share of the period's cost, plus their share of its time."""
    causes = []
    for ever in grouped(found, lambda one: (one.kind, one.cause)).values():
        in_period = _within(ever, period)
        if in_period:
            causes.append(_Cause(in_period, ever))
    whole = totals.of_chats(store, period.chats(store))

    def weight(cause: _Cause) -> tuple[float, int]:
        share = 0.0
        if whole.cost_usd:
            share += sum(one.cost_usd or 0 for one in cause.in_period) / whole.cost_usd
        if whole.latency_ms:
            times = (one.ms or 0 for one in cause.in_period)
            share += sum(ms for ms in times if ms >= _MIN_MS) / whole.latency_ms
        return share, len(cause.in_period)

    return sorted(causes, key=weight, reverse=True)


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
        kind=first.kind,
        title=title_of(first.cause),
        advice=_ADVICE[first.kind],
        requests=_count_requests(now),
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
