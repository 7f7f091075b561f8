"""Starts the program of `otel-agent run`, passes signals on, and ends it if it will not stop."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import psutil

from otel_agent import settings
from otel_agent.cli.common import BadInput
from otel_agent.tracing.budgets import run_budgets
from otel_agent.tracing.notices import OVERDUE, PROCESS

# What the program's processes have reported, by the kinds in `tracing.notices`. We add the kinds
# "ended" and "overrun" ourselves.
Notices = dict[str, str]

_POLL_SECONDS = 0.2
_SECONDS_TO_EXIT = 2.0
_ENDED = "the program did not exit after that, so it was ended"


class Outcome(NamedTuple):
    """How a program's run ended."""

    status: int  # negative for a signal
    notices: Notices


def supervise(
    command: Sequence[str],
    variables: Mapping[str, str],
    max_cost_usd: float | None,
    *,
    ends_if_refused: bool,
    keeps_stdout: bool,
) -> Outcome:
    """Run the program until it exits.

    With `ends_if_refused`, a program that hangs on after a limit or a replay has refused its call
    is ended. Without `keeps_stdout`, its output goes to stderr.
    """
    with (
        tempfile.TemporaryDirectory() as notices_folder,
        tempfile.TemporaryDirectory() as budgets_folder,
    ):
        spending_path = os.path.join(budgets_folder, "spending.sqlite")
        run_file = run_budgets.RunFile(spending_path, max_cost_usd)
        environment = {**os.environ, **variables, settings.NOTICES_VARIABLE: notices_folder}
        if ends_if_refused:
            environment |= run_budgets.create(run_file)
            # A background job ignores SIGINT. The program would inherit that, and ignore ours.
            signal.signal(signal.SIGINT, signal.default_int_handler)
        child = _start(command, environment, keeps_stdout=keeps_stdout)
        was_ended = False
        with _forwarding_signals(child):
            if ends_if_refused:
                was_ended = _wait_or_end(child, Path(notices_folder))
            else:
                child.wait()
        notices = _read_notices(Path(notices_folder))
        overrun = run_budgets.overrun(run_file)
    if overrun:
        notices["overrun"] = overrun
    if was_ended:
        notices["ended"] = _ENDED
    return Outcome(child.returncode, notices)


def _start(
    command: Sequence[str], environment: Mapping[str, str], *, keeps_stdout: bool
) -> "subprocess.Popen[bytes]":
    stdout = None if keeps_stdout else sys.stderr
    # Windows would look beside the base interpreter first, and so miss the active venv.
    found = shutil.which(command[0], path=environment.get("PATH")) or command[0]
    try:
        return subprocess.Popen(
            [found, *command[1:]], env=environment, stdout=stdout, close_fds=False
        )
    except OSError as error:
        program = command[0]
        problem = f"cannot run {program}: {error.strerror}"
        if program.endswith(".py"):
            problem += f"; for a script, use: otel-agent run -- python {program}"
        raise BadInput(problem) from None


def _read_notices(folder: Path) -> Notices:
    return {file.name: file.read_text("utf-8", "replace") for file in folder.iterdir()}


@contextlib.contextmanager
def _forwarding_signals(child: "subprocess.Popen[bytes]") -> Iterator[None]:
    """Pass on to the program each signal that asks us to stop."""

    def forward(number: int, _frame: object) -> None:
        # Ctrl-C at a terminal has reached the program already, and twice can mean something else.
        # On Windows it has no other source, and cannot be sent.
        if number == signal.SIGINT and (sys.platform == "win32" or _has_terminal()):
            return
        child.send_signal(number)

    numbers = [signal.SIGINT, signal.SIGTERM]
    if hasattr(signal, "SIGHUP"):  # Windows lacks it
        numbers.append(signal.SIGHUP)
    previous_handlers = {number: signal.signal(number, forward) for number in numbers}
    try:
        yield
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)


def _has_terminal() -> bool:
    """Whether stdin, stdout or stderr is a terminal."""
    return any(os.isatty(descriptor) for descriptor in (0, 1, 2))


def _wait_or_end(child: "subprocess.Popen[bytes]", notices_folder: Path) -> bool:
    """Wait for the program to exit, or end it once it is overdue. Return whether we ended it."""
    while not _is_overdue(notices_folder):
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(_POLL_SECONDS)
            return False
    _end(child)
    return True


def _is_overdue(notices_folder: Path) -> bool:
    """Whether every living process that calls a model has been refused, and has not exited.

    One stopped worker is no reason to end the others.
    """
    states = set()
    for file in notices_folder.glob(f"{PROCESS}*"):
        pid = int(file.name.removeprefix(PROCESS))
        if psutil.pid_exists(pid):
            states.add(file.read_text("utf-8"))
    return states == {OVERDUE}


def _end(child: "subprocess.Popen[bytes]") -> None:
    """End the program and its descendants, with ever stronger signals.

    The first is that of Ctrl-C, which gets past retries and lets the program clean up.
    """
    alive: list[psutil.Process] = []
    with contextlib.suppress(psutil.Error):
        program = psutil.Process(child.pid)
        alive = [program, *program.children(recursive=True)]
    for number in (signal.SIGINT, signal.SIGTERM, getattr(signal, "SIGKILL", signal.SIGTERM)):
        for process in alive:
            # The process may have ended, and Windows lacks some signals.
            with contextlib.suppress(psutil.Error, ValueError):
                process.send_signal(number)
        _, alive = psutil.wait_procs(alive, _SECONDS_TO_EXIT)
        if not alive:
            break
    child.wait()
