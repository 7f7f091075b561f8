"""The `chats` view. In SQLite it is nothing but built-in SQL, so that any client can read the file."""


def chats(*, postgres: bool) -> str:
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
