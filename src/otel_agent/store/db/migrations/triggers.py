"""Pieces of SQL for the triggers that write a `logs` table, in the store and in an application's own database.

Step 1 is built from them, so what they return must never change.
"""

from collections.abc import Mapping
from typing import NamedTuple

KEPT = 10_000
PREVIEW, _MAX_TEXT, _MAX_JSON = 160, 2000, 20_000
_COLUMNS_AT_ONCE = 50  # a function takes 127 arguments
VIEW = """SELECT id, ts, table_name, action, row_id,
  COALESCE(enriched_summary, summary, table_name || ' ' || row_id) AS detail, summary, enriched_summary, snapshot_json
FROM logs"""
AROUND_THE_TABLE = [
    "CREATE INDEX IF NOT EXISTS idx_logs_ts ON logs (ts)",
    f"""CREATE TRIGGER IF NOT EXISTS trg_logs_prune AFTER INSERT ON logs
BEGIN DELETE FROM logs WHERE id <= NEW.id - {KEPT}; END""",
    f"CREATE VIEW IF NOT EXISTS logs_v AS {VIEW}",
]


class LoggedValues(NamedTuple):
    """In SQL, over the row NEW."""

    row_id: str
    summary: str
    snapshot: str
    enriched: str


def quoted(name: str) -> str:
    return '"{}"'.format(name.replace('"', '""'))


def literal(text: str) -> str:
    return "'{}'".format(text.replace("'", "''"))


def preview(value: str) -> str:
    return f"CASE WHEN typeof({value}) != 'blob' THEN substr({value}, 1, {PREVIEW}) END"


def on_changes(table: str, entry: LoggedValues, when: str = "") -> list[str]:
    statements = []
    for action, condition in (("INSERT", ""), ("UPDATE", when)):
        trigger = quoted(f"trg_logs_{table}_{action.lower()}")
        statements.append(f"DROP TRIGGER IF EXISTS {trigger}")
        statements.append(f"""CREATE TRIGGER {trigger} AFTER {action} ON {quoted(table)} {condition}
BEGIN
  INSERT INTO logs (ts, table_name, action, row_id, summary, snapshot_json, enriched_summary)
  VALUES (strftime('%Y-%m-%dT%H:%M:%fZ', 'now'), {literal(table)}, '{action}', {", ".join(entry)});
END""")
    return statements


def loggable(value: str) -> str:
    """JSON cannot hold a blob or infinity, and a trigger that fails would fail the application's write."""
    return f"""CASE WHEN typeof({value}) = 'blob' THEN '<' || length({value}) || ' bytes>'
    WHEN typeof({value}) = 'real' AND abs({value}) = 9e999 THEN {value} || ''
    WHEN typeof({value}) != 'text' THEN {value}
    WHEN substr({value}, 1, 1) IN ('{{', '[') AND length({value}) <= {_MAX_JSON} AND json_valid({value})
      THEN json({value})
    WHEN length({value}) > {_MAX_TEXT} THEN substr({value}, 1, {_MAX_TEXT}) || '...' ELSE {value} || '' END"""


def json_object(fields: Mapping[str, str]) -> str:
    pairs = [f"{literal(name)}, {value}" for name, value in fields.items()]
    parts = [
        f"json_object({', '.join(pairs[n : n + _COLUMNS_AT_ONCE])})"
        for n in range(0, len(pairs), _COLUMNS_AT_ONCE)
    ]
    whole = parts[0]
    for part in parts[1:]:
        whole = f"json_patch({whole}, {part})"
    return whole
