"""Moving a trace into the one that it continues, since a chat lives in one trace.

The table `joined_traces` remembers the move, so that the trace's later spans follow it.
"""

import sqlalchemy as sa
from msgspec.structs import replace

from otel_agent.receiver import call_keys
from otel_agent.store.db import postgres
from otel_agent.store.db.deletion import delete_chats
from otel_agent.store.db.rows import Key, Row, Rows
from otel_agent.store.db.schema import (
    joined_traces,
    llm_calls,
    llm_chats,
    scores,
    spans,
    tool_calls,
)
from otel_agent.store.db.statements import execute_for_values, insert_new

_joined = joined_traces.c
_ALL_MOVES = joined_traces.select()
_SPAN_TABLES = (llm_chats, llm_calls, tool_calls, spans)


def with_current_ids(connection: sa.Connection, rows: Rows) -> Rows:
    """Return a batch with the ids that its traces now have."""
    moves = _lock_and_read_moves(connection, rows)
    if not moves:
        return rows

    def current_key(key: Key) -> Key:
        trace_id, span_id = key
        return moves.get(trace_id, trace_id), span_id

    def current_rows(table: dict[Key, Row]) -> dict[Key, Row]:
        return {
            current_key(key): row | {"trace_id": current_key(key)[0]} for key, row in table.items()
        }

    return replace(
        rows,
        chats=current_rows(rows.chats),
        tools=current_rows(rows.tools),
        calls=current_rows(rows.calls),
        others=current_rows(rows.others),
        scores=current_rows(rows.scores),
        awaited_chats=current_rows(rows.awaited_chats),
        contents={current_key(key): content for key, content in rows.contents.items()},
        received_traces={moves.get(trace_id, trace_id) for trace_id in rows.received_traces},
    )


def _lock_and_read_moves(connection: sa.Connection, rows: Rows) -> dict[str, str]:
    """Return where the batch's traces have moved. Until the transaction ends, none moves again."""
    link_keys = call_keys.of_rows(rows, "asks_key", "answers_key", "answers_text_key")
    # All calls from one template have this key, and only one that answers needs to wait for them.
    shared_keys = call_keys.of_rows(rows, "asks_text_key") - link_keys
    locked: set[str] = set()
    wanted = set(rows.received_traces)
    moves: dict[str, str] = {}
    while wanted:  # a trace may move while we wait for its lock
        postgres.lock(connection, wanted | link_keys, shared=shared_keys)
        locked |= wanted
        trace_ids = list(rows.received_traces)
        moves = dict(execute_for_values(connection, _ALL_MOVES, _joined.trace_id, trace_ids))
        wanted = set(moves.values()) - locked
    return moves


def join(connection: sa.Connection, trace_id: str, into: str) -> bool:
    """Move a trace into another one, and return whether that was possible."""
    postgres.lock(connection, [trace_id, into])
    if not all(_can_move(connection, table, trace_id, into) for table in _SPAN_TABLES):
        return False
    is_stand_in = sa.and_(llm_chats.c.trace_id == trace_id, llm_chats.c.scope.is_(None))
    delete_chats(connection, connection.scalars(sa.select(llm_chats.c.id).where(is_stand_in)).all())
    for table in (*_SPAN_TABLES, scores):
        connection.execute(table.update().where(table.c.trace_id == trace_id).values(trace_id=into))
    moved_here_before = joined_traces.update().where(_joined.into_trace_id == trace_id)
    connection.execute(moved_here_before.values(into_trace_id=into))
    insert_new(connection, joined_traces, [{"trace_id": trace_id, "into_trace_id": into}])
    return True


def _can_move(connection: sa.Connection, table: sa.Table, trace_id: str, into: str) -> bool:
    """Whether otel-agent recorded none of the trace's rows, and none of their span ids is taken."""
    other = table.alias().c
    is_taken = sa.exists().where(
        other.span_id == table.c.span_id, other.trace_id.concat("") == into
    )
    must_stay = sa.or_(table.c.scope == "", is_taken)
    return not connection.scalar(
        sa.exists().where(table.c.trace_id == trace_id, must_stay).select()
    )
