"""Opening a store to read it. Reading creates no file and changes none, not even an RA-H file."""

import contextlib
import functools
import os
import sqlite3
from collections.abc import Iterator
from pathlib import Path

import sqlalchemy as sa

from otel_agent.store import migrations, schema
from otel_agent.store.migrations import StoreError

Snapshot = sa.Connection  # to other packages, only something to hand back

_BUSY_SECONDS = 10


class NoStore(StoreError):
    pass


@contextlib.contextmanager
def snapshot(path: str, *, is_store: bool = True) -> Iterator[Snapshot]:
    """The database as it is now, whatever is written meanwhile. Raises StoreError."""
    if not os.path.exists(path):
        raise NoStore("there is no such file")
    if os.path.isdir(path):
        raise StoreError("it is a folder; name the .sqlite file")
    try:
        with _engine(path).connect() as connection:
            connection.exec_driver_sql("BEGIN")
            if is_store and not migrations.version(connection):
                _fill_gaps(connection)
            yield connection
    except sa.exc.DatabaseError as error:
        raise StoreError(str(error.orig)) from None


@contextlib.contextmanager
def snapshot_or_empty(path: str) -> Iterator[Snapshot]:
    """For pages, which wait for the first chat."""
    if os.path.exists(path):
        with snapshot(path) as connection:
            yield connection
    else:
        with sa.create_engine("sqlite://", poolclass=sa.NullPool).connect() as connection:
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
