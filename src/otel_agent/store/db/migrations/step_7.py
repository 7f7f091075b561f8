"""Format 7: every write raises the revision of its trace.

Triggers do that, so that it also holds for other programs that write the store. The revisions take
the place of format 3's marks for each day.

Received calls also get the keys by which those of an agent that acts in text find each other.
Chats get their wait for a person, what called a sub-agent, and whether they are a trial.
A score can name its request, and a scenario's result keeps its calls and the answer of each turn.
"""

import sqlalchemy as sa

from otel_agent.store.db.migrations.step_1 import INTEGER, TEXT

# A trace has a revision for each day on which one of these rows of it began.
_DATED_TABLES = ("llm_chats", "tool_calls")
_OTHER_TABLES = ("llm_calls", "spans", "scores", "eval_comments")
_ROWS_OF_ACTION = {"insert": ["NEW"], "update": ["OLD", "NEW"], "delete": ["OLD"]}

_TRACE = "COALESCE({row}.trace_id, '')"
_ADD_DAY = f"""INSERT INTO otel_agent_revisions
  VALUES ({_TRACE.format(row="NEW")}, COALESCE(substr(NEW.ts, 1, 10), ''), 0)
  ON CONFLICT DO NOTHING;"""

# It is the time in microseconds, so that a store which is made anew does not repeat a revision.
_NEXT_IN_SQLITE = """max(
    (SELECT COALESCE(max(revision), 0) + 1 FROM otel_agent_revisions),
    CAST((julianday('now') - 2440587.5) * 86400000000 AS INTEGER))"""

# It is the id of the transaction, so that writers need not wait for each other.
_RAISE_IN_POSTGRES = """UPDATE otel_agent_revisions SET revision = txid_current()
    WHERE trace_id = {trace} AND revision != txid_current();"""
_FUNCTION_IN_POSTGRES = f"""CREATE FUNCTION otel_agent_raise_revision() RETURNS trigger
LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
BEGIN
  IF TG_OP != 'DELETE' THEN
    IF TG_TABLE_NAME IN {_DATED_TABLES} THEN
      {_ADD_DAY}
    END IF;
    {_RAISE_IN_POSTGRES.format(trace=_TRACE.format(row="NEW"))}
  END IF;
  IF TG_OP = 'DELETE' OR (TG_OP = 'UPDATE' AND OLD.trace_id IS DISTINCT FROM NEW.trace_id) THEN
    {_RAISE_IN_POSTGRES.format(trace=_TRACE.format(row="OLD"))}
  END IF;
  RETURN NULL;
END $$"""


def extend(metadata: sa.MetaData) -> None:
    sa.Table(
        "otel_agent_revisions",
        metadata,
        sa.Column("trace_id", TEXT, primary_key=True),
        sa.Column("day", TEXT, primary_key=True),
        sa.Column("revision", INTEGER, nullable=False),
        sa.Index("idx_revisions_day", "day", "revision"),
        sa.Index("idx_revisions_revision", "revision"),
        sqlite_with_rowid=False,
    )
    chats = metadata.tables["llm_chats"]
    chats.append_column(sa.Column("waited_ms", INTEGER))
    chats.append_column(sa.Column("called_by", TEXT))
    chats.append_column(sa.Column("trial", TEXT))
    metadata.tables["scores"].append_column(sa.Column("chat_span_id", TEXT))
    metadata.tables["eval_runs"].append_column(sa.Column("gate_json", TEXT))
    results = metadata.tables["eval_results"]
    results.append_column(sa.Column("llm_calls", INTEGER))
    results.append_column(sa.Column("failed_turn", INTEGER))
    results.append_column(sa.Column("turn_answers_json", TEXT))
    is_unpriced = sa.text("unpriced_calls > 0")
    sa.Index(
        "idx_llm_chats_unpriced",
        chats.c.trace_id,
        sqlite_where=is_unpriced,
        postgresql_where=is_unpriced,
    )
    is_lone = sa.text("direct_parent_span_id IS NULL AND scope > ''")
    tool_call_id = metadata.tables["tool_calls"].c.tool_call_id
    sa.Index("idx_tool_calls_lone", tool_call_id, sqlite_where=is_lone, postgresql_where=is_lone)
    calls = metadata.tables["llm_calls"]
    for key in ("asks_text_key", "answers_text_key"):
        calls.append_column(sa.Column(key, TEXT))
        is_set = sa.text(f"{key} IS NOT NULL")
        name = f"idx_llm_calls_{key}"
        sa.Index(name, calls.c[key], calls.c.ts, sqlite_where=is_set, postgresql_where=is_set)


def statements(is_postgres: bool) -> list[str]:
    if is_postgres:
        return [_first_revisions("txid_current()"), *_postgres_triggers()]
    return [*_stop_marking_days(), _first_revisions(_NEXT_IN_SQLITE), *_sqlite_triggers()]


def _first_revisions(revision: str) -> str:
    """Return the statement that gives each stored trace a revision."""
    days = " UNION ".join(
        f"SELECT COALESCE(trace_id, '') AS trace_id, COALESCE(substr(ts, 1, 10), '') FROM {table}"
        for table in _DATED_TABLES
    )
    return f"INSERT INTO otel_agent_revisions SELECT days.*, {revision} FROM ({days}) AS days"


def _stop_marking_days() -> list[str]:
    """Return the statements that drop format 3's triggers. Their table stays, unused."""
    return [
        f"DROP TRIGGER IF EXISTS trg_days_{table}_{action}"
        for table in _DATED_TABLES
        for action in _ROWS_OF_ACTION
    ]


def _sqlite_triggers() -> list[str]:
    triggers = []
    for table in (*_DATED_TABLES, *_OTHER_TABLES):
        for action, rows in _ROWS_OF_ACTION.items():
            traces = " OR ".join(f"trace_id = {_TRACE.format(row=row)}" for row in rows)
            body = f"UPDATE otel_agent_revisions SET revision = {_NEXT_IN_SQLITE} WHERE {traces};"
            if table in _DATED_TABLES and "NEW" in rows:
                body = f"{_ADD_DAY}\n{body}"
            name = f"trg_revisions_{table}_{action}"
            triggers.append(f"CREATE TRIGGER {name} AFTER {action} ON {table} BEGIN\n{body}\nEND")
    return triggers


def _postgres_triggers() -> list[str]:
    triggers = [
        f"CREATE TRIGGER trg_revisions_{table} AFTER INSERT OR UPDATE OR DELETE ON {table} "
        "FOR EACH ROW EXECUTE FUNCTION otel_agent_raise_revision()"
        for table in (*_DATED_TABLES, *_OTHER_TABLES)
    ]
    return [_FUNCTION_IN_POSTGRES, *triggers]
