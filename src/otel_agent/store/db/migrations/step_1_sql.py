"""The `chats` view and the change log's triggers, as format 1 has them.

In SQLite they are nothing but built-in SQL, so that any client can read and write the file.
"""

from otel_agent.store.db.migrations import triggers

_CHAT_FIGURES = (
    *("helper_name", "status", "model", "session_id", "trace_id", "input_tokens", "output_tokens", "total_tokens"),
    *("estimated_cost_usd", "unpriced_calls", "tool_calls_count"),
)
# Spans from elsewhere can come after their chat's end.
_CHAT_HAS_ENDED = """OLD.status IS NOT NEW.status OR OLD.success IS NOT NEW.success OR (NEW.status != 'running' AND
  (OLD.total_tokens IS NOT NEW.total_tokens OR OLD.tool_calls_count IS NOT NEW.tool_calls_count))"""
_NOW = """to_char(clock_timestamp() AT TIME ZONE 'UTC', 'YYYY-MM-DD"T"HH24:MI:SS.MS"Z"')"""
_PREVIEWS = {role: f"left(NEW.{role}_message, {triggers.PREVIEW})" for role in ("user", "assistant")}
_SNAPSHOT = [f"'{name}', NEW.{name}" for name in _CHAT_FIGURES]
_SNAPSHOT += ["'tools_used', otel_agent_json(NEW.tools_used_json)"]
_SNAPSHOT += [f"'{role}_preview', {value}" for role, value in _PREVIEWS.items()]
_HELPER = f"COALESCE(left(NEW.helper_name, {triggers.PREVIEW}), 'chat')"

_POSTGRES_LOG = [
    """CREATE FUNCTION otel_agent_json(value text) RETURNS json LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN RETURN value::json; EXCEPTION WHEN data_exception THEN RETURN to_json(value); END $$""",
    f"ALTER TABLE logs ALTER ts SET DEFAULT {_NOW}",
    "CREATE INDEX idx_logs_ts ON logs (ts)",
    f"""CREATE FUNCTION otel_agent_prune_logs() RETURNS trigger LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
BEGIN DELETE FROM logs WHERE id <= (SELECT max(id) - {triggers.KEPT} FROM logs); RETURN NULL; END $$""",
    "CREATE TRIGGER trg_logs_prune AFTER INSERT ON logs EXECUTE FUNCTION otel_agent_prune_logs()",
    f"CREATE VIEW logs_v AS {triggers.VIEW}",
    f"""CREATE FUNCTION otel_agent_log_chat() RETURNS trigger LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
BEGIN
  INSERT INTO logs (table_name, action, row_id, summary, snapshot_json, enriched_summary)
  VALUES ('llm_chats', TG_OP, NEW.id, {_HELPER} || COALESCE(' ' || NEW.status, ''),
    json_build_object({", ".join(_SNAPSHOT)})::text,
    {_HELPER} || COALESCE(': ' || {_PREVIEWS["user"]}, '') || COALESCE(' -> ' || {_PREVIEWS["assistant"]}, ''));
  RETURN NULL;
END $$""",
    "CREATE TRIGGER trg_logs_llm_chats_insert AFTER INSERT ON llm_chats FOR EACH ROW "
    "EXECUTE FUNCTION otel_agent_log_chat()",
    "CREATE TRIGGER trg_logs_llm_chats_update AFTER UPDATE ON llm_chats FOR EACH ROW "
    f"WHEN ({_CHAT_HAS_ENDED.replace('IS NOT', 'IS DISTINCT FROM')}) EXECUTE FUNCTION otel_agent_log_chat()",
]


def statements(is_postgres: bool) -> list[str]:
    return [*(_POSTGRES_LOG if is_postgres else _sqlite_log()), _chats_view(is_postgres)]


def _sqlite_log() -> list[str]:
    """A chat is logged when it starts and when it ends, and not at each of its calls."""
    fields = {name: triggers.loggable(f"NEW.{name}") for name in _CHAT_FIGURES}
    fields["tools_used"] = triggers.loggable("NEW.tools_used_json")
    fields |= {f"{role}_preview": triggers.preview(f"NEW.{role}_message") for role in ("user", "assistant")}
    helper = f"COALESCE({triggers.preview('NEW.helper_name')}, 'chat')"
    turns = f"COALESCE(': ' || {fields['user_preview']}, '') || COALESCE(' -> ' || {fields['assistant_preview']}, '')"
    entry = triggers.LoggedValues(
        "NEW.id", f"{helper} || COALESCE(' ' || NEW.status, '')", triggers.json_object(fields), f"{helper} || {turns}"
    )
    return [*triggers.AROUND_THE_TABLE, *triggers.on_changes("llm_chats", entry, f"WHEN {_CHAT_HAS_ENDED}")]


def _chats_view(postgres: bool) -> str:
    def as_json(column: str) -> str:
        """Rows from other writers do not always hold JSON where they should."""
        plain = f"CASE WHEN json_valid({column}) THEN json({column}) ELSE {column} END"
        return f"otel_agent_json({column})" if postgres else plain

    make, gather, none, json, same_trace = (
        ("json_build_object", "COALESCE(json_agg", ", '[]')", "", "t.trace_id = c.trace_id")
        if postgres
        else ("json_object", "json_group_array", "", "json", "+t.trace_id IS c.trace_id")
    )
    return f"""
CREATE VIEW chats AS
SELECT c.id, c.helper_name, c.session_id AS thread_id, c.user_message, c.assistant_message,
  {make}(
    'input_tokens', c.input_tokens,
    'output_tokens', c.output_tokens,
    'total_tokens', c.total_tokens,
    'cache_write_tokens', c.cache_write_tokens,
    'cache_read_tokens', c.cache_read_tokens,
    'estimated_cost_usd', c.estimated_cost_usd,
    'model_used', c.model,
    'provider', c.provider,
    'tools_used', {as_json("c.tools_used_json")},
    'tool_calls_count', c.tool_calls_count,
    'tool_calls', {json}((
      SELECT {gather}({make}(
        'toolName', tool_name, 'args', {as_json("args_json")}, 'result', {as_json("result_json")})){none}
      FROM (
        SELECT t.tool_name, t.args_json, t.result_json FROM tool_calls t
        WHERE t.parent_span_id = c.span_id AND {same_trace}
        ORDER BY t.ts, t.id) AS t)),
    'workflow_key', c.workflow_key,
    'workflow_node_id', c.workflow_node_id,
    'session_id', c.session_id,
    'trace_id', c.trace_id,
    'parent_chat_id', c.parent_chat_id
  ) AS metadata
FROM llm_chats c
"""
