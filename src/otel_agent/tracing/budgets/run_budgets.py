"""The budgets that all the processes of one `otel-agent run` share.

They are counted in a small SQLite file in the run's temporary folder, because a limit needs no store.
Each process has a row for each budget, and writes only its own. While it has calls under way, it keeps renewing
that row. The others do not wait for a row that has gone stale: its process was killed, or is itself waiting for them.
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
from otel_agent.tracing.budgets.budget import COST, Budget, Elsewhere, Reservation, exclusively

VARIABLE = "_OTEL_AGENT_RUN_FILES"
WHOLE_RUN = "the run"

_LOCK_SECONDS = 10
_RENEWAL_SECONDS = 0.5
_STALE_SECONDS = 3
_TABLE = """CREATE TABLE spending (
  budget TEXT, writer TEXT, spent REAL, reserved REAL, likely REAL, renewed REAL, unpriced TEXT,
  PRIMARY KEY (budget, writer))"""
_OTHERS = "SELECT spent, reserved, likely, renewed, unpriced FROM spending WHERE budget = ? AND writer != ?"
_PUT = "INSERT OR REPLACE INTO spending VALUES (?, ?, ?, ?, ?, ?, ?)"


class RunFile(NamedTuple):
    path: str
    max_cost_usd: float | None  # of the whole run


def create(file: RunFile) -> dict[str, str]:
    """Create the file, and return the variable that names it to the program. A run may be inside another."""
    with contextlib.closing(sqlite3.connect(file.path)) as connection:
        connection.execute(_TABLE)
    return {VARIABLE: json.dumps([*inherited(), file])}


def inherited() -> list[RunFile]:
    """Return the files of the runs that this process is a part of, the outermost first."""
    return [RunFile(*entry) for entry in json.loads(os.environ.get(VARIABLE) or "[]")]


def overrun(file: RunFile) -> str | None:
    """Say how a run that has ended went over its limit, if it did."""
    if file.max_cost_usd is None:
        return None
    budget = SharedBudget(file.path, Limits(max_cost_usd=file.max_cost_usd), WHOLE_RUN)
    with budget.synchronized():
        spent = round(budget.elsewhere.spent, 12)
    if spent > file.max_cost_usd:
        return str(budget.breach_of(COST, spent, estimated=False))
    return budget.unpriced


class SharedBudget(Budget):
    """A cost limit that is counted in a run's file, under the name of its owner."""

    def __init__(self, path: str, limits: Limits, owner: str) -> None:
        super().__init__(limits, owner)
        self._uri = f"{Path(path).as_uri()}?mode=rw"
        self._begin_own_row()

    def _begin_own_row(self) -> None:
        self._pid = os.getpid()
        self._writer = os.urandom(8).hex()
        self._written: tuple[object, ...] = (0, 0, None)
        self.spent[COST] = self.reserved[COST] = self.likely_cost_in_flight = 0
        self.in_flight = {}
        self._is_renewing = False

    def reserve(self, call: Reservation) -> None:
        super().reserve(call)
        if not self._is_renewing:
            self._is_renewing = native.start_thread(self._keep_renewing)

    def _keep_renewing(self) -> None:
        while self._is_renewing:
            native.sleep(_RENEWAL_SECONDS)
            try:
                with exclusively([self]):
                    if any(call.is_under_way() for call in list(self.in_flight)):
                        self._written = ()  # so that the row is written again
                    self._is_renewing = bool(self.in_flight)
            except CannotEnforce:  # the next call hears of it too
                self._is_renewing = False

    @contextlib.contextmanager
    def synchronized(self) -> Iterator[None]:
        """Raises CannotEnforce."""
        if self._pid != os.getpid():  # after a fork, what was spent is in the parent's row
            self._begin_own_row()
        try:
            with _transaction(self._uri) as connection:
                self._read_others(connection)
                yield
                self._write_own(connection)
        except sqlite3.Error as error:
            raise CannotEnforce(
                f"the limit of `otel-agent run` cannot be kept: that run has ended, or its disk is full ({error})"
            ) from None

    def _read_others(self, connection: sqlite3.Connection) -> None:
        spent = in_flight = stalled = 0.0
        rows = connection.execute(_OTHERS, (self.owner, self._writer))
        for its_spent, reserved, likely, renewed, unpriced in rows:
            spent += its_spent
            if reserved and time.time() - renewed < _STALE_SECONDS:
                in_flight += reserved
            else:
                stalled += likely
            self.unpriced = self.unpriced or unpriced
        self.elsewhere = Elsewhere(spent, in_flight, stalled)

    def _write_own(self, connection: sqlite3.Connection) -> None:
        figures = (self.spent[COST], self.reserved[COST], self.unpriced)
        if figures == self._written:
            return
        spent, reserved, unpriced = self._written = figures
        likely = self.likely_cost_in_flight
        connection.execute(
            _PUT, (self.owner, self._writer, spent, reserved, likely, time.time(), unpriced)
        )


_open: dict[tuple[int, str], sqlite3.Connection] = {}


@contextlib.contextmanager
def _transaction(uri: str) -> Iterator[sqlite3.Connection]:
    """Lock a file. Two budgets in one file share the transaction; the lock of `budgets` keeps other threads out."""
    key = (os.getpid(), uri)
    if key in _open:
        yield _open[key]
        return
    connection = sqlite3.connect(uri, uri=True, timeout=_LOCK_SECONDS, isolation_level=None)
    with contextlib.closing(connection):
        connection.executescript("PRAGMA synchronous = OFF; BEGIN IMMEDIATE")
        _open[key] = connection
        try:
            yield connection
        finally:
            del _open[key]
        connection.commit()
