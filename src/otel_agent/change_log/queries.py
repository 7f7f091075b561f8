"""The queries that read a `logs` table."""

from typing import Any

import sqlalchemy as sa

from otel_agent.store.db.schema import logs
from otel_agent.store.db.statements import is_postgres


def has_change_log(connection: sa.Connection) -> bool:
    """Return whether a database has a `logs` table with our columns."""
    if is_postgres(connection):  # only a store is read there, and each store has one
        return True
    query = "SELECT name FROM pragma_table_info('logs', 'main')"
    columns = connection.exec_driver_sql(query).scalars()
    return set(logs.c.keys()) <= set(columns)


def latest_rows(
    connection: sa.Connection,
    *,
    table: str | None,
    action: str | None,
    limit: int | None,
    after: int,
    before: int | None,
) -> list[Any]:
    """Return the latest rows whose ids lie between `after` and `before`, the newest first.

    An argument that is None does not narrow them down.
    """
    query = logs.select().where(logs.c.id > after)
    if before:
        query = query.where(logs.c.id < before)
    if table is not None:
        query = query.where(logs.c.table_name == table)
    if action is not None:
        query = query.where(logs.c.action == action)
    return list(connection.execute(query.order_by(logs.c.id.desc()).limit(limit)))


def row_by_id(connection: sa.Connection, entry_id: int) -> Any:
    """Return the row that has this id, or None."""
    return connection.execute(logs.select().where(logs.c.id == entry_id)).first()


def logged_tables(connection: sa.Connection) -> list[str]:
    """Return the names of the tables that have entries, in alphabetical order."""
    names = connection.scalars(sa.select(logs.c.table_name).distinct())
    return sorted(str(name) for name in names)
