"""The change log on an application's own tables."""

import contextlib
import re
from collections.abc import Mapping
from typing import Any

import sqlalchemy as sa

from otel_agent.store.db.migrations import triggers
from otel_agent.store.db.migrations.triggers import (
    LoggedValues,
    json_object,
    literal,
    loggable,
    preview,
    quoted,
)
from otel_agent.store.db.schema import logs

_LABELS = (
    "title",
    "name",
    "label",
    "subject",
    "user_message",
    "summary",
    "description",
    "text",
    "content",
)
_SECRET = re.compile(r"(?i:passw|secret|credential|cookie|token$|(api|_)key$)|[a-z]Key$")

_TABLE = """CREATE TABLE IF NOT EXISTS logs (
  id INTEGER PRIMARY KEY AUTOINCREMENT,
  ts TEXT NOT NULL DEFAULT (strftime('%Y-%m-%dT%H:%M:%fZ', 'now')),
  table_name TEXT NOT NULL, action TEXT NOT NULL, row_id,
  summary TEXT, snapshot_json TEXT, enriched_summary TEXT)"""
# A trigger that names another table of the application's would make that table's next migration fail.
_LABELS_TABLE = """CREATE TABLE IF NOT EXISTS logs_labels (source TEXT, key TEXT, label TEXT)"""
_LABELS_INDEX = "CREATE INDEX IF NOT EXISTS idx_logs_labels ON logs_labels (source, key)"


def install(engine: sa.Engine, tables: Mapping[str, str | None]) -> None:
    """Raises ValueError, and then changes nothing."""
    if not isinstance(engine, sa.Engine) or engine.dialect.name != "sqlite":
        raise ValueError(
            "install_change_log needs a SQLAlchemy Engine for SQLite, from create_engine('sqlite:///...')"
        )
    with contextlib.closing(engine.raw_connection()) as connection:
        cursor = connection.cursor()
        cursor.execute("SAVEPOINT change_log")
        try:
            _Application(cursor, engine.dialect.loaded_dbapi.Error).install(tables)
        except BaseException:
            cursor.execute("ROLLBACK TO change_log")
            raise
        finally:
            cursor.execute("RELEASE change_log")
            # Otherwise releasing has committed, or the transaction is the caller's.
            if getattr(connection.driver_connection, "autocommit", None) is False:
                connection.commit()


