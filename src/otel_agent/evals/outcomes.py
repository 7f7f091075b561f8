"""How a scenario did over all its attempts in a run, alone or beside a baseline."""

import statistics

from msgspec import Struct

from otel_agent.analysis.noise import Sample, is_within_noise
from otel_agent.analysis.usage.usage_totals import MeanScore, mean_scores
from otel_agent.evals.scenario_runs import Result
from otel_agent.store import scores

ScoresByTrace = dict[str | None, list[scores.Score]]

# The fields of a result whose means an outcome has
FIGURES = ("cost_usd", "total_tokens", "llm_calls", "tool_calls", "latency_ms")


class ScenarioOutcome(Struct):
    """How a scenario did in one run. Its figures are the means of the attempts that have them."""

    scenario_id: str
    name: str | None
    verdict: str
    attempts: int
    passes: int
    trace_id: str = ""  # of the first attempt that did not pass, else of the first
    problems: list[str] = []
    warnings: list[str] = []
    unpriced_calls: int = 0
    cost_usd: float | None = None
    total_tokens: float | None = None
    llm_calls: float | None = None
    tool_calls: float | None = None
    latency_ms: float | None = None
    deviations: dict[str, float] = {}  # the standard deviation of each figure, with --repeat
    answer: str | None = None  # of the same attempt as `trace_id`, and of its pair's turn
    failed_turn: int | None = None
    turn_answers: list[str | None] = []
    scores: list[MeanScore] = []

    def sample(self, figure: str) -> Sample | None:
        """Return a figure with its spread, or None if it is not known in full."""
        mean = getattr(self, figure)
        if mean is None or (figure == "cost_usd" and self.unpriced_calls):
            return None
        return Sample(mean, self.deviations.get(figure, 0), self.attempts)


class Pair(Struct):
    """A scenario's outcome in a run, beside its outcome in the baseline."""

    scenario_id: str
    now: ScenarioOutcome | None
    before: ScenarioOutcome | None
    change: str | None = None  # "regressed", "fixed", "new", or "not run"
    growth: dict[str, float] = {}  # of the figures that are known both times: 0.5 means 50% more
    within_noise: list[str] = []  # the figures that grew or fell by no more than attempts vary
    turn: int | None = None  # of a conversation: the one that failed, whose answers are shown


def of_attempts(
    attempts: list[Result], min_pass_rate: float, scores_by_trace: ScoresByTrace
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
    outcome = ScenarioOutcome(
        scenario_id=shown.scenario_id,
        name=shown.name,
        verdict=verdict,
        attempts=len(attempts),
        passes=passes,
        trace_id=shown.trace_id,
        problems=list(dict.fromkeys(problems)),
        warnings=list(dict.fromkeys(warnings)),
        unpriced_calls=sum(attempt.unpriced_calls for attempt in attempts),
        answer=shown.answer,
        failed_turn=shown.failed_turn,
        turn_answers=shown.turn_answers,
        scores=_mean_scores(attempts, scores_by_trace),
    )
    for figure in FIGURES:
        known = _values_of(figure, attempts)
        if known:
            setattr(outcome, figure, round(statistics.fmean(known), 12))
        if len(known) > 1:
            outcome.deviations[figure] = round(statistics.stdev(known), 12)
    return outcome


def _values_of(figure: str, attempts: list[Result]) -> list[float]:
    """Return a figure of each attempt, except of those that an error cut short and made cheap."""
    finished = []
    broken = []
    for attempt in attempts:
        value = getattr(attempt, figure)
        if value is None:
            continue
        if attempt.verdict == "error":
            broken.append(value)
        else:
            finished.append(value)
    least = statistics.fmean(finished) if finished else 0
    return finished + [value for value in broken if value >= least]


def _mean_scores(attempts: list[Result], scores_by_trace: ScoresByTrace) -> list[MeanScore]:
    """Return the mean of each score that the attempts' traces were given."""
    names_and_values = []
    for attempt in attempts:
        for score in scores_by_trace.get(attempt.trace_id, ()):
            if score.value is not None:
                names_and_values.append((score.name, score.value))
    return mean_scores(names_and_values)


def compare(pair: Pair) -> None:
    """Fill in how a scenario has changed since the baseline."""
    pair.change = _change(pair.now, pair.before)
    if pair.now is None or pair.before is None:
        return
    for figure in FIGURES:
        new, old = pair.now.sample(figure), pair.before.sample(figure)
        if new and old and old.mean:
            pair.growth[figure] = round(new.mean / old.mean - 1, 4)
            if pair.growth[figure] and is_within_noise([old], [new]):
                pair.within_noise.append(figure)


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


def show_the_failed_turn(pair: Pair) -> None:
    """Give both outcomes of a conversation the answer of the turn that fails, or that failed."""
    outcomes = [outcome for outcome in (pair.now, pair.before) if outcome]
    pair.turn = next((outcome.failed_turn for outcome in outcomes if outcome.failed_turn), None)
    if pair.turn is None:
        return
    for outcome in outcomes:
        was_reached = pair.turn <= len(outcome.turn_answers)
        outcome.answer = outcome.turn_answers[pair.turn - 1] if was_reached else None
