"""Writing a store on a PostgreSQL server, through deadlocks, restarts and forks."""

import contextlib
import os

import sqlalchemy as sa

from otel_agent.base import native
from otel_agent.base.errors import StoreError, Unavailable, from_driver_error
from otel_agent.store.db import postgres
from otel_agent.store.db.database.base import (
    Database,
    T,
    Work,
    connected_databases,
    run_transaction,
)

_MAX_SPANS = 250  # each may need two locks, and by default the server has 6,400

# A forked child keeps its parent's connections here, so that it never closes them.
_inherited_connections: list[object] = []


class PostgresServer(Database):
    """A store on a PostgreSQL server."""

    def __init__(self, address: str) -> None:
        super().__init__(address)
        self._begin_writing = postgres.begin(address, "write")
        self._begin_writing_spans = postgres.begin(address, "spans")
        self._begin_reading = postgres.begin(address, "read")
        self._lock = native.RLock()
        # Making the engine imports the driver, which must not be left to another thread.
        with contextlib.suppress(StoreError):
            postgres.engine(address)

    @property
    def max_spans(self) -> int:
        return _MAX_SPANS

    def after_fork(self) -> None:
        """Give up the connection in a child, without closing it: the parent still uses it."""
        _inherited_connections.append(self._connection)
        self._connection = None
        self._lock = native.RLock()

    def _prepare(self, connection: sa.Connection) -> None:
        run_transaction(connection, self._begin_reading, postgres.check)
        super()._prepare(connection)

    def _run(self, begin: str, work: Work[T]) -> T:
        with self._lock:
            while True:
                was_connected = self._connection is not None
                try:
                    connection = self._connection or self._connect(postgres.engine(self.address))
                    return run_transaction(connection, begin, work)
                except sa.exc.DBAPIError as error:
                    if postgres.is_about_the_data(error):
                        raise
                    if postgres.is_deadlock(error):  # the other writer has gone ahead
                        continue
                    self.close()
                    if was_connected and error.connection_invalidated:  # as after a restart
                        continue
                    raise _as_store_error(error) from None


def _as_store_error(error: sa.exc.DBAPIError) -> StoreError:
    if isinstance(error, sa.exc.OperationalError):
        return from_driver_error(error, Unavailable)
    return from_driver_error(error, StoreError)


def _after_fork_in_child() -> None:
    postgres.engine.cache_clear()  # an engine may be in the middle of its first connection
    for database in list(connected_databases):
        if isinstance(database, PostgresServer):
            database.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork_in_child)
