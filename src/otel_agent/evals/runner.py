"""Running scenarios, several at once, and storing the result of each attempt as it ends."""

import asyncio
import functools
import itertools
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import msgspec
from msgspec import Struct

from otel_agent.analysis.session.figures import known_sum
from otel_agent.analysis.words import shortened
from otel_agent.base.redaction import Redactor
from otel_agent.evals import baseline_file, comparison, gate, scenario_runs
from otel_agent.evals.dataset import Scenario
from otel_agent.evals.errors import SetupError
from otel_agent.evals.expectations import Evaluators
from otel_agent.evals.grading import Grader
from otel_agent.evals.judge import UNREADABLE, Verdict
from otel_agent.evals.scenario_runs import Result
from otel_agent.evals.targets import Target
from otel_agent.evals.turns import TurnPlayer
from otel_agent.settings import Settings
from otel_agent.store import scores
from otel_agent.store.db.database import open_database
from otel_agent.store.db.snapshots import snapshot_or_empty

_MAX_STORED_ANSWER_CHARACTERS = 200_000

# Takes how many attempts are done, how many are planned, and the result of the latest.
Progress = Callable[[int, int, Result], None]
_Attempt = asyncio.Task[None]
_OnResult = Callable[[Result, list[Verdict]], None]


class RunSetup(Struct):
    """What the scenarios are run against, and what checks them."""

    targets: Mapping[str, Target]  # by the id of the scenario
    evaluators: Evaluators
    settings: Settings


class RunOptions(Struct):
    """How to run the scenarios. The fields are the flags of `evals`."""

    repeat: int
    concurrency: int
    timeout_seconds: float
    min_pass_rate: float
    baseline: str | None  # a file, a run's number or label, or "last"
    max_increases: list[gate.Limit]
    label: str | None


