"""Counting a call once when both our proxy and its client recorded it.

The call stays in the client's chat and takes the proxy's price. The proxy's copy is deleted.

This rule is the store's, and not the proxy's, because either the client's process or the proxy may
write its copy last. Whichever does must merge the two.

Both copies have the same `proxy_call`. It holds the ids of the proxy's copy, as
`<trace id>-<chat's span id>-<call's span id>`.
"""

from collections.abc import Iterable

import sqlalchemy as sa

from otel_agent.store.db import postgres
from otel_agent.store.db.deletion import delete_chats
from otel_agent.store.db.rows import BILL_COLUMNS, Key, Row
from otel_agent.store.db.schema import llm_calls, llm_chats, spans, tool_calls
from otel_agent.store.db.statements import among, in_batches
from otel_agent.store.read.filters import starts_with

_calls = llm_calls.c
_chats = llm_chats.c

# The columns that the client's copy always takes from the proxy's
FROM_THE_PROXY = ("key_id", "input_model", "completion_id", "proxy_recorder")
# It takes these too if the proxy has a price, since only the proxy knows who served the call.
_PRICE_COLUMNS = (
    "provider",
    *BILL_COLUMNS,
    "replayed",
    "replayed_cost_usd",
)
# Where the ids stand in `proxy_call`
_TRACE_ID = slice(0, 32)
_CHAT_SPAN_ID = slice(33, 49)


def chat_in_the_proxy(call: Row) -> Key:
    """Return the chat in which the proxy recorded its copy of a call."""
    ids = call["proxy_call"]
    return ids[_TRACE_ID], ids[_CHAT_SPAN_ID]


def merge_copies(connection: sa.Connection, new_calls: Iterable[Row]) -> set[Key]:
    """Merge each of these calls with its other copy, if stored. Return the chats that change."""
    query = llm_calls.select().where(among(_calls.proxy_call))
    proxy_calls = [call.get("proxy_call") for call in new_calls]
    copies = [dict(row._mapping) for row in in_batches(connection, query, proxy_calls)]
    proxys_copies = {copy["proxy_call"]: copy for copy in copies if _is_the_proxys(copy)}

    changed_chats: set[Key] = set()
    for copy in copies:
        proxys_copy = proxys_copies.get(copy["proxy_call"])
        if proxys_copy is None or proxys_copy is copy:
            continue
        _merge(connection, clients_copy=copy, proxys_copy=proxys_copy)
        changed_chats.add((copy["trace_id"], copy["chat_span_id"]))
        changed_chats.add(chat_in_the_proxy(copy))
    return changed_chats


def _is_the_proxys(copy: Row) -> bool:
    return bool(copy["proxy_call"].endswith(copy["span_id"]))


def _merge(connection: sa.Connection, clients_copy: Row, proxys_copy: Row) -> None:
    """Give the client's copy what only the proxy knows, and delete the proxy's copy."""
    postgres.lock(connection, [clients_copy["trace_id"]])
    columns = list(FROM_THE_PROXY)
    if proxys_copy["estimated_cost_usd"] is not None:
        columns += _PRICE_COLUMNS
    values = {name: proxys_copy[name] for name in columns}
    connection.execute(llm_calls.update().where(_calls.id == clients_copy["id"]).values(values))
    connection.execute(llm_calls.delete().where(_calls.id == proxys_copy["id"]))


def count_moved(connection: sa.Connection, chat: Key) -> int:
    """Return how many calls of one of the proxy's chats now count in their clients' chats."""
    trace_id, span_id = chat
    began_in_the_chat = starts_with(_calls.proxy_call, f"{trace_id}-{span_id}-")
    query = sa.select(sa.func.count()).where(began_in_the_chat, _calls.chat_span_id != span_id)
    return connection.scalar(query) or 0


def delete_emptied(connection: sa.Connection, chats: set[Key]) -> set[Key]:
    """Delete each of these chats whose calls have all moved to clients' chats. Return those."""
    query = (
        sa.select(_calls.trace_id, _calls.chat_span_id).where(among(_calls.chat_span_id)).distinct()
    )
    span_ids = [span_id for _, span_id in chats]
    with_calls = {tuple(row) for row in in_batches(connection, query, span_ids)}
    deleted = set()
    for chat in chats - with_calls:
        if count_moved(connection, chat):
            _delete_chat(connection, chat)
            deleted.add(chat)
    return deleted


def _delete_chat(connection: sa.Connection, chat: Key) -> None:
    """Delete a chat that has no calls, with its tool calls and other spans."""
    trace_id, span_id = chat
    row_ids = sa.select(_chats.id).where(_chats.span_id == span_id, _chats.trace_id == trace_id)
    delete_chats(connection, connection.scalars(row_ids).all())
    for chat_column in (tool_calls.c.parent_span_id, spans.c.chat_span_id):
        table = chat_column.table
        connection.execute(
            table.delete().where(table.c.trace_id == trace_id, chat_column == span_id)
        )
