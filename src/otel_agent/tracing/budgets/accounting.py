"""Changing the counts of several budgets at once, under the one lock that guards them all."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from otel_agent.base import native
from otel_agent.tracing.budgets.amounts import REPEATS, Spending
from otel_agent.tracing.budgets.budget import Breach, Budget, Room
from otel_agent.tracing.budgets.reservations import Reservation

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


class Verdict(NamedTuple):
    """Whether a step may start. It may if there is no breach, and it need not wait."""

    warnings: list[Breach]  # the limits that only warn, and have just been reached
    breach: Breach | None = None
    must_wait: bool = False


def admit(
    budgets: Sequence[Budget], step: str, call: Reservation | None, *, warn_only: bool
) -> Verdict:
    """Count a model call or a tool call that is about to start, unless it must not start now."""
    # Other processes share only cost limits, and a step without a reservation costs nothing.
    to_synchronize = budgets if call else ()
    with exclusively(to_synchronize):
        verdict = _check_all(budgets, step, call, warn_only=warn_only)
        if verdict.breach or verdict.must_wait:
            return verdict
        count(budgets, step)
        if call:
            for budget in budgets:
                budget.reserve(call)
    return verdict


def _check_all(
    budgets: Sequence[Budget], step: str, call: Reservation | None, *, warn_only: bool
) -> Verdict:
    """Check a step against each budget, and mark those that it breaches."""
    warnings = []
    must_wait = False
    for budget in budgets:
        if warn_only or budget.limits.warn_only:
            breach = _find_breach(budget, step, call)
            if breach and budget.breach is None:
                budget.breach = breach
                warnings.append(breach)
            continue
        room = _find_room(budget, step, call)
        if room.breach:
            budget.breach = room.breach
            return Verdict(warnings, breach=room.breach)
        if room.must_wait:
            must_wait = True
    return Verdict(warnings, must_wait=must_wait)


def _find_breach(budget: Budget, step: str, call: Reservation | None) -> Breach | None:
    """Return the limit that a budget has reached, earlier or with this step."""
    if budget.breach and budget.stays_breached:
        return budget.breach
    return budget.check(step, call)


def _find_room(budget: Budget, step: str, call: Reservation | None) -> Room:
    """Say whether a budget has room for a step, given what is spent and what is in flight."""
    breach = _find_breach(budget, step, call)
    if breach or call is None:
        return Room(breach=breach)
    return budget.room_for(call)


def settle(budgets: Sequence[Budget], call: Reservation | None, spending: Spending | None) -> None:
    """Replace a call's reservation by what it spent. That is None if the model never ran."""
    with exclusively(budgets):
        for budget in budgets:
            if call:
                budget.release(call)
            if spending:
                budget.spend(spending)


def withdraw(budgets: Sequence[Budget], step: str, call: Reservation | None) -> None:
    """Take back a step that was admitted, and that will not start."""
    with _lock:
        settle(budgets, call, spending=None)
        for budget in budgets:
            budget.spent[step] -= 1


def count(budgets: Sequence[Budget], step: str) -> None:
    """Count a model call or a tool call, whether or not there is room for it."""
    with _lock:
        for budget in budgets:
            budget.spent[step] += 1


def note_repeats(budgets: Sequence[Budget], repeats: int) -> None:
    """Note how often a chat has repeated a step. A budget keeps the highest such number."""
    with _lock:
        for budget in budgets:
            budget.spent[REPEATS] = max(budget.spent[REPEATS], repeats)


def take_over(budgets: Sequence[Budget], earlier_budgets: Sequence[Budget]) -> None:
    """Add the count of each earlier budget to the first of `budgets` that has the same limits."""
    with _lock:
        for earlier in earlier_budgets:
            for budget in budgets:
                if budget.limits == earlier.limits:
                    budget.take_over(earlier)
                    break


@contextlib.contextmanager
def exclusively(budgets: Sequence[Budget]) -> Iterator[None]:
    """Keep other threads from all budgets, and other processes from these, during a block."""
    with _lock, contextlib.ExitStack() as stack:
        for budget in budgets:
            stack.enter_context(budget.synchronized())
        yield
