"""Pacing the calls that wait for room in a budget. They try again and again, as other processes may free it."""

import contextlib
import time
from collections.abc import Callable, Iterator

from otel_agent.base.guard import Refusal, guard, warn_once
from otel_agent.tracing.call import Call
from otel_agent.tracing.fetches import Fetch
from otel_agent.tracing.state import Recorder, ids

_QUIET_SECONDS = 30
_MIN_PAUSE = 0.005
_TRIES_A_SECOND = 500  # of all waiting calls together


@contextlib.contextmanager
def for_room(recorder: Recorder, call: Call | Fetch) -> Iterator[Callable[[], float]]:
    """Count a call as waiting. It gives a function that returns the seconds until the next try."""
    waiting_calls = recorder.ledger.waiting_calls
    warn_at = time.monotonic() + _QUIET_SECONDS

    def pause() -> float:
        if time.monotonic() > warn_at:
            warn_once(
                "model calls are waiting for others to end, because those could use up a limit on cost or tokens"
            )
        mean = max(_MIN_PAUSE, len(waiting_calls) / _TRIES_A_SECOND)
        return mean * ids.random.uniform(
            0.1, 1.9
        )  # calls that began together must not all try together

    waiting_calls.add(call)
    try:
        yield pause
    except BaseException as error:
        with guard:
            if isinstance(call, Call) and not isinstance(error, Refusal):
                call.give_up_waiting()
        raise
    finally:
        waiting_calls.discard(call)
