"""`judge` and `scenarios`: scoring recorded chats, and making tests of them."""

from datetime import tzinfo
from typing import TYPE_CHECKING

import click

from otel_agent.analysis.words import count, dollars, excerpt
from otel_agent.cli.common import (
    BadInput,
    db_option,
    explained,
    json_option,
    load_settings,
    period,
    reading,
    session_argument,
    since_option,
    tz_option,
    where_option,
    zone_for,
)
from otel_agent.cli.private_files import open_private
from otel_agent.cli.terminal import Printer, one_line
from otel_agent.evals import scenario_draft
from otel_agent.rules import scores
from otel_agent.settings import values
from otel_agent.store.read.filters import Condition

if TYPE_CHECKING:
    from otel_agent.evals.judge import Verdict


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

    Each gets the score NAME, which is 1 or 0, with the judge's reason. Chats that have it are skipped. The judge is set
    under [judge] in otel-agent.toml. Exits 1 if a verdict is missing, or if it stopped early.
    """
    from otel_agent.evals import chat_scoring
    from otel_agent.evals.dataset import Mistake
    from otel_agent.evals.judge import Judge

    try:
        name, examiner = scores.rating(name, True).name, Judge(load_settings(db=db))
    except (Mistake, ValueError) as error:
        raise BadInput(
            str(error) if isinstance(error, Mistake) else f"The score cannot be stored: {error}."
        ) from None
    try:
        cap = None if max_cost_usd is None else values.read_limit("max_cost_usd", max_cost_usd)
    except ValueError as error:
        raise BadInput(f"--max-cost-usd: {error}") from None
    if not criterion.strip():
        raise BadInput(
            'The criterion is empty; write one such as "The answer names a delivery day".'
        )
    when = period(since, None, where, zone_for(tz))
    with explained(db) as path:
        done = chat_scoring.judge_recorded(
            path, examiner, name, criterion, when, sample, cap, _show_progress
        )
    out = Printer()
    if as_json:
        out.json(done)
    else:
        verdicts = (
            f"{done.passed:,} passed, {done.failed:,} failed"
            + f", {done.errors:,} without a verdict" * bool(done.errors)
        )
        cost = (
            "an unknown cost"
            if done.cost_usd is None
            else dollars(done.cost_usd, done.unpriced_calls)
        )
        out.say(
            f"Judged {count(done.passed + done.failed + done.errors, 'request')} for {cost}: {verdicts}."
        )
        reasons = {
            "already scored": done.already_scored,
            "without an answer": done.without_answer,
            "not reached": done.not_reached,
        }
        if skipped := ", ".join(
            f"{number:,} {reason}" for reason, number in reasons.items() if number
        ):
            out.say(f"Skipped: {skipped}.", dim=True)
        if done.stopped:
            out.say(f"It stopped, because {done.stopped}.", fg="red")
    raise SystemExit(1 if done.errors or done.stopped else 0)


def _show_progress(done: int, planned: int, trace_id: str, verdict: "Verdict") -> None:
    outcome = {True: "passed", False: "failed", None: "error"}[verdict.passed]
    reason = excerpt(verdict.reason, 300 if verdict.passed is None else 100)
    click.echo(f"[{done}/{planned}] {outcome:<6} {one_line(f'{trace_id[:12]} {reason}')}", err=True)


@click.command()
@session_argument
@since_option
@where_option
@click.option(
    "--bad/--good",
    "is_bad",
    default=None,
    help="How to take their answers.  [default: by their scores]",
)
@click.option("--output", "-o", metavar="FILE", help="A new file to write.  [default: stdout]")
@db_option
@tz_option
def scenarios(
    session: str | None,
    since: str | None,
    where: tuple[Condition, ...],
    is_bad: bool | None,
    output: str | None,
    tz: tzinfo | None,
    db: str | None,
) -> None:
    """Turn recorded chats into a file of scenarios.

    A trace id gives one scenario, and a filter gives one for each request. A session that you named gives one
    scenario with several turns.
    """
    with reading(db) as store:
        draft = scenario_draft.of_matching(
            store, session, period(since, None, where, zone_for(tz)), is_bad
        )
    if output in (None, "-"):
        return click.echo(draft.yaml.encode(), nl=False)
    try:
        with open_private(str(output), "xb") as file:
            file.write(draft.yaml.encode())
    except OSError as error:
        raise BadInput(f"Cannot write {output}: {error.strerror}.") from None
    for line in (f"Wrote {count(draft.scenarios, 'scenario')} to {output}.", *draft.notes):
        Printer().say(line)
    return None
