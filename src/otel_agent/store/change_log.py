"""The change log: triggers that write a `logs` table, in the store and in an application's own database.

It is all built-in SQL, so whichever client changes a table also logs the change.
"""

import contextlib
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import sqlalchemy as sa

from otel_agent.store.schema import logs
from otel_agent.store.statements import among, batches

KEPT = 10_000
_PREVIEW, _MOST_TEXT, _MOST_JSON = 160, 2000, 20_000
_COLUMNS_AT_ONCE = 50  # a function takes 127 arguments
_LABELS = ("title", "name", "label", "subject", "user_message", "summary", "description", "text", "content")
_SECRET = re.compile(r"passw(or)?d|secret|api_?key|private_?key|(^|_)token$", re.IGNORECASE)

_TABLE = """CREATE TABLE IF NOT EXISTS logs (
  id INTEGER PRIMARY KEY AUTOINCREMENT,
  ts TEXT NOT NULL DEFAULT (strftime('%Y-%m-%dT%H:%M:%fZ', 'now')),
  table_name TEXT NOT NULL, action TEXT NOT NULL, row_id INTEGER,
  summary TEXT, snapshot_json TEXT, enriched_summary TEXT)"""
_AROUND_THE_TABLE = [
    "CREATE INDEX IF NOT EXISTS idx_logs_ts ON logs (ts)",
    f"""CREATE TRIGGER IF NOT EXISTS trg_logs_prune AFTER INSERT ON logs
BEGIN DELETE FROM logs WHERE id <= NEW.id - {KEPT}; END""",
    """CREATE VIEW IF NOT EXISTS logs_v AS
SELECT id, ts, table_name, action, row_id, COALESCE(enriched_summary, summary, table_name || ' ' || row_id) AS detail,
  summary, enriched_summary, snapshot_json
FROM logs""",
]


class _Entry(NamedTuple):
    """In SQL, over the row NEW."""

    row_id: str
    summary: str
    snapshot: str
    enriched: str


def _name(name: str) -> str:
    return '"{}"'.format(name.replace('"', '""'))


def _literal(text: str) -> str:
    return "'{}'".format(text.replace("'", "''"))


def _preview(value: str) -> str:
    return f"CASE WHEN typeof({value}) != 'blob' THEN substr({value}, 1, {_PREVIEW}) END"


def _triggers(table: str, entry: _Entry, update: str = "UPDATE", when: str = "") -> list[str]:
    statements = []
    for action, event, condition in (("INSERT", "INSERT", ""), ("UPDATE", update, when)):
        trigger = _name(f"trg_logs_{table}_{action.lower()}")
        statements.append(f"DROP TRIGGER IF EXISTS {trigger}")
        statements.append(f"""CREATE TRIGGER {trigger} AFTER {event} ON {_name(table)} {condition}
BEGIN
  INSERT INTO logs (ts, table_name, action, row_id, summary, snapshot_json, enriched_summary)
  VALUES (strftime('%Y-%m-%dT%H:%M:%fZ', 'now'), {_literal(table)}, '{action}', {", ".join(entry)});
END""")
    return statements


def for_the_store() -> list[str]:
    """A chat is logged when it starts and when it ends, and not at each of its calls."""
    figures = "helper_name status model session_id trace_id input_tokens output_tokens total_tokens estimated_cost_usd"
    fields = {name: _loggable(f"NEW.{name}") for name in (*figures.split(), "unpriced_calls", "tool_calls_count")}
    fields["tools_used"] = _loggable("NEW.tools_used_json")
    fields |= {f"{role}_preview": _preview(f"NEW.{role}_message") for role in ("user", "assistant")}
    helper = f"COALESCE({_preview('NEW.helper_name')}, 'chat')"
    turns = f"COALESCE(': ' || {fields['user_preview']}, '') || COALESCE(' -> ' || {fields['assistant_preview']}, '')"
    entry = _Entry("NEW.id", f"{helper} || COALESCE(' ' || NEW.status, '')", _object(fields), f"{helper} || {turns}")
    ended = "WHEN OLD.status IS NOT NEW.status OR OLD.success IS NOT NEW.success"
    return [*_AROUND_THE_TABLE, *_triggers("llm_chats", entry, "UPDATE OF status, success", ended)]


def forget_chats(connection: sa.Connection, ids: Iterable[int]) -> None:
    """Their entries hold some of their text."""
    for batch in batches(ids):
        connection.execute(
            logs.delete().where(logs.c.table_name == "llm_chats", among(logs.c.row_id)), {"values": batch}
        )


def _loggable(value: str) -> str:
    """JSON cannot hold a blob or infinity, and a trigger that fails would fail the application's write."""
    return f"""CASE WHEN typeof({value}) = 'blob' THEN '<' || length({value}) || ' bytes>'
    WHEN typeof({value}) = 'real' AND abs({value}) = 9e999 THEN {value} || ''
    WHEN typeof({value}) != 'text' THEN {value}
    WHEN substr({value}, 1, 1) IN ('{{', '[') AND length({value}) <= {_MOST_JSON} AND json_valid({value})
      THEN json({value})
    WHEN length({value}) > {_MOST_TEXT} THEN substr({value}, 1, {_MOST_TEXT}) || '...' ELSE {value} || '' END"""


