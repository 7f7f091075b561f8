"""Reading the rows of a session, a trace or some chats as records."""

from typing import Any

import sqlalchemy as sa

from otel_agent.store.db.schema import llm_calls, llm_chats, spans, tool_calls
from otel_agent.store.read import ra_h, records
from otel_agent.store.read.filters import status_now
from otel_agent.store.read.lookup import root_of
from otel_agent.store.read.records import (
    CallRecord,
    ChatRecord,
    R,
    Records,
    SpanRecord,
    ToolRecord,
)

Condition = sa.ColumnElement[bool]

_chats = llm_chats.c
_TABLES: dict[Any, sa.Table] = {
    ChatRecord: llm_chats,
    CallRecord: llm_calls,
    ToolRecord: tool_calls,
    SpanRecord: spans,
}


def read_session(connection: sa.Connection, session_id: str) -> Records:
    """Read all the rows of a session."""
    return _assemble(
        chats=_read(connection, ChatRecord, ra_h.in_sessions(llm_chats, [session_id])),
        calls=_read(connection, CallRecord, ra_h.in_sessions(llm_calls, [session_id])),
        tools=_read(connection, ToolRecord, ra_h.in_sessions(tool_calls, [session_id])),
        others=_read(connection, SpanRecord, ra_h.in_sessions(spans, [session_id])),
    )


def read_everything(connection: sa.Connection) -> Records:
    """Read all the rows of a small store."""
    return _assemble(
        chats=_read(connection, ChatRecord, sa.true()),
        calls=_read(connection, CallRecord, sa.true()),
        tools=_read(connection, ToolRecord, sa.true()),
        others=_read(connection, SpanRecord, sa.true()),
    )


def read_run(connection: sa.Connection, run_id: str) -> Records:
    """Read what one `otel-agent run` recorded."""
    return _read_with_steps(connection, _chats.run_id == run_id)


def read_trace(connection: sa.Connection, trace_id: str) -> Records:
    """Read the chats of a trace, with their steps."""
    return _read_with_steps(connection, _chats.trace_id == trace_id)


def read_with_steps(connection: sa.Connection, chat_ids: list[int]) -> Records:
    """Read some chats, with their calls, tool calls and other spans."""
    ids: Any = sa.bindparam("chats", chat_ids, literal_execute=True)
    return _read_with_steps(connection, _chats.id.in_(ids))


def read_request(connection: sa.Connection, chat_id: int) -> Records:
    """Read the request that a chat belongs to, with all its sub-agents."""
    trace = sa.select(_chats.trace_id).where(_chats.id == chat_id).scalar_subquery()
    nearby = sa.or_(_chats.id == chat_id, _chats.trace_id == trace)
    rows = connection.execute(sa.select(_chats.id, _chats.parent_chat_id).where(nearby))
    parents = {row.id: row.parent_chat_id for row in rows}
    root = root_of(chat_id, parents)
    return read_with_steps(connection, [one for one in parents if root_of(one, parents) == root])


def read_chats(connection: sa.Connection, ids: list[int]) -> list[ChatRecord]:
    """Read some chats without their steps, in the order of `ids`."""
    chats = _read(connection, ChatRecord, _chats.id.in_(ids))
    found = {chat.id: chat for chat in chats}
    uncounted = [chat.id or 0 for chat in chats if chat.tool_calls_count is None]
    if uncounted:
        for chat in read_with_steps(connection, uncounted).chats:
            found[chat.id] = chat
    return [found[row_id] for row_id in ids if row_id in found]


def spans_outside_chats(connection: sa.Connection, trace_id: str | None) -> list[SpanRecord]:
    """Read the spans of a trace that belong to no chat, such as a web server's."""
    condition = sa.and_(spans.c.trace_id == (trace_id or ""), spans.c.chat_span_id.is_(None))
    return _read(connection, SpanRecord, condition)


def events_named(connection: sa.Connection, name: str, since: str) -> list[SpanRecord]:
    """Read the events of one name, from a time on."""
    condition = sa.and_(spans.c.kind == "event", spans.c.name == name, spans.c.ts >= since)
    return _read(connection, SpanRecord, condition)


def _read_with_steps(connection: sa.Connection, chosen: Condition) -> Records:
    span_ids = sa.select(_chats.span_id).where(chosen)
    traces = sa.select(_chats.trace_id).where(chosen)
    chats = _read(connection, ChatRecord, chosen)
    of_these_chats: Condition = tool_calls.c.parent_span_id.in_(span_ids)
    if not all(chat.has_calls for chat in chats):
        chats = _read(connection, ChatRecord, ra_h.with_their_traces(llm_chats, chosen, chosen))
        of_these_chats = ra_h.with_their_traces(tool_calls, of_these_chats, chosen)
    return _assemble(
        chats=chats,
        calls=_read(connection, CallRecord, llm_calls.c.chat_span_id.in_(span_ids)),
        tools=_read(connection, ToolRecord, of_these_chats),
        others=_read(connection, SpanRecord, spans.c.trace_id.in_(traces)),
    )


def _assemble(
    chats: list[ChatRecord],
    calls: list[CallRecord],
    tools: list[ToolRecord],
    others: list[SpanRecord],
) -> Records:
    """Put records together, and find the chat of each step."""
    found = Records(chats, calls, tools, others)
    by_ids = {(chat.trace_id, chat.span_id): chat for chat in chats}
    steps: list[CallRecord | ToolRecord | SpanRecord] = [*calls, *tools, *others]
    for step in steps:
        chat = by_ids.get((step.trace_id, step.chat_span_id))
        if chat:
            found.chat_of[step] = chat
    ra_h.assign_tool_calls(found)
    return found


def _read(connection: sa.Connection, kind: type[R], condition: Condition) -> list[R]:
    table = _TABLES[kind]
    adapted: dict[str, Any] = {"session_id": ra_h.session_of(table)}
    if kind is ChatRecord:
        adapted |= {"status": status_now(connection), "unpriced_calls": ra_h.UNPRICED_CALLS}
    columns = [adapted.get(name, table.c[name]) for name in kind.__struct_fields__]
    query = sa.select(*columns).where(condition).order_by(table.c.id)
    return records.from_values(kind, connection.execute(query))
