"""Running scenarios, and waiting for what they recorded."""

import asyncio
import contextlib
import functools
import itertools
import os
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from msgspec import Struct

from otel_agent.analysis.session import figures
from otel_agent.analysis.session.tree import ChatNode, Session
from otel_agent.base.redaction import Redactor
from otel_agent.evals import comparison, conversations
from otel_agent.evals import scenario_runs as runs
from otel_agent.evals.dataset import Scenario, Turn
from otel_agent.evals.expectations import Checker, Examiners
from otel_agent.evals.judge import Verdict
from otel_agent.evals.scenario_runs import Result
from otel_agent.evals.targets import Target, TargetReply
from otel_agent.settings import Settings, without_password
from otel_agent.store import scores
from otel_agent.store.db.database import open_database
from otel_agent.store.db.rows import timestamp
from otel_agent.store.db.snapshots import snapshot_or_empty
from otel_agent.store.read import loading, lookup, sessions
from otel_agent.store.read.periods import Period
from otel_agent.tracing import propagation

_MAX_ANSWER_CHARACTERS = 20_000
_POLL_SECONDS = 0.1
_COMMIT_SECONDS = 1.0  # within which another process's spans are in the store


Progress = Callable[
    [int, int, str, str], None
]  # attempts done and planned; the last one's verdict and scenario


class _Played(Struct):
    """One turn."""

    reply: TargetReply
    chats: list[int]  # the row ids of those that it made


