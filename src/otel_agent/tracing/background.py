"""Background responses: one HTTP request starts a call, and later ones fetch its answer."""

import time
from collections.abc import Callable
from typing import NamedTuple

from otel_agent.base.guard import guard
from otel_agent.spans import CallContent
from otel_agent.tracing.endings import Ending
from otel_agent.tracing.sweeper import Sweeper

_MAX_WAITING = 10_000


class PendingCall(NamedTuple):
    """The two ways in which a call that waits for its answer can end."""

    end_with_answer: Callable[[CallContent, Ending], None]
    give_up: Callable[[], None]


class _Waiting(NamedTuple):
    call: PendingCall
    since: float


class BackgroundCalls:
    """Holds the calls that have no answer yet, by the id of their response.

    A call that we stop waiting for keeps its row in the store.
    """

    def __init__(self, idle_seconds: float) -> None:
        self._idle_seconds = idle_seconds
        self._waiting: dict[str, _Waiting] = {}  # the one that was idle longest comes first
        self._sweeper = Sweeper(self._give_up_idle_calls, idle_seconds)

    def add(self, response_id: str, call: PendingCall) -> None:
        """Wait for a call's answer. An earlier call with the same id is given up."""
        self._give_up(response_id)
        self._waiting[response_id] = _Waiting(call, since=time.monotonic())
        self._sweeper.start()
        if len(self._waiting) > _MAX_WAITING:
            oldest_id = next(iter(self._waiting))
            self._give_up(oldest_id)

    def keep_waiting(self, response_id: str) -> None:
        """Restart a call's idle time, because the program has asked for its answer."""
        waiting = self._waiting.pop(response_id, None)
        if waiting:
            self._waiting[response_id] = _Waiting(waiting.call, since=time.monotonic())

    def take(self, response_id: str) -> PendingCall | None:
        """Remove and return the call that waits for this response."""
        waiting = self._waiting.pop(response_id, None)
        if waiting is None:
            return None
        return waiting.call

    def close(self) -> None:
        """Give up every call, because recording stops."""
        self._sweeper.stop()
        for response_id in list(self._waiting):
            self._give_up(response_id)

    def _give_up(self, response_id: str) -> None:
        call = self.take(response_id)
        if call:
            with guard:
                call.give_up()

    def _give_up_idle_calls(self) -> None:
        for response_id, waiting in list(self._waiting.items()):
            if time.monotonic() - waiting.since > self._idle_seconds:
                self._give_up(response_id)
