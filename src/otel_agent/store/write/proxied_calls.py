"""A call that both a program and our proxy recorded counts once: in the program's chat, with the proxy's price."""

from collections.abc import Iterable

import sqlalchemy as sa

from otel_agent.store.db import postgres
from otel_agent.store.db.deletion import delete_chats
from otel_agent.store.db.rows import Key, Row
from otel_agent.store.db.schema import llm_calls, llm_chats, spans, tool_calls
from otel_agent.store.db.statements import among, in_batches
from otel_agent.store.read.filters import starts_with

_calls = llm_calls.c
FROM_THE_PROXY = ("key_id", "input_model", "completion_id", "proxy_recorder")
# Only the proxy knows who really served the call.
_PRICE = """provider input_tokens output_tokens cache_read_tokens cache_write_tokens reasoning_tokens estimated_cost_usd
cache_saved_usd input_price cache_read_price unpriced replayed replayed_cost_usd""".split()  # noqa: SIM905


def proxys_chat(call: Row) -> Key:
    return call["proxy_call"][:32], call["proxy_call"][33:49]


def count_once(connection: sa.Connection, new_calls: Iterable[Row]) -> set[Key]:
    """Return the chats whose totals change."""
    names = (row.get("proxy_call") for row in new_calls)
    found = [
        dict(row._mapping)
        for row in in_batches(connection, llm_calls.select().where(among(_calls.proxy_call)), names)
    ]
    own = {row["proxy_call"]: row for row in found if row["proxy_call"].endswith(row["span_id"])}
    touched: set[Key] = set()
    for row in found:
        if (theirs := own.get(row["proxy_call"], row)) is not row:
            postgres.lock(connection, [row["trace_id"]])
            taken = (*FROM_THE_PROXY, *(_PRICE if theirs["estimated_cost_usd"] is not None else ()))
            connection.execute(
                llm_calls.update()
                .where(_calls.id == row["id"])
                .values({n: theirs[n] for n in taken})
            )
            connection.execute(llm_calls.delete().where(_calls.id == theirs["id"]))
            touched |= {(row["trace_id"], row["chat_span_id"]), proxys_chat(row)}
    return touched


def count_moved(connection: sa.Connection, chat: Key) -> int:
    """Return how many calls of a chat of the proxy's are stored in their clients' chats instead."""
    of_the_chat = starts_with(_calls.proxy_call, f"{chat[0]}-{chat[1]}-")
    return (
        connection.scalar(
            sa.select(sa.func.count()).where(of_the_chat, _calls.chat_span_id != chat[1])
        )
        or 0
    )


def delete_emptied(connection: sa.Connection, chats: set[Key]) -> set[Key]:
    """Of these chats, delete and return those of the proxy's whose calls all count elsewhere."""
    query = (
        sa.select(_calls.trace_id, _calls.chat_span_id).where(among(_calls.chat_span_id)).distinct()
    )
    emptied = set()
    for trace_id, chat_id in chats - {
        tuple(row) for row in in_batches(connection, query, (key[1] for key in chats))
    }:
        if count_moved(connection, (trace_id, chat_id)):
            same = (llm_chats.c.span_id == chat_id, llm_chats.c.trace_id == trace_id)
            delete_chats(
                connection, connection.scalars(sa.select(llm_chats.c.id).where(*same)).all()
            )
            for table, chat in (
                (tool_calls, tool_calls.c.parent_span_id),
                (spans, spans.c.chat_span_id),
            ):
                connection.execute(
                    table.delete().where(table.c.trace_id == trace_id, chat == chat_id)
                )
            emptied.add((trace_id, chat_id))
    return emptied