class Runner:
    def __init__(
        self,
        targets: Mapping[str, Target],
        examiners: Examiners,
        dataset_id: str,
        chosen: Settings,
        timeout: float,
        progress: Progress,
    ) -> None:
        """`targets` are by scenario."""
        self._progress, self._examiners = progress, examiners
        self._targets, self._dataset_id, self._timeout = targets, dataset_id, timeout
        self._path, self._quotes = chosen.db or "", chosen.content
        self._redactor = Redactor(chosen.redact).learn_environment()
        self._has_recorded = False
        self._hopeless: str | None = None  # why the remaining scenarios would only wait in vain

    def run(
        self,
        scenarios: Sequence[Scenario],
        repeat: int,
        concurrency: int,
        min_pass_rate: float,
        baseline: str | None,
        label: str | None,
    ) -> comparison.Comparison:
        """Store the run as it goes, and compare it with the `baseline`: a run's number or label, or "last"."""
        name, planned, done = self._dataset_id, len(scenarios) * repeat, itertools.count(1)
        with snapshot_or_empty(self._path) as store:
            is_first = baseline == "last" and not runs.latest(store, 1, dataset_id=name)
            earlier = comparison.find(store, baseline, name) if baseline and not is_first else None
        with open_database(self._path) as database:
            target = ", ".join(dict.fromkeys(one.name for one in self._targets.values()))
            run_id = database.write(
                lambda store: runs.begin(store, name, target, min_pass_rate, planned, label)
            )

            def tell(result: Result, verdicts: list[Verdict]) -> None:
                database.write(lambda store: runs.add(store, run_id, result))
                if judged := _as_one_score(result.trace_id, verdicts):
                    database.write(lambda store: scores.add(store, *judged))
                self._progress(next(done), planned, result.verdict, result.scenario_id)

            asyncio.run(self._attempt_all(scenarios, repeat, concurrency, tell))
        with snapshot_or_empty(self._path) as store:
            return comparison.compare(store, comparison.find(store, str(run_id)), earlier)

    async def _attempt_all(
        self,
        scenarios: Sequence[Scenario],
        repeat: int,
        concurrency: int,
        tell: Callable[[Result, list[Verdict]], None],
    ) -> None:
        places = asyncio.Semaphore(concurrency)

        async def one(scenario: Scenario, attempt: int) -> None:
            result = Result(scenario.id, scenario.name, attempt, os.urandom(16).hex())
            verdicts = await self._attempt(scenario, result, places)
            result.problems, result.warnings = self._redactor.value(
                [result.problems, result.warnings]
            )
            result.answer = (
                self._redactor.text(result.answer)[:_MAX_ANSWER_CHARACTERS]
                if result.answer and self._quotes
                else None
            )
            tell(result, verdicts)

        try:
            await asyncio.gather(
                *(one(scenario, n) for scenario in scenarios for n in range(1, repeat + 1))
            )
        finally:
            for target in {*self._targets.values()}:
                await target.close()

    async def _attempt(
        self, scenario: Scenario, result: Result, places: asyncio.Semaphore
    ) -> list[Verdict]:
        target, played = self._targets[scenario.id], list[_Played]()
        session = f"{scenario.id[:100]}-{result.trace_id[:8]}" if scenario.is_conversation else None
        history: list[dict[str, Any]] = []
        async with places:
            if self._hopeless:
                result.problems = [f"not run, since {self._hopeless}"]
                return []
            for turn in scenario.turns:
                given = (
                    conversations.filled(turn.input, session, history) if session else turn.input
                )
                headers = propagation.scenario_headers(
                    result.trace_id, os.urandom(8).hex(), self._dataset_id, scenario.id, session
                )
                before = {row_id for one in played for row_id in one.chats}
                played.append(
                    last := _Played(
                        await self._ask(target, given, headers, result.trace_id, before), []
                    )
                )
                if last.reply.failure or turn is scenario.turns[-1]:
                    break
                await asyncio.sleep(0 if target.records_here else _COMMIT_SECONDS)
                history += await asyncio.to_thread(
                    self._close_turn, result.trace_id, last, before, turn.input
                )
        if not target.records_here and not last.reply.unreachable:
            await asyncio.sleep(
                _COMMIT_SECONDS
            )  # the request may have made more chats than the first
        await asyncio.to_thread(self._close_turn, result.trace_id, last, before, turn.input)
        return await asyncio.to_thread(self._judge, scenario, played, result)

    def _close_turn(
        self, trace_id: str, turn: _Played, before: set[int], given: Any
    ) -> list[dict[str, Any]]:
        """Note its chats and its answer, and return it as two messages."""
        with snapshot_or_empty(self._path) as store:
            turn.chats = [
                row_id for row_id in lookup.statuses(store, trace_id) if row_id not in before
            ]
            requests = [
                chat
                for chat in loading.read_chats(store, turn.chats)
                if chat.parent_chat_id is None
            ]
        if turn.reply.answer is None:
            turn.reply.answer = next(
                (chat.assistant_message for chat in requests[::-1] if chat.assistant_message), None
            )
        return conversations.messages(given, turn.reply.answer)

    async def _ask(
        self, target: Target, given: Any, headers: dict[str, str], trace_id: str, before: set[int]
    ) -> TargetReply:
        started, reply, statuses = timestamp(time.time_ns()), None, list[str]()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._timeout):
                reply = await target.ask(given, headers, self._timeout)
                while not reply.failure:
                    statuses = await asyncio.to_thread(self._statuses, trace_id, before)
                    self._has_recorded |= bool(statuses)
                    if statuses and "running" not in statuses:
                        return reply
                    if not statuses and target.records_here:
                        return TargetReply(
                            failure="it returned, but made no chat and called no model that we capture"
                        )
                    await asyncio.sleep(_POLL_SECONDS)
        waited = f"{self._timeout:g} s"
        if reply is None or statuses:
            what = "its chat had not finished" if statuses else "it had not answered"
            return TargetReply(failure=f"{what} after {waited}")
        reply.failure = reply.failure or self._why_unrecorded(started, waited)
        return reply

    def _statuses(self, trace_id: str, before: set[int]) -> list[str]:
        with snapshot_or_empty(self._path) as store:
            return [
                status
                for row_id, status in lookup.statuses(store, trace_id).items()
                if row_id not in before
            ]

    def _why_unrecorded(self, started: str, waited: str) -> str:
        with snapshot_or_empty(self._path) as store:
            others = sessions.names(store, 1, Period(started))
        if self._has_recorded:
            return (
                f"the application answered, but recorded no chat for this scenario within {waited}"
            )
        where = without_password(self._path)
        self._hopeless = (
            "the application records chats, but not in the request's trace; "
            "use continue_trace(request.headers), or OpenTelemetry's instrumentation for its framework"
            if others
            else f"the application is up, but not recording: no chat reached {where} within {waited}; "
            "start it with OTEL_AGENT_ENABLED=1 and the same store"
        )
        return self._hopeless

    def _judge(self, scenario: Scenario, played: list[_Played], result: Result) -> list[Verdict]:
        reply = played[-1].reply
        places = [
            f"turn {number}: " * (len(scenario.turns) > 1) for number in range(1, len(played) + 1)
        ]
        result.problems, result.answer = (
            [places[-1] + reply.failure] if reply.failure else [],
            reply.answer,
        )
        with snapshot_or_empty(self._path) as store:
            session = Session(store, "", loading.read_trace(store, result.trace_id))
            if not session.chats:
                return []
            checker = functools.partial(Checker, examiners=self._examiners, quotes=self._quotes)
            whole = checker(session, reply.answer, sum(one.reply.ms for one in played), earlier=[])
            items = figures.billed(session.chats)
            bill = figures.bill_as_recorded(items)
            result.cost_usd, result.unpriced_calls = bill.cost_usd, bill.unpriced_calls
            result.total_tokens, result.latency_ms = (
                figures.Tokens.of(figures.add_up(items)).total,
                whole.latency_ms,
            )
            result.tool_calls = sum(chat.tool_count for chat in session.chats)
            if reply.failure:
                return []
            parts: list[tuple[str, Checker, Turn | Scenario]] = []
            earlier: list[ChatNode] = []
            for place, turn, one in zip(places, scenario.turns, played, strict=True):
                own = (
                    Session(store, "", loading.read_with_steps(store, one.chats))
                    if played[1:]
                    else session
                )
                result.problems += [place + problem for problem in _bad_ending(own)]
                parts.append(
                    (place, checker(own, one.reply.answer, one.reply.ms, earlier=earlier), turn)
                )
                earlier = earlier + own.requests
            parts.append(("", whole, scenario))
            for place, one_checker, part in parts:
                result.problems += [
                    place + problem for problem in one_checker.problems(part.expectations)
                ]
            is_undecided = len(result.problems) == sum(part[1].undecided for part in parts)
            for place, one_checker, part in parts:
                result.warnings += [place + problem for problem in one_checker.problems(part.soft)]
            result.verdict = (
                "passed" if not result.problems else "error" if is_undecided else "failed"
            )
            return [verdict for part in parts for verdict in part[1].verdicts]


