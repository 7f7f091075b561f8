"""The `demo` command, which records a scripted agent and serves the pages."""

import os
from collections.abc import Callable

import click

from otel_agent.cli.common import (
    BadInput,
    db_flag,
    db_option,
    explaining_store_errors,
    load_settings,
    need_recording,
)
from otel_agent.cli.run_summary import summarize
from otel_agent.cli.terminal import Printer
from otel_agent.server.command import address_options, serve_until_stopped
from otel_agent.settings import RUN_VARIABLE, Settings, new_session_id


@click.command()
@db_option
@click.option("--no-serve", is_flag=True, help="Stop after the receipt.")
@click.option(
    "--week/--no-week",
    "with_week",
    default=None,
    help="Add a made-up week and a dear run to a store that has no real chats.  "
    "[default: when it serves]",
)
@address_options
def demo(db: str | None, no_serve: bool, with_week: bool | None, host: str, port: int) -> None:
    """Trace a small agent against a scripted model, and serve the pages. Needs no key and no
    network.
    """
    from otel_agent.demo import agent

    settings = load_settings(db=db)
    need_recording()
    click.echo("The model is scripted: no key, no network, no charge. Its costs are what")
    click.echo(f"{agent.MODEL} would bill.\n")

    if with_week is None:
        with_week = not no_serve
    service_name = settings.service_name or "otel-agent-demo"
    if settings.db and with_week:
        with explaining_store_errors(db):
            _add_week(settings, settings.db, db, service_name)

    session = f"demo-{new_session_id()[:6]}"
    os.environ[RUN_VARIABLE] = session
    _record(agent.run, db, session, service_name)
    if settings.db:
        summarize(Printer(), settings.db, session, db, {})
    del os.environ[RUN_VARIABLE]

    if settings.db and not no_serve:
        click.echo()
        serve_until_stopped(settings, host, port)


def _add_week(settings: Settings, path: str, db: str | None, service_name: str) -> None:
    """Add the made-up week and the dear agent's run to a store, and say whether that was done."""
    from otel_agent.demo import dear_agent, week

    chats = week.add(settings, path)
    if not chats:
        click.echo("The store has other chats, so no week was added.\n")
        return
    _record(dear_agent.run, db, dear_agent.SESSION, service_name)
    out = Printer()
    out.say(f"Added a made-up week of {chats:,} chats, and a coding agent that costs too much.")
    out.suggest(f"otel-agent profile {dear_agent.SESSION}{db_flag(db)}")
    out.write()


def _record(run: Callable[[], None], db: str | None, session: str, service_name: str) -> None:
    """Run a scripted agent, and wait until its chats are stored."""
    from otel_agent import bootstrap

    bootstrap.init(db=db, session=session, service_name=service_name)
    run()
    is_stored = bootstrap.flush()
    bootstrap.shutdown()
    if not is_stored:
        raise BadInput("the run could not be recorded")
