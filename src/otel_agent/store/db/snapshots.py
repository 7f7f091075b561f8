"""Opening a store to read it. Whatever its format, reading creates no file and changes none."""

import contextlib
import functools
import operator
import os
import shutil
import sqlite3
import time
from collections.abc import Iterator
from pathlib import Path

import sqlalchemy as sa

from otel_agent.base.errors import Damaged, NoStore, StoreError, from_driver_error
from otel_agent.settings import is_url
from otel_agent.store.db import migrations, postgres, schema, stand_ins

Snapshot = sa.Connection  # other packages only hand it back to the store's functions

_BUSY_SECONDS = 10
_SHARED_REVISION = "shared revision"  # a key of a connection's `info`
_MTIME_RESOLUTION_NS = 2 * 10**9
_MIN_FREE_BYTES = 128 << 10
_MAX_UNBUILT_INDEX_BYTES = 100  # a `-shm` file up to this size holds no index of the log yet


@contextlib.contextmanager
def snapshot(path: str, *, is_store: bool = True) -> Iterator[Snapshot]:
    """Open a database as it is now, whatever is written meanwhile. Raises StoreError.

    With `is_store=False`, a file is read as it is, and need not have our tables.
    """
    try:
        with _open(path, is_store=is_store) as connection:
            yield connection
    except sa.exc.DBAPIError as error:
        raise from_driver_error(error) from None


@contextlib.contextmanager
def snapshot_or_empty(path: str) -> Iterator[Snapshot]:
    """Open a store, or an empty one if it does not exist yet. Pages wait so for the first chat."""
    with contextlib.ExitStack() as stack:
        try:
            connection = stack.enter_context(snapshot(path))
        except NoStore:
            in_memory = sa.create_engine("sqlite://", poolclass=sa.NullPool)
            connection = stack.enter_context(in_memory.connect())
            stand_ins.install(connection, version=0)
            connection.info[_SHARED_REVISION] = 0
        yield connection


def revision_of_older_format(connection: Snapshot) -> int | None:
    """Return the revision of a whole store whose format has none, or None if it has its own."""
    revision: int | None = connection.info.get(_SHARED_REVISION)
    return revision


def describe(path: str) -> tuple[int, int]:
    """Return the version of a store's format, and its number of chats. Raises StoreError."""
    with snapshot(path) as connection:
        version = migrations.version(connection)
        chats = connection.scalar(sa.select(sa.func.count(schema.llm_chats.c.id)))
        return version, chats or 0


def is_on_a_full_disk(path: Path) -> bool:
    """Whether the disk that holds a path, or would hold it, has next to no room."""
    existing = next(place for place in (path, *path.parents) if place.exists())
    return shutil.disk_usage(existing).free < _MIN_FREE_BYTES


def check_every_page(path: str) -> None:
    """Read a whole SQLite file, and raise StoreError if any of it is damaged."""
    with snapshot(path) as connection:
        if connection.exec_driver_sql("PRAGMA main.quick_check(1)").scalar() != "ok":
            raise Damaged("some of its pages are damaged")


def _open(path: str, *, is_store: bool) -> contextlib.AbstractContextManager[Snapshot]:
    if is_url(path):
        return _open_server(path)
    return _open_file(path, is_store=is_store)


@contextlib.contextmanager
def _open_server(url: str) -> Iterator[Snapshot]:
    with postgres.engine(url).connect() as connection:
        connection.exec_driver_sql(postgres.begin(url, "read"))
        version = migrations.version(connection)
        if not version:
            migrations.refuse_clashes(connection)
            raise NoStore("nothing has been written to it")
        if not _has_revisions(version):
            transactions = sa.cast(sa.func.txid_current_snapshot(), sa.Text)
            connection.info[_SHARED_REVISION] = connection.scalar(sa.func.hashtext(transactions))
        stand_ins.install(connection, version)
        yield connection


@contextlib.contextmanager
def _open_file(path: str, *, is_store: bool) -> Iterator[Snapshot]:
    if not os.path.exists(path):
        raise NoStore("there is no such file")
    if os.path.isdir(path):
        raise StoreError("it is a folder; name the .sqlite file")
    written_ns = _last_write_ns(path)
    with _engine(path).connect() as connection:
        connection.exec_driver_sql("BEGIN")
        if is_store:
            version = migrations.version(connection)
            if not _has_revisions(version):
                connection.info[_SHARED_REVISION] = written_ns
            stand_ins.install(connection, version)
        yield connection


def _has_revisions(version: int) -> bool:
    return schema.trace_revisions.name in migrations.tables_after(version).tables


def _last_write_ns(path: str) -> int:
    """Return when a file was last written, as a number that changes with each write."""
    written_ns = os.stat(path).st_mtime_ns
    with contextlib.suppress(OSError):
        log = os.stat(f"{path}-wal")
        if log.st_size:  # a reader makes an empty one
            written_ns = max(written_ns, log.st_mtime_ns)
    # A file's time is coarse, so a further write may yet get the same one.
    if abs(time.time_ns() - written_ns) < _MTIME_RESOLUTION_NS:
        return time.time_ns()
    return written_ns


@functools.lru_cache(maxsize=8)
def _engine(path: str) -> sa.Engine:
    """Return the engine for a file. It caches compiled statements, but keeps no connection."""
    return sa.create_engine(
        "sqlite://", creator=lambda: _connect(Path(path)), poolclass=sa.NullPool
    )


def _connect(path: Path) -> sqlite3.Connection:
    connection = sqlite3.connect(_uri(path), uri=True, timeout=_BUSY_SECONDS, isolation_level=None)
    connection.text_factory = operator.methodcaller("decode", "utf-8", "replace")
    if is_on_a_full_disk(path) and not _has_log_index(path):
        # The disk has no room for the log's index. In this mode, SQLite keeps that in memory.
        connection.execute("PRAGMA locking_mode = EXCLUSIVE")
    connection.execute("PRAGMA temp_store = MEMORY")
    return connection


def _uri(path: Path) -> str:
    """Return the URI to read a file by. Its mode is never `ro`, which leaves log files behind."""
    uri = path.absolute().as_uri()
    if os.access(path.parent, os.W_OK) or os.path.exists(f"{path}-wal"):
        return f"{uri}?mode=rw"
    # The log's files cannot be made here, so nobody is writing either.
    return f"{uri}?immutable=1"


def _has_log_index(path: Path) -> bool:
    index = f"{path}-shm"
    return os.path.exists(index) and os.path.getsize(index) > _MAX_UNBUILT_INDEX_BYTES
