"""Format 5: users, scores, and what makes a scenario of a chat and compares two runs."""

import sqlalchemy as sa

from otel_agent.store.db.migrations.step_1 import INTEGER, REAL, TEXT


def extend(metadata: sa.MetaData) -> None:
    tables = metadata.tables
    for name in ("llm_chats", "llm_calls", "tool_calls", "spans"):
        tables[name].append_column(sa.Column("user_id", TEXT))
    for name, column in (("llm_chats", "invocation_json"), ("eval_runs", "label"), ("eval_results", "answer")):
        tables[name].append_column(sa.Column(column, TEXT))
    is_known = sa.text("user_id IS NOT NULL")
    chats = tables["llm_chats"].c
    sa.Index("idx_llm_chats_user", chats.user_id, chats.ts, sqlite_where=is_known, postgresql_where=is_known)
    sa.Table(
        "scores",
        metadata,
        sa.Column("id", INTEGER, primary_key=True),
        *(sa.Column(name, TEXT, nullable=False) for name in ("ts", "trace_id", "name")),
        sa.Column("value", REAL),
        *(sa.Column(name, TEXT) for name in ("label", "comment", "source")),
        sa.Column("user_id", TEXT),  # of the chat in which it was given, since a trace may serve several
        sa.Column("span_id", TEXT, nullable=False),  # by which it is stored once, however often it arrives
        sa.Column("ts_extra_us", INTEGER),
        *(sa.Column(name, TEXT) for name in ("judge_model", "error")),
        sa.Column("judge_tokens", INTEGER),
        sa.Column("judge_cost_usd", REAL),
        sa.Index("idx_scores_span", "trace_id", "span_id", unique=True),
        sa.Index("idx_scores_name", "name", "trace_id"),
        sqlite_autoincrement=True,
    )
