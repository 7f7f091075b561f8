"""The `report` command, which prints a session's receipt."""

import click

from otel_agent.analysis.reports import report as reports
from otel_agent.analysis.selection import Condition
from otel_agent.analysis.session.tree import load
from otel_agent.cli.common import (
    db_option,
    json_option,
    reading,
    session_argument,
    where_option,
)
from otel_agent.cli.receipt import show_receipt
from otel_agent.cli.terminal import Printer


@click.command()
@session_argument
@where_option
@db_option
@json_option
def report(
    session: str | None, where: tuple[Condition, ...], db: str | None, as_json: bool
) -> None:
    """Print a receipt, with a row for each user request."""
    with reading(db) as store:
        loaded = load(store, session)
        receipt = reports.of_matching(loaded, where) if where else reports.report(loaded)
    out = Printer()
    if as_json:
        out.json(receipt)
    else:
        out.say(f"Session {receipt.session_id}", bold=True)
        show_receipt(out, receipt.chats, receipt)
