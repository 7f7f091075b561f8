"""The `scenarios` command, which turns recorded chats into a file of scenarios."""

from datetime import tzinfo

import click

from otel_agent.analysis.words import count
from otel_agent.cli.common import (
    BadInput,
    db_option,
    period,
    reading,
    session_argument,
    since_option,
    tz_option,
    where_option,
    zone_for,
)
from otel_agent.cli.private_files import open_private
from otel_agent.cli.terminal import Printer
from otel_agent.evals import scenario_draft
from otel_agent.store.read.filters import Condition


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

    A trace id gives one scenario, and a filter gives one for each request. A session that you named
    gives one scenario with several turns.
    """
    with reading(db) as store:
        selected_period = period(since, None, where, zone_for(tz))
        draft = scenario_draft.of_matching(store, session, selected_period, is_bad=is_bad)
    if output is None or output == "-":
        click.echo(draft.yaml.encode(), nl=False)
    else:
        _write_file(draft, output)


def _write_file(draft: scenario_draft.Draft, path: str) -> None:
    """Write a draft to a file that does not exist yet, and say what the user still has to do."""
    try:
        with open_private(path, "xb") as file:
            file.write(draft.yaml.encode())
    except OSError as error:
        raise BadInput(f"Cannot write {path}: {error.strerror}.") from None
    out = Printer()
    out.say(f"Wrote {count(draft.scenario_count, 'scenario')} to {path}.")
    for note in draft.notes:
        out.say(note)