def _bad_ending(session: Session) -> list[str]:
    stopped = [chat for chat in session.chats if chat.record.status == "limited"]
    if (last := (stopped or session.requests)[-1].record).status not in ("ok", "unknown"):
        return [
            f"its chat {'is' if last.status == 'running' else 'ended as'} {last.status}"
            + f": {last.error}" * bool(last.error)
        ]
    return [
        call.error for call in session.calls if call.error and call.error.startswith("ReplayError")
    ][:1]


def _as_one_score(
    trace_id: str, verdicts: list[Verdict]
) -> tuple[scores.Score, scores.JudgeCall] | None:
    """The share of a scenario's criteria that were met. There is none if a verdict is missing."""
    if not (calls := [verdict.call for verdict in verdicts if verdict.call]):
        return None
    passes, costs = (
        [verdict.passed for verdict in verdicts],
        [call.judge_cost_usd for call in calls],
    )
    share = None if None in passes else passes.count(True) / len(passes)
    tokens, cost = (
        figures.known_sum(call.judge_tokens for call in calls),
        None if None in costs else figures.known_sum(costs),
    )
    score = scores.Score(
        trace_id, "judge", share, None, "\n".join(verdict.reason for verdict in verdicts), "judge"
    )
    return score, scores.JudgeCall(
        calls[0].judge_model, tokens, cost, "unreadable" if share is None else None
    )
