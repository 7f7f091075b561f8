"""The `export` command, which writes sessions to a file."""

import contextlib
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, cast

import click

from otel_agent.analysis.files import exporting
from otel_agent.analysis.session.tree import find, load
from otel_agent.analysis.stores import Snapshot
from otel_agent.analysis.words import count
from otel_agent.base.compression import zstd
from otel_agent.cli.common import (
    BadInput,
    db_option,
    json_option,
    reading,
    session_argument,
)
from otel_agent.cli.private_files import OWNER_ONLY
from otel_agent.cli.terminal import Printer, json_line, progress

_STDOUT = "-"
_ZSTD_OPTIONS: dict[int, int] = {
    zstd.CompressionParameter.checksum_flag: 1,
    # The window reaches back to a long message's readable copy.
    zstd.CompressionParameter.window_log: 25,
}
# A character such as / or a space, or a leading dot or dash.
_UNSAFE_IN_A_FILE_NAME = re.compile(r"[^\w.-]|^[.-]")
_MAX_NAME_CHARACTERS = 60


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
        if everything:
            output = output or "sessions.jsonl.zst"
            session_ids = _export_store(store, output)
            what = count(len(session_ids), "session")
        else:
            session_id = find(store, session)
            output = output or _file_name(session_id)
            _export_session(store, session_id, output)
            session_ids = [session_id]
            what = f"session {session_id}"
    if output == _STDOUT:
        return
    if as_json:
        Printer().json({"output": output, "sessions": session_ids})
    else:
        Printer().say(f"Wrote {what} to {output}")


def _file_name(session_id: str) -> str:
    return _UNSAFE_IN_A_FILE_NAME.sub("_", session_id)[:_MAX_NAME_CHARACTERS] + ".jsonl.zst"


def _export_session(store: Snapshot, session_id: str, output: str) -> None:
    with _open_output(output) as file, progress("Lines written:") as show_progress:
        for written, line in enumerate(exporting.lines(load(store, session_id))):
            file.write(json_line(line))
            show_progress(written)


def _export_store(store: Snapshot, output: str) -> list[str]:
    """Write every session, and then what belongs to none. Return the sessions' ids."""
    other_lines = list(exporting.rest_of_the_store(store))
    session_ids = exporting.all_sessions(store, may_be_none=bool(other_lines))
    with _open_output(output) as file, progress("Sessions exported:") as show_progress:
        for exported, session_id in enumerate(session_ids):
            for line in exporting.lines(load(store, session_id)):
                file.write(json_line(line))
                show_progress(exported, len(session_ids))
        for line in other_lines:
            file.write(json_line(line))
    return session_ids


@contextlib.contextmanager
def _open_output(output: str) -> Iterator[IO[bytes]]:
    """Open stdout, or a file that appears whole or not at all, and that only its owner can read."""
    if output == _STDOUT:
        stdout = click.open_file(_STDOUT, "wb")
        yield stdout
        stdout.flush()
        return
    if not output.lower().endswith((".jsonl", ".zst")):
        raise BadInput(
            f"Cannot tell how to write {output}; end its name with .jsonl.zst or .jsonl."
        )
    try:
        with tempfile.TemporaryDirectory(prefix=".export-", dir=Path(output).parent) as folder:
            draft = Path(folder, "draft")
            draft.touch(OWNER_ONLY)
            with _open_draft(draft, compressed=output.lower().endswith(".zst")) as file:
                yield file
            draft.replace(output)
    except OSError as error:
        raise BadInput(f"Cannot write {output}: {error.strerror}.") from None


def _open_draft(draft: Path, *, compressed: bool) -> IO[bytes]:
    if compressed:
        return cast(IO[bytes], zstd.open(draft, "wb", options=_ZSTD_OPTIONS))
    return draft.open("wb")
