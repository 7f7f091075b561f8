"""Bulk statements, built once: SQLAlchemy takes longer to build one than SQLite takes to run it."""

import functools
import importlib
import itertools
import sqlite3
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, cast

import sqlalchemy as sa

from otel_agent.protocols import lenient_json
from otel_agent.store.db.rows import Key, Row

_MOST_VALUES = 10_000
_ROWS_AT_ONCE = 16
_VALUES = "<values>"


@functools.lru_cache(maxsize=256)
def _insert(table: sa.Table, dialect: sa.Dialect, keep_old: bool) -> tuple[str, Sequence[str]]:
    names = [column.name for column in table.columns if column is not table.autoincrement_column]
    flavour = importlib.import_module(f"sqlalchemy.dialects.{dialect.name}")
    statement = flavour.insert(table).on_conflict_do_nothing() if keep_old else table.insert()
    compiled = statement.inline().compile(dialect=dialect, column_keys=names)
    return str(compiled), compiled.positiontup or ()


@functools.cache
def _for_several_rows(sql: str, columns: int) -> str:
    marks = f"({', '.join('?' * columns)})"
    return sql.replace(marks, ", ".join([marks] * _ROWS_AT_ONCE))


def insert(connection: sa.Connection, table: sa.Table, rows: Iterable[Row], *, keep_old: bool = False) -> None:
    """Columns that a row lacks are NULL."""
    sql, names = _insert(table, connection.dialect, keep_old)
    values = [tuple(map(row.get, names)) for row in rows]
    if not values:
        return
    if is_postgres(connection):
        connection.exec_driver_sql(sql, values)
        return
    # The driver lets go of the interpreter for each statement, and a busy program then keeps it for 5 ms.
    whole = len(values) - len(values) % _ROWS_AT_ONCE
    for start in range(0, whole, _ROWS_AT_ONCE):
        several = [*itertools.chain.from_iterable(values[start : start + _ROWS_AT_ONCE])]
        _sqlite(connection).execute(_for_several_rows(sql, len(names)), several)
    if values[whole:]:
        _sqlite(connection).executemany(sql, values[whole:])


insert_new = functools.partial(insert, keep_old=True)


@functools.cache
def _update(table: sa.Table) -> sa.Update:
    return table.update().where(table.c.id == sa.bindparam("row_id"))


def update(connection: sa.Connection, table: sa.Table, rows: dict[int, Row]) -> None:
    """Set columns by row id."""
    alike: dict[tuple[str, ...], list[Row]] = {}
    for row_id, row in rows.items():
        alike.setdefault(tuple(row), []).append({**row, "row_id": row_id})
    for values in alike.values():
        connection.execute(_update(table), values)


def is_postgres(connection: sa.Connection) -> bool:
    return connection.dialect.name == "postgresql"


def _sqlite(connection: sa.Connection) -> sqlite3.Connection:
    """For the statements of every batch, where going through SQLAlchemy would cost more than they do."""
    return cast(sqlite3.Connection, connection.connection.driver_connection)


def execute(connection: sa.Connection, sql: str) -> None:
    (connection.exec_driver_sql if is_postgres(connection) else _sqlite(connection).execute)(sql)


def among(column: sa.Column[Any]) -> sa.ColumnElement[bool]:
    """`column IN (...)`, filled from the parameter `values`."""
    return column.in_(sa.bindparam("values", [_VALUES], column.type, expanding=True, required=True))


@functools.lru_cache(maxsize=128)
def _as_text(statement: Any, dialect: sa.Dialect) -> str:
    sql = str(statement.compile(dialect=dialect, compile_kwargs={"literal_binds": True}))
    return sql.replace(f"'{_VALUES}'", "SELECT value FROM json_each(?)")


def run_for(connection: sa.Connection, statement: Any, values: Sequence[str]) -> Sequence[Any]:
    """Run a long-lived statement whose one parameter is that of `among`, and return its rows as tuples."""
    if is_postgres(connection):
        results = (connection.execute(statement, {"values": batch}) for batch in batches(values))
        return [row for result in results if result.returns_rows for row in result]
    return (
        _sqlite(connection).execute(_as_text(statement, connection.dialect), (lenient_json.encode(values),)).fetchall()
    )


def in_batches(connection: sa.Connection, query: Any, values: Iterable[Any]) -> Iterator[Any]:
    """The rows of a query with `among`, for more values than a statement takes. None is no value."""
    for batch in batches(values):
        yield from connection.execute(query, {"values": batch}).all()


def batches(values: Iterable[Any]) -> list[list[Any]]:
    distinct = [value for value in dict.fromkeys(values) if value is not None]
    return [distinct[start : start + _MOST_VALUES] for start in range(0, len(distinct), _MOST_VALUES)]


@functools.cache
def _select_ids(table: sa.Table) -> sa.Select[Any]:
    return sa.select(table.c.id).where(among(table.c.id))


def existing_ids(connection: sa.Connection, table: sa.Table, ids: Sequence[str]) -> set[str]:
    return {found for (found,) in run_for(connection, _select_ids(table), ids)}


@functools.cache
def _select_spans(table: sa.Table) -> Any:
    revision = table.c.get("revision", sa.null())
    return sa.select(table.c.trace_id, table.c.span_id, table.c.id, revision).where(among(table.c.span_id))


def existing_spans(connection: sa.Connection, table: sa.Table, keys: Collection[Key]) -> dict[Key, tuple[int, int]]:
    """The row id and the revision of those that are stored."""
    if not keys:
        return {}
    found = run_for(connection, _select_spans(table), [span_id for _, span_id in keys])
    return {(trace, span): (row_id, revision or 0) for trace, span, row_id, revision in found if (trace, span) in keys}
