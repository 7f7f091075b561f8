"""Files as the RA-H application writes them."""

import contextlib
import sqlite3

OLD_RA_H = """
CREATE TABLE llm_chats (id INTEGER PRIMARY KEY AUTOINCREMENT, ts TEXT NOT NULL, trace_id TEXT, span_id TEXT,
  helper_name TEXT, model TEXT, prompt_version TEXT, user_message TEXT, assistant_message TEXT, input_tokens INTEGER,
  output_tokens INTEGER, total_tokens INTEGER, latency_ms INTEGER, success INTEGER, error TEXT, dataset_id TEXT,
  scenario_id TEXT);
CREATE TABLE tool_calls (id INTEGER PRIMARY KEY AUTOINCREMENT, ts TEXT NOT NULL, trace_id TEXT, span_id TEXT,
  parent_span_id TEXT, helper_name TEXT, tool_name TEXT NOT NULL, args_json TEXT, result_json TEXT, success INTEGER,
  latency_ms INTEGER, error TEXT, dataset_id TEXT, scenario_id TEXT);
CREATE INDEX idx_llm_chats_trace ON llm_chats(trace_id);
CREATE INDEX idx_tool_calls_trace ON tool_calls(trace_id);
PRAGMA user_version = 41;
"""
NEW_RA_H = f"""{OLD_RA_H}
ALTER TABLE llm_chats ADD COLUMN system_message TEXT;
ALTER TABLE llm_chats ADD COLUMN estimated_cost_usd REAL;
ALTER TABLE llm_chats ADD COLUMN tools_used_json TEXT;
ALTER TABLE llm_chats ADD COLUMN a_column_of_their_own TEXT;
CREATE TABLE eval_comments (trace_id TEXT PRIMARY KEY, scenario_id TEXT, comment TEXT, updated_at TEXT);
INSERT INTO eval_comments VALUES ('run one', NULL, 'looks right', '2026-01-31T09:05:00.123Z');
"""
RA_H_INSERTS = """
INSERT INTO llm_chats (ts, trace_id, span_id, helper_name, total_tokens, success)
  VALUES ('2026-01-31T09:05:00.123Z', 'run one', 'same', 'ra-h', 10, 1),
         ('2026-01-31T09:06:00.123Z', 'run one', 'same', 'ra-h', 20, 1);
INSERT INTO tool_calls (ts, trace_id, parent_span_id, tool_name, args_json, result_json)
  VALUES ('2026-01-31T09:05:01.000Z', 'run one', 'same', 'search', '{"q": 1}', 'not JSON');
"""

_UUID = "6f1c2a9e-0b7d-4c55-9a11-3e2f8d7c6b5a"
_A_DAYS_WORK = f"""
INSERT INTO llm_chats (ts, trace_id, span_id, helper_name, model, user_message, assistant_message, input_tokens,
    output_tokens, total_tokens, latency_ms, success, scenario_id)
  VALUES ('2026-01-31T09:07:00.000Z', '{_UUID}', 'chat/3?', 'ra-h', 'gpt-5', 'find my note on bees', 'None found.',
    900, 100, 1000, 9000, 1, 'search-1');
WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 6)
INSERT INTO tool_calls (ts, trace_id, parent_span_id, tool_name, args_json, result_json, success, latency_ms)
  SELECT '2026-01-31T09:07:0' || i || '.000Z', '{_UUID}', 'chat/3?', 'queryNodes', json_object('q', 'bee' || i), '[]',
    1, 100 FROM n;
"""


def write(path, tables=NEW_RA_H):
    """Write a file with three chats. Two share their ids, and the third has a loop."""
    with contextlib.closing(sqlite3.connect(path)) as connection:
        connection.executescript(tables + RA_H_INSERTS + _A_DAYS_WORK)
        if tables is NEW_RA_H:
            connection.executescript("UPDATE llm_chats SET estimated_cost_usd = 0.03 WHERE id = 3")
    return path
