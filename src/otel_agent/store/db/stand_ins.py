"""Making a store of an older format read like today's, without writing to it.

Each table that is missing, or lacks a column, is hidden behind a stand-in: a query of the same name
that has NULL for whatever is missing.
"""

from typing import Any

import sqlalchemy as sa

from otel_agent.base.errors import StoreError
from otel_agent.store.db import migrations, schema
from otel_agent.store.db.statements import is_postgres

_Queries = dict[str, sa.Select[Any]]  # by the name of the table that each stands in for


def install(connection: sa.Connection, version: int) -> None:
    """Give a connection the stand-ins that a store of this format needs.

    Raises StoreError if the database is another program's.
    """
    if version == len(migrations.STEPS):
        return
    present = _present_columns(connection, version)
    if is_postgres(connection):
        schema_name = connection.scalar(sa.func.current_schema())
        _add_to_each_query(connection, _stand_ins(present, schema_name))
    else:
        _create_views(connection, _stand_ins(present, "main"))


def _present_columns(connection: sa.Connection, version: int) -> dict[str, set[str]]:
    """Return the names of the columns that the store has, by table."""
    if version:
        tables = migrations.tables_after(version).tables
        return {name: set(table.c.keys()) for name, table in tables.items()}

    # We have never written to it. It should be empty, or one of RA-H's files, of any age.
    migrations.refuse_clashes(connection)
    present = migrations.present_columns(connection, schema.tables)
    if schema.llm_chats.name not in present and sa.inspect(connection).get_table_names():
        raise StoreError(
            "it is another program's database, with no llm_chats table; choose another file"
        )
    return present


def _stand_ins(present: dict[str, set[str]], schema_name: str | None) -> _Queries:
    stand_ins = {}
    for name, table in schema.tables.items():
        columns = present.get(name, set())
        if not columns.issuperset(table.c.keys()):
            stand_ins[name] = _stand_in(table, columns, schema_name)
    return stand_ins


def _stand_in(table: sa.Table, present: set[str], schema_name: str | None) -> sa.Select[Any]:
    """Return a query with all of a table's columns. It has no rows if the table is missing."""
    columns: list[Any] = []
    for column in table.c:
        if column.name in present:
            columns.append(sa.column(column.name))
        else:
            columns.append(sa.null().cast(column.type).label(column.name))
    query = sa.select(*columns)
    if not present:
        return query.where(sa.false())
    return query.select_from(sa.table(table.name, schema=schema_name))


def _create_views(connection: sa.Connection, stand_ins: _Queries) -> None:
    for name, query in stand_ins.items():
        connection.exec_driver_sql(f"CREATE TEMP VIEW {name} AS {query.compile(connection)}")


def _add_to_each_query(connection: sa.Connection, stand_ins: _Queries) -> None:
    """Put the stand-ins in a WITH clause. PostgreSQL's read-only transaction cannot make views."""
    ctes = [query.cte(name).prefix_with("NOT MATERIALIZED") for name, query in stand_ins.items()]

    def with_stand_ins(
        _connection: object, query: Any, multiparams: object, params: object, _options: object
    ) -> tuple[object, ...]:
        if isinstance(query, sa.HasCTE):
            query = query.add_cte(*ctes)
        return query, multiparams, params

    sa.event.listen(connection, "before_execute", with_stand_ins, retval=True)
