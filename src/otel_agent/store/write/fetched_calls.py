"""Completing the row of a background response that one process started and another has fetched."""

import sqlalchemy as sa

from otel_agent.protocols.openai_responses import UNFINISHED
from otel_agent.store.db import postgres
from otel_agent.store.db.rows import Key, Row, Rows, as_text, epoch_ms
from otel_agent.store.db.schema import llm_calls
from otel_agent.store.db.statements import update
from otel_agent.store.write.content_writer import ContentWriter

_calls = llm_calls.c
_OF_THE_END = """input_tokens output_tokens cache_read_tokens cache_write_tokens reasoning_tokens estimated_cost_usd
cache_saved_usd input_price cache_read_price unpriced tool_requests_json outcome finish_reason error
response_body_id""".split()  # noqa: SIM905
_IS_OPEN = (
    _calls.scope == "",
    _calls.output_tokens.is_(None),
    sa.func.coalesce(_calls.finish_reason, "queued").in_(UNFINISHED),
)


def complete(
    connection: sa.Connection, rows: Rows, contents: ContentWriter | None
) -> dict[Key, Row]:
    """Return what changes in their chats."""
    chats: dict[Key, Row] = {}
    for row, content in rows.fetched:
        for call in connection.execute(
            llm_calls.select().where(_calls.response_id == row["response_id"], *_IS_OPEN)
        ).all():
            postgres.lock(connection, [call.trace_id])
            if content and contents:
                contents.write(connection, [(row, content)])
            values = {name: row.get(name) for name in _OF_THE_END}
            update(
                connection,
                llm_calls,
                {call.id: values | {"latency_ms": max(0, epoch_ms(row["ts"]) - epoch_ms(call.ts))}},
            )
            answer = content and content.response.text
            chats[call.trace_id, call.chat_span_id] = (
                {"assistant_message": as_text(rows.redact(answer))} if answer else {}
            )
    return chats
