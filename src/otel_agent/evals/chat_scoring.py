"""Having the judge score recorded chats."""

import functools
import random
from collections.abc import Callable

from msgspec import Struct

from otel_agent.analysis.session.tree import ChatNode, Session
from otel_agent.analysis.words import dollars
from otel_agent.evals.judge import Judge, Verdict
from otel_agent.store import scores
from otel_agent.store.db.database import open_database
from otel_agent.store.db.snapshots import Snapshot, snapshot
from otel_agent.store.read import loading, lookup
from otel_agent.store.read.filters import SCORE, Condition
from otel_agent.store.read.periods import Period
from otel_agent.store.read.totals import Totals

_DEFAULT_CAP_USD = 1.0
_MAX_ERRORS_IN_A_ROW = 5
_REFUSED = "refused"  # the error on the row of a chat that the judge would not take
_LOCAL_HOSTS = ("localhost", "127.0.0.1", "::1")

# Takes how many traces are done, how many are planned, and the latest one's id and verdict.
Progress = Callable[[int, int, str, Verdict], None]


class ScoringSummary(Struct):
    """What came of scoring some requests."""

    name: str  # of the score
    passed: int = 0
    failed: int = 0
    errors: int = 0
    already_scored: int = 0
    without_answer: int = 0  # running, failed, or recorded without text
    not_reached: int = 0  # outside the sample, or left when the scoring stopped
    cost_usd: float | None = None
    unpriced_calls: int = 0
    stopped: str | None = None  # why the scoring stopped early

    @property
    def judged(self) -> int:
        """The number of requests that the judge was asked about."""
        return self.passed + self.failed + self.errors

    def count(self, verdict: Verdict) -> None:
        if verdict.passed is None:
            self.errors += 1
        elif verdict.passed:
            self.passed += 1
        else:
            self.failed += 1


class _Candidates(Struct):
    """The traces of a period, sorted by whether the judge can score them."""

    trace_ids: list[str]  # of those that it can: the latest first, but earlier failures last
    already_scored: int
    without_answer: int


class _JudgeBudget:
    """Tracks the judge's costs and errors, to stop before it spends too much or fails for ever."""

    def __init__(self, judge: Judge, cap_usd: float | None) -> None:
        self._model = judge.model
        self._cap_usd = _DEFAULT_CAP_USD if cap_usd is None else cap_usd
        # A local model is taken to be free, unless the user has set a cap.
        self._needs_a_price = cap_usd is not None or judge.host not in _LOCAL_HOSTS
        self._known_costs: list[float] = []
        self._unpriced_calls = 0
        self._errors_in_a_row = 0

    def add(self, verdict: Verdict) -> None:
        """Count a verdict's cost, and whether it was an error."""
        if verdict.passed is not None:
            self._errors_in_a_row = 0
        elif not verdict.is_too_long:
            self._errors_in_a_row += 1
        if verdict.call is None:
            return
        if verdict.call.judge_cost_usd is None:
            self._unpriced_calls += 1
        else:
            self._known_costs.append(verdict.call.judge_cost_usd)

    def totals(self) -> Totals:
        """Return what the judge has cost so far."""
        totals = Totals(unpriced_calls=self._unpriced_calls)
        if self._known_costs:
            totals.known_cost_usd = sum(self._known_costs)
        return totals

    def reason_to_stop(self) -> str | None:
        """Say why the judge must not be asked again, or return None if it may be."""
        if self._errors_in_a_row >= _MAX_ERRORS_IN_A_ROW:
            return f"the judge gave no verdict {self._errors_in_a_row} times in a row"
        if self._unpriced_calls and self._needs_a_price:
            return (
                f"the cost of {self._model} is unknown, so the cap cannot be kept; "
                "give its price in [prices]"
            )
        # The next verdict may cost as much as the most expensive one so far.
        cost_after_next = sum(self._known_costs) + max(self._known_costs, default=0)
        if cost_after_next > self._cap_usd or not self._cap_usd:
            cap = dollars(self._cap_usd)
            return f"another verdict could pass the cap of {cap}; raise --max-cost-usd"
        return None


