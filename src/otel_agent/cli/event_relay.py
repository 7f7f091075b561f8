"""The relay behind `run --events`, which merges the events of all of a program's processes."""

import contextlib
import os
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import click

from otel_agent.analysis.reports.event_stream import RunningTotals
from otel_agent.cli.common import BadInput
from otel_agent.cli.private_files import open_private
from otel_agent.cli.terminal import json_line
from otel_agent.protocols import lenient_json

_POLL_SECONDS = 0.05


@contextlib.contextmanager
def relayed_to(target: str) -> Iterator[str]:
    """Yield a file for a program's processes to append their events to.

    A thread passes the events on to `target`, with one running total.
    """
    try:
        output = open_private(target, "wb")
    except OSError as error:
        raise BadInput(f"Cannot write {target}: {error.strerror}.") from None
    ended = threading.Event()
    with output, tempfile.TemporaryDirectory(prefix="otel-agent-") as folder:
        spool = Path(folder, "events.jsonl")
        spool.touch()
        thread = threading.Thread(target=_relay, args=(spool, output, ended))
        thread.start()
        try:
            yield str(spool)
        finally:
            ended.set()
            thread.join()


def _relay(spool: Path, output: IO[bytes], ended: threading.Event) -> None:
    """Copy each whole line that appears in the spool, and once more after the program ends."""
    totals = RunningTotals()
    unfinished_line = b""
    has_ended = False
    with spool.open("rb") as source:
        try:
            while not has_ended:
                has_ended = ended.wait(_POLL_SECONDS)
                *lines, unfinished_line = (unfinished_line + source.read()).split(b"\n")
                decoded = [lenient_json.decode(line) for line in lines]
                for event in lenient_json.objects(decoded):
                    output.write(json_line(totals.stamp(event)))
                output.flush()
        except OSError as error:
            # The program runs on. What is still buffered must not fail again at the close.
            os.dup2(os.open(os.devnull, os.O_WRONLY), output.fileno())
            if not isinstance(error, BrokenPipeError):
                click.echo(f"otel-agent: cannot write the events: {error.strerror}", err=True)
