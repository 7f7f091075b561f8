"""Telling `otel-agent run` what happened, even if the program catches our exceptions and has no store."""

import contextlib
import os
import threading
import time
from typing import TYPE_CHECKING, Literal

from otel_agent import settings
from otel_agent.base.guard import guard

if TYPE_CHECKING:
    from otel_agent.tracing.state import Recorder

Kind = Literal["limit", "replay", "live", "unrecorded", "connected"]
# Each process that calls a model keeps a file of this name and its pid. It says OVERDUE if the process has not ended
# since a refusal, and is doing nothing else that we can see.
PROCESS, OVERDUE = "process-", "overdue"

GRACE_SECONDS = 2.0

_watcher: threading.Thread | None = None
_announced: int | None = None  # the pid, which a fork changes


def is_under_run() -> bool:
    return bool(os.environ.get(settings.NOTICES_VARIABLE))


def tell(kind: Kind, message: str) -> None:
    """Only the first of each kind is kept."""
    _write(kind, message, "x")


def _write(name: str, text: str, mode: str) -> None:
    if path := os.environ.get(settings.NOTICES_VARIABLE):
        with (
            contextlib.suppress(OSError),
            open(os.path.join(path, name), mode, encoding="utf-8") as file,
        ):
            file.write(text)


def went_on(recorder: "Recorder") -> None:
    """A call has been let through."""
    global _announced
    if recorder.refused_at or _announced != os.getpid():
        recorder.refused_at, _announced = None, os.getpid()
        _write(f"{PROCESS}{_announced}", "", "w")


def refused(recorder: "Recorder", kind: Literal["limit", "replay"], message: str) -> None:
    """Many programs take a refusal for a server's error, and try again for minutes."""
    global _watcher
    tell(kind, message)
    recorder.refused_at = recorder.refused_at or time.monotonic()
    if is_under_run() and not (_watcher and _watcher.is_alive()):
        _watcher = threading.Thread(
            target=_watch, args=(recorder,), name="otel-agent-refused", daemon=True
        )
        with contextlib.suppress(RuntimeError):  # Python is exiting
            _watcher.start()


def _watch(recorder: "Recorder") -> None:
    with guard:
        while since := recorder.refused_at:
            if time.monotonic() - since >= GRACE_SECONDS and not any(
                one.is_busy for one in list(recorder.unfinished)
            ):
                return _write(f"{PROCESS}{os.getpid()}", OVERDUE, "w")
            time.sleep(GRACE_SECONDS / 10)
    return None
