"""A run of scenarios, alone or beside an earlier one."""

from collections.abc import Iterable
from typing import Any

from msgspec import Struct, structs

from otel_agent.analysis.session.figures import grouped, known_sum
from otel_agent.analysis.session.tree import NotFound
from otel_agent.analysis.usage.usage_totals import MeanScore, mean_scores
from otel_agent.evals import scenario_runs
from otel_agent.evals.scenario_runs import Result, ScenarioRun
from otel_agent.store import scores
from otel_agent.store.db.rows import as_text
from otel_agent.store.db.snapshots import Snapshot

Rated = dict[str | None, list[scores.Score]]

_MAX_RUNS = 100
FIGURES = ("cost_usd", "total_tokens", "tool_calls", "latency_ms")


class ScenarioOutcome(Struct):
    """A scenario in one run. Its figures are the means of the attempts that have them."""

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
    answer: str | None  # of that attempt
    scores: list[MeanScore]


class Pair(Struct):
    scenario_id: str
    now: ScenarioOutcome | None
    before: ScenarioOutcome | None
    change: str | None  # regressed, fixed, new, or not run if only the baseline has it
    growth: dict[str, float]  # of the figures that are known both times: 0.5 is half as much again


class RunSummary(Struct):
    run_id: int
    ts: str
    dataset_id: str
    target: str
    passed: bool
    complete: bool
    scenarios_run: int
    scenarios_passed: int
    cost_usd: float | None  # of all attempts
    unpriced_calls: int
    label: str | None


class Comparison(RunSummary):
    baseline: RunSummary | None
    scenarios: list[Pair]
    results: list[Result]


def recent(store: Snapshot, **equal: object) -> list[RunSummary]:
    found = scenario_runs.latest(store, _MAX_RUNS, **equal)  # type: ignore[arg-type]
    results = scenario_runs.results(store, [run.id for run in found])
    return [_summary(run, results[run.id]) for run in found]


def find(
    store: Snapshot, given: str, dataset_id: str | None = None, before: int | None = None
) -> ScenarioRun:
    """By its number or its label, or "last" for the latest of this dataset."""
    if given.lower() == "last":
        found = scenario_runs.latest(store, 1, before=before, dataset_id=dataset_id)
    else:
        found = (
            scenario_runs.latest(store, 1, id=int(given))
            if given.isdecimal() and len(given) < 19
            else []
        )
        found = found or scenario_runs.latest(store, 1, dataset_id=dataset_id, label=as_text(given))
    if not found:
        others = ", ".join(
            str(run.id)
            for run in scenario_runs.latest(store, 5, before=before, dataset_id=dataset_id)
        )
        advice = f"; the latest of this dataset are {others}." if others else "."
        raise NotFound(f'There is no run "{given}"{advice}')
    return found[0]


def compare(store: Snapshot, run: ScenarioRun, baseline: ScenarioRun | None) -> Comparison:
    results = scenario_runs.results(store, [run.id, baseline.id] if baseline else [run.id])
    rated = scores.read(store, (one.trace_id for some in results.values() for one in some))
    now, before = (
        _outcomes(run, results[run.id], rated),
        _outcomes(baseline, results[baseline.id], rated) if baseline else {},
    )
    pairs = [_pair(name, now.get(name), before.get(name), bool(baseline)) for name in now | before]
    own = _summary(run, results[run.id])
    earlier = _summary(baseline, results[baseline.id]) if baseline else None
    return Comparison(
        **structs.asdict(own), baseline=earlier, scenarios=pairs, results=results[run.id]
    )


def _pair(
    name: str, now: ScenarioOutcome | None, before: ScenarioOutcome | None, has_baseline: bool
) -> Pair:
    if not (now and before):
        return Pair(name, now, before, ("new" if now else "not run") if has_baseline else None, {})
    changes = {(True, False): "regressed", (False, True): "fixed"}
    known = FIGURES[1:] if now.unpriced_calls or before.unpriced_calls else FIGURES
    values = ((figure, getattr(now, figure), getattr(before, figure)) for figure in known)
    growth = {
        figure: round(new / old - 1, 4) for figure, new, old in values if new is not None and old
    }
    return Pair(
        name,
        now,
        before,
        changes.get((before.verdict == "passed", now.verdict == "passed")),
        growth,
    )


def _summary(run: ScenarioRun, results: list[Result]) -> RunSummary:
    verdicts = [outcome.verdict for outcome in _outcomes(run, results, {}).values()]
    complete, passes = len(results) == run.planned, verdicts.count("passed")
    return RunSummary(
        *(
            run.id,
            run.ts,
            run.dataset_id,
            run.target,
            complete and passes == len(verdicts),
            complete,
            len(verdicts),
        ),
        *(
            passes,
            known_sum(one.cost_usd for one in results),
            sum(one.unpriced_calls for one in results),
        ),
        run.label,
    )


def _outcomes(run: ScenarioRun, results: list[Result], rated: Rated) -> dict[str, ScenarioOutcome]:
    return {
        name: _outcome(run, some, rated)
        for name, some in grouped(results, lambda one: one.scenario_id).items()
    }


def _outcome(run: ScenarioRun, attempts: list[Result], rated: Rated) -> ScenarioOutcome:
    bad = [one for one in attempts if one.verdict != "passed"]
    passes, shown = len(attempts) - len(bad), (bad or attempts)[0]
    verdict = "error" if all(one.verdict == "error" for one in bad) else "failed"
    means: dict[str, Any] = {
        figure: _mean(getattr(one, figure) for one in attempts) for figure in FIGURES
    }
    given = (score for one in attempts for score in rated.get(one.trace_id, ()))
    return ScenarioOutcome(
        *(
            shown.scenario_id,
            shown.name,
            "passed" if passes / len(attempts) >= run.min_pass_rate else verdict,
        ),
        *(len(attempts), passes, shown.trace_id),
        list(dict.fromkeys(problem for one in attempts for problem in one.problems)),
        list(dict.fromkeys(warning for one in attempts for warning in one.warnings)),
        sum(one.unpriced_calls for one in attempts),
        answer=shown.answer,
        scores=mean_scores((score.name, score.value) for score in given if score.value is not None),
        **means,
    )


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return round(sum(known) / len(known), 12) if known else None
