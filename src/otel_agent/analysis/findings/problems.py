"""The problems that recur across sessions, ranked by the money and the time that they waste."""

import bisect
import math
import time
from collections import Counter
from datetime import UTC, datetime

from msgspec import Struct

from otel_agent.analysis.findings import CHECKS, occurrences
from otel_agent.analysis.session.figures import grouped, known_sum
from otel_agent.analysis.usage import buckets
from otel_agent.analysis.words import excerpt
from otel_agent.store.db.snapshots import Snapshot
from otel_agent.store.read import sessions
from otel_agent.store.read.checked_chats import Occurrence
from otel_agent.store.read.filters import Period
from otel_agent.store.read.records import NO_SESSION

_ADVICE = {check.kind: check.advice for check in CHECKS}
_ADVICE[occurrences.FAILED] = "Read the error in an example, and handle it where it is raised."
# Conditions that the chat with the problem must meet itself, and not just another one of its request
_OF_ITS_OWN_CHAT = {"agent": "helper", "helper": "helper", "model": "model"}
_EXAMPLES, _MAX_HELPERS = 3, 5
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
    requests_before: (
        int | None
    )  # in as long a period just before; None if there is none, or it is not checked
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


def problems(
    store: Snapshot,
    path: str,
    period: Period,
    part: slice,
    seconds: float | None = None,
    progress: occurrences.Progress | None = None,
) -> Problems:
    """With `seconds`, it checks new chats only for about that long, and the next look goes on from there."""
    deadline, before = time.monotonic() + (seconds or math.inf), period.before(datetime.now(UTC))
    with occurrences.opened(store, path) as cache:
        waiting = [chat for chat in cache.waiting() if not period.until or chat.ts < period.until]
        own = [chat for chat in waiting if chat.ts >= (period.since or "")]
        left = occurrences.check(store, cache, own, deadline, progress)
        older = waiting[len(own) :]
        if older and time.monotonic() < deadline and (seconds or len(older) <= _MAX_OLDER_CHATS):
            older = occurrences.check(store, cache, older, deadline, progress)
        if period.where:
            found = cache.found_in(
                dict(sessions.matching_requests(store, Period(where=period.where)))
            )
            for condition in (one for one in period.where if one.name in _OF_ITS_OWN_CHAT):
                found = [
                    one
                    for one in found
                    if (getattr(one, _OF_ITS_OWN_CHAT[condition.name]) or "") == condition.value
                ]
        else:
            found = cache.found_since((before or period).since or "")
    before = None if before and older and older[0].ts >= (before.since or "") else before
    whole_usd, whole_ms = sessions.cost_and_time(store, period)

    def weight(now: list[Occurrence]) -> tuple[float, int]:
        """Its share of the period's cost, plus its share of the time."""
        usd, ms = (
            sum(one.cost_usd or 0 for one in now),
            sum(_time_worth_counting(one) for one in now),
        )
        return (usd / whole_usd if whole_usd else 0) + (ms / whole_ms if whole_ms else 0), len(now)

    ever = grouped(found, lambda one: (one.kind, one.cause)).values()
    current = [(now, some) for some in ever if (now := _within(some, period))]
    current.sort(key=lambda pair: weight(pair[0]), reverse=True)
    times = [one.ts for now, _ in current for one in (now[0], now[-1])]
    steps = buckets.covering(period, min(times), max(times))[1] if times else []
    shown = [_problem(store, now, some, before, steps) for now, some in current[part]]
    return Problems(period.since, period.until, shown, len(current), len(left), len(older))


def _time_worth_counting(one: Occurrence) -> int:
    return one.ms if one.ms and one.ms >= _MIN_MS else 0


def _within(some: list[Occurrence], period: Period | buckets.Bucket) -> list[Occurrence]:
    start, end = (
        bisect.bisect_left(some, at, key=lambda one: one.ts)
        for at in (period.since or "", period.until or "~")
    )
    return some[start:end]


def _requests(some: list[Occurrence]) -> int:
    return len({one.chat_id for one in some})


def _problem(
    store: Snapshot,
    now: list[Occurrence],
    ever: list[Occurrence],
    before: Period | None,
    steps: list[buckets.Bucket],
) -> Problem:
    first, cost = ever[0], known_sum(one.cost_usd for one in now)
    helpers = Counter(one.helper for one in now if one.helper).most_common(_MAX_HELPERS)
    return Problem(
        *(first.kind, first.cause.partition("\n")[0], _ADVICE[first.kind]),
        *(_requests(now), len({one.session for one in now}), [name for name, _ in helpers]),
        cost_usd=cost,
        unpriced_requests=0
        if cost is None
        else _requests([one for one in now if one.unpriced_calls]),
        ms=known_sum(one.ms for one in now),
        requests_before=_requests(_within(ever, before)) if before else None,
        trend=[
            TrendPoint(step.key, step.since, step.until, _requests(_within(now, step)))
            for step in steps
        ],
        first_seen=FirstSeen(first.chat_id, first.ts, first.model, first.prompt_version),
        ts=now[-1].ts,
        examples=_examples(store, now),
    )


def _examples(store: Snapshot, now: list[Occurrence]) -> list[Example]:
    """The costliest requests, and the latest."""
    worst = sorted(now, key=lambda one: (one.cost_usd or 0, one.ms or 0, one.ts), reverse=True)[
        :_EXAMPLES
    ]
    ids = list(dict.fromkeys(one.chat_id for one in (*worst[:-1], now[-1], *worst[-1:])))[
        :_EXAMPLES
    ]
    examples = []
    for chat in sessions.read_chats(store, ids):
        own = [one for one in now if one.chat_id == chat.id]
        place = (own[0].chat_id, own[0].step, chat.ts, chat.session_id or NO_SESSION, chat.trace_id)
        wasted = (known_sum(one.cost_usd for one in own), known_sum(one.ms for one in own))
        examples.append(
            Example(*place, excerpt(chat.user_message, 120), *wasted, own[0].unpriced_calls)
        )
    return examples
