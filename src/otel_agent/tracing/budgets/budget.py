"""What has been spent under a set of limits, and what the calls in flight may yet spend."""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from otel_agent.base import native
from otel_agent.rules.limits import LEAST, Limits, describe, maxima

CALL, TOOL, COST, TOKENS = "max_llm_calls", "max_tool_calls", "max_cost_usd", "max_tokens"
NEED_USAGE = frozenset({COST, TOKENS})

_MAX_AWAITED_SECONDS = 600  # for one call in flight; that is when most SDKs give up
_STALLED_SECONDS = (
    1  # after which an unread response, or a call in a blocked event loop, is no longer waited for
)
_USED_UP_WHEN_EQUAL = (COST, TOKENS, "max_seconds")  # the next step could only go over

_lock = native.RLock()


def _after_fork() -> None:
    global _lock
    _lock = native.RLock()


if hasattr(os, "register_at_fork"):
    # A budget that processes share is in SQLite, whose transactions must not cross a fork.
    os.register_at_fork(
        before=lambda: _lock.acquire(),
        after_in_parent=lambda: _lock.release(),
        after_in_child=_after_fork,
    )


class Amount(NamedTuple):
    cost_usd: float | None
    tokens: int

    def of(self, limit: str) -> float:
        return (self.cost_usd or 0) if limit == COST else self.tokens


class Estimate(NamedTuple):
    """Of a call that has not ended."""

    likely: Amount
    most: Amount
    unpriced: str | None = None  # why a cost limit cannot be kept with its model


class Spending(NamedTuple):
    """What a call that has ended counts for."""

    amount: Amount
    is_estimate: bool = False
    unpriced: str | None = None  # why a cost limit cannot be kept after it
    is_replayed: bool = False


class Elsewhere(NamedTuple):
    """What other processes have used of a budget, in USD."""

    spent: float = 0
    in_flight: float = 0  # reserved for calls that are worth waiting for
    stalled: float = 0  # the likely cost of their other calls that have not ended


class Breach(NamedTuple):
    limit: str
    value: float
    maximum: float
    owner: str
    estimated: bool = False
    reason: str = ""  # in place of the usual wording

    def __str__(self) -> str:
        text = self.reason or f"{self.owner} {describe(self.limit, self.value, self.maximum)}"
        if self.estimated:
            return f"{text}, by an estimate for calls that came without usage"
        return text


class Reservation:
    """The room that a call holds in its budgets while it is in flight."""

    def __init__(self, estimate: Estimate, *, blocks_thread: bool) -> None:
        """`blocks_thread` says that nothing else can run in the call's thread while it waits for room."""
        self.estimate = estimate
        self.blocks_thread = blocks_thread
        self.unread_since: float | None = (
            None  # set while its response waits for the program to read on
        )
        self._started = time.monotonic()
        self._worker = (os.getpid(), threading.get_ident())
        self._loop = None if blocks_thread else _running_loop()
        self._loop_silent_since: float | None = None

    def may_end_while(self, waiter: "Reservation") -> bool:
        """Whether this call can end while the other one waits. If not, waiting would hang the program."""
        if self._worker == waiter._worker and waiter.blocks_thread:
            return False
        return self.is_under_way()

    def is_under_way(self) -> bool:
        """Whether the call goes on by itself, or waits for the program to attend to it."""
        if self._worker[0] != os.getpid():  # it is the parent's, and was in flight at a fork
            return False
        now = time.monotonic()
        self._ask_loop(now)
        for since in (self.unread_since, self._loop_silent_since):
            if since is not None and now - since > _STALLED_SECONDS:
                return False
        return now - self._started < _MAX_AWAITED_SECONDS

    def _ask_loop(self, now: float) -> None:
        """Have the call's event loop show that it runs. It may be blocked by the very call that waits."""
        if (
            self._loop is None
            or self._loop_silent_since is not None
            or self._worker[1] == threading.get_ident()
        ):
            return
        self._loop_silent_since = now
        with contextlib.suppress(RuntimeError):  # the loop is closed
            self._loop.call_soon_threadsafe(setattr, self, "_loop_silent_since", None)


def _running_loop() -> Any:
    events = sys.modules.get("asyncio.events")  # a program without asyncio need not import it
    return events._get_running_loop() if events else None


class Room(NamedTuple):
    """Whether a call may start beside those in flight."""

    must_wait: bool = False
    breach: Breach | None = None  # if waiting cannot help


