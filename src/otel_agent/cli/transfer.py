"""`export`, `import` and `prune`: moving and deleting sessions."""

import contextlib
import io
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, cast

import click

from otel_agent.analysis.files import exporting, importing
from otel_agent.analysis.session.tree import find, load
from otel_agent.analysis.words import count
from otel_agent.base.compression import zstd
from otel_agent.cli import terminal
from otel_agent.cli.common import BadInput, db_option, explained, json_option, reading, session_argument, shown_path
from otel_agent.cli.reports import minute
from otel_agent.cli.terminal import Printer, progress
from otel_agent.cli.usage import moment
from otel_agent.settings import is_url
from otel_agent.store.db import migrations
from otel_agent.store.db.database import open_database
from otel_agent.store.db.snapshots import snapshot
from otel_agent.store.read import sessions
from otel_agent.store.write import parcels, pruning

# The window reaches back to a long message's readable copy.
_PACKING: dict[int, int] = {zstd.CompressionParameter.checksum_flag: 1, zstd.CompressionParameter.window_log: 25}


@click.command()
@session_argument
@click.option(
    "--output", "-o", metavar="FILE", help="A .jsonl.zst or .jsonl file, or - for stdout.  [default: SESSION.jsonl.zst]"
)
@click.option("--all", "everything", is_flag=True, help="Every session, one after another.")
@db_option
@json_option
def export(session: str | None, output: str | None, everything: bool, db: str | None, as_json: bool) -> None:
    """Write a session to one file, with its prompts and answers."""
    if everything and session:
        raise BadInput("Name a session or give --all, not both.")
    with reading(db) as store:
        names = [find(store, session)]
        names = sessions.names(store)[::-1] if everything else names
        output = output or ("sessions" if everything else re.sub(r"[^\w.-]|^[.-]", "_", names[0])[:60]) + ".jsonl.zst"
        if output != "-" and not output.lower().endswith((".jsonl", ".zst")):
            raise BadInput(f"Cannot tell how to write {output}; end its name with .jsonl.zst or .jsonl.")
        with _written(output) as file, progress("Sessions exported:" if everything else "Lines written:") as show:
            for done, name in enumerate(names):
                for number, line in enumerate(exporting.lines(load(store, name))):
                    file.write(f"{terminal.as_json(line)}\n".encode())
                    show(*((done, len(names)) if everything else (number,)))
    if output != "-" and as_json:
        Printer().json({"output": output, "sessions": names})
    elif output != "-":
        Printer().say(f"Wrote {count(len(names), 'session') if everything else f'session {names[0]}'} to {output}")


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
    with explained(db) as path, open_database(path) as database:
        try:
            with progress("Lines checked:") as show:
                found = importing.read(file, show)
        except importing.Damaged as error:
            raise BadInput(f"{file.name}, {error}. Nothing was imported.") from None
        new = database.write(lambda connection: sum(parcels.unpack(connection, parcel) for parcel in found))
    names, chats = [parcel.session_id for parcel in found], sum(len(parcel.rows["chat"]) for parcel in found)
    if as_json:
        return Printer().json({"sessions": names, "chats": chats, "new_chats": new})
    what = f"session {names[0]}" if len(names) == 1 else count(len(names), "session")
    known = f", and {chats - new:,} that it had" if chats > new else ""
    return Printer().say(f"Imported {what} into {shown_path(path)}: {count(new, 'new chat')}{known}.")


@click.command()
@click.option("--older-than", metavar="WHEN", help="Requests that began before this: an age such as 30d, or a date.")
@click.option("--keep", type=click.IntRange(0, 1 << 31), metavar="N", help="All but the latest N sessions.")
@click.option("--dry-run", is_flag=True, help="Only say what would go.")
@db_option
@json_option
def prune(older_than: str | None, keep: int | None, dry_run: bool, db: str | None, as_json: bool) -> None:
    """Delete old chats, and the messages that only they used.

    With both options, a chat goes only if both say so. A running chat always stays.
    """
    if older_than is None and keep is None:
        raise BadInput("Say what to delete, with --older-than 30d or --keep 10.")
    if re.fullmatch(r"[\d.]+ ?m(o|onths?)?", (older_than or "").strip(), re.IGNORECASE):
        raise BadInput("--older-than: for minutes write 30min, and for months give days, such as 180d.")
    before = moment("--older-than", older_than)
    with explained(db) as path:
        with snapshot(path) as store:
            plan, is_ours = pruning.plan(store, before, keep), bool(migrations.version(store))
        size = _size(path)
        if not dry_run and (plan.chats or is_ours):
            with open_database(path) as database, progress("Chats deleted:") as show:
                pruning.carry_out(database, plan, show)
    freed = max(0, size - _size(path))
    if as_json:
        return Printer().json(
            {
                "dry_run": dry_run,
                "before": before,
                "chats": len(plan.chats),
                "sessions": plan.sessions,
                "freed_bytes": freed,
            }
        )
    what = f"{count(len(plan.chats), 'chat')} from {count(plan.sessions, 'session')}"
    what += f", begun before {minute(before)} UTC" if before else ""
    space = "" if is_url(path) else f", and freed {freed / 1e6:,.2f} MB"
    return Printer().say(f"Would delete {what}." if dry_run else f"Deleted {what}{space}.")


def _size(path: str) -> int:
    return sum(os.path.getsize(name) for name in (path, f"{path}-wal") if os.path.exists(name))
