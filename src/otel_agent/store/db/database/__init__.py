"""Opening the store to write it, and transactions on it."""

import contextlib
import errno
import logging
import os
import sqlite3
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import sqlalchemy as sa

from otel_agent.base import native
from otel_agent.base.errors import Busy, Full, StoreError, Unavailable, from_driver_error
from otel_agent.settings import is_url
from otel_agent.store.db import liveness, migrations, postgres
from otel_agent.store.db.statements import execute

T = TypeVar("T")
Work = Callable[[sa.Connection], T]

# SQLite waits only briefly and we try again, since a fork has to wait for whatever SQLite is doing.
_BUSY_SECONDS = 0.05
_MAX_WAITING_SECONDS = 30
_TIGHT_SECONDS = (
    60  # how long after a full disk the log is kept empty, so that the room goes to rows
)
_TRUNCATE_LOG = (
    "PRAGMA wal_checkpoint(TRUNCATE)"  # its first column is 1 if it was kept from finishing
)

# A program that logs its own SQL did not ask for ours.
_LOGGING_NAME = "otel_agent"
logging.getLogger(f"sqlalchemy.engine.Engine.{_LOGGING_NAME}").setLevel(logging.WARNING)

_lock = native.RLock()
_open: "weakref.WeakSet[Database]" = weakref.WeakSet()
_inherited: list[object] = []


def open_database(address: str, patience: float = 10) -> "Database":
    """Nothing is opened until it is used. `patience` is for a file's lock, while its holder writes nothing."""
    return _Server(address) if is_url(address) else _File(address, patience)


class Database(ABC):
    _begin_writing: str
    _begin_writing_spans: str
    _begin_reading: str
    max_spans: int  # in a transaction

    def __init__(self, address: str) -> None:
        self.address = address
        self._connection: sa.Connection | None = None

    def __enter__(self) -> "Database":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def write(self, work: Work[T]) -> T:
        """Run `work` in one transaction. Raises StoreError when the trouble is the store's, not the work's."""
        return self._run(self._begin_writing, work)

    def write_spans(self, work: Work[T]) -> T:
        """Like `write`, but on a server others may write spans meanwhile. `work` must lock what it changes."""
        return self._run(self._begin_writing_spans, work)

    def read(self, work: Work[T]) -> T:
        return self._run(self._begin_reading, work)

    def erase_what_is_deleted(self) -> None:  # noqa: B027
        pass

    def require_no_reader(self) -> None:  # noqa: B027
        """Raise Busy if another program's open transaction would keep deleted rows on the disk."""

    def rewrite(self) -> None:  # noqa: B027
        """Write the file anew, so that no byte of a deleted row or of its old versions is left. Raises StoreError."""

    def shrink(self, pages: int) -> None:  # noqa: B027
        """Give free space back. PostgreSQL sees to that itself."""

    def empty_the_log(self) -> None:  # noqa: B027
        """Move what is in SQLite's write-ahead log into the file, so that the log takes no room."""

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            connection.close()

    @abstractmethod
    def _run(self, begin: str, work: Work[T]) -> T: ...

    def _prepare(self, connection: sa.Connection) -> None:
        if _transaction(connection, self._begin_reading, migrations.version) < len(
            migrations.STEPS
        ):
            _transaction(connection, self._begin_writing, migrations.upgrade)
        if dead := _transaction(connection, self._begin_reading, liveness.dead_processes):
            _transaction(
                connection,
                self._begin_writing,
                lambda _: liveness.mark_interrupted(connection, dead),
            )

    def _connect(self, engine: sa.Engine) -> sa.Connection:
        connection = engine.connect()
        try:
            self._prepare(connection)
        except BaseException:
            connection.close()
            raise
        self._connection = connection
        _open.add(self)
        return connection


