"""The daily and monthly `[[budgets]]`, which all programs that write to one store share.

A process counts its own calls in memory. A thread reads from the store what all others have spent,
so that no model call waits for a query.
"""

import contextlib
import os
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

from otel_agent.base import native
from otel_agent.base.errors import StoreError
from otel_agent.base.guard import guard, warn_once
from otel_agent.rules.budget_rules import BudgetKey, BudgetRule, BudgetSnapshot, Used
from otel_agent.rules.limits import CannotEnforce, Limits
from otel_agent.tracing.budgets.amounts import COST
from otel_agent.tracing.budgets.budget import Breach, Budget, OtherProcesses

_IDLE_SECONDS = 1.0  # between two readings
_BUSY_SECONDS = 0.05  # between two readings while this process makes calls
# After a query, the thread rests so many times as long as it took. That bounds the store's load.
_REST_FACTOR = 10


class SpendingReader(Protocol):
    """Reads from the store what has been spent of the budgets."""

    def read(self, recorder_id: str) -> BudgetSnapshot:
        """Return what was spent, without the calls of this recorder. Raises StoreError."""

    def close(self) -> None: ...


class _Period(NamedTuple):
    """The current day or month of one rule."""

    start_ns: int
    budgets: dict[str | None, Budget]  # by user, key, agent or value of an attribute


class PeriodBudgets:
    """Holds this process's count for each period, and the latest reading of the others'."""

    def __init__(
        self, rules: Sequence[BudgetRule], open_reader: Callable[[], SpendingReader]
    ) -> None:
        """`open_reader` is called again after a fork."""
        self.recorder_id = _new_recorder_id()  # it marks our own calls in the store
        self.reading: BudgetSnapshot | None = None
        self._rules = rules
        self._open_reader = open_reader
        self._reader: SpendingReader | None = None
        self._read_error = "it has not been read"
        self._periods: dict[BudgetRule, _Period] = {}
        self._wake: native.SimpleQueue[bool] = native.SimpleQueue()
        self._is_closed = False
        self._lock = native.RLock()

    def start(self) -> None:
        """Read the store once, and then keep reading it on a thread."""
        with self._lock:
            if self._reader is None:
                reader = self._reader = self._open_reader()
                self._refresh(reader)
                native.start_thread(lambda: self._keep_reading(reader))

    def close(self) -> None:
        self._is_closed = True
        self._wake.put(True)

    def after_fork(self) -> None:
        """Go on under a new id. What the parent has spent is now part of what others have."""
        self._lock = native.RLock()
        self._wake = native.SimpleQueue()
        self.recorder_id = _new_recorder_id()
        if self.reading:
            self.reading = self.reading._replace(parts=[*self.reading.parts, self._own_spending()])
        self._periods = {}
        if self._reader:
            reader = self._reader = self._open_reader()
            native.start_thread(lambda: self._keep_reading(reader))

    def of_call(
        self, value_of: Callable[[BudgetRule], str | None], *, must_enforce: bool
    ) -> list[Budget]:
        """Return the budgets of a call. `value_of` gives its user, key, agent or attribute.

        With `must_enforce`, it raises CannotEnforce if the store could never be read.
        """
        if self.reading is None and must_enforce:
            raise CannotEnforce(
                f"the [[budgets]] cannot be kept without their store: {self._read_error}"
            )
        if self._wake.empty():
            self._wake.put(True)
        now_ns = time.time_ns()
        with self._lock:
            return [self._budget(rule, value_of(rule), now_ns) for rule in self._rules]

    def _budget(self, rule: BudgetRule, value: str | None, now_ns: int) -> Budget:
        """Return the budget for this value in the rule's current period, making it if need be."""
        start_ns = rule.start_ns(now_ns)
        period = self._periods.get(rule)
        if period is None or period.start_ns != start_ns:
            period = self._periods[rule] = _Period(start_ns, budgets={})
        if value not in period.budgets:
            period.budgets[value] = _PeriodBudget(self, rule, start_ns, value)
        return period.budgets[value]

    def _own_spending(self) -> dict[BudgetKey, Used]:
        spending = {}
        for rule, period in self._periods.items():
            for value, budget in period.budgets.items():
                spending[rule, period.start_ns, value] = Used(budget.spent[COST])
        return spending

    def _keep_reading(self, reader: SpendingReader) -> None:
        """Read the store again and again until `close`. A call makes the next reading sooner."""
        native.wait(self._wake, _IDLE_SECONDS)
        while not self._is_closed:
            started = time.monotonic()
            with guard:
                self._refresh(reader)
            query_seconds = min(time.monotonic() - started, _IDLE_SECONDS)
            native.sleep(max(_BUSY_SECONDS, _REST_FACTOR * query_seconds))
            native.wait(self._wake, _IDLE_SECONDS)
        reader.close()

    def _refresh(self, reader: SpendingReader) -> None:
        """Take a new reading. If that fails, the one before stays."""
        try:
            self.reading = reader.read(self.recorder_id)
        except StoreError as error:
            self._read_error = str(error)
            warn_once(f"cannot read what other programs have spent of the [[budgets]]: {error}")


def _new_recorder_id() -> str:
    return os.urandom(8).hex()


class _PeriodBudget(Budget):
    """The budget of one user, key, agent or value in one period."""

    stays_breached = False  # an estimate for another process's call may prove too high
    counts_replays = False

    def __init__(
        self, source: PeriodBudgets, rule: BudgetRule, start_ns: int, value: str | None
    ) -> None:
        super().__init__(Limits(max_cost_usd=rule.max_cost_usd), owner=rule.title(value))
        self._source = source
        self._key = (rule, start_ns, value)

    @contextlib.contextmanager
    def synchronized(self) -> Iterator[None]:
        """Take what the others have used from the latest reading. They learn ours by the store."""
        reading = self._source.reading
        if reading:
            used = reading.of(self._key)
            self.other_processes = OtherProcesses(spent=used.spent, in_flight=used.in_flight)
        yield

    def breach_of(self, limit: str, value: float, *, estimated: bool) -> Breach:
        maximum = self.maxima[limit]
        reason = f"{self.owner} is used up: ${value:,.6g} of ${maximum:,.15g} is spent"
        return Breach(limit, value, maximum, self.owner, estimated, reason)
