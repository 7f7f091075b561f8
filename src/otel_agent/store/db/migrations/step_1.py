"""Format 1, which is released and never changes.

The first three tables are RA-H's. Their names, types and indexes are fixed, and what we add to them is nullable.
"""

from typing import Any

import sqlalchemy as sa

from otel_agent.store.db.migrations import step_1_sql

statements = step_1_sql.statements

INTEGER = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
# Ordered by code point, as in SQLite: times and prefixes are compared as text.
TEXT = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")
REAL: sa.Double[float] = sa.Double().with_variant(sa.REAL(), "sqlite")


def _required(*names: str) -> list[sa.Column[str]]:
    return [sa.Column(name, TEXT, nullable=False) for name in names]


def _columns(kind: Any, names: str) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind) for name in names.split()]


def _partial_index(name: str, where: str, *columns: str) -> sa.Index:
    return sa.Index(name, *columns, sqlite_where=sa.text(where), postgresql_where=sa.text(where))


def _sparse_index(name: str, column: str) -> sa.Index:
    return _partial_index(name, f"{column} IS NOT NULL", column)


def _microseconds() -> list[sa.Column[Any]]:
    """What `ts` and `latency_ms` round away. Steps less than a millisecond apart still have an order."""
    return _columns(INTEGER, "ts_extra_us latency_extra_us")


