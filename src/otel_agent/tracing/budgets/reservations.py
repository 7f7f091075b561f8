"""The room that a call in flight holds in its budgets, and whether others should wait for it."""

import contextlib
import os
import sys
import threading
import time
from typing import Any

from otel_agent.tracing.budgets.amounts import Estimate

# Nobody waits longer for one call in flight. That is when most SDKs give up.
_MAX_AWAITED_SECONDS = 600
# After this long, nobody waits for an unread response, or for a call in a blocked event loop.
_STALLED_SECONDS = 1


class Reservation:
    """Holds a call's estimate while the call is in flight, and tracks whether it is stalled."""

    def __init__(self, estimate: Estimate, *, blocks_thread: bool) -> None:
        """`blocks_thread` says that nothing else can run in the call's thread while it waits."""
        self.estimate = estimate
        self.blocks_thread = blocks_thread
        # This is set while the response waits for the program to read on.
        self.unread_since: float | None = None
        self._started = time.monotonic()
        self._pid = os.getpid()
        self._thread_id = threading.get_ident()
        self._loop = None
        if not blocks_thread:
            self._loop = _running_loop()
        self._loop_pinged_at: float | None = None  # None once the loop has answered

    def may_end_while(self, waiter: "Reservation") -> bool:
        """Whether this call can end while the other one waits.

        If it cannot, waiting would hang the program.
        """
        is_same_thread = self._pid == waiter._pid and self._thread_id == waiter._thread_id
        if is_same_thread and waiter.blocks_thread:
            return False
        return self.is_under_way()

    def is_under_way(self) -> bool:
        """Whether the call goes on by itself, rather than waiting for the program."""
        if self._pid != os.getpid():  # it is the parent's, and was in flight at a fork
            return False
        now = time.monotonic()
        self._ping_loop(now)
        for stalled_since in (self.unread_since, self._loop_pinged_at):
            if stalled_since is not None and now - stalled_since > _STALLED_SECONDS:
                return False
        return now - self._started < _MAX_AWAITED_SECONDS

    def _ping_loop(self, now: float) -> None:
        """Ask the call's event loop to show that it runs. The waiting call may be blocking it."""
        if self._loop is None or self._loop_pinged_at is not None:
            return
        if self._thread_id == threading.get_ident():
            return
        self._loop_pinged_at = now
        with contextlib.suppress(RuntimeError):  # the loop is closed
            self._loop.call_soon_threadsafe(self._note_loop_answered)

    def _note_loop_answered(self) -> None:
        self._loop_pinged_at = None


def _running_loop() -> Any:
    """Return this thread's running event loop, if it has one."""
    events = sys.modules.get("asyncio.events")  # a program without asyncio need not import it
    if events is None:
        return None
    return events._get_running_loop()
