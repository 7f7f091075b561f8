"""Numbered migrations. Once released, a step never changes: a change of format is a new step at the end."""

import time
from collections.abc import Callable

import sqlalchemy as sa
from sqlalchemy.schema import CreateColumn

from otel_agent.base.errors import StoreError
from otel_agent.store.db import postgres, schema
from otel_agent.store.db.migrations import triggers, views
from otel_agent.store.db.rows import timestamp
from otel_agent.store.db.statements import is_postgres


def refuse_clashes(connection: sa.Connection) -> None:
    """For a database that we have never written to."""
    inspector = sa.inspect(connection)
    ours = {"chats", *schema.metadata.tables} - {table.name for table in schema.RA_H_TABLES}
    if clashes := sorted(ours & {*inspector.get_table_names(), *inspector.get_view_names()}):
        raise StoreError(f'it is another program\'s database, with a "{clashes[0]}" of its own; choose another')


def _adopt(connection: sa.Connection) -> None:
    """From an empty file, or from RA-H's of any age. It only adds."""
    refuse_clashes(connection)
    inspector = sa.inspect(connection)
    taken = inspector.get_table_names()
    for table in schema.metadata.sorted_tables:
        if table.name not in taken:
            table.create(connection)
            continue
        present = {column["name"] for column in inspector.get_columns(table.name)}
        for column in table.columns:
            if column.name not in present:
                definition = CreateColumn(column).compile(dialect=connection.dialect)
                connection.exec_driver_sql(f"ALTER TABLE {table.name} ADD COLUMN {definition}")
        for index in table.indexes:
            index.create(connection, checkfirst=True)
    own = postgres.AROUND_THE_TABLES if is_postgres(connection) else triggers.for_the_store()
    for statement in (*own, views.chats(postgres=is_postgres(connection))):
        connection.exec_driver_sql(statement)


STEPS: list[Callable[[sa.Connection], None]] = [_adopt]


def version(connection: sa.Connection) -> int:
    """Raises StoreError if a newer release wrote the store."""
    if not sa.inspect(connection).has_table(schema.versions.name):
        return 0
    found = connection.scalar(sa.select(sa.func.max(schema.versions.c.version))) or 0
    if found > len(STEPS):
        raise StoreError(
            f"a newer otel-agent wrote it (format {found}; this one knows up to {len(STEPS)}), "
            "so it is left alone; upgrade otel-agent or choose another"
        )
    return found


def upgrade(connection: sa.Connection) -> None:
    """Inside a write transaction, so that of two processes only one migrates."""
    done = version(connection)
    for number, step in enumerate(STEPS[done:], start=done + 1):
        step(connection)
        connection.execute(schema.versions.insert().values(version=number, applied_at=timestamp(time.time_ns())))
