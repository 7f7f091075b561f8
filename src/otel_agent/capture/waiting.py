"""Pace the calls that wait for room in a budget.

They poll, because another process may be the one that frees the room.
"""

import contextlib
import time
from collections.abc import Callable, Iterator

from otel_agent.base.guard import Refusal, guard, warn_once
from otel_agent.tracing.call import Call
from otel_agent.tracing.fetches import Fetch
from otel_agent.tracing.state import Recorder, ids

_SECONDS_BEFORE_WARNING = 30
_MIN_PAUSE_SECONDS = 0.005
_TRIES_PER_SECOND = 500  # of all waiting calls together
_LONG_WAIT_WARNING = (
    "model calls are waiting for others to end, "
    "because those could use up a limit on cost or tokens"
)


@contextlib.contextmanager
def for_room(recorder: Recorder, call: Call | Fetch) -> Iterator[Callable[[], float]]:
    """Count a call as waiting. Yield a function that returns the seconds until its next try."""
    waiting_calls = recorder.ledger.waiting_calls
    warn_at = time.monotonic() + _SECONDS_BEFORE_WARNING

    def next_pause() -> float:
        if time.monotonic() > warn_at:
            warn_once(_LONG_WAIT_WARNING)
        mean = max(_MIN_PAUSE_SECONDS, len(waiting_calls) / _TRIES_PER_SECOND)
        jitter = ids.random.uniform(0.1, 1.9)  # calls that began together must not all try together
        return mean * jitter

    waiting_calls.add(call)
    try:
        yield next_pause
    except BaseException as error:
        with guard:
            if isinstance(call, Call) and not isinstance(error, Refusal):
                call.give_up_waiting()
        raise
    finally:
        waiting_calls.discard(call)
