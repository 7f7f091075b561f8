"""Opening a store to read it. Reading creates no file and changes none, whatever the store's format."""

import contextlib
import functools
import operator
import os
import shutil
import sqlite3
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from otel_agent.base.errors import Damaged, NoStore, StoreError, from_driver_error
from otel_agent.settings import is_url
from otel_agent.store.db import migrations, postgres, schema
from otel_agent.store.db.statements import is_postgres

Snapshot = sa.Connection  # to other packages, only something to hand back

_BUSY_SECONDS = 10
_SHARED_REVISION = "shared revision"  # a key of a connection's `info`
_UNSETTLED_NS = 2 * 10**9
_MIN_FREE_BYTES = 128 << 10


@contextlib.contextmanager
def snapshot(path: str, *, is_store: bool = True) -> Iterator[Snapshot]:
    """The database as it is now, whatever is written meanwhile. Raises StoreError."""
    try:
        with _of_a_server(path) if is_url(path) else _of_a_file(path, is_store) as connection:
            yield connection
    except sa.exc.DBAPIError as error:
        raise from_driver_error(error) from None


@contextlib.contextmanager
def snapshot_or_empty(path: str) -> Iterator[Snapshot]:
    """For pages, which wait for the first chat."""
    with contextlib.ExitStack() as stack:
        try:
            connection = stack.enter_context(snapshot(path))
        except NoStore:
            connection = stack.enter_context(
                sa.create_engine("sqlite://", poolclass=sa.NullPool).connect()
            )
            _fill_gaps(connection, 0)
            connection.info[_SHARED_REVISION] = 0
        yield connection


def revision_of_older_format(connection: Snapshot) -> int | None:
    """Return the revision of a whole store whose format has none, or None if it has its own."""
    revision: int | None = connection.info.get(_SHARED_REVISION)
    return revision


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
    if abs(time.time_ns() - written_ns) < _UNSETTLED_NS:
        return time.time_ns()
    return written_ns


def describe(path: str) -> tuple[int, int]:
    """The format's version and the number of chats. Raises StoreError."""
    with snapshot(path) as connection:
        return migrations.version(connection), connection.scalar(
            sa.select(sa.func.count(schema.llm_chats.c.id))
        ) or 0


def is_on_a_full_disk(path: Path) -> bool:
    return (
        shutil.disk_usage(next(place for place in (path, *path.parents) if place.exists())).free
        < _MIN_FREE_BYTES
    )


def check_every_page(path: str) -> None:
    """For a file, all of which it reads. Raises StoreError."""
    with snapshot(path) as connection:
        if connection.exec_driver_sql("PRAGMA main.quick_check(1)").scalar() != "ok":
            raise Damaged("some of its pages are damaged")


@contextlib.contextmanager
def _of_a_server(url: str) -> Iterator[Snapshot]:
    with postgres.engine(url).connect() as connection:
        connection.exec_driver_sql(postgres.begin(url, "read"))
        if not (version := migrations.version(connection)):
            migrations.refuse_clashes(connection)
            raise NoStore("nothing has been written to it")
        if not _has_revisions(version):
            transactions = sa.cast(sa.func.txid_current_snapshot(), sa.Text)
            connection.info[_SHARED_REVISION] = connection.scalar(sa.func.hashtext(transactions))
        _fill_gaps(connection, version)
        yield connection


@contextlib.contextmanager
def _of_a_file(path: str, is_store: bool) -> Iterator[Snapshot]:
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
            _fill_gaps(connection, version)
        yield connection


@functools.lru_cache(maxsize=8)
def _engine(path: str) -> sa.Engine:
    """It keeps compiled statements, but no connection."""
    return sa.create_engine(
        "sqlite://", creator=lambda: _connect(Path(path)), poolclass=sa.NullPool
    )


def _connect(path: Path) -> sqlite3.Connection:
    # Not `ro`, which leaves the WAL's files behind. Where those cannot be made, nobody is writing either.
    frozen = not os.access(path.parent, os.W_OK) and not os.path.exists(f"{path}-wal")
    uri = f"{path.absolute().as_uri()}?{'immutable=1' if frozen else 'mode=rw'}"
    connection = sqlite3.connect(uri, uri=True, timeout=_BUSY_SECONDS, isolation_level=None)
    connection.text_factory = operator.methodcaller("decode", "utf-8", "replace")
    if is_on_a_full_disk(path) and not (
        os.path.exists(index := f"{path}-shm") and os.path.getsize(index) > 100
    ):
        connection.execute(
            "PRAGMA locking_mode = EXCLUSIVE"
        )  # so that the WAL's index, which has no room, is in memory
    connection.execute("PRAGMA temp_store = MEMORY")
    return connection


def _fill_gaps(connection: sa.Connection, version: int) -> None:
    """Make an older format read like today's: a stand-in hides each table that lacks a column, and has NULL there."""
    if version == len(migrations.STEPS):
        return
    present = {
        name: {*table.c.keys()} for name, table in migrations.tables_after(version).tables.items()
    }
    if not version:  # an empty file, or one of RA-H's of any age
        migrations.refuse_clashes(connection)
        present = migrations.present_columns(connection, schema.tables)
        if schema.llm_chats.name not in present and sa.inspect(connection).get_table_names():
            raise StoreError(
                "it is another program's database, with no llm_chats table; choose another file"
            )
    place = connection.scalar(sa.func.current_schema()) if is_postgres(connection) else "main"
    lacking = [
        table
        for name, table in schema.tables.items()
        if {*table.c.keys()} - present.get(name, set())
    ]
    stand_ins = {
        table.name: _stand_in(table, present.get(table.name, set()), place) for table in lacking
    }
    if not is_postgres(connection):
        for name, query in stand_ins.items():
            connection.exec_driver_sql(f"CREATE TEMP VIEW {name} AS {query.compile(connection)}")
        return
    # A read-only transaction cannot make a view, so each query brings the stand-ins along.
    ctes = [query.cte(name).prefix_with("NOT MATERIALIZED") for name, query in stand_ins.items()]

    def with_stand_ins(
        _: object, query: Any, many: object, values: object, options: object
    ) -> tuple[object, ...]:
        return query.add_cte(*ctes) if isinstance(query, sa.HasCTE) else query, many, values

    sa.event.listen(connection, "before_execute", with_stand_ins, retval=True)


def _stand_in(table: sa.Table, present: set[str], place: str | None) -> sa.Select[Any]:
    columns: list[Any] = [
        sa.column(c.name) if c.name in present else sa.null().cast(c.type).label(c.name)
        for c in table.c
    ]
    query = sa.select(*columns)
    return (
        query.select_from(sa.table(table.name, schema=place))
        if present
        else query.where(sa.false())
    )
