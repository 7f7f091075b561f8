"""A thread that looks now and then for things that have been idle too long."""

from collections.abc import Callable

from otel_agent.base import native
from otel_agent.base.guard import guard

_SWEEPS_PER_IDLE_TIME = 4
_MAX_INTERVAL_SECONDS = 5


class Sweeper:
    """Calls `sweep` several times in every `idle_seconds`, from `start` until `stop`."""

    def __init__(self, sweep: Callable[[], None], idle_seconds: float) -> None:
        self._sweep = sweep
        self._interval = min(idle_seconds / _SWEEPS_PER_IDLE_TIME, _MAX_INTERVAL_SECONDS)
        self._has_thread = False
        self._stop_signal: native.SimpleQueue[bool] = native.SimpleQueue()

    def start(self) -> None:
        """Start the thread, unless it has been started."""
        if not self._has_thread:
            self._has_thread = native.start_thread(self._run)

    def stop(self) -> None:
        self._stop_signal.put(True)

    def _run(self) -> None:
        while not native.wait(self._stop_signal, self._interval):
            with guard:
                self._sweep()
