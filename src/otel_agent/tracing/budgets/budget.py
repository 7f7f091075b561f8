"""What has been spent under one set of limits, and what the calls in flight may yet spend.

A budget has no lock of its own. `accounting` holds one lock for all of them.
"""

import contextlib
import time
from contextlib import AbstractContextManager
from typing import NamedTuple

from otel_agent.rules.limits import MIN_VALUES, Limits, describe, maxima
from otel_agent.tracing.budgets.amounts import (
    COST,
    COST_DECIMALS,
    REPEATS,
    SECONDS,
    TOKENS,
    USAGE_LIMITS,
    Spending,
)
from otel_agent.tracing.budgets.reservations import Reservation

# Once one of these is exactly reached, any next step could only go over it.
_USED_UP_WHEN_EQUAL = (COST, TOKENS, SECONDS)


class OtherProcesses(NamedTuple):
    """What other processes have used of a budget, in USD."""

    spent: float = 0
    in_flight: float = 0  # reserved for calls that are worth waiting for
    stalled: float = 0  # the likely cost of their other calls that have not ended


class Breach(NamedTuple):
    """A limit that has been reached. Its fields are also the attributes of a limit's event."""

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


class Room(NamedTuple):
    """Whether a call may start beside those in flight. By default it may."""

    must_wait: bool = False
    breach: Breach | None = None  # if waiting cannot help


class Budget:
    """One count against one set of limits, such as a chat's or a session's."""

    stays_breached = True
    counts_replays = True
    other_processes = OtherProcesses()
    unpriced_reason: str | None = None  # why its cost limit can no longer be kept
    breach: Breach | None = None
    likely_cost_in_flight: float = 0

    def __init__(self, limits: Limits, owner: str = "it") -> None:
        """`owner` is how a message names what is limited, such as "the run"."""
        self.limits = limits
        self.owner = owner
        self.maxima = maxima(limits)
        self.spent: dict[str, float] = dict.fromkeys(MIN_VALUES, 0)
        self.estimated: frozenset[str] = frozenset()  # the limits whose count holds an estimate
        self.started = time.monotonic()
        self.in_flight: dict[Reservation, None] = {}
        self.reserved: dict[str, float] = dict.fromkeys(USAGE_LIMITS & self.maxima.keys(), 0)

    @property
    def needs_usage(self) -> bool:
        """Whether it limits cost or tokens."""
        return bool(self.reserved)

    def synchronized(self) -> AbstractContextManager[None]:
        """Update `other_processes` for the length of a block, and then share what it changed."""
        return contextlib.nullcontext()

    def take_over(self, earlier: "Budget") -> None:
        """Go on with the count of an earlier budget for the same work."""
        for limit, value in earlier.spent.items():
            if limit == REPEATS:
                self.spent[limit] = max(self.spent[limit], value)
            else:
                self.spent[limit] += value
        self.estimated |= earlier.estimated
        self.unpriced_reason = self.unpriced_reason or earlier.unpriced_reason
        self.started = min(self.started, earlier.started)

    def check(self, step: str, call: Reservation | None) -> Breach | None:
        """Return the limit that the next step would break. `step` is MODEL_CALLS or TOOL_CALLS."""
        self.spent[SECONDS] = time.monotonic() - self.started
        for limit, maximum in self.maxima.items():
            used = self._used(limit)
            would_go_over = used == maximum and (limit == step or limit in _USED_UP_WHEN_EQUAL)
            if used > maximum or would_go_over:
                return self.breach_of(limit, used, estimated=limit in self.estimated)
        return self._breach_for_lack_of_a_price(call)

    def _breach_for_lack_of_a_price(self, call: Reservation | None) -> Breach | None:
        """Return a breach of the cost limit if this call, or an earlier one, cannot be priced."""
        reason = self.unpriced_reason
        if call and not reason:
            reason = call.estimate.unpriced_reason
        if reason and COST in self.maxima:
            return Breach(COST, self._used(COST), self.maxima[COST], self.owner, reason=reason)
        return None

    def room_for(self, call: Reservation) -> Room:
        """Say whether a call may start beside those in flight."""
        for limit in self.reserved:
            room = self._room_under(limit, call)
            if room.must_wait or room.breach:
                return room
        return Room()

    def _room_under(self, limit: str, call: Reservation) -> Room:
        """Say whether the calls in flight leave room for another under one limit."""
        maximum = self.maxima[limit]
        others = self.other_processes if limit == COST else OtherProcesses()
        used = self._used(limit) + others.stalled
        if used + self.reserved[limit] + others.in_flight < maximum:
            return Room()

        awaited = others.in_flight
        stalled = []
        for running in list(self.in_flight):
            if running.may_end_while(call):
                awaited += running.estimate.most.of(limit)
            else:
                stalled.append(running.estimate.likely.of(limit))
        if len(stalled) > 1:  # a guess about one open stream is no reason to stop the program
            used += sum(stalled)

        if used + awaited < maximum:
            return Room()
        if awaited:
            return Room(must_wait=True)
        return Room(breach=self.breach_of(limit, used, estimated=True))

    def breach_of(self, limit: str, value: float, *, estimated: bool) -> Breach:
        return Breach(limit, value, self.maxima[limit], self.owner, estimated)

    def reserve(self, call: Reservation) -> None:
        """Hold room for a call that starts."""
        self.in_flight[call] = None
        self.likely_cost_in_flight += call.estimate.likely.of(COST)
        for limit in self.reserved:
            self.reserved[limit] += self._held_by(call, limit)

    def release(self, call: Reservation) -> None:
        """Free the room of a call that has ended."""
        if call not in self.in_flight:
            return
        del self.in_flight[call]
        if self.in_flight:
            self.likely_cost_in_flight -= call.estimate.likely.of(COST)
            for limit in self.reserved:
                self.reserved[limit] -= self._held_by(call, limit)
        else:  # nothing is left, whatever was rounded on the way
            self.likely_cost_in_flight = 0
            self.reserved = dict.fromkeys(self.reserved, 0)

    def spend(self, spending: Spending) -> None:
        """Count the cost and the tokens of a call that has ended."""
        if spending.is_replayed and not self.counts_replays:
            return
        for limit in USAGE_LIMITS:
            self.spent[limit] = round(self.spent[limit] + spending.amount.of(limit), COST_DECIMALS)
        if spending.is_estimate:
            self.estimated |= USAGE_LIMITS
        if self.stays_breached:
            self.unpriced_reason = self.unpriced_reason or spending.unpriced_reason

    def _used(self, limit: str) -> float:
        """Return what all processes together have spent of a limit."""
        if limit == COST:
            return round(self.spent[COST] + self.other_processes.spent, COST_DECIMALS)
        return self.spent[limit]

    def _held_by(self, call: Reservation, limit: str) -> float:
        """Return the room that a call holds. It is capped, because an estimate may be infinite."""
        return min(call.estimate.most.of(limit), self.maxima[limit])
