"""Completing the row of a background response that one process started and another has fetched."""

from typing import Any

import sqlalchemy as sa

from otel_agent.protocols.openai_responses import UNFINISHED
from otel_agent.store.db import postgres
from otel_agent.store.db.rows import BILL_COLUMNS, Key, Row, Rows, as_text, epoch_ms
from otel_agent.store.db.schema import llm_calls
from otel_agent.store.db.statements import update
from otel_agent.store.write.content_writer import ContentWriter

_calls = llm_calls.c
# The columns that are known only when the response has ended
_RESULT_COLUMNS = (
    *BILL_COLUMNS,
    "tool_requests_json",
    "outcome",
    "finish_reason",
    "error",
    "response_body_id",
)
_AWAITS_ITS_RESULT = (
    _calls.scope == "",  # we recorded it, and not another library
    _calls.output_tokens.is_(None),
    sa.func.coalesce(_calls.finish_reason, "queued").in_(UNFINISHED),
)


def complete(
    connection: sa.Connection, rows: Rows, contents: ContentWriter | None
) -> dict[Key, Row]:
    """Write each fetched result into the call that started it.

    Return the columns to set in the chats of those calls. An empty row says that only a chat's
    totals change.
    """
    chats: dict[Key, Row] = {}
    for fetched, content in rows.fetched:
        chat_columns = {}
        if content and content.response.text:
            chat_columns["assistant_message"] = as_text(rows.redact(content.response.text))
        for call in _calls_awaiting(connection, fetched["response_id"]):
            postgres.lock(connection, [call.trace_id])
            if content and contents:
                contents.write(connection, [(fetched, content)])
            result = {name: fetched.get(name) for name in _RESULT_COLUMNS}
            result["latency_ms"] = max(0, epoch_ms(fetched["ts"]) - epoch_ms(call.ts))
            update(connection, llm_calls, {call.id: result})
            chats[call.trace_id, call.chat_span_id] = chat_columns
    return chats


def _calls_awaiting(connection: sa.Connection, response_id: str) -> list[Any]:
    query = llm_calls.select().where(_calls.response_id == response_id, *_AWAITS_ITS_RESULT)
    return list(connection.execute(query))
