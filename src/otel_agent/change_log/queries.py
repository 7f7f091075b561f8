"""The entries of a change log."""

from typing import Any

import sqlalchemy as sa

from otel_agent.store.db.schema import logs
from otel_agent.store.db.statements import is_postgres


def exists(connection: sa.Connection) -> bool:
    if is_postgres(connection):
        return True
    names = connection.exec_driver_sql(
        "SELECT name FROM pragma_table_info('logs', 'main')"
    ).scalars()
    return {*logs.c.keys()} <= {*names}


def newest(
    connection: sa.Connection,
    limit: int | None,
    after: int = 0,
    before: int | None = None,
    **equal: object,
) -> list[Any]:
    """`equal` has values for columns; None is any."""
    conditions = (logs.c[name] == value for name, value in equal.items() if value is not None)
    newest_first = (
        logs.select()
        .where(logs.c.id > after, logs.c.id < (before or 1 << 62), *conditions)
        .order_by(logs.c.id.desc())
    )
    return list(connection.execute(newest_first.limit(limit)))


def tables(connection: sa.Connection) -> list[str]:
    return sorted(map(str, connection.scalars(sa.select(logs.c.table_name).distinct())))
