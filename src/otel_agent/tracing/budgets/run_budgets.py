"""The budgets that all the processes of one `otel-agent run` share.

They are counted in a small SQLite file in the run's temporary folder, because a limit needs no
store. Each process has a row for each budget, and writes only its own. While it has calls under
way, it keeps renewing that row. The others do not wait for a row that has gone stale: its process
was killed, or is itself waiting for them.
"""

import contextlib
import json
import os
import sqlite3
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from otel_agent.base import native
from otel_agent.rules.limits import CannotEnforce, Limits
from otel_agent.tracing.budgets.accounting import exclusively
from otel_agent.tracing.budgets.amounts import COST, COST_DECIMALS
from otel_agent.tracing.budgets.budget import Budget, OtherProcesses
from otel_agent.tracing.budgets.reservations import Reservation

VARIABLE = "_OTEL_AGENT_RUN_FILES"

_LOCK_SECONDS = 10
_RENEWAL_SECONDS = 0.5
_STALE_SECONDS = 3

_CREATE_TABLE = """CREATE TABLE spending (
  budget TEXT, writer TEXT, spent REAL, reserved REAL, likely REAL, renewed REAL, unpriced TEXT,
  PRIMARY KEY (budget, writer))"""
_SELECT_OTHERS = """SELECT spent, reserved, likely, renewed, unpriced FROM spending
  WHERE budget = ? AND writer != ?"""
_WRITE_OWN = """INSERT OR REPLACE INTO spending
  VALUES (:budget, :writer, :spent, :reserved, :likely, :renewed, :unpriced)"""


class RunFile(NamedTuple):
    """The file in which a run's budgets are counted."""

    path: str
    max_cost_usd: float | None  # of the whole run


def create(file: RunFile) -> dict[str, str]:
    """Create the file, and return the environment variable that names it to the program.

    The variable also names the files of any runs that this one is inside.
    """
    with contextlib.closing(sqlite3.connect(file.path)) as connection:
        connection.execute(_CREATE_TABLE)
    return {VARIABLE: json.dumps([*inherited(), file])}


def inherited() -> list[RunFile]:
    """Return the files of the runs that this process is a part of, the outermost first."""
    entries = json.loads(os.environ.get(VARIABLE) or "[]")
    return [RunFile(path, max_cost_usd) for path, max_cost_usd in entries]


def budget_of(file: RunFile) -> Budget:
    """Return the budget of the whole run."""
    return SharedBudget(file.path, Limits(max_cost_usd=file.max_cost_usd), owner="the run")


def overrun(file: RunFile) -> str | None:
    """Say how a run that has ended went over its limit, if it did."""
    if file.max_cost_usd is None:
        return None
    budget = budget_of(file)
    with budget.synchronized():
        spent = round(budget.other_processes.spent, COST_DECIMALS)
    if spent > file.max_cost_usd:
        return str(budget.breach_of(COST, spent, estimated=False))
    return budget.unpriced_reason


class _Figures(NamedTuple):
    """The part of a process's row whose change is worth a write."""

    spent: float = 0
    reserved: float = 0
    unpriced_reason: str | None = None


class SharedBudget(Budget):
    """A cost limit that is counted in a run's file, under the name of its owner."""

    def __init__(self, path: str, limits: Limits, owner: str) -> None:
        super().__init__(limits, owner)
        self._uri = f"{Path(path).as_uri()}?mode=rw"
        self._begin_own_row()

    def _begin_own_row(self) -> None:
        """Start to count from nothing, as a new writer."""
        self._pid = os.getpid()
        self._writer = os.urandom(8).hex()
        self._written: _Figures | None = _Figures()
        self.spent[COST] = 0
        self.reserved[COST] = 0
        self.likely_cost_in_flight = 0
        self.in_flight = {}
        self._is_renewing = False

    def reserve(self, call: Reservation) -> None:
        super().reserve(call)
        if not self._is_renewing:
            self._is_renewing = native.start_thread(self._keep_renewing)

    def _keep_renewing(self) -> None:
        """Keep this process's row from going stale, for as long as it has calls under way."""
        while self._is_renewing:
            native.sleep(_RENEWAL_SECONDS)
            try:
                with exclusively([self]):
                    if any(call.is_under_way() for call in list(self.in_flight)):
                        self._written = None  # so that the row is written again
                    self._is_renewing = bool(self.in_flight)
            except CannotEnforce:  # the next call raises it too
                self._is_renewing = False

    @contextlib.contextmanager
    def synchronized(self) -> Iterator[None]:
        """Lock the file and read the others' rows, then write ours. Raises CannotEnforce."""
        if self._pid != os.getpid():  # after a fork, what was spent is in the parent's row
            self._begin_own_row()
        try:
            with _transaction(self._uri) as connection:
                self._read_others(connection)
                yield
                self._write_own(connection)
        except sqlite3.Error as error:
            raise CannotEnforce(
                "the limit of `otel-agent run` cannot be kept: "
                f"that run has ended, or its disk is full ({error})"
            ) from None

    def _read_others(self, connection: sqlite3.Connection) -> None:
        """Add up the rows of the other processes."""
        all_spent = in_flight = stalled = 0.0
        rows = connection.execute(_SELECT_OTHERS, (self.owner, self._writer))
        for spent, reserved, likely, renewed, unpriced_reason in rows:
            all_spent += spent
            if reserved and time.time() - renewed < _STALE_SECONDS:
                in_flight += reserved
            else:
                stalled += likely
            self.unpriced_reason = self.unpriced_reason or unpriced_reason
        self.other_processes = OtherProcesses(all_spent, in_flight, stalled)

    def _write_own(self, connection: sqlite3.Connection) -> None:
        """Write this process's row, if it has changed."""
        figures = _Figures(self.spent[COST], self.reserved[COST], self.unpriced_reason)
        if figures == self._written:
            return
        self._written = figures
        row = {
            "budget": self.owner,
            "writer": self._writer,
            "spent": figures.spent,
            "reserved": figures.reserved,
            "likely": self.likely_cost_in_flight,
            "renewed": time.time(),
            "unpriced": figures.unpriced_reason,
        }
        connection.execute(_WRITE_OWN, row)


# By the process's id and the file's URI
_open_transactions: dict[tuple[int, str], sqlite3.Connection] = {}


@contextlib.contextmanager
def _transaction(uri: str) -> Iterator[sqlite3.Connection]:
    """Lock a file against other processes. Two budgets in one file share the transaction.

    The lock of `accounting` keeps other threads out.
    """
    key = (os.getpid(), uri)
    if key in _open_transactions:
        yield _open_transactions[key]
        return
    connection = sqlite3.connect(uri, uri=True, timeout=_LOCK_SECONDS, isolation_level=None)
    with contextlib.closing(connection):
        connection.executescript("PRAGMA synchronous = OFF; BEGIN IMMEDIATE")
        _open_transactions[key] = connection
        try:
            yield connection
        finally:
            del _open_transactions[key]
        connection.commit()