class _File(Database):
    _begin_writing = _begin_writing_spans = "BEGIN IMMEDIATE"
    _begin_reading = "BEGIN"

    def __init__(self, address: str, patience: float) -> None:
        super().__init__(address)
        self._path, self._patience, self._inode = Path(address), patience, 0
        self._tight_until = 0.0
        self._engine = sa.create_engine(
            sa.URL.create("sqlite", database=address),
            poolclass=sa.NullPool,
            isolation_level="AUTOCOMMIT",  # we begin transactions ourselves, to take the write lock at once
            connect_args={"timeout": _BUSY_SECONDS, "check_same_thread": False},
            hide_parameters=True,
            logging_name=_LOGGING_NAME,
        )

    @property
    def max_spans(self) -> int:  # type: ignore[override]
        """A transaction needs its room twice, in the log and in the file. A large one can leave both stuck."""
        return 4 if time.monotonic() < self._tight_until else 1000

    def erase_what_is_deleted(self) -> None:
        self.read(
            lambda connection: connection.exec_driver_sql("PRAGMA secure_delete = ON").close()
        )

    def require_no_reader(self) -> None:
        def touch(connection: sa.Connection) -> None:
            version = connection.exec_driver_sql("PRAGMA user_version").scalar_one()
            connection.exec_driver_sql(f"PRAGMA user_version = {version:d}")

        self.write(touch)  # an empty log would not show a reader
        self._truncate_log()

    def rewrite(self) -> None:
        # `secure_delete` misses what was overwritten earlier, by a program whose SQLite had it off.
        self._run(None, lambda connection: connection.exec_driver_sql("VACUUM").close())
        self._truncate_log()

    def _truncate_log(self) -> None:
        deadline = time.monotonic() + self._patience
        while self._run(
            None, lambda connection: connection.exec_driver_sql(_TRUNCATE_LOG).one()[0]
        ):
            if time.monotonic() > deadline:
                raise Busy("another program keeps a transaction open on the store")
            time.sleep(_BUSY_SECONDS)

    def shrink(self, pages: int) -> None:
        """Some at a time. A file that we did not create keeps them, for new rows."""

        def step(connection: sa.Connection) -> bool:
            free = connection.exec_driver_sql("PRAGMA freelist_count").scalar_one()
            for _ in range(
                min(free, pages)
            ):  # the driver takes one step of it, which frees one page
                connection.exec_driver_sql("PRAGMA incremental_vacuum").close()
            return bool(0 < connection.exec_driver_sql("PRAGMA freelist_count").scalar_one() < free)

        has_more = True
        while has_more:
            try:
                has_more = self.write(step)
            except Full:  # moving pages takes room in the log
                if not (pages := pages // 4):
                    raise
            self.empty_the_log()

    def empty_the_log(self) -> None:
        with (
            _lock,
            contextlib.suppress(sa.exc.OperationalError),
        ):  # as on a full disk; the rows are safe in the log
            self._connected().exec_driver_sql(_TRUNCATE_LOG).close()

    def close(self) -> None:
        with _lock:
            super().close()

    def _run(self, begin: str | None, work: Work[T]) -> T:
        """Without `begin`, the work runs outside any transaction."""
        started = moved = time.monotonic()
        written = None
        while True:
            try:
                with _lock:
                    if started < self._tight_until:
                        self.empty_the_log()
                    connection = self._connected()
                    return _transaction(connection, begin, work) if begin else work(connection)
            except OSError as error:
                raise (Full if error.errno == errno.ENOSPC else StoreError)(
                    error.strerror or str(error)
                ) from None
            except (sa.exc.DatabaseError, sqlite3.DatabaseError) as error:
                cause = getattr(error, "orig", error)
                if type(cause) not in (sqlite3.OperationalError, sqlite3.DatabaseError):
                    raise
                busy = getattr(cause, "sqlite_errorcode", 0) & 0xFF in (
                    sqlite3.SQLITE_BUSY,
                    sqlite3.SQLITE_LOCKED,
                )
                now = time.monotonic()
                with contextlib.suppress(OSError):
                    if written != (written := os.path.getmtime(f"{self.address}-wal")):
                        moved = now
                if not busy or now > min(moved + self._patience, started + _MAX_WAITING_SECONDS):
                    if not busy:
                        self.close()
                    if isinstance(
                        trouble := from_driver_error(error, Busy if busy else StoreError), Full
                    ):
                        self._tight_until = now + _TIGHT_SECONDS
                    raise trouble from None
            time.sleep(0.005)

    def _connected(self) -> sa.Connection:
        try:
            inode = os.stat(self.address).st_ino
        except FileNotFoundError:
            # Deleted while we wrote. Its log would be taken for the new file's.
            for suffix in ("-wal", "-shm") if self._connection else ():
                Path(self.address + suffix).unlink(missing_ok=True)
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.touch(mode=0o600)  # SQLite gives the WAL the same mode
            inode = os.stat(self.address).st_ino
        if inode != self._inode:  # another process may have made the new one
            self.close()
            self._inode = inode
        return self._connection or self._connect(self._engine)

    def _prepare(self, connection: sa.Connection) -> None:
        if not self._path.stat().st_size:  # lets `prune` give space back a little at a time
            connection.exec_driver_sql("PRAGMA auto_vacuum = INCREMENTAL")
        super()._prepare(connection)
        # Only now is the file known to be ours to change.
        connection.exec_driver_sql("PRAGMA journal_mode = WAL").close()
        connection.exec_driver_sql("PRAGMA synchronous = NORMAL")


class _Server(Database):
    max_spans = 250  # each may need two locks, and by default the server has 6,400

    def __init__(self, address: str) -> None:
        super().__init__(address)
        self._begin_writing, self._begin_reading = (
            postgres.begin(address, "write"),
            postgres.begin(address, "read"),
        )
        self._begin_writing_spans = postgres.begin(address, "spans")
        self._lock = native.RLock()
        with contextlib.suppress(StoreError):  # its imports must not be left to another thread
            postgres.engine(address)

    def _prepare(self, connection: sa.Connection) -> None:
        _transaction(connection, self._begin_reading, postgres.check)
        super()._prepare(connection)

    def after_fork(self) -> None:
        """The parent goes on using the socket, so the child must not even say goodbye on it."""
        _inherited.append(self._connection)
        self._connection, self._lock = None, native.RLock()

    def _run(self, begin: str, work: Work[T]) -> T:
        with self._lock:
            while True:
                was_open = self._connection is not None
                try:
                    return _transaction(
                        self._connection or self._connect(postgres.engine(self.address)),
                        begin,
                        work,
                    )
                except sa.exc.DBAPIError as error:
                    if postgres.is_about_the_data(error):
                        raise
                    if postgres.is_deadlock(error):  # the other one has gone ahead
                        continue
                    self.close()
                    if not (was_open and error.connection_invalidated):  # as after a restart
                        kind = (
                            Unavailable
                            if isinstance(error, sa.exc.OperationalError)
                            else StoreError
                        )
                        raise from_driver_error(error, kind) from None


def _transaction(connection: sa.Connection, begin: str, work: Work[T]) -> T:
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


def _before_fork() -> None:
    """An SQLite connection must not cross a fork: the child would believe in locks that it does not hold."""
    _lock.acquire()
    for database in list(_open):
        if isinstance(database, _File):
            database.close()


def _after_fork_in_child() -> None:
    global _lock
    _lock = native.RLock()
    postgres.engine.cache_clear()  # it may be in the middle of its first connection
    for database in list(_open):
        if isinstance(database, _Server):
            database.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=lambda: _lock.release(),
        after_in_child=_after_fork_in_child,
    )
