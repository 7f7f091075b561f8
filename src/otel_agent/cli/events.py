"""The `events` command, which prints a session's events."""

import contextlib

import click

from otel_agent.analysis.reports.event_stream import stored_events
from otel_agent.cli.common import (
    db_option,
    explaining_store_errors,
    session_argument,
)
from otel_agent.cli.terminal import json_line

_POLL_SECONDS = 0.2


@click.command()
@session_argument
@click.option(
    "--follow",
    "-f",
    is_flag=True,
    help="Keep printing new events. Without SESSION, those of every session.",
)
@db_option
@click.option(
    "--json", is_flag=True, expose_value=False, help="No effect: the output is always JSON."
)
def events(session: str | None, follow: bool, db: str | None) -> None:
    """Print a session's events, one JSON object to a line."""
    poll_seconds = _POLL_SECONDS if follow else None
    with explaining_store_errors(db) as path, contextlib.suppress(KeyboardInterrupt):
        for event in stored_events(path, session, poll_seconds):
            click.echo(json_line(event), nl=False)
