"""Starting the program of `otel-agent run`, passing signals on to it, and ending it if it will not stop."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import psutil

from otel_agent import settings
from otel_agent.cli.common import BadInput
from otel_agent.tracing.budgets import run_budgets
from otel_agent.tracing.notices import OVERDUE, PROCESS

# What the program's processes have told us, by the kinds in `tracing.notices`. "ended" and "overrun" are our own.
Notices = dict[str, str]

_POLL_SECONDS, _SECONDS_TO_EXIT = 0.2, 2.0
_ENDED = "the program did not exit after that, so it was ended"


def supervise(
    command: Sequence[str],
    variables: Mapping[str, str],
    max_cost_usd: float | None,
    *,
    ends_if_refused: bool,
    keeps_stdout: bool,
) -> tuple[int, Notices]:
    """Run the program. Return its exit status, which is negative for a signal, and its notices."""
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as budgets_folder:
        run_file = run_budgets.RunFile(
            os.path.join(budgets_folder, "spending.sqlite"), max_cost_usd
        )
        environment = {**os.environ, **variables, settings.NOTICES_VARIABLE: folder}
        if ends_if_refused:
            environment |= run_budgets.create(run_file)
            # Or a background job's program would inherit that it ignores our SIGINT
            signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            child = subprocess.Popen(
                command,
                env=environment,
                stdout=None if keeps_stdout else sys.stderr,
                close_fds=False,
            )
        except OSError as error:
            hint = (
                "; for a script, use: otel-agent run -- python " + command[0]
                if command[0].endswith(".py")
                else ""
            )
            raise BadInput(f"cannot run {command[0]}: {error.strerror}{hint}") from None
        was_ended = _wait(child, Path(folder) if ends_if_refused else None)
        notices = {file.name: file.read_text("utf-8", "replace") for file in Path(folder).iterdir()}
        if overrun := run_budgets.overrun(run_file):
            notices["overrun"] = overrun
    return child.returncode, notices | ({"ended": _ENDED} if was_ended else {})


def _wait(child: "subprocess.Popen[bytes]", folder: Path | None) -> bool:
    """True if we ended it, which we may only if there is a `folder` of notices."""

    def forward(number: int, _: object) -> None:
        # Ctrl-C at a terminal has reached the program already, and twice can mean something else to it.
        if number != signal.SIGINT or not any(map(os.isatty, (0, 1, 2))):
            child.send_signal(number)

    numbers = [
        getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)
    ]
    handlers = {number: signal.signal(number, forward) for number in numbers}
    try:
        while not (folder and _is_overdue(folder)):
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(_POLL_SECONDS if folder else None)
                return False
        _end(child)
        return True
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _is_overdue(folder: Path) -> bool:
    """One stopped worker is no reason to end the others."""
    files = (
        file
        for file in folder.glob(f"{PROCESS}*")
        if psutil.pid_exists(int(file.name.removeprefix(PROCESS)))
    )
    return {file.read_text("utf-8") for file in files} == {OVERDUE}


def _end(child: "subprocess.Popen[bytes]") -> None:
    """First as Ctrl-C would, which gets past retries and lets the program clean up."""
    family: list[psutil.Process] = []
    with contextlib.suppress(psutil.Error):
        top = psutil.Process(child.pid)
        family = [top, *top.children(recursive=True)]
    for number in (signal.SIGINT, signal.SIGTERM, getattr(signal, "SIGKILL", signal.SIGTERM)):
        for process in family:
            with contextlib.suppress(
                psutil.Error, ValueError
            ):  # it has ended, or Windows lacks the signal
                process.send_signal(number)
        if not (family := psutil.wait_procs(family, _SECONDS_TO_EXIT)[1]):
            break
    child.wait()
