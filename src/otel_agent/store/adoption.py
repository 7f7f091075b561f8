"""Finding the chat of a span that does not name one: the nearest agent span above it.

Children end before their parents, so that span usually comes later, and many senders have none at all.
Meanwhile the trace's calls and tool calls belong to a stand-in chat.
"""

from typing import Any

import sqlalchemy as sa

from otel_agent.protocols import BY_NAME
from otel_agent.protocols.reader import read_response
from otel_agent.store import contents
from otel_agent.store.fields import Key, Row, epoch_ms, text
from otel_agent.store.schema import llm_calls, llm_chats, spans, tool_calls
from otel_agent.store.statements import insert, update

# Table: (its column for the span right above, its column for the chat)
_LINKS = {
    llm_chats: ("parent_span_id", "parent_chat_span_id"),
    llm_calls: ("parent_span_id", "chat_span_id"),
    tool_calls: ("direct_parent_span_id", "parent_span_id"),
    spans: ("parent_span_id", "chat_span_id"),
}


def adopt(connection: sa.Connection, trace_id: str) -> set[Key]:
    """Return the chats whose totals this changes."""
    nodes = {table: _nodes(connection, table, trace_id) for table in _LINKS}
    parents = {node.span_id: node.parent for found in nodes.values() for node in found}
    stand_in = trace_id[16:][::-1]  # any id will do, as long as it is the same each time
    chats = {node.span_id: node for node in nodes[llm_chats] if node.span_id != stand_in}

    def chat_above(node: Any) -> str | None:
        span_id = node.parent
        for _ in parents:  # bounded, in case the parents form a loop
            if span_id is None or span_id in chats:
                break
            span_id = parents.get(span_id)
        return span_id if span_id in chats and span_id != node.span_id else None

    changed: set[str] = set()
    orphans = []
    for table, (_, chat_column) in _LINKS.items():
        counts = table in (llm_calls, tool_calls)
        moves: dict[int, Row] = {}
        for node in nodes[table]:
            if node.chat not in (None, stand_in):
                continue
            chat = chat_above(node)
            if chat is None and counts:
                orphans.append(node)
            if chat and table is llm_chats:
                moves[node.id] = {chat_column: chat, "parent_chat_id": chats[chat].id}
            elif chat:
                moves[node.id] = {chat_column: chat, "session_id": chats[chat].session_id}
            elif counts and node.chat is None:
                moves[node.id] = {chat_column: stand_in}
            if counts and node.id in moves:
                changed |= {stand_in, chat or stand_in}
        update(connection, table, moves)
    if changed:
        _keep_stand_in(connection, (trace_id, stand_in), orphans)
    for span_id in changed:
        _fill_texts(connection, (trace_id, span_id), replace=span_id == stand_in)
    return {(trace_id, span_id) for span_id in changed}


def _nodes(connection: sa.Connection, table: sa.Table, trace_id: str) -> list[Any]:
    parent, chat = (table.c[name] for name in _LINKS[table])
    columns = (table.c[name] for name in ("id", "span_id", "ts", "latency_ms", "session_id", "error"))
    query = sa.select(*columns, parent.label("parent"), chat.label("chat")).where(table.c.trace_id == trace_id)
    return list(connection.execute(query))


def _is(key: Key) -> sa.ColumnElement[bool]:
    return sa.and_(llm_chats.c.trace_id == key[0], llm_chats.c.span_id == key[1])


def _keep_stand_in(connection: sa.Connection, key: Key, members: list[Any]) -> None:
    if not members:
        connection.execute(llm_chats.delete().where(_is(key)))
        return
    first = min(members, key=lambda node: node.ts)
    last = max(members, key=lambda node: epoch_ms(node.ts) + (node.latency_ms or 0))
    row = {
        "ts": first.ts,
        "session_id": first.session_id,
        "latency_ms": epoch_ms(last.ts) + (last.latency_ms or 0) - epoch_ms(first.ts),
        "error": last.error,
        "status": "error" if last.error else "ok",
        "success": int(not last.error),
    }
    if not connection.execute(llm_chats.update().where(_is(key)).values(row)).rowcount:
        insert(connection, llm_chats, [row | {"trace_id": key[0], "span_id": key[1]}])


def _fill_texts(connection: sa.Connection, key: Key, *, replace: bool) -> None:
    """From the chat's last call, where its own span has none."""
    calls = llm_calls.c
    query = sa.select(llm_calls).where(calls.trace_id == key[0], calls.chat_span_id == key[1], calls.protocol != "")
    if (call := connection.execute(query.order_by(calls.ts.desc(), calls.id.desc()).limit(1)).first()) is None:
        return
    protocol = BY_NAME[call.protocol]
    request = protocol.read_request("", contents.read_request_body(connection, call) or b"")
    texts = {
        "system_message": request and request.system_text(),
        "user_message": request and request.newest_user_text(),
        "assistant_message": read_response(protocol, contents.read_body(connection, call.response_body_id) or b"").text,
    }
    values = {
        name: text(value) if replace else sa.func.coalesce(llm_chats.c[name], text(value))
        for name, value in texts.items()
        if value
    }
    if values:
        connection.execute(llm_chats.update().where(_is(key)).values(values))
