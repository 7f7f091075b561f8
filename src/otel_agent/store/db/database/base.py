"""What a SQLite file and a PostgreSQL server have in common, as a store that we write."""

import logging
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TypeVar

import sqlalchemy as sa

from otel_agent.store.db import liveness, migrations
from otel_agent.store.db.statements import execute

T = TypeVar("T")
Work = Callable[[sa.Connection], T]

# A program that logs its own SQL did not ask for ours.
LOGGING_NAME = "otel_agent"
logging.getLogger(f"sqlalchemy.engine.Engine.{LOGGING_NAME}").setLevel(logging.WARNING)

# The databases that have connected. Their connections need care when the process forks.
connected_databases: "weakref.WeakSet[Database]" = weakref.WeakSet()


class Database(ABC):
    """A store with one connection, which is made, and the store migrated, at its first use.

    The methods that look after disk space do nothing here. Only a SQLite file needs them.
    """

    # The SQL that starts each kind of transaction
    _begin_writing: str
    _begin_writing_spans: str
    _begin_reading: str

    def __init__(self, address: str) -> None:
        self.address = address
        self._connection: sa.Connection | None = None

    def __enter__(self) -> "Database":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    @abstractmethod
    def max_spans(self) -> int:
        """How many spans one transaction may write."""

    def write(self, work: Work[T]) -> T:
        """Run `work` in one transaction, with no other writer.

        Raises StoreError if the store is at fault. An error of the work's own passes through.
        """
        return self._run(self._begin_writing, work)

    def write_spans(self, work: Work[T]) -> T:
        """Run `work` as `write` does, but on a server let others write spans meanwhile.

        `work` must lock what it changes, with `postgres.lock`.
        """
        return self._run(self._begin_writing_spans, work)

    def read(self, work: Work[T]) -> T:
        """Run `work` in one transaction that only reads."""
        return self._run(self._begin_reading, work)

    def erase_what_is_deleted(self) -> None:  # noqa: B027
        """Overwrite the bytes of each row that this connection deletes from now on."""

    def require_no_reader(self) -> None:  # noqa: B027
        """Raise Busy if another program's open transaction would keep deleted rows on the disk."""

    def rewrite(self) -> None:  # noqa: B027
        """Write the file anew, so that no byte of a deleted row or of its old versions is left.

        Raises StoreError.
        """

    def shrink(self, pages: int) -> None:  # noqa: B027
        """Give free space back to the disk, at most `pages` in each transaction."""

    def empty_the_log(self) -> None:  # noqa: B027
        """Move what is in SQLite's write-ahead log into the file, so that the log takes no room."""

    def close(self) -> None:
        connection = self._connection
        self._connection = None
        if connection:
            connection.close()

    @abstractmethod
    def _run(self, begin: str, work: Work[T]) -> T:
        """Run `work` in the transaction that `begin` starts, retrying where that can help."""

    def _connect(self, engine: sa.Engine) -> sa.Connection:
        connection = engine.connect()
        try:
            self._prepare(connection)
        except BaseException:
            connection.close()
            raise
        self._connection = connection
        connected_databases.add(self)
        return connection

    def _prepare(self, connection: sa.Connection) -> None:
        """Migrate the store, and end the chats that killed processes left running."""
        version = run_transaction(connection, self._begin_reading, migrations.version)
        if version < len(migrations.STEPS):
            run_transaction(connection, self._begin_writing, migrations.upgrade)

        dead = run_transaction(connection, self._begin_reading, liveness.dead_processes)
        if dead:
            run_transaction(
                connection,
                self._begin_writing,
                lambda _: liveness.mark_interrupted(connection, dead),
            )


def run_transaction(connection: sa.Connection, begin: str, work: Work[T]) -> T:
    """Execute `begin`, run `work` and commit. Roll back if any of that fails."""
    driver = connection.connection.driver_connection
    assert driver is not None
    try:
        execute(connection, begin)
        result = work(connection)
        execute(connection, "COMMIT")
    except BaseException:
        if not connection.invalidated:
            driver.rollback()
        raise
    return result
