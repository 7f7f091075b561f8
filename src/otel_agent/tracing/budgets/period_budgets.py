"""The daily and monthly `[[budgets]]`, which all programs that write to one store share.

A process counts its own calls in memory. A thread reads from the store what all others have spent, so that no
model call waits for a query.
"""

import contextlib
import os
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

from otel_agent.base import native
from otel_agent.base.errors import StoreError
from otel_agent.base.guard import guard, warn_once
from otel_agent.rules.budget_rules import BudgetKey, BudgetRule, Reading, Used
from otel_agent.rules.limits import CannotEnforce, Limits
from otel_agent.tracing.budgets.budget import COST, Breach, Budget, Elsewhere

_IDLE_SECONDS = 1.0  # between two readings
_BUSY_SECONDS = 0.05  # between two readings while this process makes calls
_REST = 10  # times the last query's time, which bounds the load on the store


class Reader(Protocol):
    def read(self, recorder_id: str) -> Reading:
        """Return what was spent, without the calls of this recorder. Raises StoreError."""

    def close(self) -> None: ...


class PeriodBudgets:
    def __init__(self, rules: Sequence[BudgetRule], open_reader: Callable[[], Reader]) -> None:
        """`open_reader` is called again after a fork."""
        self.recorder_id = os.urandom(8).hex()  # it marks our own calls in the store
        self.reading: Reading | None = None
        self._rules = rules
        self._open_reader = open_reader
        self._reader: Reader | None = None
        self._trouble = "it has not been read"
        self._budgets: dict[BudgetRule, tuple[int, dict[str | None, _PeriodBudget]]] = {}
        self._wake: native.SimpleQueue[bool] = native.SimpleQueue()
        self._is_closed = False
        self._lock = native.RLock()

    def start(self) -> None:
        """Read the store once, and then keep reading it on a thread."""
        with self._lock:
            if self._reader is None:
                reader = self._reader = self._open_reader()
                self._refresh(reader)
                native.start_thread(lambda: self._follow(reader))

    def close(self) -> None:
        self._is_closed = True
        self._wake.put(True)

    def after_fork(self) -> None:
        """Go on under a new id. What the parent has spent is now part of what others have."""
        self._lock = native.RLock()
        self._wake = native.SimpleQueue()
        self.recorder_id = os.urandom(8).hex()
        if self.reading:
            self.reading = self.reading._replace(parts=[*self.reading.parts, self._own_spending()])
        self._budgets = {}
        if self._reader:
            reader = self._reader = self._open_reader()
            native.start_thread(lambda: self._follow(reader))

    def of_call(
        self, value_of: Callable[[BudgetRule], str | None], *, must_hold: bool
    ) -> list[Budget]:
        """Return the budgets of a call, given its user, key, agent or attribute. Raises CannotEnforce."""
        if self.reading is None and must_hold:
            raise CannotEnforce(
                f"the [[budgets]] cannot be kept without their store: {self._trouble}"
            )
        if self._wake.empty():
            self._wake.put(True)
        now_ns = time.time_ns()
        with self._lock:
            return [
                self._budget(rule, rule.start_ns(now_ns), value_of(rule)) for rule in self._rules
            ]

    def _budget(self, rule: BudgetRule, start_ns: int, value: str | None) -> "_PeriodBudget":
        if rule not in self._budgets or self._budgets[rule][0] != start_ns:
            self._budgets[rule] = (start_ns, {})
        by_value = self._budgets[rule][1]
        if value not in by_value:
            by_value[value] = _PeriodBudget(self, rule, start_ns, value)
        return by_value[value]

    def _own_spending(self) -> dict[BudgetKey, Used]:
        return {
            (rule, start_ns, value): Used(budget.spent[COST])
            for rule, (start_ns, by_value) in self._budgets.items()
            for value, budget in by_value.items()
        }

    def _follow(self, reader: Reader) -> None:
        native.wait(self._wake, _IDLE_SECONDS)
        while not self._is_closed:
            started = time.monotonic()
            with guard:
                self._refresh(reader)
            took = min(time.monotonic() - started, _IDLE_SECONDS)
            native.sleep(max(_BUSY_SECONDS, _REST * took))
            native.wait(self._wake, _IDLE_SECONDS)
        reader.close()

    def _refresh(self, reader: Reader) -> None:
        try:
            self.reading = reader.read(self.recorder_id)
        except StoreError as error:
            self._trouble = str(error)
            warn_once(f"cannot read what other programs have spent of the [[budgets]]: {error}")


class _PeriodBudget(Budget):
    """The budget of one user, key, agent or value in one period."""

    stays_breached = False  # an estimate for a call elsewhere may prove too high
    counts_replays = False

    def __init__(
        self, source: PeriodBudgets, rule: BudgetRule, start_ns: int, value: str | None
    ) -> None:
        super().__init__(Limits(max_cost_usd=rule.max_cost_usd), rule.title(value))
        self._source = source
        self._key = (rule, start_ns, value)

    @contextlib.contextmanager
    def synchronized(self) -> Iterator[None]:
        if reading := self._source.reading:
            used = reading.of(self._key)
            self.elsewhere = Elsewhere(used.spent, used.in_flight)
        yield

    def breach_of(self, limit: str, value: float, estimated: bool) -> Breach:
        maximum = self.maxima[limit]
        reason = f"{self.owner} is used up: ${value:,.6g} of ${maximum:,.15g} is spent"
        return Breach(limit, value, maximum, self.owner, estimated, reason)
