"""Today's tables. The steps in `migrations` define them, so a column is written down once."""

from otel_agent.store.db import migrations

metadata = migrations.tables_after(len(migrations.STEPS))
tables = metadata.tables

llm_chats = tables["llm_chats"]
llm_calls = tables["llm_calls"]
tool_calls = tables["tool_calls"]
spans = tables["spans"]
scores = tables["scores"]

messages = tables["messages"]
histories = tables["histories"]
bodies = tables["bodies"]

eval_comments = tables["eval_comments"]
eval_runs = tables["eval_runs"]
eval_results = tables["eval_results"]
proxy_keys = tables["proxy_keys"]
logs = tables["logs"]
joined_traces = tables["joined_traces"]
trace_revisions = tables["otel_agent_revisions"]
