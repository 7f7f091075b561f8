"""Format 3.

In PostgreSQL, trimming the change log no longer makes one writer wait for another. In SQLite, a day gets a new mark
whenever one of its chats or tool calls changes, so that a server knows which sums it can keep.
"""

from collections.abc import Iterator

import sqlalchemy as sa

from otel_agent.store.db.migrations import triggers

_PRUNE_LOGS = f"""CREATE OR REPLACE FUNCTION otel_agent_prune_logs() RETURNS trigger LANGUAGE plpgsql
SET search_path FROM CURRENT AS $$
BEGIN
  DELETE FROM logs WHERE id = ANY (ARRAY(
    SELECT id FROM logs WHERE id <= (SELECT max(id) - {triggers.KEPT} FROM logs) FOR UPDATE SKIP LOCKED));
  RETURN NULL;
END $$"""
_MARK = """INSERT INTO otel_agent_days VALUES (COALESCE(substr({}.ts, 1, 10), ''), random())
ON CONFLICT (day) DO UPDATE SET mark = excluded.mark; """


def extend(metadata: sa.MetaData) -> None:
    pass


def statements(is_postgres: bool) -> list[str]:
    return [_PRUNE_LOGS] if is_postgres else list(_marks_of_days())


def _marks_of_days() -> Iterator[str]:
    yield "CREATE TABLE otel_agent_days (day TEXT PRIMARY KEY, mark INTEGER) WITHOUT ROWID"
    for table in ("llm_chats", "tool_calls"):
        yield f"INSERT OR IGNORE INTO otel_agent_days SELECT substr(ts, 1, 10), random() FROM {table} GROUP BY 1"
        for action, rows in (("insert", ["NEW"]), ("update", ["OLD", "NEW"]), ("delete", ["OLD"])):
            marks = "".join(_MARK.format(row) for row in rows)
            yield f"CREATE TRIGGER trg_days_{table}_{action} AFTER {action} ON {table} BEGIN {marks}END"
