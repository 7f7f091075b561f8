"""Installing the change log's triggers on an application's own tables."""

import contextlib
from collections.abc import Iterable, Mapping
from typing import Any

import sqlalchemy as sa

from otel_agent.change_log.application_schema import Link, Schema, is_secret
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

_OUR_TABLES = ("logs", "logs_labels")
_MAX_LINKS = 2  # that describe a row, as in "Bees -> Pollen"

_CREATE_LOGS = """CREATE TABLE IF NOT EXISTS logs (
  id INTEGER PRIMARY KEY AUTOINCREMENT,
  ts TEXT NOT NULL DEFAULT (strftime('%Y-%m-%dT%H:%M:%fZ', 'now')),
  table_name TEXT NOT NULL, action TEXT NOT NULL, row_id,
  summary TEXT, snapshot_json TEXT, enriched_summary TEXT)"""
# The labels of linked rows are copied into this table. If a trigger read them from the
# application's other table, that table's next migration would fail.
_CREATE_LABELS = "CREATE TABLE IF NOT EXISTS logs_labels (source TEXT, key TEXT, label TEXT)"
_CREATE_LABELS_INDEX = "CREATE INDEX IF NOT EXISTS idx_logs_labels ON logs_labels (source, key)"


def install(engine: sa.Engine, tables: Mapping[str, str | None]) -> None:
    """Log the changes of some tables. A mistake raises ValueError, and then nothing is changed.

    Each table's value is a SQL expression that describes the row `NEW`, or None for the default.
    """
    if not isinstance(engine, sa.Engine) or engine.dialect.name != "sqlite":
        raise ValueError(
            "install_change_log needs a SQLAlchemy Engine for SQLite, "
            "from create_engine('sqlite:///...')"
        )
    with contextlib.closing(engine.raw_connection()) as connection:
        cursor = connection.cursor()
        cursor.execute("SAVEPOINT change_log")
        try:
            _Installer(cursor, tables, database_error=engine.dialect.loaded_dbapi.Error).install()
        except BaseException:
            cursor.execute("ROLLBACK TO change_log")
            raise
        finally:
            cursor.execute("RELEASE change_log")
            # In the driver's other modes, releasing has committed, or the transaction is the
            # caller's.
            if getattr(connection.driver_connection, "autocommit", None) is False:
                connection.commit()


class _Installer:
    """Creates the `logs` table and the triggers, in a transaction that its caller holds."""

    def __init__(
        self, cursor: Any, tables: Mapping[str, str | None], database_error: type[Exception]
    ) -> None:
        self._cursor = cursor
        self._tables = tables
        self._database_error = database_error
        self._schema = Schema(cursor)
        self._logged_tables = {str(name).lower() for name in tables}

    def install(self) -> None:
        self._create_logs_table()
        for name, detail in self._tables.items():
            table = self._find_table(name)
            try:
                self._create_triggers(table, detail)
            except self._database_error as error:
                raise ValueError(f'cannot log "{table}": {error}') from None

    def _execute_all(self, statements: Iterable[str]) -> None:
        for statement in statements:
            self._cursor.execute(statement)

    def _create_logs_table(self) -> None:
        """Create `logs` with its index and view, unless the application uses that name itself."""
        if "logs" in self._schema.tables:
            missing_columns = set(logs.c.keys()) - set(self._schema.columns("logs"))
            if missing_columns:
                raise ValueError(
                    'the database has a "logs" table of its own, with other columns; '
                    "rename it first"
                )
        self._execute_all([_CREATE_LOGS, *triggers.AROUND_THE_TABLE])

    def _find_table(self, name: str) -> str:
        """Return the name of one of the application's tables, as the database spells it."""
        table = self._schema.tables.get(str(name).lower())
        if table is None or table.lower() in _OUR_TABLES:
            others = ", ".join(sorted(self._schema.tables.keys() - _OUR_TABLES)) or "none"
            raise ValueError(f'there is no table "{name}" to log; the tables are: {others}')
        return table

    def _create_triggers(self, table: str, detail: str | None) -> None:
        """Create the triggers that log one table, and check that they compile."""
        label = "NULL"
        label_column = self._schema.label_column(table)
        if label_column:
            label = preview(f"NEW.{quoted(label_column)}")

        if detail:
            description = f"({detail})"
        else:
            links = self._describing_links(table, has_label=label_column is not None)
            for link in links:
                self._execute_all(_copy_labels(link))
            description = " || ' -> ' || ".join(_linked_label(link) for link in links) or label

        row_id = _row_id(self._schema.key_column(table))
        table_and_id = f"{literal(table)} || COALESCE(' ' || {row_id}, '')"
        entry = LoggedValues(
            row_id=row_id,
            summary=f"COALESCE({label}, {table_and_id})",
            snapshot=_snapshot(self._schema.columns(table)),
            enriched=description,
        )
        self._execute_all(triggers.on_changes(table, entry))
        # SQLite checks a trigger only when a statement needs it. Without this statement, that would
        # be the application's next write.
        self._cursor.execute(f"EXPLAIN INSERT INTO {quoted(table)} DEFAULT VALUES").fetchall()

    def _describing_links(self, table: str, *, has_label: bool) -> list[Link]:
        """Return the links that describe a table's rows better than their own label does.

        A row that links two rows of one table is known by them. So is a row without a label.
        """
        links = self._schema.links(table, self._logged_tables)[:_MAX_LINKS]
        joins_two_of_a_kind = len(links) == 2 and links[0].target_table == links[1].target_table
        if joins_two_of_a_kind or not has_label:
            return links
        return []