def extend(metadata: sa.MetaData) -> None:
    def table(name: str, *parts: Any, **options: Any) -> None:
        sa.Table(name, metadata, *parts, **options)

    def numbered_table(name: str, *parts: Any) -> None:
        table(name, sa.Column("id", INTEGER, primary_key=True), *parts, sqlite_autoincrement=True)

    # Long texts come last in a row, so that SQLite reaches the figures without reading past them.
    numbered_table(
        "llm_chats",
        *_required("ts"),
        *_columns(TEXT, "trace_id span_id helper_name model provider dataset_id scenario_id"),
        *_columns(
            INTEGER,
            """input_tokens output_tokens total_tokens cache_write_tokens cache_read_tokens cache_hit cache_savings_pct
            workflow_node_id latency_ms first_chunk_latency_ms first_token_latency_ms prompt_build_ms tools_build_ms
            model_resolve_ms message_assembly_ms stream_setup_ms tool_loop_ms tool_calls_count success""",
        ),
        sa.Column("estimated_cost_usd", REAL),
        # Ours
        *_columns(TEXT, "session_id parent_span_id parent_chat_span_id status run_id process scope borrows"),
        *_columns(
            INTEGER,
            "parent_chat_id reasoning_tokens llm_calls_count unpriced_calls models_count replayed_calls revision",
        ),
        sa.Column("cache_saved_usd", REAL),
        *_microseconds(),
        # RA-H's again, but for the attributes
        *_columns(TEXT, "tools_used_json prompt_version mode workflow_key error attributes_json"),
        *_columns(TEXT, "user_message assistant_message system_message"),
        sa.Index("idx_llm_chats_trace", "trace_id"),
        sa.Index("idx_llm_chats_scenario", "scenario_id"),
        # Not unique: RA-H repeats ids.
        sa.Index("idx_llm_chats_span", "span_id"),
        sa.Index("idx_llm_chats_session", "session_id", "ts"),
        # All that the list of chats filters and sorts by
        sa.Index(
            "idx_llm_chats_list",
            *("ts", "session_id", "helper_name", "model", "status", "scenario_id"),
            *("estimated_cost_usd", "tool_calls_count", "latency_ms"),
        ),
        _partial_index("idx_llm_chats_mixed", "models_count > 1", "models_count", "span_id"),
        _sparse_index("idx_llm_chats_parent", "parent_chat_span_id"),
        _sparse_index("idx_llm_chats_run", "run_id"),
        _sparse_index("idx_llm_chats_process", "process"),
    )

    numbered_table(
        "tool_calls",
        *_required("ts", "tool_name"),
        *_columns(TEXT, "trace_id span_id parent_span_id helper_name dataset_id scenario_id"),
        *_columns(INTEGER, "success latency_ms"),
        # Ours. `parent_span_id` is the chat's span, so the span right above has a column of its own.
        *_columns(TEXT, "session_id tool_call_id server direct_parent_span_id scope"),
        *_columns(INTEGER, "inferred revision"),
        *_microseconds(),
        # RA-H's again, but for the attributes
        *_columns(TEXT, "error attributes_json args_json result_json"),
        sa.Index("idx_tool_calls_trace", "trace_id"),
        sa.Index("idx_tool_calls_scenario", "scenario_id"),
        sa.Index("idx_tool_calls_span", "span_id"),
        sa.Index("idx_tool_calls_chat", "parent_span_id"),
        sa.Index("idx_tool_calls_session", "session_id"),
        sa.Index("idx_tool_calls_usage", "tool_name", "ts", "success", "latency_ms", "latency_extra_us", "inferred"),
    )

    table(
        "eval_comments",
        sa.Column("trace_id", TEXT, primary_key=True, nullable=True),
        *_columns(TEXT, "scenario_id comment updated_at"),
        sa.Index("idx_eval_comments_scenario", "scenario_id"),
    )

    numbered_table(
        "llm_calls",
        *_required("ts", "trace_id", "span_id"),
        *_columns(TEXT, "chat_span_id parent_span_id session_id provider operation request_model response_model"),
        *_columns(INTEGER, "input_tokens output_tokens cache_read_tokens cache_write_tokens reasoning_tokens"),
        *_columns(REAL, "estimated_cost_usd cache_saved_usd input_price cache_read_price replayed_cost_usd"),
        *_microseconds(),
        *_columns(TEXT, "tool_requests_json outcome error response_id finish_reason scope input_model key_id"),
        *_columns(INTEGER, "unpriced http_status attempt latency_ms first_chunk_latency_ms first_token_latency_ms"),
        # The content: see contents.py
        *_columns(TEXT, "protocol history_id system_id tools_id request_frame_id response_body_id"),
        *_columns(INTEGER, "cut replayed revision"),
        sa.Index("idx_llm_calls_span", "span_id", "trace_id", unique=True),
        sa.Index("idx_llm_calls_trace", "trace_id"),
        sa.Index("idx_llm_calls_chat", "chat_span_id"),
        sa.Index("idx_llm_calls_session", "session_id"),
        sa.Index("idx_llm_calls_response", "response_id", "scope"),
        _partial_index("idx_llm_calls_proxied", "input_model IS NOT NULL", "ts"),
    )

    numbered_table(
        "spans",
        *_required("ts", "trace_id", "span_id", "name", "kind"),  # kind: phase, event or other
        *_columns(TEXT, "parent_span_id chat_span_id session_id scope attributes_json error"),
        sa.Column("latency_ms", INTEGER),
        *_microseconds(),
        sa.Index("idx_spans_span", "span_id", "trace_id", unique=True),
        sa.Index("idx_spans_trace", "trace_id"),
        sa.Index("idx_spans_session", "session_id"),
    )

    table("messages", sa.Column("id", TEXT, primary_key=True), *_required("json"))

    table(
        "histories",
        sa.Column("id", TEXT, primary_key=True),
        sa.Column("parent_id", TEXT),
        *_required("message_id"),
        sa.Column("length", INTEGER, nullable=False),
        sqlite_with_rowid=False,
    )

    table("bodies", sa.Column("id", TEXT, primary_key=True), sa.Column("zstd", sa.LargeBinary, nullable=False))

    numbered_table(
        "eval_runs",
        *_required("ts", "dataset_id", "target"),
        sa.Column("min_pass_rate", REAL),
        sa.Column("planned", INTEGER),
    )

    numbered_table(
        "eval_results",
        sa.Column("run_id", INTEGER, nullable=False),
        *_required("scenario_id", "trace_id", "verdict"),
        *_columns(INTEGER, "attempt total_tokens tool_calls latency_ms unpriced_calls"),
        sa.Column("cost_usd", REAL),
        *_columns(TEXT, "name problems_json warnings_json"),
        sa.Index("idx_eval_results_run", "run_id"),
        sa.Index("idx_eval_results_trace", "trace_id"),
    )

    table(
        "proxy_keys",
        sa.Column("id", TEXT, primary_key=True),
        *_required("hash", "ts"),
        *_columns(TEXT, "name revoked_ts"),
        sa.Index("idx_proxy_keys_hash", "hash", unique=True),
    )

    numbered_table(
        "logs",
        *_required("ts", "table_name", "action"),
        sa.Column("row_id", INTEGER),
        *_columns(TEXT, "summary snapshot_json enriched_summary"),
    )

    # A table and not SQLite's user_version, which belongs to whoever made the file.
    table(
        "otel_agent_migrations",
        sa.Column("version", sa.Integer, primary_key=True, autoincrement=False),
        *_required("applied_at"),
    )
