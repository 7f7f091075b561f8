"""Telling `otel-agent run` what happened, through files in a folder that it names.

That works even if the program catches our exceptions and has no store.
"""

import contextlib
import os
import threading
import time
from typing import Literal

from otel_agent import settings
from otel_agent.base.guard import guard
from otel_agent.tracing.state import Recorder

Kind = Literal["limit", "replay", "live", "unrecorded", "connected"]

# Each process that calls a model keeps a file whose name is this and its pid.
PROCESS = "process-"
# That file says this if the process has not ended since a refusal, and is idle as far as we see.
OVERDUE = "overdue"
GRACE_SECONDS = 2.0  # from a refusal until the process is overdue

_watcher: threading.Thread | None = None
_announced_pid: int | None = None  # a fork changes the pid, so the child announces itself too


def is_under_run() -> bool:
    """Whether `otel-agent run` started this program."""
    return bool(os.environ.get(settings.NOTICES_VARIABLE))


def leave_notice(kind: Kind, message: str) -> None:
    """Leave a notice. Only the first of each kind is kept."""
    _write(kind, message, mode="x")


def note_call_allowed(recorder: Recorder) -> None:
    """Note that a call has been let through, so the process is at work and not overdue."""
    global _announced_pid
    if recorder.refused_at or _announced_pid != os.getpid():
        recorder.refused_at = None
        _announced_pid = os.getpid()
        _write_process_file("")


def note_call_refused(recorder: Recorder, kind: Literal["limit", "replay"], message: str) -> None:
    """Leave a notice of a refused call, and watch whether the process then ends.

    Many programs take a refusal for a server's error, and try again for minutes.
    """
    global _watcher
    leave_notice(kind, message)
    recorder.refused_at = recorder.refused_at or time.monotonic()
    is_watching = _watcher is not None and _watcher.is_alive()
    if is_under_run() and not is_watching:
        _watcher = threading.Thread(
            target=_watch, args=(recorder,), name="otel-agent-refused", daemon=True
        )
        with contextlib.suppress(RuntimeError):  # Python is exiting
            _watcher.start()


def _watch(recorder: Recorder) -> None:
    """Mark the process as overdue once its grace is over, unless a call gets through first."""
    with guard:
        while refused_at := recorder.refused_at:
            if time.monotonic() - refused_at >= GRACE_SECONDS and not _is_busy(recorder):
                _write_process_file(OVERDUE)
                return
            time.sleep(GRACE_SECONDS / 10)


def _is_busy(recorder: Recorder) -> bool:
    return any(work.is_busy for work in list(recorder.unfinished))


def _write_process_file(text: str) -> None:
    _write(f"{PROCESS}{os.getpid()}", text, mode="w")


def _write(name: str, text: str, *, mode: str) -> None:
    """Write a file in the run's folder, if there is a run. A failure is passed over."""
    folder = os.environ.get(settings.NOTICES_VARIABLE)
    if not folder:
        return
    path = os.path.join(folder, name)
    with contextlib.suppress(OSError), open(path, mode, encoding="utf-8") as file:
        file.write(text)