class _Application:
    def __init__(self, cursor: Any, error: type[Exception]) -> None:
        self._cursor, self._error = cursor, error
        found = self._rows(
            "SELECT name FROM sqlite_master WHERE type = 'table' AND sql NOT LIKE 'CREATE VIRTUAL%'"
        )
        self._tables = {name.lower(): name for (name,) in found if not name.startswith("sqlite_")}

    def install(self, tables: Mapping[str, str | None]) -> None:
        if "logs" in self._tables and not {*logs.c.keys()} <= {*self._columns("logs")}:
            raise ValueError(
                'the database has a "logs" table of its own, with other columns; rename it first'
            )
        for statement in (_TABLE, *triggers.AROUND_THE_TABLE):
            self._cursor.execute(statement)
        self._logged = {str(name).lower() for name in tables}
        for given, detail in tables.items():
            if (table := self._tables.get(str(given).lower())) is None or table.lower() in (
                "logs",
                "logs_labels",
            ):
                others = ", ".join(sorted(self._tables.keys() - {"logs", "logs_labels"})) or "none"
                raise ValueError(f'there is no table "{given}" to log; the tables are: {others}')
            try:
                for statement in triggers.on_changes(table, self._entry(table, detail)):
                    self._cursor.execute(statement)
                # SQLite checks a trigger only when a statement needs it, which would be the application's next write.
                self._rows(f"EXPLAIN INSERT INTO {quoted(table)} DEFAULT VALUES")
            except self._error as error:
                raise ValueError(f'cannot log "{table}": {error}') from None

    def _rows(self, sql: str, *values: object) -> list[Any]:
        return list(self._cursor.execute(sql, values).fetchall())

    def _columns(self, table: str) -> list[str]:
        return [name for (name,) in self._rows("SELECT name FROM pragma_table_info(?)", table)]

    def _key(self, table: str) -> str:
        names = [
            name
            for (name,) in self._rows(
                "SELECT name FROM pragma_table_info(?) WHERE pk ORDER BY pk", table
            )
        ]
        return names[0] if names else "rowid"

    def _label(self, table: str) -> str | None:
        columns = {name.lower(): name for name in self._columns(table)}
        return next((quoted(columns[name]) for name in _LABELS if name in columns), None)

    def _entry(self, table: str, detail: str | None) -> LoggedValues:
        fields = {
            name: "'[REDACTED]'" if _SECRET.search(name) else loggable(f"NEW.{quoted(name)}")
            for name in self._columns(table)
        }
        key, label = f"NEW.{quoted(self._key(table))}", self._label(table)
        row_id = f"CASE WHEN typeof({key}) = 'blob' THEN hex({key}) ELSE {key} END"
        row_id = "NULL" if _SECRET.search(self._key(table)) else row_id
        summary = f"{literal(table)} || COALESCE(' ' || {row_id}, '')"
        own = preview(f"NEW.{label}") if label else "NULL"
        ends = [] if detail else self._ends(table)[:2]
        # A row that links two of a kind is known by them, and so is one without a label of its own.
        by_ends = ends and (label is None or (len(ends) == 2 and ends[0][1] == ends[1][1]))
        linked = " || ' -> ' || ".join(self._label_at(*end) for end in ends) if by_ends else own
        return LoggedValues(
            row_id,
            f"COALESCE({own}, {summary})",
            json_object(fields),
            f"({detail})" if detail else linked,
        )

    def _ends(self, table: str) -> list[tuple[str, str, str]]:
        """The column, table and key of each link: a foreign key, or a name like `from_node_id` if `nodes` is logged."""
        query = 'SELECT "from", "table", "to" FROM pragma_foreign_key_list(?)'
        declared = {
            column: (target.lower(), key) for column, target, key in self._rows(query, table)
        }
        ends = []
        for column in self._columns(table):
            named = re.search(r"([a-z0-9]+)_id$", column.lower())
            guess = f"{named[1]}s" if named and f"{named[1]}s" in self._logged else ""
            name, key = declared.get(column, (guess, None))
            target = self._tables.get(name)
            if (
                target
                and self._label(target)
                and not _SECRET.search(key := key or self._key(target))
            ):
                ends.append((column, target, key))
        return ends

    def _label_at(self, column: str, target: str, key: str) -> str:
        """Also has the target keep its labels in `logs_labels`."""
        source, label, value = (
            literal(f"{target}.{key}"),
            self._label(target),
            f"NEW.{quoted(column)}",
        )
        add = (
            f"INSERT INTO logs_labels SELECT {source}, NEW.{quoted(key)}, {preview(f'NEW.{label}')}"
        )
        remove = f"DELETE FROM logs_labels WHERE source = {source}"
        old, new = (
            f"{remove} AND key = CAST({row}.{quoted(key)} AS TEXT)" for row in ("OLD", "NEW")
        )
        statements = [_LABELS_TABLE, _LABELS_INDEX, remove, f"{add} FROM {quoted(target)} AS NEW"]
        for action, body in (
            ("INSERT", f"{new}; {add}"),
            ("UPDATE", f"{old}; {add}"),
            ("DELETE", old),
        ):
            trigger = quoted(f"trg_logs_labels_{target}_{key}_{action.lower()}")
            statements.append(f"DROP TRIGGER IF EXISTS {trigger}")
            statements.append(
                f"CREATE TRIGGER {trigger} AFTER {action} ON {quoted(target)} BEGIN {body}; END"
            )
        for statement in statements:
            self._cursor.execute(statement)
        found = f"(SELECT label FROM logs_labels WHERE source = {source} AND key = CAST({value} AS TEXT))"
        return f"COALESCE({found}, '#' || {preview(value)}, 'nothing')"
