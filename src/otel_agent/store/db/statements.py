"""Running statements for many rows, or for many values, at once.

SQLAlchemy builds all the statements. Those that every batch of spans needs are compiled once and
given straight to SQLite's driver. Going through `Connection.execute` made recording a call a tenth
more expensive in `benchmarks/overhead.py`.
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

_MAX_VALUES = 10_000  # in one `IN (...)`
_ROWS_PER_INSERT = 16
_VALUES_GO_HERE = ...  # marks one of a compiled statement's parameters


class StoredRow(NamedTuple):
    id: int
    revision: int


class _CompiledInsert(NamedTuple):
    sql: str
    columns: list[str]  # in the order of each row's parameters


class _CompiledStatement(NamedTuple):
    sql: str
    parameters: list[Any]


def is_postgres(connection: sa.Connection) -> bool:
    return connection.dialect.name == "postgresql"


def _sqlite_driver(connection: sa.Connection) -> sqlite3.Connection:
    return cast(sqlite3.Connection, connection.connection.driver_connection)


def execute(connection: sa.Connection, sql: str) -> None:
    """Run SQL that has no parameters and no result."""
    if is_postgres(connection):
        connection.exec_driver_sql(sql)
    else:
        _sqlite_driver(connection).execute(sql)


def insert(
    connection: sa.Connection, table: sa.Table, rows: Iterable[Row], *, keep_old: bool = False
) -> None:
    """Insert rows, with NULL in the columns that they lack.

    With `keep_old`, a row whose key is already stored is skipped.
    """
    single = _compile_insert(table, connection.dialect, keep_old, row_count=1)
    values = [tuple(map(row.get, single.columns)) for row in rows]
    if not values:
        return
    if is_postgres(connection):
        connection.exec_driver_sql(single.sql, values)
        return

    # SQLite's driver releases the GIL for each statement, and a busy program then keeps it for
    # 5 ms. So one statement inserts several rows.
    driver = _sqlite_driver(connection)
    in_full_groups = len(values) - len(values) % _ROWS_PER_INSERT
    for start in range(0, in_full_groups, _ROWS_PER_INSERT):
        several = _compile_insert(table, connection.dialect, keep_old, row_count=_ROWS_PER_INSERT)
        group = values[start : start + _ROWS_PER_INSERT]
        driver.execute(several.sql, tuple(itertools.chain.from_iterable(group)))
    remainder = values[in_full_groups:]
    if remainder:
        driver.executemany(single.sql, remainder)


def insert_new(connection: sa.Connection, table: sa.Table, rows: Iterable[Row]) -> None:
    """Insert the rows whose keys are not stored yet."""
    insert(connection, table, rows, keep_old=True)


@functools.lru_cache(maxsize=256)
def _compile_insert(
    table: sa.Table, dialect: sa.Dialect, keep_old: bool, *, row_count: int
) -> _CompiledInsert:
    names = [column.name for column in table.columns if column is not table.autoincrement_column]
    dialect_module = importlib.import_module(f"sqlalchemy.dialects.{dialect.name}")
    placeholders = [dict.fromkeys(names, 0)] * row_count
    statement = dialect_module.insert(table).inline().values(placeholders)
    if keep_old:
        statement = statement.on_conflict_do_nothing()
    return _CompiledInsert(sql=str(statement.compile(dialect=dialect)), columns=names)


def update(connection: sa.Connection, table: sa.Table, rows: dict[int, Row]) -> None:
    """Set columns by row id. Rows that set the same columns share one statement."""
    by_columns: dict[tuple[str, ...], list[Row]] = {}
    for row_id, row in rows.items():
        by_columns.setdefault(tuple(row), []).append({**row, "row_id": row_id})
    for values in by_columns.values():
        connection.execute(_update_by_id(table), values)


@functools.cache
def _update_by_id(table: sa.Table) -> sa.Update:
    return table.update().where(table.c.id == sa.bindparam("row_id"))


def execute_for_values(
    connection: sa.Connection, statement: Any, column: sa.Column[Any], values: Sequence[str]
) -> list[Any]:
    """Run a statement on the rows whose `column` has one of `values`, and return what it selects.

    The statement must be a long-lived object, since its compiled form is cached. On SQLite the
    rows are plain tuples, without the names of their columns.
    """
    if is_postgres(connection):
        rows: list[Any] = []
        for batch in batches(values):
            result = connection.execute(statement.where(column.in_(batch)))
            if result.returns_rows:
                rows.extend(result)
        return rows

    compiled = _compile_for_json_values(statement, column, connection.dialect)
    as_json = lenient_json.encode(values)
    parameters = [as_json if one is _VALUES_GO_HERE else one for one in compiled.parameters]
    return _sqlite_driver(connection).execute(compiled.sql, parameters).fetchall()


@functools.lru_cache(maxsize=128)
def _compile_for_json_values(
    statement: Any, column: sa.Column[Any], dialect: sa.Dialect
) -> _CompiledStatement:
    """Compile a statement for SQLite, with `column` limited to the items of one JSON array."""
    array = sa.bindparam("values", _VALUES_GO_HERE, sa.Text)
    items = sa.func.json_each(array).table_valued("value")
    compiled = statement.where(column.in_(sa.select(items))).compile(dialect=dialect)
    parameters = [compiled.params[name] for name in compiled.positiontup]
    return _CompiledStatement(sql=str(compiled), parameters=parameters)


def among(column: sa.Column[Any]) -> sa.ColumnElement[bool]:
    """Return the condition `column IN (...)`, which is filled from the parameter `values`."""
    return column.in_(sa.bindparam("values", type_=column.type, expanding=True))


def in_range(column: sa.Column[Any], lowest: str, highest: str) -> sa.ColumnElement[bool]:
    """Return the condition that a text lies between two others, or is one of them.

    PostgreSQL refuses BETWEEN with the collation that the values of our text columns carry.
    """
    return sa.and_(column >= lowest, column <= highest)


def in_batches(connection: sa.Connection, query: Any, values: Iterable[Any]) -> Iterator[Any]:
    """Yield the rows of a query that uses `among`, for any number of values. None is skipped."""
    for batch in batches(values):
        yield from connection.execute(query, {"values": batch}).all()


def batches(values: Iterable[Any]) -> list[list[Any]]:
    """Split the distinct values, apart from None, into lists that each fit in one statement."""
    distinct = [value for value in dict.fromkeys(values) if value is not None]
    return [distinct[start : start + _MAX_VALUES] for start in range(0, len(distinct), _MAX_VALUES)]


def has_id(connection: sa.Connection, table: sa.Table, row_id: str) -> bool:
    """Whether a table has a row with this id."""
    return bool(execute_for_values(connection, _select(table, "id"), table.c.id, [row_id]))


def existing_spans(
    connection: sa.Connection, table: sa.Table, keys: Collection[Key]
) -> dict[Key, StoredRow]:
    """Return the row id and the revision of each of these spans that is stored."""
    if not keys:
        return {}
    query = _select(table, "trace_id", "span_id", "id", "revision")
    found = execute_for_values(connection, query, table.c.span_id, [span_id for _, span_id in keys])
    return {
        (trace_id, span_id): StoredRow(row_id, revision or 0)
        for trace_id, span_id, row_id, revision in found
        if (trace_id, span_id) in keys
    }


@functools.cache
def _select(table: sa.Table, *names: str) -> Any:
    """Return a long-lived query for these columns, with NULL for any that the table lacks."""
    columns = [table.c.get(name, sa.null()) for name in names]
    return sa.select(*columns)
