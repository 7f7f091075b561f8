"""The `forget` command, which erases a user or a session."""

from typing import Literal

import click

from otel_agent.analysis.files import retention
from otel_agent.analysis.words import count
from otel_agent.base.redaction import Redactor
from otel_agent.cli.common import (
    BadInput,
    db_option,
    explaining_store_errors,
    json_option,
    load_settings,
)
from otel_agent.cli.terminal import Printer, progress


@click.command()
@click.option("--user", metavar="ID", help="Everything about this user.")
@click.option("--session", metavar="ID", help="Everything in this session. Give its whole id.")
@click.option("--dry-run", is_flag=True, help="Only say what would be deleted.")
@db_option
@json_option
def forget(
    user: str | None, session: str | None, dry_run: bool, db: str | None, as_json: bool
) -> None:
    """Erase everything about one user or session.

    That is their chats and sub-agents, with all calls, scores, comments and the messages that
    nothing else uses. It also lists the copies that it cannot reach.

    Exits 1 if there was no chat, and 2 if it could not be erased.
    """
    if user and not session:
        forgotten = _erase("user_id", user, db, dry_run=dry_run)
        subject = f'user "{user}"'
    elif session and not user:
        forgotten = _erase("session_id", session, db, dry_run=dry_run)
        subject = f'session "{session}"'
    else:
        raise BadInput("Say whom to forget, with either --user or --session.")
    err = Printer(err=True)
    if as_json:
        Printer().json(forgotten)
    else:
        Printer().say(_summary(forgotten, subject))
        err.say("This command does not reach:")
        for place in forgotten.not_reached:
            err.say(place, first="- ")
    if forgotten.running_chats:
        err.say(
            "Some of them are still running, and will write more. "
            "Run this again when they have ended."
        )
    if not forgotten.chats:
        raise SystemExit(1)


def _erase(
    column: Literal["user_id", "session_id"], value: str, db: str | None, *, dry_run: bool
) -> retention.Forgotten:
    redact = Redactor(load_settings(db=db).redact).text
    try:
        with explaining_store_errors(db) as path, progress("Chats deleted:") as show_progress:
            return retention.forget(path, column, value, redact, dry_run, show_progress)
    except retention.NotErased as error:
        raise BadInput(str(error)) from None


def _summary(forgotten: retention.Forgotten, subject: str) -> str:
    if not forgotten.chats:
        return f"No chat belongs to the {subject}."
    what = f"{count(forgotten.chats, 'chat')} from {count(forgotten.sessions, 'session')}"
    if forgotten.scenario_results:
        what += f", and {count(forgotten.scenario_results, 'scenario result')}"
    if forgotten.shared_chats:
        shared = count(forgotten.shared_chats, "chat")
        what += f". That includes {shared} with calls of other users too"
    if forgotten.dry_run:
        return f"Would delete {what}."
    return f"Deleted {what}."
