"""Running scenarios, and waiting for what they recorded."""

import asyncio
import contextlib
import itertools
import os
import time
from collections.abc import Callable, Sequence

from otel_agent.analysis.reports import comparison
from otel_agent.analysis.session import figures
from otel_agent.analysis.session.tree import Session
from otel_agent.base.redaction import Redactor
from otel_agent.evals.dataset import Scenario
from otel_agent.evals.expectations import Judge
from otel_agent.evals.targets import Target, TargetReply
from otel_agent.settings import Settings, without_password
from otel_agent.store import scenario_runs as runs
from otel_agent.store.db.database import open_database
from otel_agent.store.db.rows import timestamp
from otel_agent.store.db.snapshots import snapshot_or_empty
from otel_agent.store.read import sessions
from otel_agent.store.scenario_runs import Result
from otel_agent.tracing import propagation

_POLL_SECONDS = 0.1
_COMMIT_SECONDS = 1.0  # within which another process's spans are in the store


Progress = Callable[[int, int, str, str], None]  # attempts done and planned; the last one's verdict and scenario


class Runner:
    def __init__(self, target: Target, dataset_id: str, chosen: Settings, timeout: float, progress: Progress) -> None:
        self._progress = progress
        self._target, self._dataset_id, self._timeout = target, dataset_id, timeout
        self._path, self._quotes = chosen.db or "", chosen.content
        self._redactor = Redactor(chosen.redact).learn_environment()
        self._has_recorded = False
        self._hopeless: str | None = None  # why the remaining scenarios would only wait in vain

    def run(
        self, scenarios: Sequence[Scenario], repeat: int, concurrency: int, min_pass_rate: float, baseline: str | None
    ) -> comparison.Comparison:
        """Store the run as it goes, and compare it with the `baseline`: a run's number, or "last"."""
        name, planned, done = self._dataset_id, len(scenarios) * repeat, itertools.count(1)
        with snapshot_or_empty(self._path) as store:
            is_first = baseline == "last" and not runs.latest(store, 1, dataset_id=name)
            earlier = comparison.find(store, baseline, name) if baseline and not is_first else None
        with open_database(self._path) as database:
            run_id = database.write(lambda store: runs.begin(store, name, self._target.name, min_pass_rate, planned))

            def tell(result: Result) -> None:
                database.write(lambda store: runs.add(store, run_id, result))
                self._progress(next(done), planned, result.verdict, result.scenario_id)

            asyncio.run(self._attempt_all(scenarios, repeat, concurrency, tell))
        with snapshot_or_empty(self._path) as store:
            return comparison.compare(store, comparison.find(store, str(run_id)), earlier)

    async def _attempt_all(
        self, scenarios: Sequence[Scenario], repeat: int, concurrency: int, tell: Callable[[Result], None]
    ) -> None:
        places = asyncio.Semaphore(concurrency)

        async def one(scenario: Scenario, attempt: int) -> None:
            result = Result(scenario.id, scenario.name, attempt, os.urandom(16).hex())
            await self._attempt(scenario, result, places)
            result.problems, result.warnings = self._redactor.value([result.problems, result.warnings])
            tell(result)

        try:
            await asyncio.gather(*(one(scenario, n) for scenario in scenarios for n in range(1, repeat + 1)))
        finally:
            await self._target.close()

    async def _attempt(self, scenario: Scenario, result: Result, places: asyncio.Semaphore) -> None:
        async with places:
            if self._hopeless:
                result.problems = [f"not run, since {self._hopeless}"]
                return
            reply = await self._ask(scenario, result.trace_id)
        if not self._target.records_here and not reply.unreachable:
            await asyncio.sleep(_COMMIT_SECONDS)  # the request may have made more chats than the first
        await asyncio.to_thread(self._judge, scenario, reply, result)

    async def _ask(self, scenario: Scenario, trace_id: str) -> TargetReply:
        headers = propagation.scenario_headers(trace_id, os.urandom(8).hex(), self._dataset_id, scenario.id)
        started, reply, statuses = timestamp(time.time_ns()), None, list[str]()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._timeout):
                reply = await self._target.ask(scenario.input, headers, self._timeout)
                while not reply.failure:
                    statuses = await asyncio.to_thread(self._statuses, trace_id)
                    self._has_recorded |= bool(statuses)
                    if statuses and "running" not in statuses:
                        return reply
                    if not statuses and self._target.records_here:
                        return TargetReply(failure="it returned, but made no chat and called no model that we capture")
                    await asyncio.sleep(_POLL_SECONDS)
        waited = f"{self._timeout:g} s"
        if reply is None or statuses:
            what = "its chat had not finished" if statuses else "it had not answered"
            return TargetReply(failure=f"{what} after {waited}")
        reply.failure = reply.failure or self._why_unrecorded(started, waited)
        return reply

    def _statuses(self, trace_id: str) -> list[str]:
        with snapshot_or_empty(self._path) as store:
            return sessions.statuses(store, trace_id)

    def _why_unrecorded(self, started: str, waited: str) -> str:
        with snapshot_or_empty(self._path) as store:
            others = sessions.names(store, 1, started)
        if self._has_recorded:
            return f"the application answered, but recorded no chat for this scenario within {waited}"
        where = without_password(self._path)
        self._hopeless = (
            "the application records chats, but not in the request's trace; "
            "use continue_trace(request.headers), or OpenTelemetry's instrumentation for its framework"
            if others
            else f"the application is up, but not recording: no chat reached {where} within {waited}; "
            "start it with OTEL_AGENT_ENABLED=1 and the same store"
        )
        return self._hopeless

    def _judge(self, scenario: Scenario, reply: TargetReply, result: Result) -> None:
        with snapshot_or_empty(self._path) as store:
            session = Session(store, "", sessions.read_trace(store, result.trace_id))
            result.problems = [reply.failure] if reply.failure else []
            if not session.chats:
                return
            answers = [chat.record.assistant_message for chat in session.requests if chat.record.assistant_message]
            answer = answers[-1] if reply.answer is None and answers else reply.answer
            judge = Judge(session, answer, reply.ms, quotes=self._quotes)
            stopped = [chat for chat in session.chats if chat.record.status == "limited"]
            items, last = figures.billed(session.chats), (stopped or session.requests)[-1].record
            bill = figures.bill_as_recorded(items)
            result.cost_usd, result.unpriced_calls = bill.cost_usd, bill.unpriced_calls
            result.total_tokens, result.latency_ms = figures.tokens(items).total, judge.latency_ms
            result.tool_calls = sum(chat.tool_count for chat in session.chats)
            if reply.failure:
                return
            if last.status not in ("ok", "unknown"):
                result.problems = [f"its chat {'is' if last.status == 'running' else 'ended as'} {last.status}"]
                result.problems[0] += f": {last.error}" if last.error else ""
            unplayed = (call.error for call in session.calls if (call.error or "").startswith("ReplayError"))
            result.problems += [] if result.problems else [str(error) for error in unplayed][:1]
            result.problems += judge.problems(scenario.expectations)
            result.warnings = judge.problems(scenario.soft)
            result.verdict = "failed" if result.problems else "passed"
