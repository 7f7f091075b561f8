"""Summing up a run of scenarios, alone or beside an earlier one."""

from collections.abc import Iterable

from msgspec import Struct, structs

from otel_agent.analysis.session.figures import grouped, known_sum
from otel_agent.analysis.session.tree import NotFound
from otel_agent.analysis.usage.usage_totals import MeanScore, mean_scores
from otel_agent.evals import scenario_runs
from otel_agent.evals.scenario_runs import Result, ScenarioRun
from otel_agent.store import scores
from otel_agent.store.db.rows import as_text
from otel_agent.store.db.snapshots import Snapshot

_ScoresByTrace = dict[str | None, list[scores.Score]]

FIGURES = ("cost_usd", "total_tokens", "tool_calls", "latency_ms")  # of a `ScenarioOutcome`
_MAX_RECENT_RUNS = 100
_MAX_SUGGESTED_RUNS = 5
_MAX_ID_DIGITS = 18  # a longer number may not fit the database's integer


class ScenarioOutcome(Struct):
    """How a scenario did in one run. Its figures are the means of the attempts that have them."""

    scenario_id: str
    name: str | None
    verdict: str
    attempts: int
    passes: int
    trace_id: str  # of the first attempt that did not pass, else of the first
    problems: list[str]
    warnings: list[str]
    unpriced_calls: int
    cost_usd: float | None
    total_tokens: float | None
    tool_calls: float | None
    latency_ms: float | None
    answer: str | None  # of the same attempt as `trace_id`
    scores: list[MeanScore]


class Pair(Struct):
    """A scenario's outcome in a run, beside its outcome in the baseline."""

    scenario_id: str
    now: ScenarioOutcome | None
    before: ScenarioOutcome | None
    change: str | None  # "regressed", "fixed", "new", or "not run" if only the baseline has it
    growth: dict[str, float]  # of the figures that are known both times: 0.5 means 50% more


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
    scenarios: list[Pair]
    results: list[Result]


def recent_runs(store: Snapshot, dataset_id: str | None = None) -> list[RunSummary]:
    """Sum up the latest runs of one dataset or of all, the newest first."""
    if dataset_id is None:
        runs = scenario_runs.latest(store, _MAX_RECENT_RUNS)
    else:
        runs = scenario_runs.latest(store, _MAX_RECENT_RUNS, dataset_id=dataset_id)
    results = scenario_runs.results(store, [run.id for run in runs])
    return [_summary(run, results[run.id]) for run in runs]


def find_run(
    store: Snapshot, name: str, *, dataset_id: str | None = None, before: int | None = None
) -> ScenarioRun:
    """Find a run by its number, or by its label in a dataset. Raises NotFound.

    The name "last" means the dataset's latest run, or its latest before the run `before`.
    """
    if name.lower() == "last":
        runs = scenario_runs.latest(store, 1, before=before, dataset_id=dataset_id)
    else:
        runs = []
        if name.isdecimal() and len(name) <= _MAX_ID_DIGITS:
            runs = scenario_runs.latest(store, 1, id=int(name))
        if not runs:
            runs = scenario_runs.latest(store, 1, dataset_id=dataset_id, label=as_text(name))
    if runs:
        return runs[0]

    message = f'There is no run "{name}"'
    others = scenario_runs.latest(store, _MAX_SUGGESTED_RUNS, before=before, dataset_id=dataset_id)
    if others:
        message += f"; the latest of this dataset are {', '.join(str(run.id) for run in others)}"
    raise NotFound(f"{message}.")


def compare(store: Snapshot, run: ScenarioRun, baseline: ScenarioRun | None) -> Comparison:
    """Sum up a run, and set each of its scenarios beside the baseline's."""
    run_ids = [run.id]
    if baseline:
        run_ids.append(baseline.id)
    results = scenario_runs.results(store, run_ids)
    trace_ids = []
    for run_results in results.values():
        trace_ids += [result.trace_id for result in run_results]
    scores_by_trace = scores.read(store, trace_ids)

    now = _outcomes(run, results[run.id], scores_by_trace)
    before = {}
    baseline_summary = None
    if baseline:
        before = _outcomes(baseline, results[baseline.id], scores_by_trace)
        baseline_summary = _summary(baseline, results[baseline.id])

    pairs = []
    for scenario_id in now | before:
        pair = Pair(
            scenario_id,
            now=now.get(scenario_id),
            before=before.get(scenario_id),
            change=None,
            growth={},
        )
        if baseline:
            pair.change = _change(pair.now, pair.before)
            pair.growth = _growth(pair.now, pair.before)
        pairs.append(pair)
    summary = structs.asdict(_summary(run, results[run.id]))
    return Comparison(
        **summary, baseline=baseline_summary, scenarios=pairs, results=results[run.id]
    )


