"""Opening a store to read it. Reading creates no file and changes none, not even an RA-H file."""

import contextlib
import functools
import os
import sqlite3
from collections.abc import Iterator
from pathlib import Path

import sqlalchemy as sa

from otel_agent.base.errors import NoStore, StoreError, of_the_driver
from otel_agent.settings import is_url
from otel_agent.store.db import migrations, postgres, schema

Snapshot = sa.Connection  # to other packages, only something to hand back

_BUSY_SECONDS = 10


@contextlib.contextmanager
def snapshot(path: str, *, is_store: bool = True) -> Iterator[Snapshot]:
    """The database as it is now, whatever is written meanwhile. Raises StoreError."""
    try:
        with _of_a_server(path) if is_url(path) else _of_a_file(path, is_store) as connection:
            yield connection
    except sa.exc.DBAPIError as error:
        raise of_the_driver(error) from None


@contextlib.contextmanager
def snapshot_or_empty(path: str) -> Iterator[Snapshot]:
    """For pages, which wait for the first chat."""
    with contextlib.ExitStack() as stack:
        try:
            connection = stack.enter_context(snapshot(path))
        except NoStore:
            connection = stack.enter_context(sa.create_engine("sqlite://", poolclass=sa.NullPool).connect())
            _fill_gaps(connection)
        yield connection


def describe(path: str) -> tuple[int, int]:
    """The format's version and the number of chats. Raises StoreError."""
    with snapshot(path) as connection:
        return migrations.version(connection), connection.scalar(sa.select(sa.func.count(schema.llm_chats.c.id))) or 0


@contextlib.contextmanager
def _of_a_server(url: str) -> Iterator[Snapshot]:
    with postgres.engine(url).connect() as connection:
        connection.exec_driver_sql(postgres.BEGIN_READING)
        if not migrations.version(connection):
            migrations.refuse_clashes(connection)
            raise NoStore("nothing has been written to it")
        yield connection


@contextlib.contextmanager
def _of_a_file(path: str, is_store: bool) -> Iterator[Snapshot]:
    if not os.path.exists(path):
        raise NoStore("there is no such file")
    if os.path.isdir(path):
        raise StoreError("it is a folder; name the .sqlite file")
    with _engine(path).connect() as connection:
        connection.exec_driver_sql("BEGIN")
        if is_store and not migrations.version(connection):
            _fill_gaps(connection)
        yield connection


@functools.lru_cache(maxsize=8)
def _engine(path: str) -> sa.Engine:
    """It keeps compiled statements, but no connection."""
    return sa.create_engine("sqlite://", creator=lambda: _connect(Path(path)), poolclass=sa.NullPool)


def _connect(path: Path) -> sqlite3.Connection:
    # Not `ro`, which leaves the WAL's files behind. Where those cannot be made, nobody is writing either.
    frozen = not os.access(path.parent, os.W_OK) and not os.path.exists(f"{path}-wal")
    uri = f"{path.absolute().as_uri()}?{'immutable=1' if frozen else 'mode=rw'}"
    connection = sqlite3.connect(uri, uri=True, timeout=_BUSY_SECONDS, isolation_level=None)
    connection.text_factory = lambda data: data.decode(errors="replace")
    connection.execute("PRAGMA temp_store = MEMORY")
    return connection


def _fill_gaps(connection: sa.Connection) -> None:
    """Temporary views stand in front of RA-H's tables, with NULL for what they lack."""
    migrations.refuse_clashes(connection)
    inspector = sa.inspect(connection)
    tables = inspector.get_table_names()
    if tables and schema.llm_chats.name not in tables:
        raise StoreError("it is another program's database, with no llm_chats table; choose another file")
    for name, table in schema.metadata.tables.items():
        present = {column["name"] for column in inspector.get_columns(name)} if name in tables else set()
        columns = ", ".join(c.name if c.name in present else f"NULL AS {c.name}" for c in table.columns)
        source = f"FROM main.{name}" if present else "WHERE 0"
        connection.exec_driver_sql(f"CREATE TEMP VIEW {name} AS SELECT {columns} {source}")
