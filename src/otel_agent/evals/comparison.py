"""Summing up a run of scenarios, alone or beside an earlier one."""

from collections.abc import Collection

import msgspec
from msgspec import Struct, structs

from otel_agent.analysis.session.figures import grouped, known_sum
from otel_agent.analysis.session.tree import NotFound
from otel_agent.evals import outcomes, scenario_runs
from otel_agent.evals.gate import LATENCY_STEP_MS, GateCheck
from otel_agent.evals.outcomes import Pair, ScenarioOutcome, ScoresByTrace
from otel_agent.evals.scenario_runs import Result, ScenarioRun
from otel_agent.store import scores
from otel_agent.store.db.rows import as_text
from otel_agent.store.db.snapshots import Snapshot

_MAX_RECENT_RUNS = 100
_MAX_SUGGESTED_RUNS = 5
_MAX_ID_DIGITS = 18  # a longer number may not fit the database's integer


class RunSummary(Struct):
    """The verdict and the totals of a run."""

    run_id: int
    ts: str
    dataset_id: str
    target: str
    passed: bool
    complete: bool  # every planned attempt has a result
    scenarios_run: int
    scenarios_passed: int
    cost_usd: float | None  # of all attempts
    unpriced_calls: int
    label: str | None


class Comparison(RunSummary):
    """A run in full, with each scenario set beside the baseline if there is one."""

    baseline: RunSummary | None
    baseline_file: str | None
    scenarios: list[Pair]
    results: list[Result]
    gate: list[GateCheck] = []


class Baseline(Struct):
    """The outcomes to compare with, from an earlier run or from a file."""

    outcomes: dict[str, ScenarioOutcome]
    run: RunSummary | None = None
    file: str | None = None


def recent_runs(
    store: Snapshot, limit: int, *, before: int | None = None, **columns: object
) -> list[RunSummary]:
    """Sum up the latest runs, the newest first. The keywords are as in `scenario_runs.latest`."""
    runs = scenario_runs.latest(store, limit, before=before, **columns)
    results = scenario_runs.results(store, [run.id for run in runs])
    return [_summary(run, results[run.id]) for run in runs]


def find_run(store: Snapshot, name: str, *, dataset_id: str | None = None) -> ScenarioRun:
    """Find a run by its number, or by its label in a dataset. Raises NotFound."""
    runs = []
    if name.isdecimal() and len(name) <= _MAX_ID_DIGITS:
        runs = scenario_runs.latest(store, 1, id=int(name))
    if not runs:
        runs = scenario_runs.latest(store, 1, dataset_id=dataset_id, label=as_text(name))
    if runs:
        return runs[0]

    message = f'There is no run "{name}"'
    others = scenario_runs.latest(store, _MAX_SUGGESTED_RUNS, dataset_id=dataset_id)
    if others:
        message += f"; the latest of this dataset are {', '.join(str(run.id) for run in others)}"
    raise NotFound(f"{message}.")


def last_whole_run(
    store: Snapshot, dataset_id: str, scenario_ids: Collection[str], before: int | None = None
) -> ScenarioRun | None:
    """Return the latest of the runs that have the most of these scenarios.

    A later run of only some of them would hide a regression in the others.
    """
    runs = scenario_runs.latest(store, _MAX_RECENT_RUNS, before=before, dataset_id=dataset_id)
    attempted = scenario_runs.attempted_scenarios(store, [run.id for run in runs])

    def coverage(run: ScenarioRun) -> tuple[int, bool]:
        is_complete = len(attempted[run.id]) == run.planned
        return len(set(attempted[run.id]).intersection(scenario_ids)), is_complete

    return max(runs, key=coverage, default=None)


def as_baseline(store: Snapshot, run: ScenarioRun) -> Baseline:
    results = scenario_runs.results(store, [run.id])[run.id]
    return Baseline(_scored_outcomes(store, run, results), run=_summary(run, results))


def compare(store: Snapshot, run: ScenarioRun, baseline: Baseline | None) -> Comparison:
    """Sum up a run, and set each of its scenarios beside the baseline's."""
    results = scenario_runs.results(store, [run.id])[run.id]
    now = _scored_outcomes(store, run, results)
    before = baseline.outcomes if baseline else {}
    pairs = [Pair(name, now.get(name), before.get(name)) for name in now | before]
    for pair in pairs:
        outcomes.show_the_failed_turn(pair)
        if baseline:
            outcomes.compare(pair)
        if baseline and baseline.file:
            _drop_rounded_latency(pair)
    return Comparison(
        **structs.asdict(_summary(run, results)),
        baseline=baseline.run if baseline else None,
        baseline_file=baseline.file if baseline else None,
        scenarios=pairs,
        results=results,
        gate=_gate_of(run),
    )


def _gate_of(run: ScenarioRun) -> list[GateCheck]:
    return msgspec.json.decode(run.gate_json or "[]", type=list[GateCheck])


def _drop_rounded_latency(pair: Pair) -> None:
    """Drop a change in latency that a file's rounding could have made."""
    if pair.now is None or pair.before is None:
        return
    change_ms = (pair.now.latency_ms or 0) - (pair.before.latency_ms or 0)
    if abs(change_ms) < LATENCY_STEP_MS:
        pair.growth.pop("latency_ms", None)


def _scored_outcomes(
    store: Snapshot, run: ScenarioRun, results: list[Result]
) -> dict[str, ScenarioOutcome]:
    return _outcomes(run, results, scores.read(store, [result.trace_id for result in results]))


def _summary(run: ScenarioRun, results: list[Result]) -> RunSummary:
    """Sum up a run. It has passed if it is complete, and its scenarios and its gate passed."""
    verdicts = [one.verdict for one in _outcomes(run, results, scores_by_trace={}).values()]
    passes = verdicts.count("passed")
    is_complete = len(results) == run.planned
    has_passed_the_gate = all(check.passed for check in _gate_of(run))
    return RunSummary(
        run_id=run.id,
        ts=run.ts,
        dataset_id=run.dataset_id,
        target=run.target,
        passed=is_complete and passes == len(verdicts) and has_passed_the_gate,
        complete=is_complete,
        scenarios_run=len(verdicts),
        scenarios_passed=passes,
        # Unlike in `Totals`, a run that recorded nothing has an unknown cost, and not one of 0.
        cost_usd=known_sum(result.cost_usd for result in results),
        unpriced_calls=sum(result.unpriced_calls for result in results),
        label=run.label,
    )


def _outcomes(
    run: ScenarioRun, results: list[Result], scores_by_trace: ScoresByTrace
) -> dict[str, ScenarioOutcome]:
    """Return the outcome of each scenario in a run, by its id."""
    attempts_by_scenario = grouped(results, lambda result: result.scenario_id)
    return {
        scenario_id: outcomes.of_attempts(attempts, run.min_pass_rate, scores_by_trace)
        for scenario_id, attempts in attempts_by_scenario.items()
    }