def score_chats(
    path: str,
    judge: Judge,
    *,
    name: str,
    criterion: str,
    period: Period,
    sample: int | None,
    cap_usd: float | None,
    progress: Progress,
) -> ScoringSummary:
    """Give the score `name` to each answered request of a period that lacks it.

    Each verdict is stored at once, so that a run which is stopped loses none.
    """
    candidates = _find_candidates(path, period, name)
    trace_ids = candidates.trace_ids
    if sample:
        trace_ids = random.sample(trace_ids, min(sample, len(trace_ids)))
    summary = ScoringSummary(
        name, already_scored=candidates.already_scored, without_answer=candidates.without_answer
    )
    budget = _JudgeBudget(judge, cap_usd)

    with open_database(path) as database:
        for number, trace_id in enumerate(trace_ids, 1):
            summary.stopped = budget.reason_to_stop()
            if summary.stopped:
                break
            requests = _answered_requests(path, trace_id)
            if not requests:  # the trace was deleted meanwhile
                continue
            answer = requests[-1].record.assistant_message or ""
            verdict = judge.verdict(criterion, requests, answer)
            if verdict.call or verdict.is_refused:
                score = _as_score(verdict, trace_id, name)
                call = verdict.call or scores.JudgeCall(judge.model, 0, 0.0, error=_REFUSED)
                database.write(functools.partial(_store_score, score=score, call=call))
            budget.add(verdict)
            summary.count(verdict)
            progress(number, len(trace_ids), trace_id, verdict)

    totals = budget.totals()
    summary.cost_usd = totals.cost_usd
    summary.unpriced_calls = totals.unpriced_calls
    summary.not_reached = len(candidates.trace_ids) - summary.judged
    return summary


def _find_candidates(path: str, period: Period, score_name: str) -> _Candidates:
    """Find the traces of a period that have an answer and lack the score. Scenarios are skipped."""
    lacks_score = Period(period.since, period.until, where=(Condition(SCORE + score_name, ""),))
    with snapshot(path) as store:
        matching = lookup.matching_requests(store, period.without_tests())
        trace_ids = list(dict.fromkeys(trace_id for trace_id in matching.values() if trace_id))
        all_unscored = lookup.matching_requests(store, lacks_score).values()
        unscored = set(trace_ids).intersection(all_unscored)
        answered = lookup.with_an_answer(store, unscored)
        failed_before = scores.traces_without_a_verdict(store, score_name)
    latest_first = [trace_id for trace_id in reversed(trace_ids) if trace_id in answered]
    return _Candidates(
        # Chats that always fail must not stop each run before it reaches the others.
        trace_ids=sorted(latest_first, key=lambda trace_id: trace_id in failed_before),
        already_scored=len(trace_ids) - len(unscored),
        without_answer=len(unscored) - len(answered),
    )


def _answered_requests(path: str, trace_id: str) -> list[ChatNode]:
    with snapshot(path) as store:
        requests = Session(store, "", loading.read_trace(store, trace_id)).requests
    return [chat for chat in requests if chat.record.assistant_message]


def _as_score(verdict: Verdict, trace_id: str, name: str) -> scores.Score:
    """Return a verdict as a score of 1 or 0. Without a verdict, the score has no value."""
    score = scores.Score(trace_id, name, comment=verdict.reason, source="judge")
    if verdict.passed is not None:
        score.value = float(verdict.passed)
    return score


def _store_score(store: Snapshot, score: scores.Score, call: scores.JudgeCall) -> None:
    """Store a score, unless its trace is gone: the reason may quote a user who was forgotten."""
    if lookup.first_chat(store, score.trace_id):
        scores.add(store, score, call)
