"""Format 4: what ties a call to other records of the same work, and RA-H's second name for a chat's cost."""

import sqlalchemy as sa

from otel_agent.store.db.migrations import step_1_sql
from otel_agent.store.db.migrations.step_1 import TEXT


def extend(metadata: sa.MetaData) -> None:
    calls, tools = metadata.tables["llm_calls"], metadata.tables["tool_calls"]
    for name in ("proxy_call", "completion_id", "asks_key", "answers_key"):
        calls.append_column(sa.Column(name, TEXT))
        _partial_index(f"idx_llm_calls_{name}", calls.c[name], f"{name} IS NOT NULL")
    _partial_index("idx_tool_calls_paused", tools.c.tool_call_id, "success IS NULL AND scope > ''")
    joined = (sa.Column("trace_id", TEXT, primary_key=True), sa.Column("into_trace_id", TEXT, nullable=False))
    sa.Table("joined_traces", metadata, *joined, sa.Index("idx_joined_traces_into", "into_trace_id"))


def _partial_index(name: str, column: sa.Column[str], where: str) -> None:
    sa.Index(name, column, sqlite_where=sa.text(where), postgresql_where=sa.text(where))


def statements(is_postgres: bool) -> list[str]:
    view = step_1_sql.statements(is_postgres)[-1].replace("'model_used'", "'cost', c.estimated_cost_usd, 'model_used'")
    return (
        [view.replace("CREATE VIEW", "CREATE OR REPLACE VIEW")] if is_postgres else ["DROP VIEW IF EXISTS chats", view]
    )
