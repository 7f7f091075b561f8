"""Format 6: running calls have a row, chats count their calls, and budgets go by the calls."""

import sqlalchemy as sa

from otel_agent.store.db.migrations.step_1 import INTEGER, REAL, TEXT


def extend(metadata: sa.MetaData) -> None:
    metadata.tables["llm_chats"].append_column(sa.Column("calls_made", INTEGER))
    calls = metadata.tables["llm_calls"]
    calls.append_column(sa.Column("budget_estimate_usd", REAL))
    calls.append_column(sa.Column("recorder", TEXT))
    calls.append_column(sa.Column("proxy_recorder", TEXT))
    sa.Index("idx_llm_calls_time", calls.c.ts)
    is_running = sa.text("outcome = 'running'")
    sa.Index(
        "idx_llm_calls_running",
        calls.c.outcome,
        calls.c.ts,
        sqlite_where=is_running,
        postgresql_where=is_running,
    )
