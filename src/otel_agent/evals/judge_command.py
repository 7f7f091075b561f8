"""The `judge` command, which has a model score recorded chats."""

from datetime import tzinfo
from typing import TYPE_CHECKING

import click

from otel_agent.analysis.words import count, dollars, excerpt
from otel_agent.cli.common import (
    BadInput,
    db_option,
    explaining_store_errors,
    json_option,
    load_settings,
    period,
    since_option,
    tz_option,
    where_option,
    zone_for,
)
from otel_agent.cli.terminal import Printer, one_line
from otel_agent.evals.errors import SetupError
from otel_agent.rules import scores
from otel_agent.settings import values
from otel_agent.store.read.filters import Condition

if TYPE_CHECKING:
    from otel_agent.evals.chat_scoring import ScoringSummary
    from otel_agent.evals.judge import Verdict

_MAX_REASON_CHARACTERS = 100
_MAX_ERROR_CHARACTERS = 300


@click.command()
@click.argument("name")
@click.argument("criterion")
@since_option
@where_option
@click.option(
    "--sample",
    type=click.IntRange(1, 1 << 31),
    metavar="N",
    help="Only this many, chosen at random.",
)
@click.option("--max-cost-usd", metavar="USD", help="The most to spend on the judge.  [default: 1]")
@db_option
@tz_option
@json_option
def judge(
    name: str,
    criterion: str,
    since: str | None,
    where: tuple[Condition, ...],
    sample: int | None,
    max_cost_usd: str | None,
    tz: tzinfo | None,
    db: str | None,
    as_json: bool,
) -> None:
    """Have a model score recorded chats against a criterion.

    Each gets the score NAME, which is 1 or 0, with the judge's reason. Chats that have it are
    skipped. The judge is set under [judge] in otel-agent.toml. Exits 1 if a verdict is missing, or
    if it stopped early.
    """
    from otel_agent.evals import chat_scoring
    from otel_agent.evals.judge import Judge

    try:
        score_name = scores.rating(name, True).name  # checked as the name of any score is
        model = Judge(load_settings(db=db))
    except SetupError as error:
        raise BadInput(str(error)) from None
    except ValueError as error:
        raise BadInput(f"The score cannot be stored: {error}.") from None
    cap_usd = _read_cap(max_cost_usd)
    if not criterion.strip():
        raise BadInput(
            'The criterion is empty; write one such as "The answer names a delivery day".'
        )
    selected_period = period(since, None, where, zone_for(tz))

    with explaining_store_errors(db) as path:
        summary = chat_scoring.score_chats(
            path,
            model,
            name=score_name,
            criterion=criterion,
            period=selected_period,
            sample=sample,
            cap_usd=cap_usd,
            progress=_show_progress,
        )
    if as_json:
        Printer().json(summary)
    else:
        _show_summary(Printer(), summary)
    if summary.errors or summary.stopped:
        raise SystemExit(1)


def _read_cap(max_cost_usd: str | None) -> float | None:
    if max_cost_usd is None:
        return None
    try:
        return values.read_limit("max_cost_usd", max_cost_usd)
    except ValueError as error:
        raise BadInput(f"--max-cost-usd: {error}") from None


def _show_progress(done: int, planned: int, trace_id: str, verdict: "Verdict") -> None:
    """Print one verdict to stderr."""
    if verdict.passed is None:
        outcome = "error"
        reason = excerpt(verdict.reason, _MAX_ERROR_CHARACTERS)
    else:
        outcome = "passed" if verdict.passed else "failed"
        reason = excerpt(verdict.reason, _MAX_REASON_CHARACTERS)
    detail = one_line(f"{trace_id[:12]} {reason}")
    click.echo(f"[{done}/{planned}] {outcome:<6} {detail}", err=True)


def _show_summary(out: Printer, summary: "ScoringSummary") -> None:
    """Print the verdicts and their cost, what was skipped, and why the scoring stopped."""
    verdicts = f"{summary.passed:,} passed, {summary.failed:,} failed"
    if summary.errors:
        verdicts += f", {summary.errors:,} without a verdict"
    cost = "an unknown cost"
    if summary.cost_usd is not None:
        cost = dollars(summary.cost_usd, summary.unpriced_calls)
    out.say(f"Judged {count(summary.judged, 'request')} for {cost}: {verdicts}.")

    skipped_by_reason = {
        "already scored": summary.already_scored,
        "without an answer": summary.without_answer,
        "not reached": summary.not_reached,
    }
    skipped = [f"{number:,} {reason}" for reason, number in skipped_by_reason.items() if number]
    if skipped:
        out.say(f"Skipped: {', '.join(skipped)}.", dim=True)
    if summary.stopped:
        out.say(f"It stopped, because {summary.stopped}.", fg="red")
