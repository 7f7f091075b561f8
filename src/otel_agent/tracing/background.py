"""Background responses: one request starts a call, and later ones fetch its answer."""

import time
from typing import TYPE_CHECKING, NamedTuple

from otel_agent.base import native
from otel_agent.base.guard import guard
from otel_agent.spans import CallContent

if TYPE_CHECKING:
    from otel_agent.tracing.call import Call, Ending

_MAX_WAITING = 10_000


class _Waiting(NamedTuple):
    call: "Call"
    content: CallContent
    ending: "Ending"
    since: float


class BackgroundCalls:
    """Those that have no answer yet, by response id. A call that we stop waiting for keeps its row in the store."""

    def __init__(self, idle_seconds: float) -> None:
        self._idle_seconds, self._has_sweeper = idle_seconds, False
        self._waiting: dict[str, _Waiting] = {}
        self._closing: native.SimpleQueue[bool] = native.SimpleQueue()

    def add(self, response_id: str, call: "Call", content: CallContent, ending: "Ending") -> None:
        self._give_up(response_id)
        self._waiting[response_id] = _Waiting(call, content, ending, time.monotonic())
        self._has_sweeper = self._has_sweeper or native.start_thread(self._sweep)
        if len(self._waiting) > _MAX_WAITING:
            self._give_up(next(iter(self._waiting)))

    def is_still_wanted(self, response_id: str) -> None:
        if waiting := self._waiting.pop(response_id, None):
            self._waiting[response_id] = waiting._replace(since=time.monotonic())

    def take(self, response_id: str) -> "Call | None":
        waiting = self._waiting.pop(response_id, None)
        return waiting.call if waiting else None

    def close(self) -> None:
        self._closing.put(True)
        for response_id in list(self._waiting):
            self._give_up(response_id)

    def _give_up(self, response_id: str) -> None:
        if waiting := self._waiting.pop(response_id, None):
            with guard:
                waiting.call.end(waiting.content, waiting.ending, has_answer=False)

    def _sweep(self) -> None:
        while not native.wait(self._closing, min(self._idle_seconds / 4, 5)):
            for response_id, waiting in list(self._waiting.items()):
                if time.monotonic() - waiting.since > self._idle_seconds:
                    self._give_up(response_id)