def _object(fields: Mapping[str, str]) -> str:
    pairs = [f"{_literal(name)}, {value}" for name, value in fields.items()]
    parts = [
        f"json_object({', '.join(pairs[n : n + _COLUMNS_AT_ONCE])})" for n in range(0, len(pairs), _COLUMNS_AT_ONCE)
    ]
    whole = parts[0]
    for part in parts[1:]:
        whole = f"json_patch({whole}, {part})"
    return whole


def install(engine: sa.Engine, tables: Mapping[str, str | None]) -> None:
    """Raises ValueError, and then changes nothing."""
    if not isinstance(engine, sa.Engine) or engine.dialect.name != "sqlite":
        raise ValueError("install_change_log needs a SQLAlchemy Engine for SQLite, from create_engine('sqlite:///...')")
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
            connection.commit()


class _Application:
    def __init__(self, cursor: Any, error: type[Exception]) -> None:
        self._cursor, self._error = cursor, error
        found = self._rows("SELECT name FROM sqlite_master WHERE type = 'table' AND sql NOT LIKE 'CREATE VIRTUAL%'")
        self._tables = {name.lower(): name for (name,) in found if not name.startswith("sqlite_")}

    def install(self, tables: Mapping[str, str | None]) -> None:
        if "logs" in self._tables and not {*logs.c.keys()} <= {*self._columns("logs")}:
            raise ValueError('the database has a "logs" table of its own, with other columns; rename it first')
        for statement in (_TABLE, *_AROUND_THE_TABLE):
            self._cursor.execute(statement)
        for given, detail in tables.items():
            if (table := self._tables.get(str(given).lower())) is None or table.lower() == "logs":
                others = ", ".join(sorted(self._tables.keys() - {"logs"})) or "none"
                raise ValueError(f'there is no table "{given}" to log; the tables are: {others}')
            try:
                for statement in _triggers(table, self._entry(table, detail)):
                    self._cursor.execute(statement)
                # SQLite checks a trigger only when a statement needs it, which would be the application's next write.
                self._rows(f"EXPLAIN INSERT INTO {_name(table)} DEFAULT VALUES")
            except self._error as error:
                raise ValueError(f'cannot log "{table}": {error}') from None

    def _rows(self, sql: str, *values: object) -> list[Any]:
        return list(self._cursor.execute(sql, values).fetchall())

    def _columns(self, table: str) -> list[str]:
        return [name for (name,) in self._rows("SELECT name FROM pragma_table_info(?)", table)]

    def _key(self, table: str) -> str:
        names = [name for (name,) in self._rows("SELECT name FROM pragma_table_info(?) WHERE pk ORDER BY pk", table)]
        return names[0] if names else "rowid"

    def _label(self, table: str) -> str | None:
        columns = {name.lower(): name for name in self._columns(table)}
        return next((_name(columns[name]) for name in _LABELS if name in columns), None)

    def _entry(self, table: str, detail: str | None) -> _Entry:
        fields = {
            name: "'[REDACTED]'" if _SECRET.search(name) else _loggable(f"NEW.{_name(name)}")
            for name in self._columns(table)
        }
        key, label = f"NEW.{_name(self._key(table))}", self._label(table)
        row_id = f"CASE WHEN typeof({key}) = 'blob' THEN hex({key}) ELSE {key} END"
        summary = f"{_literal(table + ' ')} || {row_id}"
        own = _preview(f"NEW.{label}") if label else "NULL"
        ends = self._ends(table)
        # A row that links two others is known by them.
        linked = " || ' -> ' || ".join(ends[:2]) if len(ends) > (label is not None) else own
        return _Entry(row_id, f"COALESCE({own}, {summary})", _object(fields), f"({detail})" if detail else linked)

    def _ends(self, table: str) -> list[str]:
        """The labels of the rows that it points to: by a foreign key, or by a name such as `from_node_id`."""
        query = 'SELECT "from", "table", "to" FROM pragma_foreign_key_list(?)'
        declared = {column: (target, key) for column, target, key in self._rows(query, table)}
        ends = []
        for column in self._columns(table):
            named = re.search(r"([a-z0-9]+)_id$", column.lower())
            target, key = declared.get(column) or (self._tables.get(f"{named[1]}s") if named else None, None)
            if target and (label := self._label(target)):
                value, key = f"NEW.{_name(column)}", _name(key or self._key(target))
                found = (
                    f"(SELECT {_preview(f'other.{label}')} FROM {_name(target)} AS other WHERE other.{key} = {value})"
                )
                ends.append(f"COALESCE({found}, '#' || {_preview(value)}, 'nothing')")
        return ends
