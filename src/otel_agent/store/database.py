"""Opening the store, and transactions on it."""

import logging
import os
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import sqlalchemy as sa

from otel_agent.store import liveness, migrations
from otel_agent.store.migrations import StoreError
from otel_agent.store.schema import llm_chats

T = TypeVar("T")

# SQLite waits only briefly and we try again, since a fork has to wait for whatever SQLite is doing.
_BUSY_SECONDS = 0.05
_PATIENCE_SECONDS = 10

# A program that logs its own SQL did not ask for ours.
_LOGGING_NAME = "otel_agent"
logging.getLogger(f"sqlalchemy.engine.Engine.{_LOGGING_NAME}").setLevel(logging.WARNING)

_lock = threading.RLock()
_open: "weakref.WeakSet[Database]" = weakref.WeakSet()


class Database:
    def __init__(self, path: str) -> None:
        self.path = path
        self._connection: sa.Connection | None = None
        self._engine = sa.create_engine(
            sa.URL.create("sqlite", database=path),
            poolclass=sa.NullPool,
            isolation_level="AUTOCOMMIT",  # we begin transactions ourselves, to take the write lock at once
            connect_args={"timeout": _BUSY_SECONDS, "check_same_thread": False},
            hide_parameters=True,
            logging_name=_LOGGING_NAME,
        )

    def write(self, work: Callable[[sa.Connection], T]) -> T:
        """Run `work` in one transaction. Raises StoreError when the trouble is the store's, not the work's."""
        return self._run("BEGIN IMMEDIATE", work)

    def read(self, work: Callable[[sa.Connection], T]) -> T:
        return self._run("BEGIN", work)

    def shrink(self, pages: int) -> None:
        """Give free pages back, some at a time. A file that we did not create keeps them, for new rows."""

        def step(connection: sa.Connection) -> bool:
            free = connection.exec_driver_sql("PRAGMA freelist_count").scalar_one()
            for _ in range(min(free, pages)):  # the driver takes one step of it, which frees one page
                connection.exec_driver_sql("PRAGMA incremental_vacuum").close()
            return bool(0 < connection.exec_driver_sql("PRAGMA freelist_count").scalar_one() < free)

        while self.write(step):
            pass
        with _lock:
            self._connected().exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)").close()

    def close(self) -> None:
        with _lock:
            connection, self._connection = self._connection, None
            if connection:
                connection.close()

    def _run(self, begin: str, work: Callable[[sa.Connection], T]) -> T:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while True:
            try:
                with _lock:
                    return _transaction(self._connected(), begin, work)
            except OSError as error:
                raise StoreError(error.strerror or str(error)) from None
            except sa.exc.DatabaseError as error:
                if type(error) not in (sa.exc.OperationalError, sa.exc.DatabaseError):
                    raise
                busy = getattr(error.orig, "sqlite_errorcode", 0) & 0xFF in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED)
                if not busy or time.monotonic() > deadline:
                    self.close()
                    raise StoreError(str(error.orig)) from None
            time.sleep(0.005)

    def _connected(self) -> sa.Connection:
        path = Path(self.path)
        if not path.exists():  # also if it was deleted while we wrote
            self.close()
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch(mode=0o600)  # SQLite gives the WAL the same mode
        if self._connection is None:
            connection = self._engine.connect()
            try:
                # Nothing about the file changes until it is known to be ours to change.
                if migrations.version(connection) < len(migrations.STEPS):
                    if not path.stat().st_size:  # lets `prune` give space back a little at a time
                        connection.exec_driver_sql("PRAGMA auto_vacuum = INCREMENTAL")
                    _transaction(connection, "BEGIN IMMEDIATE", migrations.upgrade)
                connection.exec_driver_sql("PRAGMA journal_mode = WAL").close()
                connection.exec_driver_sql("PRAGMA synchronous = NORMAL")
                if dead := liveness.dead_processes(connection):
                    liveness.mark_interrupted(connection, dead)
            except BaseException:
                connection.close()
                raise
            self._connection = connection
            _open.add(self)
        return self._connection


def describe(path: str) -> tuple[int, int]:
    """The format's version and the number of chats, with no change to the file. Raises StoreError."""
    try:
        with sa.create_engine(sa.URL.create("sqlite", database=path), poolclass=sa.NullPool).connect() as connection:
            if not (version := migrations.version(connection)):
                migrations.refuse_clashes(connection)
            has_chats = sa.inspect(connection).has_table(llm_chats.name)
            return version, connection.scalar(sa.select(sa.func.count(llm_chats.c.id))) or 0 if has_chats else 0
    except sa.exc.DatabaseError as error:
        raise StoreError(str(error.orig)) from None


def _transaction(connection: sa.Connection, begin: str, work: Callable[[sa.Connection], T]) -> T:
    driver = connection.connection.driver_connection
    assert driver is not None
    connection.exec_driver_sql(begin)
    try:
        result = work(connection)
        connection.exec_driver_sql("COMMIT")
    except BaseException:
        driver.rollback()
        raise
    return result


def _before_fork() -> None:
    """An SQLite connection must not cross a fork: the child would believe in locks that it does not hold."""
    _lock.acquire()
    for database in list(_open):
        database.close()


def _after_fork_in_child() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=lambda: _lock.release(), after_in_child=_after_fork_in_child
    )
