"""Printing a run of scenarios in the terminal."""

import click

from otel_agent.analysis import differences
from otel_agent.analysis.words import count, dollars, duration, growth, mean, score
from otel_agent.base.controls import escape_controls
from otel_agent.cli.common import db_flag
from otel_agent.cli.terminal import Printer, one_line
from otel_agent.evals.comparison import Comparison, RunSummary
from otel_agent.evals.outcomes import Pair, ScenarioOutcome
from otel_agent.evals.scenario_runs import Result

FIGURE_TITLES = {
    "cost_usd": "cost",
    "total_tokens": "tokens",
    "tool_calls": "tools",
    "latency_ms": "time",
}
NOISE_NOTE = "A change in brackets is within the noise of the attempts."
_MAX_DIFFERENT_CHARACTERS = 300  # in one stretch of an answer


def show_progress(done: int, planned: int, result: Result) -> None:
    """Print the verdict of one attempt to stderr."""
    click.echo(f"[{done}/{planned}] {result.verdict:<6} {one_line(result.scenario_id)}", err=True)


def show(out: Printer, run: Comparison, summary: str, db: str | None) -> None:
    """Print a table of the scenarios, the details of those that need a look, and a summary."""
    out.write()
    titles = ["~scenario", "<verdict", *FIGURE_TITLES.values()]
    out.table(titles, [table_row(pair) for pair in run.scenarios])
    if has_noise(run):
        out.say(NOISE_NOTE, dim=True)
    for pair in run.scenarios:
        if pair.now:
            _show_details(out, pair.now, _changed_answer(pair), db)
    out.write()
    for check in run.gate:
        out.say(f"Gate: {check.message}", fg="green" if check.passed else "red")
    out.say(summary, fg="green" if run.passed else "red")


def has_noise(run: Comparison) -> bool:
    """Whether the table shows a change that is within the noise."""
    return any(
        growth(pair.growth.get(figure, 0))
        for pair in run.scenarios
        for figure in FIGURE_TITLES.keys() & pair.within_noise
    )


def table_row(pair: Pair) -> list[str]:
    """Return a scenario's verdict and figures, each with its change since the baseline."""
    outcome = pair.now
    if outcome is None:
        return [pair.scenario_id, "missing"] + [""] * len(FIGURE_TITLES)

    verdict = outcome.verdict
    if outcome.attempts > 1:
        verdict += f" {outcome.passes}/{outcome.attempts}"
    if pair.change:
        verdict += f" ({pair.change})"

    figures = {
        "cost_usd": dollars(outcome.cost_usd, outcome.unpriced_calls),
        "total_tokens": mean(outcome.total_tokens),
        "tool_calls": mean(outcome.tool_calls),
        "latency_ms": duration(outcome.latency_ms),
    }
    changes = {name: growth(share) for name, share in pair.growth.items()}
    for name in pair.within_noise:
        if changes.get(name):
            changes[name] = f"({changes[name]})"
    cells = [f"{text} {changes.get(name, '')}".strip() for name, text in figures.items()]
    return [outcome.scenario_id, verdict, *cells]


def _show_details(
    out: Printer, now: ScenarioOutcome, changed_answer: list[tuple[str, str]], db: str | None
) -> None:
    """Print a scenario's changed answer, problems and warnings, if it has any."""
    if not (changed_answer or now.problems or now.warnings):
        return

    title = now.scenario_id
    if now.name:
        title += f": {now.name}"
    out.write()
    out.say(title, bold=True)
    if changed_answer:
        out.facts(changed_answer, "  ")
    for problem in now.problems:
        out.say(problem, "  ", "    ", fg="red")
    for warning in now.warnings:
        out.say(f"warning: {warning}", "  ", "    ", fg="yellow")

    was_recorded = now.tool_calls is not None
    if now.problems and was_recorded:
        command = escape_controls(f"otel-agent report {now.trace_id[:12]}{db_flag(db)}")
        out.write(f"  next: {out.style(command, fg='cyan')}")


def _changed_answer(pair: Pair) -> list[tuple[str, str]]:
    """Return the old and the new answer with their labels, if both are known and they differ."""
    now, before = pair.now, pair.before
    if now is None or before is None or not before.answer or not now.answer:
        return []
    if before.answer == now.answer and _scores(before) == _scores(now):
        return []
    marked = differences.mark(before.answer, now.answer)
    old_answer = differences.as_folded_text(marked.a, _MAX_DIFFERENT_CHARACTERS)
    new_answer = differences.as_folded_text(marked.b, _MAX_DIFFERENT_CHARACTERS)
    turn = f"turn {pair.turn} " if pair.turn else ""
    return [(f"{turn}was", old_answer + _scores(before)), (f"{turn}now", new_answer + _scores(now))]


def _scores(outcome: ScenarioOutcome) -> str:
    return "".join(f" [{one.name} {score(one.mean)}]" for one in outcome.scores)


def summary_line(run: Comparison, *, disabled: int, is_replay: bool) -> str:
    """Return a line such as "Run 2 of shop: 1 of 2 scenarios passed, for $0.0123."."""
    passed = f"{run.scenarios_passed:,} of {count(run.scenarios_run, 'scenario')} passed"
    line = f"Run {_run_name(run)} of {run.dataset_id}: {passed}"
    if disabled:
        line += f", {disabled:,} disabled"
    if run.cost_usd is not None:
        line += f", for {dollars(run.cost_usd, run.unpriced_calls)}"
        if is_replay:
            line += " when it was recorded"
    if run.baseline:
        line += f"; compared with run {_run_name(run.baseline)}"
    elif run.baseline_file:
        line += f"; compared with {run.baseline_file}"
    missing = [pair for pair in run.scenarios if pair.now is None]
    if missing:
        line += f", of which {count(len(missing), 'scenario')} did not run this time"
    if not all(check.passed for check in run.gate):
        line += ". The gate failed"
    return f"{line}."


def _run_name(run: RunSummary) -> str:
    if run.label:
        return f"{run.run_id} ({run.label})"
    return str(run.run_id)
