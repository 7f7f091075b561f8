"""Printing a run of scenarios in the terminal."""

import click

from otel_agent.analysis.words import count, dollars, duration, excerpt, growth, mean, score
from otel_agent.base.controls import escape_controls
from otel_agent.cli.common import db_flag
from otel_agent.cli.terminal import Printer, one_line
from otel_agent.evals.comparison import FIGURES, Comparison, Pair, RunSummary, ScenarioOutcome
from otel_agent.evals.scenario_runs import Result

_COLUMNS = ["~scenario", "<verdict", "cost", "tokens", "tools", "time"]
_MAX_ANSWER_CHARACTERS = 300


def show_progress(done: int, planned: int, result: Result) -> None:
    """Print the verdict of one attempt to stderr."""
    click.echo(f"[{done}/{planned}] {result.verdict:<6} {one_line(result.scenario_id)}", err=True)


def show(out: Printer, run: Comparison, *, disabled: int, db: str | None, is_replay: bool) -> None:
    """Print a table of the scenarios, the details of those that need a look, and a summary."""
    out.write()
    out.table(_COLUMNS, [_table_row(pair) for pair in run.scenarios])
    for pair in run.scenarios:
        if pair.now:
            _show_details(out, pair.now, pair.before, db)
    out.write()
    summary = _summary_line(run, disabled=disabled, is_replay=is_replay)
    out.say(summary, fg="green" if run.passed else "red")


def _table_row(pair: Pair) -> list[str]:
    """Return a scenario's verdict and figures, each with its change since the baseline."""
    outcome = pair.now
    if outcome is None:
        return [pair.scenario_id, "missing"] + [""] * len(FIGURES)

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
    cells = [f"{text} {changes.get(name, '')}" for name, text in figures.items()]
    return [outcome.scenario_id, verdict, *cells]


def _show_details(
    out: Printer, now: ScenarioOutcome, before: ScenarioOutcome | None, db: str | None
) -> None:
    """Print a scenario's changed answer, problems and warnings, if it has any."""
    changed_answer = _changed_answer(now, before)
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


def _changed_answer(now: ScenarioOutcome, before: ScenarioOutcome | None) -> list[tuple[str, str]]:
    """Return the old and the new answer with their labels, if both are known and they differ."""
    if before is None or not before.answer or not now.answer:
        return []
    old_answer = _answer_with_scores(before)
    new_answer = _answer_with_scores(now)
    if old_answer == new_answer:
        return []
    return [("was", old_answer), ("now", new_answer)]


def _answer_with_scores(outcome: ScenarioOutcome) -> str:
    text = excerpt(outcome.answer, _MAX_ANSWER_CHARACTERS)
    for mean_score in outcome.scores:
        text += f" [{mean_score.name} {score(mean_score.mean)}]"
    return text


def _summary_line(run: Comparison, *, disabled: int, is_replay: bool) -> str:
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
    missing = [pair for pair in run.scenarios if pair.now is None]
    if missing:
        line += f", of which {count(len(missing), 'scenario')} did not run this time"
    return f"{line}."


def _run_name(run: RunSummary) -> str:
    if run.label:
        return f"{run.run_id} ({run.label})"
    return str(run.run_id)
