"""`otel-agent demo`."""

import os

import click

from otel_agent import settings
from otel_agent.cli.common import (
    BadInput,
    db_option,
    explained,
    load_settings,
    need_recording,
)
from otel_agent.cli.run_summary import summarize
from otel_agent.cli.terminal import Printer
from otel_agent.server.command import address_options, serve_until_stopped
from otel_agent.settings import new_session_id


@click.command()
@db_option
@click.option("--no-serve", is_flag=True, help="Stop after the receipt.")
@click.option(
    "--week/--no-week",
    "with_week",
    default=None,
    help="Add a made-up week to a store that has no real chats.  [default: when it serves]",
)
@address_options
def demo(db: str | None, no_serve: bool, with_week: bool | None, host: str, port: int) -> None:
    """Trace a small agent against a scripted model, and serve the pages. Needs no key and no network."""
    from otel_agent import bootstrap
    from otel_agent.demo import agent, week

    chosen, session = load_settings(db=db), f"demo-{new_session_id()[:6]}"
    need_recording()
    click.echo(
        f"The model is scripted: no key, no network, no charge. Its costs are what\n{agent.MODEL} would bill.\n"
    )
    if chosen.db and (not no_serve if with_week is None else with_week):
        with explained(db):
            chats = week.add(chosen, chosen.db)
        added = (
            f"Added a made-up week of {chats:,} chats."
            if chats
            else "The store has other chats, so no week was added."
        )
        click.echo(f"{added}\n")
    os.environ[settings.RUN_VARIABLE] = session
    bootstrap.init(db=db, session=session, service_name=chosen.service_name or "otel-agent-demo")
    agent.run()
    stored = bootstrap.flush()
    bootstrap.shutdown()
    if not stored:
        raise BadInput("the run could not be recorded")
    if chosen.db:
        summarize(Printer(), chosen.db, session, db, {})
    del os.environ[settings.RUN_VARIABLE]
    if chosen.db and not no_serve:
        click.echo()
        serve_until_stopped(chosen, host, port)
