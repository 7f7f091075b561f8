"""The store's format, as numbered steps. A step only adds, and once released it never changes.

A step is a module with `extend(metadata)`, which adds its tables, columns and indexes to those of
the steps before. For views and triggers it may also have `statements(is_postgres)`, which returns
SQL. The version of a store is the number of steps that it has had.
"""

import functools
import time
from collections.abc import Collection

import sqlalchemy as sa
from sqlalchemy.schema import CreateColumn

from otel_agent.base.errors import Foreign, Newer
from otel_agent.store.db.migrations import step_1, step_2, step_3, step_4, step_5, step_6, step_7
from otel_agent.store.db.rows import timestamp
from otel_agent.store.db.statements import is_postgres

STEPS = [
    step_1,
    step_2,
    step_3,
    step_4,
    step_5,
    step_6,
    step_7,
]

_VERSIONS_TABLE = "otel_agent_migrations"
_CHATS_VIEW = "chats"  # the first step creates it
# RA-H's files have these tables already, and we extend them.
_RA_H_TABLES = {"llm_chats", "tool_calls", "eval_comments"}


@functools.cache
def tables_after(steps: int) -> sa.MetaData:
    """Return the tables as they are after this many steps."""
    metadata = sa.MetaData()
    for step in STEPS[:steps]:
        step.extend(metadata)
    return metadata


def version(connection: sa.Connection) -> int:
    """Return the version of a store, which is 0 if we have never written to it.

    Raises StoreError if a newer release has.
    """
    if not sa.inspect(connection).has_table(_VERSIONS_TABLE):
        return 0
    versions = tables_after(len(STEPS)).tables[_VERSIONS_TABLE]
    found = connection.scalar(sa.select(sa.func.max(versions.c.version))) or 0
    if found > len(STEPS):
        raise Newer(
            f"a newer otel-agent wrote it (format {found}; this one knows up to {len(STEPS)}), "
            "so it is left alone; upgrade otel-agent or choose another"
        )
    return found


def upgrade(connection: sa.Connection) -> None:
    """Apply the steps that a store has not had yet.

    Call it inside a write transaction, so that of two processes only one migrates.
    """
    done = version(connection)
    refuse_clashes(connection, done)
    for number, step in enumerate(STEPS[done:], start=done + 1):
        tables = tables_after(number).tables
        _add_what_is_missing(connection, tables.values())
        if hasattr(step, "statements"):
            for statement in step.statements(is_postgres(connection)):
                connection.exec_driver_sql(statement)
        applied = {"version": number, "applied_at": timestamp(time.time_ns())}
        connection.execute(tables[_VERSIONS_TABLE].insert().values(applied))


def refuse_clashes(connection: sa.Connection, done: int = 0) -> None:
    """Raise StoreError if a table or a view has a name that the steps after `done` need."""
    needed = set(tables_after(len(STEPS)).tables) - set(tables_after(done).tables) - _RA_H_TABLES
    if not done:
        needed.add(_CHATS_VIEW)
    inspector = sa.inspect(connection)
    taken = {*inspector.get_table_names(), *inspector.get_view_names()}
    clashes = sorted(needed & taken)
    if clashes:
        raise Foreign(
            f'it is another program\'s database, with a "{clashes[0]}" of its own; choose another'
        )


def present_columns(connection: sa.Connection, names: Collection[str]) -> dict[str, set[str]]:
    """Return the names of the columns of each of these tables that the database has."""
    inspector = sa.inspect(connection)
    present = {}
    for name in inspector.get_table_names():
        if name in names:
            present[name] = {column["name"] for column in inspector.get_columns(name)}
    return present


def _add_what_is_missing(connection: sa.Connection, tables: Collection[sa.Table]) -> None:
    """Create each of these tables, and each of their columns and indexes, that does not exist."""
    present = present_columns(connection, [table.name for table in tables])
    for table in tables:
        if table.name not in present:
            table.create(connection)
            continue
        for column in table.columns:
            if column.name not in present[table.name]:
                definition = CreateColumn(column).compile(dialect=connection.dialect)
                connection.exec_driver_sql(f"ALTER TABLE {table.name} ADD COLUMN {definition}")
        for index in table.indexes:
            index.create(connection, checkfirst=True)
