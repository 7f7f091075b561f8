"""`export`, `import`, `prune` and `forget`: moving and deleting sessions."""

import contextlib
import io
import re
import tempfile
from collections.abc import Iterator
from datetime import tzinfo
from pathlib import Path
from typing import IO, Literal, cast

import click

from otel_agent.analysis.files import exporting, importing, retention
from otel_agent.analysis.session.tree import find, load
from otel_agent.analysis.times import clock
from otel_agent.analysis.words import count
from otel_agent.base.compression import zstd
from otel_agent.base.redaction import Redactor
from otel_agent.cli import terminal
from otel_agent.cli.common import (
    BadInput,
    db_option,
    explained,
    for_json,
    json_option,
    load_settings,
    moment,
    reading,
    session_argument,
    tz_option,
    zone_for,
)
from otel_agent.cli.terminal import Printer, progress
from otel_agent.settings import is_url, shown_path

# The window reaches back to a long message's readable copy.
_PACKING: dict[int, int] = {
    zstd.CompressionParameter.checksum_flag: 1,
    zstd.CompressionParameter.window_log: 25,
}


@click.command()
@session_argument
@click.option(
    "--output",
    "-o",
    metavar="FILE",
    help="A .jsonl.zst or .jsonl file, or - for stdout.  [default: SESSION.jsonl.zst]",
)
@click.option(
    "--all",
    "everything",
    is_flag=True,
    help="Every session, with the scenario runs and the proxy's keys.",
)
@db_option
@json_option
def export(
    session: str | None, output: str | None, everything: bool, db: str | None, as_json: bool
) -> None:
    """Write a session to one file, with its prompts and answers."""
    if everything and session:
        raise BadInput("Name a session or give --all, not both.")
    with reading(db) as store:
        rest = list(exporting.rest_of_the_store(store)) if everything else []
        names = (
            exporting.all_sessions(store, may_be_none=bool(rest))
            if everything
            else [find(store, session)]
        )
        output = (
            output
            or ("sessions" if everything else re.sub(r"[^\w.-]|^[.-]", "_", names[0])[:60])
            + ".jsonl.zst"
        )
        if output != "-" and not output.lower().endswith((".jsonl", ".zst")):
            raise BadInput(
                f"Cannot tell how to write {output}; end its name with .jsonl.zst or .jsonl."
            )
        with (
            _written(output) as file,
            progress("Sessions exported:" if everything else "Lines written:") as show,
        ):
            for done, name in enumerate(names):
                for number, line in enumerate(exporting.lines(load(store, name))):
                    file.write(f"{terminal.as_json(line)}\n".encode())
                    show(*((done, len(names)) if everything else (number,)))
            file.writelines(f"{terminal.as_json(line)}\n".encode() for line in rest)
    if output != "-" and as_json:
        Printer().json({"output": output, "sessions": names})
    elif output != "-":
        Printer().say(
            f"Wrote {count(len(names), 'session') if everything else f'session {names[0]}'} to {output}"
        )


@contextlib.contextmanager
def _written(output: str) -> Iterator[IO[bytes]]:
    """The file appears whole or not at all, and only its owner can read it."""
    if output == "-":
        yield (stdout := click.open_file("-", "wb"))
        stdout.flush()
        return
    try:
        with tempfile.TemporaryDirectory(prefix=".export-", dir=Path(output).parent) as folder:
            (draft := Path(folder, "draft")).touch(0o600)
            packed = output.lower().endswith(".zst")
            with zstd.open(draft, "wb", options=_PACKING) if packed else draft.open("wb") as file:
                yield cast(IO[bytes], file)
            draft.replace(output)
    except OSError as error:
        raise BadInput(f"Cannot write {output}: {error.strerror}.") from None


