"""The `prune` command, which deletes old chats."""

import re
from datetime import tzinfo

import click

from otel_agent.analysis.files import retention
from otel_agent.analysis.words import count
from otel_agent.cli.common import (
    BadInput,
    db_option,
    explaining_store_errors,
    for_json,
    json_option,
    load_settings,
    moment,
    to_the_minute,
    tz_option,
    zone_for,
)
from otel_agent.cli.terminal import Printer, progress
from otel_agent.settings import is_url

# An age such as "6m", "6mo" or "6 months". Reading it as minutes would delete far too much.
_MINUTES_OR_MONTHS = re.compile(r"[\d.]+ ?m(o|onths?)?", re.IGNORECASE)


@click.command()
@click.option(
    "--older-than",
    metavar="WHEN",
    help="Delete requests from before an age, such as 30d, or a date.",
)
@click.option(
    "--keep", type=click.IntRange(0, 1 << 31), metavar="N", help="Keep the latest N sessions."
)
@click.option("--dry-run", is_flag=True, help="Only say what would be deleted.")
@db_option
@tz_option
@json_option
def prune(
    older_than: str | None,
    keep: int | None,
    dry_run: bool,
    tz: tzinfo | None,
    db: str | None,
    as_json: bool,
) -> None:
    """Delete old chats, and the messages that only they used.

    With both options, a chat goes only if both say so. A running chat always stays, and so does
    one that the [[budgets]] still count.
    """
    if older_than is None and keep is None:
        raise BadInput("Say what to delete, with --older-than 30d or --keep 10.")
    if older_than and _MINUTES_OR_MONTHS.fullmatch(older_than.strip()):
        raise BadInput(
            "--older-than: for minutes write 30min, and for months give days, such as 180d."
        )
    zone = zone_for(tz)
    before = moment("--older-than", older_than, zone)
    with explaining_store_errors(db) as path, progress("Chats deleted:") as show_progress:
        budgets = load_settings(db=db).budgets
        pruned = retention.prune(path, before, keep, budgets, dry_run, show_progress)
    out = Printer()
    if as_json:
        out.json(for_json(pruned, tz))
        return
    out.say(_summary(pruned, path, zone))
    if pruned.held_back_by_budgets:
        out.say("Later chats stay, because the [[budgets]] still count them.")


def _summary(pruned: retention.Pruned, path: str, zone: tzinfo) -> str:
    what = f"{count(pruned.chats, 'chat')} from {count(pruned.sessions, 'session')}"
    if pruned.before:
        what += f", begun before {to_the_minute(pruned.before, zone)} {zone}"
    if pruned.dry_run:
        text = f"Would delete {what}."
    elif is_url(path):
        text = f"Deleted {what}."
    else:
        text = f"Deleted {what}, and freed {pruned.freed_bytes / 1e6:,.2f} MB."
    if pruned.runs:
        runs = count(pruned.runs, "scenario run")
        text += f" That includes the last chats of {runs}, whose results go too."
    return text
