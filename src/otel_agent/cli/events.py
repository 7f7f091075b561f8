"""`events`, and the relay behind `run --events`."""

import contextlib
import os
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import click

from otel_agent.analysis.reports.event_stream import Event, RunningTotals, stored_events
from otel_agent.cli.common import BadInput, db_option, explained, session_argument
from otel_agent.cli.private_files import open_private
from otel_agent.cli.terminal import as_json
from otel_agent.protocols import lenient_json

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
    with explained(db) as path, contextlib.suppress(KeyboardInterrupt):
        for event in stored_events(path, session, _POLL_SECONDS if follow else None):
            click.echo(_line(event), nl=False)


def _line(event: Event) -> bytes:
    return f"{as_json(event)}\n".encode()


@contextlib.contextmanager
def relayed_to(target: str) -> Iterator[str]:
    """Gives a file for a program's processes to append their events to, and passes them on with one running total."""
    try:
        output = open_private(target, "wb")
    except OSError as error:
        raise BadInput(f"Cannot write {target}: {error.strerror}.") from None
    ended = threading.Event()
    with output, tempfile.TemporaryDirectory(prefix="otel-agent-") as folder:
        (spool := Path(folder, "events.jsonl")).touch()
        thread = threading.Thread(target=_relay, args=(spool, output, ended))
        thread.start()
        try:
            yield str(spool)
        finally:
            ended.set()
            thread.join()


def _relay(spool: Path, output: IO[bytes], ended: threading.Event) -> None:
    totals, rest, last = RunningTotals(), b"", False
    with spool.open("rb") as source:
        try:
            while not last:
                last = ended.wait(_POLL_SECONDS / 4)
                *lines, rest = (rest + source.read()).split(b"\n")
                events = lenient_json.objects([*map(lenient_json.decode, lines)])
                output.writelines(_line(totals.stamp(event)) for event in events)
                output.flush()
        except OSError as error:  # the program runs on
            os.dup2(os.open(os.devnull, os.O_WRONLY), output.fileno())
            if not isinstance(error, BrokenPipeError):
                click.echo(f"otel-agent: cannot write the events: {error.strerror}", err=True)
