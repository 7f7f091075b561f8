"""Real threads and real locks, even in a program that gevent has patched or patches later.

gevent turns `threading`'s threads into greenlets. Our writer would then stop the whole program
while it waits for SQLite, and a forked worker would inherit the writer in the middle of a wait.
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

_GREENLET_TURN_SECONDS = 0.005


def _unpatched_thread_module() -> Any:
    """Load a second copy of the built-in `_thread` module, which no library has patched."""
    loader = importlib.machinery.BuiltinImporter
    spec = importlib.machinery.ModuleSpec("_thread", loader)  # type: ignore[arg-type]
    module = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module


_thread = _unpatched_thread_module()

# Reentrant, because the garbage collector and signal handlers can enter our code at any point.
RLock: Callable[[], threading.RLock] = _thread.RLock


def start_thread(work: Callable[[], object]) -> bool:
    """Run `work` under the guard, in a thread that does not keep the program alive.

    Return False if the thread cannot start, because Python is exiting or is out of threads.
    """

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


def wait(signals: "SimpleQueue[bool]", seconds: float, *, yield_to_greenlets: bool = False) -> bool:
    """Return the next signal, or False if none comes in time.

    With `yield_to_greenlets`, the program's other greenlets run meanwhile, and it may return False
    early.
    """
    if yield_to_greenlets and _can_yield_to_greenlets():
        time.sleep(min(seconds, _GREENLET_TURN_SECONDS))
        seconds = 0
    with contextlib.suppress(Empty):
        return signals.get(timeout=min(max(0, seconds), threading.TIMEOUT_MAX))
    return False


def _can_yield_to_greenlets() -> bool:
    """Return whether `time.sleep` is gevent's, and the current greenlet is allowed to call it."""
    gevent = sys.modules.get("gevent")
    if not gevent:
        return False
    if time.sleep is not getattr(gevent, "sleep", None):
        return False
    return gevent.getcurrent() is not gevent.get_hub()