@click.command("import")
@click.argument("file", type=click.File("rb"))
@db_option
@json_option
def import_(file: io.BufferedReader, db: str | None, as_json: bool) -> None:
    """Add an exported file to the store. Nothing is stored twice, and nothing is deleted."""
    try:
        with explained(db) as path, progress("Lines checked:") as show:
            done = importing.into_store(path, importing.read(file, show))
    except importing.Damaged as error:
        raise BadInput(f"{file.name}, {error}. Nothing was imported.") from None
    if as_json:
        return Printer().json(done)
    what = (
        f"session {done.sessions[0]}"
        if len(done.sessions) == 1
        else count(len(done.sessions), "session")
    )
    known = f", and {done.chats - done.new_chats:,} that it had" * (done.chats > done.new_chats)
    more = f" It also got {count(done.new_runs, 'scenario run')} and {count(done.new_keys, 'proxy key')}."
    more *= bool(done.new_runs or done.new_keys)
    return Printer().say(
        f"Imported {what} into {shown_path(path)}: {count(done.new_chats, 'new chat')}{known}.{more}"
    )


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

    With both options, a chat goes only if both say so. A running chat always stays, and so does one that the
    [[budgets]] still count.
    """
    if older_than is None and keep is None:
        raise BadInput("Say what to delete, with --older-than 30d or --keep 10.")
    if re.fullmatch(r"[\d.]+ ?m(o|onths?)?", (older_than or "").strip(), re.IGNORECASE):
        raise BadInput(
            "--older-than: for minutes write 30min, and for months give days, such as 180d."
        )
    zone = zone_for(tz)
    before = moment("--older-than", older_than, zone)
    with explained(db) as path, progress("Chats deleted:") as show:
        done = retention.prune(path, before, keep, load_settings(db=db).budgets, dry_run, show)
    if as_json:
        return Printer().json(for_json(done, tz))
    what = f"{count(done.chats, 'chat')} from {count(done.sessions, 'session')}"
    what += f", begun before {clock(done.before, zone)[:16]} {zone}" if done.before else ""
    space = "" if is_url(path) else f", and freed {done.freed_bytes / 1e6:,.2f} MB"
    runs = (
        f" That includes the last chats of {count(done.runs, 'scenario run')}, whose results go too."
        * bool(done.runs)
    )
    Printer().say(f"Would delete {what}.{runs}" if dry_run else f"Deleted {what}{space}.{runs}")
    if done.held_back_by_budgets:
        Printer().say("Later chats stay, because the [[budgets]] still count them.")
    return None


@click.command()
@click.option("--user", metavar="ID", help="Everything about this user.")
@click.option("--session", metavar="ID", help="Everything in this session. Give its whole id.")
@click.option("--dry-run", is_flag=True, help="Only say what would be deleted.")
@db_option
@json_option
def forget(
    user: str | None, session: str | None, dry_run: bool, db: str | None, as_json: bool
) -> None:
    """Erase everything about one user or session. Exits 1 if there was no chat, and 2 if it could not be erased.

    That is their chats and sub-agents, with all calls, scores, comments and the messages that nothing else uses.
    It also lists the copies that it cannot reach.
    """
    if bool(user) == bool(session):
        raise BadInput("Say whom to forget, with either --user or --session.")
    redact = Redactor(load_settings(db=db).redact).text
    column: Literal["user_id", "session_id"] = "user_id" if user else "session_id"
    try:
        with explained(db) as path, progress("Chats deleted:") as show:
            done = retention.forget(path, column, user or session or "", redact, dry_run, show)
    except retention.NotErased as error:
        raise BadInput(str(error)) from None
    what = f"{count(done.chats, 'chat')} from {count(done.sessions, 'session')}"
    what += f", and {count(done.scenario_results, 'scenario result')}" * bool(done.scenario_results)
    if done.shared_chats:
        what += f". That includes {count(done.shared_chats, 'chat')} with calls of other users too"
    if as_json:
        Printer().json(done)
    elif done.chats:
        Printer().say(f"{'Would delete' if dry_run else 'Deleted'} {what}.")
    else:
        Printer().say(
            f'No chat belongs to the {"user" if user else "session"} "{user or session}".'
        )
    if not as_json:
        Printer(err=True).say("This command does not reach:")
        for place in done.not_reached:
            Printer(err=True).say(place, "- ")
    if done.running_chats:
        Printer(err=True).say(
            "Some of them are still running, and will write more. Run this again when they have ended."
        )
    raise SystemExit(0 if done.chats else 1)
