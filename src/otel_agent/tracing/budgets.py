"""What has been spent under a set of limits."""

import os
import time
from collections.abc import Sequence
from typing import NamedTuple

from otel_agent import settings
from otel_agent.base import native
from otel_agent.base.guard import logger, warn_once
from otel_agent.rules.limits import LEAST, Limits, describe, maxima

log = logger("limits")

CALL, TOOL = "max_llm_calls", "max_tool_calls"
NEED_USAGE = frozenset({"max_cost_usd", "max_tokens"})

_MOST_SESSIONS = 10_000
_USED_UP_WHEN_EQUAL = ("max_cost_usd", "max_tokens", "max_seconds")  # the next step could only go over

_lock = native.RLock()


def _after_fork() -> None:
    global _lock
    _lock = native.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


class Breach(NamedTuple):
    limit: str
    value: float
    maximum: float
    owner: str
    estimated: bool = False

    def __str__(self) -> str:
        caveat = ", by an estimate for calls that came without usage" * self.estimated
        return f"{self.owner} {describe(self.limit, self.value, self.maximum)}{caveat}"


class Budget:
    def __init__(self, limits: Limits, owner: str = "it") -> None:
        self.limits, self.owner = limits, owner
        self.maxima = maxima(limits)
        self.spent: dict[str, float] = dict.fromkeys(LEAST, 0)
        self.estimated: set[str] = set()
        self.started = time.monotonic()
        self.breach: Breach | None = None  # once there is one, it stays

    def check(self, step: str) -> Breach | None:
        self.spent["max_seconds"] = time.monotonic() - self.started
        for name, maximum in self.maxima.items():
            value = self.spent[name]
            if value > maximum or (value == maximum and (name == step or name in _USED_UP_WHEN_EQUAL)):
                return Breach(name, value, maximum, self.owner, name in self.estimated)
        return None


class Ledger:
    """A recorder's budgets for sessions, which last from one `session` block to the next."""

    def __init__(self, chosen: settings.Settings) -> None:
        self._warn_only = chosen.warn_only
        self.for_each_chat = chosen.limits
        cost = chosen.max_session_cost_usd
        self.for_each_session = None if cost is None else Limits(max_cost_usd=cost)
        self.has_defaults = bool(self.for_each_chat or self.for_each_session)
        self.warned_of: set[str] = set()  # limits
        self._sessions: dict[tuple[str, bool], Budget] = {}  # the last used comes last

    def of_session(self, session: str, limits: Limits) -> Budget:
        with _lock:
            budget = self._sessions.pop(key := (session, limits is self.for_each_session), None)
            if budget is None or budget.limits != limits:
                earlier, budget = budget, Budget(limits, f'its session "{session}"')
                budget.maxima.pop("max_repeats", None)  # a loop stops only the chat that it is in
                if earlier:
                    budget.spent, budget.estimated, budget.started = earlier.spent, earlier.estimated, earlier.started
            self._sessions[key] = budget
            if len(self._sessions) > _MOST_SESSIONS:
                del self._sessions[next(iter(self._sessions))]
            return budget

    def around(self, session: str, of_blocks: tuple[Budget, ...]) -> tuple[Budget, ...]:
        return (*of_blocks, self.of_session(session, self.for_each_session)) if self.for_each_session else of_blocks

    def of_chat(self, given: Limits | None, around: Sequence[Budget], is_request: bool) -> tuple[Budget, ...]:
        """`around` are the budgets of its sessions."""
        limits = [given, *(self.for_each_chat if is_request else ())]
        limits += [
            Limits(max_repeats=n, warn_only=one.limits.warn_only) for one in around if (n := one.limits.max_repeats)
        ]
        return tuple(Budget(one) for one in limits if one)

    def admit(self, budgets: Sequence[Budget], step: str) -> tuple[Breach | None, list[Breach]]:
        """Count a call or a tool call that is about to start, unless it must not. Also return new warnings."""
        warnings = []
        with _lock:
            for budget in budgets:
                is_soft = self._warn_only or budget.limits.warn_only
                if budget.breach is None and (found := budget.check(step)):
                    budget.breach = found
                    warnings += [found] * is_soft
                if budget.breach and not is_soft:
                    return budget.breach, warnings
            spend(budgets, step, 1)
        return None, warnings

    def has_stopped(self, budget: Budget) -> bool:
        return bool(budget.breach) and not (self._warn_only or budget.limits.warn_only)


def spend(budgets: Sequence[Budget], name: str, how_much: float | None, *, estimated: bool = False) -> None:
    """None is unknown."""
    with _lock:
        for budget in budgets:
            budget.spent[name] = round(budget.spent[name] + (how_much or 0), 12)
            if estimated:
                budget.estimated.add(name)
    if how_much is None and any(name in budget.maxima for budget in budgets):
        warn_once(f"a call's cost is unknown, so {name} does not count it; set max_tokens as well, or see [prices]")


def note_repeats(budgets: Sequence[Budget], repeats: int) -> None:
    with _lock:
        for budget in budgets:
            budget.spent["max_repeats"] = max(budget.spent["max_repeats"], repeats)