def _row_id(key_column: str) -> str:
    """Return the SQL for the id of the row `NEW`."""
    if is_secret(key_column):
        return "NULL"
    key = f"NEW.{quoted(key_column)}"
    return f"CASE WHEN typeof({key}) = 'blob' THEN hex({key}) ELSE {key} END"


def _snapshot(columns: list[str]) -> str:
    """Return the SQL for the row `NEW` as JSON, without its secrets."""
    fields = {}
    for column in columns:
        if is_secret(column):
            fields[column] = "'[REDACTED]'"
        else:
            fields[column] = loggable(f"NEW.{quoted(column)}")
    return json_object(fields)


def _label_source(link: Link) -> str:
    """Return the SQL for the value of `logs_labels.source` under which a link's labels are kept."""
    return literal(f"{link.target_table}.{link.target_key}")


def _linked_label(link: Link) -> str:
    """Return the SQL for the label of the row that `NEW` links to, or else for that row's key."""
    value = f"NEW.{quoted(link.column)}"
    label = (
        f"(SELECT label FROM logs_labels WHERE source = {_label_source(link)} "
        f"AND key = CAST({value} AS TEXT))"
    )
    return f"COALESCE({label}, '#' || {preview(value)}, 'nothing')"


def _copy_labels(link: Link) -> list[str]:
    """Return the statements that copy a linked table's labels, now and whenever it changes."""
    source = _label_source(link)
    target = quoted(link.target_table)
    key = quoted(link.target_key)
    label = preview(f"NEW.{quoted(link.target_label)}")

    insert_new = f"INSERT INTO logs_labels SELECT {source}, NEW.{key}, {label}"
    delete_all = f"DELETE FROM logs_labels WHERE source = {source}"
    delete_old = f"{delete_all} AND key = CAST(OLD.{key} AS TEXT)"
    delete_new = f"{delete_all} AND key = CAST(NEW.{key} AS TEXT)"
    trigger_bodies = {
        "INSERT": f"{delete_new}; {insert_new}",
        "UPDATE": f"{delete_old}; {insert_new}",
        "DELETE": delete_old,
    }

    insert_all = f"{insert_new} FROM {target} AS NEW"
    statements = [_CREATE_LABELS, _CREATE_LABELS_INDEX, delete_all, insert_all]
    for action, body in trigger_bodies.items():
        trigger = quoted(f"trg_logs_labels_{link.target_table}_{link.target_key}_{action.lower()}")
        statements.append(f"DROP TRIGGER IF EXISTS {trigger}")
        statements.append(f"CREATE TRIGGER {trigger} AFTER {action} ON {target} BEGIN {body}; END")
    return statements
