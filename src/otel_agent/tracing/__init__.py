"""Chats, calls and tool calls as spans, and the context that ties them together.

A module imports only from its own step and from the steps before it, and never in a circle.

1. Plain parts: `values`, `id_generator`, `propagation`, `owners`, `failures`, `endings`,
   `invocations`, `answers`, `exported_content`, `metrics`, `sweeper` and `dropped_tools`.
2. `budgets/` counts what has been spent under each set of limits.
3. `sink` is what all spans share, with the interface of the outputs. `span` is one span.
4. What is running: `chat`, with `chat_fields`, `chat_texts` and `requested_tools`, and
   `running_tool` and `running_step`. These hold state, and do not know which code is inside them.
5. `scope` says which session, chat and tool the running code is inside.
6. What waits to be continued: `implicit/`, `paused_chats` and `background`.
7. `state` has the `Recorder`, which holds all of the above from `init` until `shutdown`.
8. `admission` lets a step start or refuses it, and `notices` tells `otel-agent run` of that.
9. Recording, which is what `capture` calls:
   - `wrappers` runs a function inside a chat from `chat_runs`, or inside a tool call from `tool`.
   - `call` records a model call, with `placement`, `late_joins`, `call_budgets` and
     `inferred_tools`.
   - `tool_spans`, `steps`, `fetches` and `application_spans` make the remaining spans.
   - `own_attributes` copies the values that a program gives.
10. The public API: `decorators`, `blocks`, `manual_calls` and `scoring`.
"""
