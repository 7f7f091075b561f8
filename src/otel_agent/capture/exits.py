"""Hook the calls with which a program ends itself without running its `atexit` handlers.

uvicorn finishes its HTTP requests and then raises SIGTERM again. The workers of Celery and of
multiprocessing call `os._exit`. We install no signal handler, so the program's handlers and its
exit status stay as they are.
"""

import functools
import os
import signal
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from otel_agent.base.guard import guard
from otel_agent.base.patching import Arguments, Function, patch

AroundExit = Callable[[], AbstractContextManager[None]]

_TERMINATING_SIGNALS = [
    getattr(signal, name)
    for name in ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT")
    if hasattr(signal, name)
]


def install(around_exit: AroundExit) -> None:
    """Make any call that ends the process run inside `with around_exit():`."""
    for module, name, ends_process in (
        ("os", "_exit", _exit_ends_process),
        ("os", "kill", _kill_ends_process),
        ("signal", "raise_signal", _raise_signal_ends_process),
    ):
        wrap = functools.partial(_wrap, ends_process=ends_process, around_exit=around_exit)
        patch(module, name, wrap, optional=True)


def _wrap(
    original: Function, *, ends_process: Callable[[Arguments], bool], around_exit: AroundExit
) -> Function:
    def call(*args: Any, **kwargs: Any) -> Any:
        is_exit = False
        with guard:
            is_exit = ends_process(Arguments(args, kwargs))
        if not is_exit:
            return original(*args, **kwargs)
        with around_exit():
            return original(*args, **kwargs)

    return call


def _exit_ends_process(arguments: Arguments) -> bool:
    return True


def _kill_ends_process(arguments: Arguments) -> bool:
    return arguments.get(0, "pid") == os.getpid() and _is_fatal(arguments.get(1, "signal"))


def _raise_signal_ends_process(arguments: Arguments) -> bool:
    return _is_fatal(arguments.get(0, "signalnum"))


def _is_fatal(number: Any) -> bool:
    """Whether this signal ends the process, because the program has no handler for it."""
    return number in _TERMINATING_SIGNALS and signal.getsignal(number) is signal.SIG_DFL