class Budget:
    """One count against one set of limits, such as a chat's or a session's."""

    stays_breached = True
    counts_replays = True
    elsewhere = Elsewhere()
    unpriced: str | None = None
    breach: Breach | None = None
    likely_cost_in_flight: float = 0

    def __init__(self, limits: Limits, owner: str = "it") -> None:
        self.limits = limits
        self.owner = owner
        self.maxima = maxima(limits)
        self.spent: dict[str, float] = dict.fromkeys(LEAST, 0)
        self.estimated: frozenset[str] = frozenset()
        self.started = time.monotonic()
        self.in_flight: dict[Reservation, None] = {}
        self.reserved: dict[str, float] = dict.fromkeys(NEED_USAGE & self.maxima.keys(), 0)

    def synchronized(self) -> AbstractContextManager[None]:
        """Bring `elsewhere` up to date for the length of a block, and then tell other processes what it changed."""
        return contextlib.nullcontext()

    def take_over(self, earlier: "Budget") -> None:
        """Go on with the count of an earlier budget for the same work."""
        with _lock:
            for name, value in earlier.spent.items():
                self.spent[name] = (
                    max(self.spent[name], value)
                    if name == "max_repeats"
                    else self.spent[name] + value
                )
            self.estimated |= earlier.estimated
            self.unpriced = self.unpriced or earlier.unpriced
            self.started = min(self.started, earlier.started)

    def check(self, step: str, call: Reservation | None) -> Breach | None:
        """Return the limit that the next step would break."""
        self.spent["max_seconds"] = time.monotonic() - self.started
        for name, maximum in self.maxima.items():
            value = self._used(name)
            if value > maximum or (
                value == maximum and (name == step or name in _USED_UP_WHEN_EQUAL)
            ):
                return self.breach_of(name, value, name in self.estimated)
        unpriced = self.unpriced or (call.estimate.unpriced if call else None)
        if unpriced and COST in self.maxima:
            return Breach(COST, self._used(COST), self.maxima[COST], self.owner, reason=unpriced)
        return None

    def room_for(self, call: Reservation) -> Room:
        """Say whether a call may start beside those in flight."""
        for name, reserved in self.reserved.items():
            maximum = self.maxima[name]
            elsewhere = self.elsewhere if name == COST else Elsewhere()
            used = self._used(name) + elsewhere.stalled
            if used + reserved + elsewhere.in_flight < maximum:
                continue
            awaited, stalled = elsewhere.in_flight, []
            for other in list(self.in_flight):
                if other.may_end_while(call):
                    awaited += other.estimate.most.of(name)
                else:
                    stalled.append(other.estimate.likely.of(name))
            if len(stalled) > 1:  # a guess about one open stream is no reason to stop the program
                used += sum(stalled)
            if used + awaited < maximum:
                continue
            if awaited:
                return Room(must_wait=True)
            return Room(breach=self.breach_of(name, used, estimated=True))
        return Room()

    def breach_of(self, limit: str, value: float, estimated: bool) -> Breach:
        return Breach(limit, value, self.maxima[limit], self.owner, estimated)

    def reserve(self, call: Reservation) -> None:
        self.in_flight[call] = None
        self._change_reserved(call, 1)

    def release(self, call: Reservation) -> None:
        if call in self.in_flight:
            del self.in_flight[call]
            self._change_reserved(call, -1)

    def spend(self, spending: Spending) -> None:
        if spending.is_replayed and not self.counts_replays:
            return
        for name in NEED_USAGE:
            self.spent[name] = round(self.spent[name] + spending.amount.of(name), 12)
        if spending.is_estimate:
            self.estimated |= NEED_USAGE
        if self.stays_breached:
            self.unpriced = self.unpriced or spending.unpriced

    def _used(self, limit: str) -> float:
        return (
            round(self.spent[limit] + self.elsewhere.spent, 12)
            if limit == COST
            else self.spent[limit]
        )

    def _change_reserved(self, call: Reservation, sign: int) -> None:
        likely = self.likely_cost_in_flight + sign * call.estimate.likely.of(COST)
        self.likely_cost_in_flight = (
            likely if self.in_flight else 0
        )  # exactly, whatever was rounded
        for name, reserved in self.reserved.items():
            held = min(
                call.estimate.most.of(name), self.maxima[name]
            )  # an estimate may be infinite
            self.reserved[name] = reserved + sign * held if self.in_flight else 0


class Verdict(NamedTuple):
    breach: Breach | None
    warnings: list[Breach]  # the limits that only warn, and have just been reached
    must_wait: bool = False


def admit(
    budgets: Sequence[Budget], step: str, call: Reservation | None, *, warn_only: bool
) -> Verdict:
    """Count a call or a tool call that is about to start, unless it must not start now."""
    warnings = []
    must_wait = False
    with exclusively(budgets if call else ()):
        for budget in budgets:
            found = budget.breach if budget.stays_breached else None
            found = found or budget.check(step, call)
            if warn_only or budget.limits.warn_only:
                if found and budget.breach is None:
                    budget.breach = found
                    warnings.append(found)
                continue
            if call and not found:
                room = budget.room_for(call)
                found, must_wait = room.breach, must_wait or room.must_wait
            if found:
                budget.breach = found
                return Verdict(found, warnings)
        if must_wait:
            return Verdict(None, warnings, must_wait=True)
        count(budgets, step)
        if call:
            for budget in budgets:
                budget.reserve(call)
    return Verdict(None, warnings)


def settle(budgets: Sequence[Budget], call: Reservation | None, spending: Spending | None) -> None:
    """Replace a call's reservation by what it spent. That is None if the model never ran."""
    with exclusively(budgets):
        for budget in budgets:
            if call:
                budget.release(call)
            if spending:
                budget.spend(spending)


def count(budgets: Sequence[Budget], step: str) -> None:
    """Count a call or a tool call."""
    with _lock:
        for budget in budgets:
            budget.spent[step] += 1


def note_repeats(budgets: Sequence[Budget], repeats: int) -> None:
    with _lock:
        for budget in budgets:
            budget.spent["max_repeats"] = max(budget.spent["max_repeats"], repeats)


@contextlib.contextmanager
def exclusively(budgets: Sequence[Budget]) -> Iterator[None]:
    """Keep other threads from all budgets, and other processes from these, for the length of a block."""
    with _lock, contextlib.ExitStack() as stack:
        for budget in budgets:
            stack.enter_context(budget.synchronized())
        yield
