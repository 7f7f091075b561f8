"""Work that the program need not wait for. The store's thread does it, unless somebody needs its result first."""

from collections import deque
from collections.abc import Callable, Hashable
from contextvars import Context

from otel_agent.base import native
from otel_agent.base.guard import guard

_MAX_JOBS = 64
_MAX_JOB_BYTES = 1 << 20


class Backlog:
    def __init__(self) -> None:
        self.wake: Callable[[], None] | None = None  # asks for a `catch_up` soon
        self.after_fork()

    def after_fork(self) -> None:
        self._jobs: deque[Callable[[], None]] = deque()
        self.keys: dict[Hashable, None] = {}  # of the jobs that are not yet done
        self._lock = native.RLock()

    def add(self, key: Hashable, job: Callable[[], None], size: int) -> bool:
        """False if the caller must do it."""
        if (
            self.wake is None
            or len(self._jobs) >= _MAX_JOBS
            or size > _MAX_JOB_BYTES
            or key in self.keys
        ):
            return False

        def run() -> None:
            try:
                with guard:
                    Context().run(
                        job
                    )  # not in the chat, or under the limits, of whoever catches up
            finally:
                self.keys.pop(key, None)

        self.keys[key] = None
        self._jobs.append(run)
        self.wake()
        return True

    def catch_up(self, patience: float = 2.0) -> bool:
        """The wait for another thread is bounded: the garbage collector can bring us here with any lock held."""
        if not self.keys:
            return True
        if not self._lock.acquire(timeout=patience):
            return False
        try:
            while self._jobs:
                self._jobs.popleft()()
        finally:
            self._lock.release()
        return True
