"""Today's tables. The steps in `migrations` define them, so a column is written down once."""

from otel_agent.store.db import migrations

metadata = migrations.tables_after(len(migrations.STEPS))
tables = metadata.tables

llm_chats, llm_calls, tool_calls, spans = (
    tables[name] for name in ("llm_chats", "llm_calls", "tool_calls", "spans")
)
messages, histories, bodies = tables["messages"], tables["histories"], tables["bodies"]
eval_comments, eval_runs, eval_results = (
    tables["eval_comments"],
    tables["eval_runs"],
    tables["eval_results"],
)
proxy_keys, logs, joined_traces = tables["proxy_keys"], tables["logs"], tables["joined_traces"]
scores = tables["scores"]
