"""The store's format, as numbered steps. A step only adds, and once it is released it never changes.

A step is a module with `extend(metadata)`, which adds its tables, columns and indexes to those of the steps before.
For views and triggers it may also have `statements(is_postgres)`, which returns SQL.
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

_VERSIONS = "otel_agent_migrations"
_RA_H_TABLES = {"llm_chats", "tool_calls", "eval_comments"}


@functools.cache
def tables_after(steps: int) -> sa.MetaData:
    metadata = sa.MetaData()
    for step in STEPS[:steps]:
        step.extend(metadata)
    return metadata


def version(connection: sa.Connection) -> int:
    """0 if we have never written to it. Raises StoreError if a newer release has."""
    if not sa.inspect(connection).has_table(_VERSIONS):
        return 0
    found = (
        connection.scalar(
            sa.select(sa.func.max(tables_after(len(STEPS)).tables[_VERSIONS].c.version))
        )
        or 0
    )
    if found > len(STEPS):
        raise Newer(
            f"a newer otel-agent wrote it (format {found}; this one knows up to {len(STEPS)}), "
            "so it is left alone; upgrade otel-agent or choose another"
        )
    return found


def upgrade(connection: sa.Connection) -> None:
    """Inside a write transaction, so that of two processes only one migrates."""
    done = version(connection)
    refuse_clashes(connection, done)
    for number, step in enumerate(STEPS[done:], start=done + 1):
        tables = tables_after(number).tables
        _add_what_is_missing(connection, tables.values())
        for statement in getattr(step, "statements", lambda _: ())(is_postgres(connection)):
            connection.exec_driver_sql(statement)
        connection.execute(
            tables[_VERSIONS].insert().values(version=number, applied_at=timestamp(time.time_ns()))
        )


def refuse_clashes(connection: sa.Connection, done: int = 0) -> None:
    """The names that the remaining steps need must be free."""
    inspector = sa.inspect(connection)
    needed = {*tables_after(len(STEPS)).tables, *(() if done else ["chats"])} - {
        *tables_after(done).tables
    }
    if clashes := sorted(
        (needed - _RA_H_TABLES) & {*inspector.get_table_names(), *inspector.get_view_names()}
    ):
        raise Foreign(
            f'it is another program\'s database, with a "{clashes[0]}" of its own; choose another'
        )


def present_columns(connection: sa.Connection, names: Collection[str]) -> dict[str, set[str]]:
    """Of those of these tables that the database has."""
    inspector = sa.inspect(connection)
    taken = [name for name in inspector.get_table_names() if name in names]
    return {name: {column["name"] for column in inspector.get_columns(name)} for name in taken}


def _add_what_is_missing(connection: sa.Connection, tables: Collection[sa.Table]) -> None:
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