class Runner:
    """Makes one run of a dataset's scenarios."""

    def __init__(
        self, dataset_id: str, setup: RunSetup, options: RunOptions, progress: Progress
    ) -> None:
        self._dataset_id = dataset_id
        self._targets = setup.targets
        self._options = options
        self._progress = progress
        self._path = setup.settings.db or ""
        self._keeps_content = setup.settings.content
        self._redactor = Redactor(setup.settings.redact).learn_environment()
        self._player = TurnPlayer(self._path, dataset_id, options.timeout_seconds)
        self._grader = Grader(self._path, setup.evaluators, may_quote=self._keeps_content)

    def run(self, scenarios: Sequence[Scenario]) -> comparison.Comparison:
        """Run the scenarios, store the results as they come, and compare them with the baseline.

        Raises SetupError or NotFound before it runs any, if the baseline cannot be used.
        """
        baseline = self._find_baseline(scenarios)
        if self._options.max_increases and baseline is None:
            raise SetupError("--max-increase has no --baseline to compare with.")
        run_id = self._run_and_store(scenarios)
        with snapshot_or_empty(self._path) as store:
            run = comparison.compare(store, comparison.find_run(store, str(run_id)), baseline)
        run.gate = gate.check(run.scenarios, self._options.max_increases)
        run.passed = run.passed and all(check.passed for check in run.gate)
        if run.gate:
            gate_json = msgspec.json.encode(run.gate).decode()
            with open_database(self._path) as database:
                database.write(lambda store: scenario_runs.set_gate(store, run_id, gate_json))
        return run

    def _find_baseline(self, scenarios: Sequence[Scenario]) -> comparison.Baseline | None:
        """Find what to compare with. For a dataset's first run, "last" means nothing."""
        name = self._options.baseline
        if not name:
            return None
        if baseline_file.is_file(name):
            return baseline_file.read(Path(name), self._dataset_id)
        with snapshot_or_empty(self._path) as store:
            if name.lower() == "last":
                ids = [scenario.id for scenario in scenarios]
                run = comparison.last_whole_run(store, self._dataset_id, ids)
            else:
                run = comparison.find_run(store, name, dataset_id=self._dataset_id)
            return comparison.as_baseline(store, run) if run else None

    def _run_and_store(self, scenarios: Sequence[Scenario]) -> int:
        """Make every attempt, and return the id of the run."""
        planned = len(scenarios) * self._options.repeat
        target_names = dict.fromkeys(target.name for target in self._targets.values())
        begin_run = functools.partial(
            scenario_runs.begin,
            dataset_id=self._dataset_id,
            target=", ".join(target_names),
            min_pass_rate=self._options.min_pass_rate,
            planned=planned,
            label=self._options.label,
        )
        attempts_done = itertools.count(1)

        with open_database(self._path) as database:
            run_id = database.write(begin_run)

            def store_result(result: Result, verdicts: list[Verdict]) -> None:
                database.write(lambda store: scenario_runs.add(store, run_id, result))
                if any(verdict.call for verdict in verdicts):
                    score = _combined_score(result.trace_id, verdicts)
                    call = _combined_call(verdicts)
                    database.write(lambda store: scores.add(store, score, call))
                self._progress(next(attempts_done), planned, result)

            asyncio.run(self._attempt_all(scenarios, store_result))
        return run_id

    async def _attempt_all(self, scenarios: Sequence[Scenario], on_result: _OnResult) -> None:
        """Attempt each scenario as often as was asked for, and then close the targets."""
        slots = asyncio.Semaphore(self._options.concurrency)

        async def attempt(scenario: Scenario, number: int, earlier: _Attempt | None) -> None:
            trace_id = os.urandom(16).hex()
            result = Result(scenario.id, scenario.name, attempt=number, trace_id=trace_id)
            verdicts = await self._play_and_grade(scenario, result, slots)
            self._redact(result)
            if earlier and self._options.concurrency == 1:
                await earlier  # its grading may take longer, and results should come in order
            on_result(result, verdicts)

        attempts: list[_Attempt] = []
        for scenario in scenarios:
            for number in range(1, self._options.repeat + 1):
                earlier = attempts[-1] if attempts else None
                attempts.append(asyncio.create_task(attempt(scenario, number, earlier)))
        try:
            await asyncio.gather(*attempts)
        finally:
            for target in set(self._targets.values()):
                await target.close()

    async def _play_and_grade(
        self, scenario: Scenario, result: Result, slots: asyncio.Semaphore
    ) -> list[Verdict]:
        """Make one attempt, fill in its result, and return the judge's verdicts.

        It holds a slot only while the target works, so grading does not delay the next attempt.
        """
        target = self._targets[scenario.id]
        async with slots:
            if self._player.reason_to_give_up:
                result.problems = [f"not run, since {self._player.reason_to_give_up}"]
                return []
            turns = await self._player.play(scenario, target, result.trace_id)
        await self._player.finish(turns[-1], target)
        return await asyncio.to_thread(self._grader.grade, scenario, turns, result)

    def _redact(self, result: Result) -> None:
        """Take the secrets out of a result, and its answer too if no content is to be recorded."""
        result.problems, result.warnings = self._redactor.value([result.problems, result.warnings])
        result.answer = self._to_store(result.answer)
        result.turn_answers = [self._to_store(answer) for answer in result.turn_answers]

    def _to_store(self, answer: str | None) -> str | None:
        if not answer or not self._keeps_content:
            return None
        return shortened(self._redactor.text(answer), _MAX_STORED_ANSWER_CHARACTERS)


def _combined_score(trace_id: str, verdicts: list[Verdict]) -> scores.Score:
    """Return the share of an attempt's criteria that were met, as a score.

    It has no value if a verdict is missing.
    """
    reasons = "\n".join(verdict.reason for verdict in verdicts)
    score = scores.Score(trace_id, "judge", comment=reasons, source="judge")
    passes = [verdict.passed for verdict in verdicts]
    if None not in passes:
        score.value = passes.count(True) / len(passes)
    return score


def _combined_call(verdicts: list[Verdict]) -> scores.JudgeCall:
    """Add up the judge's calls for an attempt, of which there is at least one.

    A score's row cannot say that its cost is only a part, so one unpriced call makes it unknown.
    """
    calls = [verdict.call for verdict in verdicts if verdict.call]
    combined = scores.JudgeCall(calls[0].judge_model)
    combined.judge_tokens = known_sum(call.judge_tokens for call in calls)
    costs = [call.judge_cost_usd for call in calls]
    if None not in costs:
        combined.judge_cost_usd = known_sum(costs)
    if any(verdict.passed is None for verdict in verdicts):
        combined.error = UNREADABLE
    return combined
