"""Having the judge score recorded chats."""

import functools
import random
from collections.abc import Callable

from msgspec import Struct

from otel_agent.analysis.selection import Period
from otel_agent.analysis.session.figures import known_sum
from otel_agent.analysis.session.tree import ChatNode, Session
from otel_agent.analysis.words import dollars
from otel_agent.evals.judge import Judge, Verdict
from otel_agent.store import scores
from otel_agent.store.db.database import open_database
from otel_agent.store.db.snapshots import Snapshot, snapshot
from otel_agent.store.read import loading, lookup
from otel_agent.store.read.filters import SCORE, Condition

DEFAULT_CAP_USD = 1.0
_MAX_ERRORS_IN_A_ROW = 5
_LOCAL = ("localhost", "127.0.0.1", "::1")


class Judged(Struct):
    name: str
    passed: int = 0
    failed: int = 0
    errors: int = 0
    already_scored: int = 0
    without_answer: int = 0  # running, failed, or recorded without text
    not_reached: int = 0  # outside the sample, or after it stopped
    cost_usd: float | None = None
    unpriced_calls: int = 0
    stopped: str | None = None  # why


Progress = Callable[
    [int, int, str, Verdict], None
]  # how many are done, and of how many; the trace and its verdict


def judge_recorded(
    path: str,
    judge: Judge,
    name: str,
    criterion: str,
    period: Period,
    sample: int | None,
    cap_usd: float | None,
    progress: Progress,
) -> Judged:
    """Each verdict is stored at once, so that a run which is stopped loses none."""
    done, costs, errors = Judged(name), list[float | None](), 0
    with snapshot(path) as store:
        matching = lookup.matching_requests(store, period.without_scenarios())
        traces = list(dict.fromkeys(trace for trace in matching.values() if trace))
        unscored = Period(period.since, period.until, where=(Condition(SCORE + name, ""),))
        waiting = set(traces).intersection(lookup.matching_requests(store, unscored).values())
        answered = lookup.with_an_answer(store, waiting)
    done.already_scored, done.without_answer = (
        len(traces) - len(waiting),
        len(waiting) - len(answered),
    )
    chosen = [trace for trace in reversed(traces) if trace in answered]
    chosen = random.sample(chosen, min(sample, len(chosen))) if sample else chosen
    with open_database(path) as database:
        for number, trace_id in enumerate(chosen, 1):
            if reason := _why_stop(judge, costs, cap_usd, errors):
                done.stopped = reason
                break
            if not (requests := _answered_requests(path, trace_id)):  # it was deleted meanwhile
                continue
            verdict = judge.verdict(
                criterion, requests, requests[-1].record.assistant_message or ""
            )
            if verdict.call:
                value = None if verdict.passed is None else float(verdict.passed)
                score = scores.Score(trace_id, name, value, None, verdict.reason, "judge")
                database.write(functools.partial(_store, score=score, call=verdict.call))
                costs.append(verdict.call.judge_cost_usd)
            errors = errors + 1 if verdict.passed is None else 0
            done.passed += verdict.passed is True
            done.failed += verdict.passed is False
            done.errors += verdict.passed is None
            progress(number, len(chosen), trace_id, verdict)
    done.not_reached = len(answered) - done.passed - done.failed - done.errors
    done.cost_usd, done.unpriced_calls = known_sum(costs) if costs else 0.0, costs.count(None)
    return done


def _store(store: Snapshot, score: scores.Score, call: scores.JudgeCall) -> None:
    if lookup.first_chat(
        store, score.trace_id
    ):  # or its user was forgotten meanwhile, whom the reason may quote
        scores.add(store, score, call)


def _answered_requests(path: str, trace_id: str) -> list[ChatNode]:
    with snapshot(path) as store:
        requests = Session(store, "", loading.read_trace(store, trace_id)).requests
    return [chat for chat in requests if chat.record.assistant_message]


def _why_stop(
    judge: Judge, costs: list[float | None], cap_usd: float | None, errors_in_a_row: int
) -> str | None:
    if errors_in_a_row >= _MAX_ERRORS_IN_A_ROW:
        return f"the judge gave no verdict {errors_in_a_row} times in a row"
    if None in costs and (cap_usd is not None or judge.host not in _LOCAL):
        return f"the cost of {judge.model} is unknown, so the cap cannot be kept; give its price in [prices]"
    known, cap = [cost or 0 for cost in costs], DEFAULT_CAP_USD if cap_usd is None else cap_usd
    if sum(known) + max(known, default=0) > cap or not cap:
        return f"another verdict could pass the cap of {dollars(cap)}; raise --max-cost-usd"
    return None
