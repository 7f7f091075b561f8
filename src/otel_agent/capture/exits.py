"""The ways in which a program ends itself without running its `atexit` handlers.

uvicorn finishes its requests and then raises SIGTERM again. Celery's and multiprocessing's workers call `os._exit`.
We hook those calls and install no signal handler, so the program's handlers and its exit status stay as they are.
"""

import os
import signal
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from otel_agent.base.guard import guard
from otel_agent.base.patching import Arguments, Function, patch

_ENDING = [
    getattr(signal, name)
    for name in ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT")
    if hasattr(signal, name)
]


def install(last_words: Callable[[], AbstractContextManager[None]]) -> None:
    """The call that ends the process runs inside `last_words()`."""

    def hook(module: str, name: str, is_the_end: Callable[[Arguments], bool]) -> None:
        def wrap(original: Function) -> Function:
            def end(*args: Any, **kwargs: Any) -> Any:
                ends = False
                with guard:
                    ends = is_the_end(Arguments(args, kwargs))
                if not ends:
                    return original(*args, **kwargs)
                with last_words():
                    return original(*args, **kwargs)

            return end

        patch(module, name, wrap, optional=True)

    hook("os", "_exit", lambda _: True)
    hook(
        "os",
        "kill",
        lambda given: given.get(0, "pid") == os.getpid() and _is_fatal(given.get(1, "signal")),
    )
    hook("signal", "raise_signal", lambda given: _is_fatal(given.get(0, "signalnum")))


def _is_fatal(number: Any) -> bool:
    return number in _ENDING and signal.getsignal(number) is signal.SIG_DFL
