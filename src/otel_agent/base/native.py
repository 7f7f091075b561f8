"""Real threads and real locks, also in a program that gevent has patched, or patches later.

gevent turns `threading`'s threads into greenlets. Our writer would then stop the whole program while it waits for
SQLite, and a forked worker would inherit it in the middle of a wait.
"""

import contextlib
import importlib.machinery
import importlib.util
import sys
import threading
import time
from _queue import Empty, SimpleQueue
from collections.abc import Callable
from typing import Any

from otel_agent.base.guard import guard

__all__ = ["RLock", "SimpleQueue", "sleep", "start_thread", "wait"]

_TURN_SECONDS = 0.005


def _unpatched_thread_module() -> Any:
    """A second copy of the built-in module, which no library has touched."""
    loader = importlib.machinery.BuiltinImporter
    module = importlib.util.module_from_spec(importlib.machinery.ModuleSpec("_thread", loader))  # type: ignore[arg-type]
    loader.exec_module(module)
    return module


_thread = _unpatched_thread_module()

# Reentrant, because the garbage collector and signal handlers can enter our code at any point.
RLock: Callable[[], threading.RLock] = _thread.RLock


def start_thread(work: Callable[[], object]) -> bool:
    """It does not keep the program alive. False if Python is exiting, or is out of threads."""

    def run() -> None:
        with guard:
            work()

    try:
        _thread.start_new_thread(run, ())
    except RuntimeError:
        return False
    return True


def sleep(seconds: float) -> None:
    """Pause one of our own threads. gevent may have patched `time.sleep`."""
    wait(SimpleQueue(), seconds)


def wait(signals: "SimpleQueue[bool]", seconds: float, *, politely: bool = False) -> bool:
    """Return the next signal, or False if none comes in time.

    With `politely`, the program's other greenlets run meanwhile, and it may return False early.
    """
    gevent = sys.modules.get("gevent") if politely else None
    if (
        gevent
        and time.sleep is getattr(gevent, "sleep", None)
        and gevent.getcurrent() is not gevent.get_hub()
    ):
        time.sleep(min(seconds, _TURN_SECONDS))
        seconds = 0
    with contextlib.suppress(Empty):
        return signals.get(timeout=min(max(0, seconds), threading.TIMEOUT_MAX))
    return False
