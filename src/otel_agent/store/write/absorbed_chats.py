"""Moving the rows of a chat that proved to be only a step of another."""

from collections.abc import Set

import sqlalchemy as sa

from otel_agent.store.db import postgres
from otel_agent.store.db.deletion import delete_chats
from otel_agent.store.db.rows import Key
from otel_agent.store.db.schema import llm_calls, llm_chats, scores, spans, tool_calls
from otel_agent.store.db.statements import existing_spans

# Each table of steps, with its column for the chat
_STEP_TABLES = (
    (llm_calls, "chat_span_id"),
    (tool_calls, "parent_span_id"),
    (spans, "chat_span_id"),
)


def move(connection: sa.Connection, absorbed: dict[Key, Key], unwritten: Set[Key]) -> set[Key]:
    """Give each chat's steps to the chat that absorbed it, and delete it. Return those that grew.

    Every later revision of a chat names its parts again, and by then they are gone. `unwritten` are
    the chats that are about to be written.
    """
    if not absorbed:
        return set()
    stored = existing_spans(connection, llm_chats, absorbed)
    grown = set()
    for part in stored.keys() | (absorbed.keys() & unwritten):
        trace_id, span_id = part
        new_trace_id, new_span_id = absorbed[part]
        postgres.lock(connection, [trace_id])
        for table, chat_column in _STEP_TABLES:
            is_in_part = sa.and_(table.c.trace_id == trace_id, table.c[chat_column] == span_id)
            columns = {"trace_id": new_trace_id, chat_column: new_span_id}
            connection.execute(table.update().where(is_in_part).values(columns))
        if part in stored:
            delete_chats(connection, [stored[part].id])
        _move_scores_if_empty(connection, trace_id, new_trace_id)
        grown.add(absorbed[part])
    return grown


def _move_scores_if_empty(connection: sa.Connection, trace_id: str, new_trace_id: str) -> None:
    has_chats = sa.exists().where(llm_chats.c.trace_id == trace_id)
    of_trace = scores.update().where(scores.c.trace_id == trace_id, ~has_chats)
    connection.execute(of_trace.values(trace_id=new_trace_id))
