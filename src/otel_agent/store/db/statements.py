"""Statements for many rows or many values at once.

SQLAlchemy builds them all. Those that every batch of spans needs are compiled once and given straight to SQLite's
driver: going through `Connection.execute` made recording a call a tenth dearer in `benchmarks/overhead.py`.
"""

import functools
import importlib
import itertools
import sqlite3
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, cast

import sqlalchemy as sa

from otel_agent.protocols import lenient_json
from otel_agent.store.db.rows import Key, Row

_MAX_VALUES = 10_000
_ROWS_AT_ONCE = 16


@functools.lru_cache(maxsize=256)
def _insert(
    table: sa.Table, dialect: sa.Dialect, keep_old: bool, rows: int
) -> tuple[str, list[str]]:
    names = [column.name for column in table.columns if column is not table.autoincrement_column]
    statement = (
        importlib.import_module(f"sqlalchemy.dialects.{dialect.name}").insert(table).inline()
    )
    statement = statement.values([dict.fromkeys(names, 0)] * rows)
    return str(
        (statement.on_conflict_do_nothing() if keep_old else statement).compile(dialect=dialect)
    ), names


def insert(
    connection: sa.Connection, table: sa.Table, rows: Iterable[Row], *, keep_old: bool = False
) -> None:
    """Columns that a row lacks are NULL."""
    sql, names = _insert(table, connection.dialect, keep_old, 1)
    values = [tuple(map(row.get, names)) for row in rows]
    # SQLite's driver lets go of the interpreter for each statement, and a busy program then keeps it for 5 ms.
    whole = 0 if is_postgres(connection) else len(values) - len(values) % _ROWS_AT_ONCE
    for start in range(0, whole, _ROWS_AT_ONCE):
        several = tuple(itertools.chain.from_iterable(values[start : start + _ROWS_AT_ONCE]))
        _sqlite(connection).execute(
            _insert(table, connection.dialect, keep_old, _ROWS_AT_ONCE)[0], several
        )
    if values[whole:]:
        (
            connection.exec_driver_sql
            if is_postgres(connection)
            else _sqlite(connection).executemany
        )(sql, values[whole:])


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
    return cast(sqlite3.Connection, connection.connection.driver_connection)


def execute(connection: sa.Connection, sql: str) -> None:
    (connection.exec_driver_sql if is_postgres(connection) else _sqlite(connection).execute)(sql)


@functools.lru_cache(maxsize=128)
def _for_json_values(
    statement: Any, column: sa.Column[Any], dialect: sa.Dialect
) -> tuple[str, list[Any]]:
    """The SQL, and its parameters with `...` in the place of the values."""
    items = sa.func.json_each(sa.bindparam("values", ..., sa.Text)).table_valued("value")
    compiled = statement.where(column.in_(sa.select(items))).compile(dialect=dialect)
    return str(compiled), [compiled.params[name] for name in compiled.positiontup]


def execute_for_values(
    connection: sa.Connection, statement: Any, column: sa.Column[Any], values: Sequence[str]
) -> list[Any]:
    """Run a long-lived statement on the rows whose `column` has one of these values, and return what it selects."""
    if is_postgres(connection):
        results = (
            connection.execute(statement.where(column.in_(batch))) for batch in batches(values)
        )
        return [row for result in results if result.returns_rows for row in result]
    sql, parameters = _for_json_values(statement, column, connection.dialect)
    parameters = [lenient_json.encode(values) if one is ... else one for one in parameters]
    return _sqlite(connection).execute(sql, parameters).fetchall()


def among(column: sa.Column[Any]) -> sa.ColumnElement[bool]:
    """`column IN (...)`, filled from the parameter `values`."""
    return column.in_(sa.bindparam("values", type_=column.type, expanding=True))


def in_batches(connection: sa.Connection, query: Any, values: Iterable[Any]) -> Iterator[Any]:
    """The rows of a query with `among`, for more values than a statement takes. None is no value."""
    for batch in batches(values):
        yield from connection.execute(query, {"values": batch}).all()


def batches(values: Iterable[Any]) -> list[list[Any]]:
    distinct = [value for value in dict.fromkeys(values) if value is not None]
    return [distinct[start : start + _MAX_VALUES] for start in range(0, len(distinct), _MAX_VALUES)]


@functools.cache
def _select(table: sa.Table, *names: str) -> Any:
    return sa.select(*(table.c.get(name, sa.null()) for name in names))


def has_id(connection: sa.Connection, table: sa.Table, row_id: str) -> bool:
    return bool(execute_for_values(connection, _select(table, "id"), table.c.id, [row_id]))


class StoredRow(NamedTuple):
    id: int
    revision: int


def existing_spans(
    connection: sa.Connection, table: sa.Table, keys: Collection[Key]
) -> dict[Key, StoredRow]:
    """Return the row id and the revision of those of these spans that are stored."""
    if not keys:
        return {}
    query = _select(table, "trace_id", "span_id", "id", "revision")
    found = execute_for_values(connection, query, table.c.span_id, [span_id for _, span_id in keys])
    return {
        (trace_id, span_id): StoredRow(row_id, revision or 0)
        for trace_id, span_id, row_id, revision in found
        if (trace_id, span_id) in keys
    }
