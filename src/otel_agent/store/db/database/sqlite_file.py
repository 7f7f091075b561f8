"""Writing a store in a SQLite file, which may be locked, deleted meanwhile, or on a full disk."""

import contextlib
import errno
import functools
import os
import sqlite3
import time
from pathlib import Path

import sqlalchemy as sa

from otel_agent.base import native
from otel_agent.base.errors import Busy, Full, StoreError, from_driver_error
from otel_agent.store.db.database.base import (
    LOGGING_NAME,
    Database,
    T,
    Work,
    connected_databases,
    run_transaction,
)

# SQLite waits only briefly and we retry, since a fork has to wait for whatever SQLite is doing.
_BUSY_SECONDS = 0.05
_RETRY_SECONDS = 0.005
_MAX_WAITING_SECONDS = 30

# For this long after the disk was full, the log is kept empty, so that the room goes to rows.
_LOW_SPACE_SECONDS = 60
_MAX_SPANS = 1000
_MAX_SPANS_IN_LOW_SPACE = 4

_TRUNCATE_LOG = "PRAGMA wal_checkpoint(TRUNCATE)"
_PRIMARY_CODE_MASK = 0xFF  # takes the detail off an extended result code

# Held during all work on any file, so that a fork can wait until there is none.
_lock = native.RLock()


class SqliteFile(Database):
    """A store in a SQLite file."""

    _begin_writing = "BEGIN IMMEDIATE"
    _begin_writing_spans = "BEGIN IMMEDIATE"
    _begin_reading = "BEGIN"

    def __init__(self, address: str, patience: float) -> None:
        super().__init__(address)
        self._path = Path(address)
        self._patience = patience
        self._inode = 0
        self._low_space_until = 0.0
        self._engine = sa.create_engine(
            sa.URL.create("sqlite", database=address),
            poolclass=sa.NullPool,
            # We begin transactions ourselves, to take the write lock at once.
            isolation_level="AUTOCOMMIT",
            connect_args={"timeout": _BUSY_SECONDS, "check_same_thread": False},
            hide_parameters=True,
            logging_name=LOGGING_NAME,
        )

    @property
    def max_spans(self) -> int:
        # A transaction needs its room twice, in the log and in the file. On a disk that is nearly
        # full, a large one can leave both stuck.
        if time.monotonic() < self._low_space_until:
            return _MAX_SPANS_IN_LOW_SPACE
        return _MAX_SPANS

    def erase_what_is_deleted(self) -> None:
        self.read(_switch_on_secure_delete)

    def require_no_reader(self) -> None:
        self.write(_write_without_change)  # an empty log would not show a reader
        self._truncate_log()

    def rewrite(self) -> None:
        # `secure_delete` misses what was overwritten earlier, by a program whose SQLite had it off.
        self._run(begin=None, work=_vacuum)
        self._truncate_log()

    def shrink(self, pages: int) -> None:
        # A file that we did not create has no `auto_vacuum`. It keeps its free pages for new rows.
        has_more = True
        while has_more:
            try:
                has_more = self.write(functools.partial(_release_pages, max_pages=pages))
            except Full:  # moving pages takes room in the log
                pages //= 4
                if not pages:
                    raise
            self.empty_the_log()

    def empty_the_log(self) -> None:
        # It can fail, as on a full disk. The rows are then safe in the log.
        with _lock, contextlib.suppress(sa.exc.OperationalError):
            self._current_connection().exec_driver_sql(_TRUNCATE_LOG).close()

    def close(self) -> None:
        with _lock:
            super().close()

    def _truncate_log(self) -> None:
        """Empty the write-ahead log. Raise Busy if a reader prevents that for too long."""
        deadline = time.monotonic() + self._patience
        while not self._run(begin=None, work=_try_to_truncate_log):
            if time.monotonic() > deadline:
                raise Busy("another program keeps a transaction open on the store")
            time.sleep(_BUSY_SECONDS)

    def _run(self, begin: str | None, work: Work[T]) -> T:
        """Run `work`, and retry while the file is locked. Without `begin`, use no transaction."""
        wait = _LockWait(self.address, self._patience)
        while True:
            try:
                return self._run_once(begin, work, wait.started)
            except OSError as error:
                raise _from_os_error(error) from None
            except (sa.exc.DatabaseError, sqlite3.DatabaseError) as error:
                cause = getattr(error, "orig", error)
                if not _is_fault_of_the_store(cause):
                    raise
                if not _is_busy(cause):
                    self.close()
                    raise self._note_failure(from_driver_error(error, StoreError)) from None
                if wait.is_over():
                    raise self._note_failure(from_driver_error(error, Busy)) from None
            time.sleep(_RETRY_SECONDS)

    def _run_once(self, begin: str | None, work: Work[T], started: float) -> T:
        with _lock:
            if started < self._low_space_until:
                self.empty_the_log()
            connection = self._current_connection()
            if begin:
                return run_transaction(connection, begin, work)
            return work(connection)

    def _note_failure(self, error: StoreError) -> StoreError:
        """Start saving space if the error is a full disk. Return the error."""
        if isinstance(error, Full):
            self._low_space_until = time.monotonic() + _LOW_SPACE_SECONDS
        return error

    def _current_connection(self) -> sa.Connection:
        """Return a connection to the file that is at the path now, creating one if need be."""
        try:
            inode = os.stat(self.address).st_ino
        except FileNotFoundError:
            self._create_file()
            inode = os.stat(self.address).st_ino
        if inode != self._inode:  # the file is new, and another process may have made it
            self.close()
            self._inode = inode
        return self._connection or self._connect(self._engine)

    def _create_file(self) -> None:
        if self._connection:
            # The old file was deleted while we wrote. Its log would be taken for the new file's.
            for suffix in ("-wal", "-shm"):
                Path(self.address + suffix).unlink(missing_ok=True)
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._path.touch(mode=0o600)  # SQLite gives the log the same mode

    def _prepare(self, connection: sa.Connection) -> None:
        is_new = self._path.stat().st_size == 0
        if is_new:
            # This lets `prune` give space back a little at a time.
            connection.exec_driver_sql("PRAGMA auto_vacuum = INCREMENTAL")
        super()._prepare(connection)
        # Only now is the file known to be ours to change.
        connection.exec_driver_sql("PRAGMA journal_mode = WAL").close()
        connection.exec_driver_sql("PRAGMA synchronous = NORMAL")