def _change(now: ScenarioOutcome | None, before: ScenarioOutcome | None) -> str | None:
    """Name how a scenario's verdict has changed since the baseline, if it has."""
    if now is None:
        return "not run"
    if before is None:
        return "new"
    if before.verdict == "passed" and now.verdict != "passed":
        return "regressed"
    if before.verdict != "passed" and now.verdict == "passed":
        return "fixed"
    return None


def _growth(now: ScenarioOutcome | None, before: ScenarioOutcome | None) -> dict[str, float]:
    """Return the share by which each figure has grown. A cost must be known in full both times."""
    if now is None or before is None:
        return {}
    growth = {}
    for figure in FIGURES:
        new_value = getattr(now, figure)
        old_value = getattr(before, figure)
        if new_value is not None and old_value:
            growth[figure] = round(new_value / old_value - 1, 4)
    if now.unpriced_calls or before.unpriced_calls:
        growth.pop("cost_usd", None)
    return growth


def _summary(run: ScenarioRun, results: list[Result]) -> RunSummary:
    """Sum up a run. It has passed if it is complete and all its scenarios passed."""
    outcomes = _outcomes(run, results, scores_by_trace={})
    verdicts = [outcome.verdict for outcome in outcomes.values()]
    passes = verdicts.count("passed")
    is_complete = len(results) == run.planned
    return RunSummary(
        run_id=run.id,
        ts=run.ts,
        dataset_id=run.dataset_id,
        target=run.target,
        passed=is_complete and passes == len(verdicts),
        complete=is_complete,
        scenarios_run=len(verdicts),
        scenarios_passed=passes,
        # Unlike in `Totals`, a run that recorded nothing has an unknown cost, and not one of 0.
        cost_usd=known_sum(result.cost_usd for result in results),
        unpriced_calls=sum(result.unpriced_calls for result in results),
        label=run.label,
    )


def _outcomes(
    run: ScenarioRun, results: list[Result], scores_by_trace: _ScoresByTrace
) -> dict[str, ScenarioOutcome]:
    """Return the outcome of each scenario in a run, by its id."""
    attempts_by_scenario = grouped(results, lambda result: result.scenario_id)
    return {
        scenario_id: _outcome(attempts, run.min_pass_rate, scores_by_trace)
        for scenario_id, attempts in attempts_by_scenario.items()
    }


def _outcome(
    attempts: list[Result], min_pass_rate: float, scores_by_trace: _ScoresByTrace
) -> ScenarioOutcome:
    """Combine the attempts at one scenario."""
    not_passed = [attempt for attempt in attempts if attempt.verdict != "passed"]
    passes = len(attempts) - len(not_passed)
    if passes / len(attempts) >= min_pass_rate:
        verdict = "passed"
    elif all(attempt.verdict == "error" for attempt in not_passed):
        verdict = "error"
    else:
        verdict = "failed"

    problems = []
    warnings = []
    for attempt in attempts:
        problems += attempt.problems
        warnings += attempt.warnings
    shown = not_passed[0] if not_passed else attempts[0]
    return ScenarioOutcome(
        scenario_id=shown.scenario_id,
        name=shown.name,
        verdict=verdict,
        attempts=len(attempts),
        passes=passes,
        trace_id=shown.trace_id,
        problems=list(dict.fromkeys(problems)),
        warnings=list(dict.fromkeys(warnings)),
        unpriced_calls=sum(attempt.unpriced_calls for attempt in attempts),
        cost_usd=_mean(attempt.cost_usd for attempt in attempts),
        total_tokens=_mean(attempt.total_tokens for attempt in attempts),
        tool_calls=_mean(attempt.tool_calls for attempt in attempts),
        latency_ms=_mean(attempt.latency_ms for attempt in attempts),
        answer=shown.answer,
        scores=_mean_scores(attempts, scores_by_trace),
    )


def _mean_scores(attempts: list[Result], scores_by_trace: _ScoresByTrace) -> list[MeanScore]:
    """Return the mean of each score that the attempts' traces were given."""
    names_and_values = []
    for attempt in attempts:
        for score in scores_by_trace.get(attempt.trace_id, ()):
            if score.value is not None:
                names_and_values.append((score.name, score.value))
    return mean_scores(names_and_values)


def _mean(values: Iterable[float | None]) -> float | None:
    """Return the mean of the values that are known, or None if none is."""
    known = [value for value in values if value is not None]
    if not known:
        return None
    return round(sum(known) / len(known), 12)