class _LockWait:
    """Decides how long to wait for a file's lock: longer while its holder is seen to write."""

    def __init__(self, path: str, patience: float) -> None:
        self.started = time.monotonic()
        self._path = path
        self._patience = patience
        self._last_progress = self.started
        self._log_mtime: float | None = None

    def is_over(self) -> bool:
        now = time.monotonic()
        with contextlib.suppress(OSError):
            log_mtime = os.path.getmtime(f"{self._path}-wal")
            if log_mtime != self._log_mtime:
                self._log_mtime = log_mtime
                self._last_progress = now
        if now > self._last_progress + self._patience:
            return True
        return now > self.started + _MAX_WAITING_SECONDS


def _is_fault_of_the_store(error: BaseException) -> bool:
    """Whether the file is at fault. Other subclasses, such as IntegrityError, blame the work."""
    return type(error) in (sqlite3.OperationalError, sqlite3.DatabaseError)


def _is_busy(error: BaseException) -> bool:
    code = getattr(error, "sqlite_errorcode", 0) & _PRIMARY_CODE_MASK
    return code in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED)


def _from_os_error(error: OSError) -> StoreError:
    message = error.strerror or str(error)
    if error.errno == errno.ENOSPC:
        return Full(message)
    return StoreError(message)


def _switch_on_secure_delete(connection: sa.Connection) -> None:
    connection.exec_driver_sql("PRAGMA secure_delete = ON").close()


def _vacuum(connection: sa.Connection) -> None:
    connection.exec_driver_sql("VACUUM").close()


def _write_without_change(connection: sa.Connection) -> None:
    """Put a page into the log, by setting a value to what it already is."""
    version = connection.exec_driver_sql("PRAGMA user_version").scalar_one()
    connection.exec_driver_sql(f"PRAGMA user_version = {version:d}")


def _try_to_truncate_log(connection: sa.Connection) -> bool:
    """Empty the write-ahead log, and return whether that could be finished."""
    was_blocked = connection.exec_driver_sql(_TRUNCATE_LOG).one()[0]
    return not was_blocked


def _release_pages(connection: sa.Connection, max_pages: int) -> bool:
    """Give some free pages back to the disk, and return whether another go would release more."""
    free_before = _count_free_pages(connection)
    # The driver takes only one step of this statement, which releases one page.
    for _ in range(min(free_before, max_pages)):
        connection.exec_driver_sql("PRAGMA incremental_vacuum").close()
    return 0 < _count_free_pages(connection) < free_before


def _count_free_pages(connection: sa.Connection) -> int:
    count: int = connection.exec_driver_sql("PRAGMA freelist_count").scalar_one()
    return count


def _before_fork() -> None:
    """Close every connection. A child that inherited one would believe in locks that it lacks."""
    _lock.acquire()
    for database in list(connected_databases):
        if isinstance(database, SqliteFile):
            database.close()


def _after_fork_in_parent() -> None:
    _lock.release()


def _after_fork_in_child() -> None:
    global _lock
    _lock = native.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=_after_fork_in_parent,
        after_in_child=_after_fork_in_child,
    )
