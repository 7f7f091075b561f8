"""Writing a batch of rows. Spans may come in any order, and twice."""

from collections.abc import Collection

import sqlalchemy as sa

from otel_agent.store.db import postgres
from otel_agent.store.db.rows import Key, Row, Rows
from otel_agent.store.db.schema import llm_calls, llm_chats, scores, spans, tool_calls
from otel_agent.store.db.statements import (
    StoredRow,
    execute_for_values,
    existing_spans,
    insert,
    insert_new,
    is_postgres,
    update,
)
from otel_agent.store.reconcile import reconcile
from otel_agent.store.write import (
    absorbed_chats,
    chat_totals,
    fetched_calls,
    inheritance,
    proxied_calls,
)
from otel_agent.store.write.content_writer import ContentWriter

ByKey = dict[Key, Row]
Stored = dict[Key, StoredRow]

_chats = llm_chats.c
_parent = llm_chats.alias("parent").c
# The empty concatenation keeps the database from using the index by trace, and a trace may be huge.
_PARENT_ID = (
    sa.select(sa.func.min(_parent.id))
    .where(_parent.span_id == _chats.parent_chat_span_id)
    .where(_parent.trace_id.concat("") == _chats.trace_id)
    .scalar_subquery()
)
_LINK_SUB_AGENTS = (
    llm_chats.update()
    .where(_chats.parent_chat_id.is_(None), _PARENT_ID.is_not(None))
    .values(parent_chat_id=_PARENT_ID)
)


def write(connection: sa.Connection, rows: Rows, contents: ContentWriter | None = None) -> None:
    """Write the steps of a batch, and then each chat that they change, with its new totals."""
    chats = rows.awaited_chats | rows.chats
    calls = rows.calls
    tools = rows.tools
    if is_postgres(connection):
        for table in (chats, calls, tools, rows.others):
            for row in table.values():
                postgres.shorten_indexed_values(row)
        _lock(connection, rows)
    if rows.scores:
        insert_new(connection, scores, rows.scores.values())
    if rows.received_traces:  # a repeat that arrives again has become a plain span
        repeats = existing_spans(connection, spans, {*chats, *calls, *tools})
        chats = _without(chats, repeats)
        calls = _without(calls, repeats)
        tools = _without(tools, repeats)

    calls = _write_calls(connection, calls, rows, contents)
    _write_plain_spans(connection, rows.others)
    affected = _chats_of(calls, "chat_span_id")
    affected |= _chats_of(_write_tools(connection, tools), "parent_span_id")

    if rows.proxy_chats or any(row.get("proxy_call") for row in calls.values()):
        merged = proxied_calls.merge_copies(connection, calls.values())
        affected |= merged
        chats = _without(chats, proxied_calls.delete_emptied(connection, rows.proxy_chats | merged))
    affected |= absorbed_chats.move(connection, rows.absorbed, chats.keys())
    chats = _without(chats, rows.absorbed)
    answered = fetched_calls.complete(connection, rows, contents)
    affected |= answered.keys()

    stored = existing_spans(connection, llm_chats, {*chats, *affected})
    chats = _keeping_stored_answers(_new_or_revised(chats, stored), stored)
    reconciled = reconcile(connection, rows, chats, calls)
    if rows.received_traces or reconciled:
        stored = existing_spans(connection, llm_chats, {*chats, *affected, *reconciled})

    changes = dict(chats)  # new ones keep their order
    for key in affected:
        changes.setdefault(key, {})
    for key, columns in (*reconciled.items(), *answered.items()):
        changes[key] = changes.get(key, {}) | columns
    # A step may name a chat that has not come yet.
    present = {key: row for key, row in changes.items() if key in stored or "ts" in row}
    _write_chats(connection, stored, present)


def _lock(connection: sa.Connection, rows: Rows) -> None:
    """Lock the batch's traces, and its responses, whose copies may be in other traces."""
    traces = set(rows.received_traces)
    for table in (rows.chats, rows.calls, rows.tools, rows.others, rows.scores):
        traces.update(trace_id for trace_id, _ in table)
    responses = set()
    responses_of_libraries = set()
    for call in rows.calls.values():
        if call.get("proxy_call"):
            traces.add(proxied_calls.chat_in_the_proxy(call)[0])
        if call["response_id"]:
            responses.add(call["response_id"])
            if call["scope"]:
                responses_of_libraries.add(call["response_id"])
    postgres.lock(
        connection, traces | responses_of_libraries, shared=responses - responses_of_libraries
    )


def _write_calls(
    connection: sa.Connection, calls: ByKey, rows: Rows, contents: ContentWriter | None
) -> ByKey:
    """Write the calls that are new or revised, with their content, and return those."""
    stored = existing_spans(connection, llm_calls, calls)
    calls = _new_or_revised(calls, stored)
    if contents:
        with_content = [key for key in calls if key in rows.contents]
        contents.write(connection, [(calls[key], rows.contents[key]) for key in with_content])
    for key in calls.keys() & stored.keys():
        # A later revision does not know what the store has added from the proxy's copy.
        unknown = {name for name in proxied_calls.FROM_THE_PROXY if calls[key].get(name) is None}
        calls[key] = {name: value for name, value in calls[key].items() if name not in unknown}
    _put(connection, llm_calls, stored, calls)
    return calls


def _write_plain_spans(connection: sa.Connection, others: ByKey) -> None:
    stored = existing_spans(connection, spans, others)
    _put(connection, spans, stored, _new_or_revised(others, stored))


def _write_tools(connection: sa.Connection, tools: ByKey) -> ByKey:
    """Write the tool calls that are new or revised, and return the new ones."""
    stored = existing_spans(connection, tool_calls, tools)
    _put(connection, tool_calls, stored, _new_or_revised(tools, stored))
    return _without(tools, stored)


def _write_chats(connection: sa.Connection, stored: Stored, changes: ByKey) -> None:
    """Write each chat once, with its totals, so that no reader or trigger sees it without them."""
    totals = chat_totals.derive(connection, changes)
    labels = inheritance.labels_of(
        connection, inheritance.chats_with_labels(changes) & stored.keys()
    )
    _put(connection, llm_chats, stored, {key: row | totals[key] for key, row in changes.items()})

    parents = [row["parent_chat_span_id"] for row in changes.values() if _is_a_sub_agent(row)]
    parents += [span_id for _, span_id in _without(changes, stored)]
    execute_for_values(connection, _LINK_SUB_AGENTS, _chats.parent_chat_span_id, parents)
    inheritance.hand_down(connection, changes, labels)


def _is_a_sub_agent(chat: Row) -> bool:
    return bool(chat.get("parent_chat_span_id"))


def _keeping_stored_answers(chats: ByKey, stored: Stored) -> ByKey:
    """Keep a chat that ends without an answer from erasing one that another process fetched."""
    for key in chats.keys() & stored.keys():
        if chats[key]["assistant_message"] is None and chats[key]["status"] == "ok":
            chats[key] = dict(chats[key])
            del chats[key]["assistant_message"]
    return chats


def _chats_of(steps: ByKey, chat_column: str) -> set[Key]:
    return {(row["trace_id"], row[chat_column]) for row in steps.values() if row[chat_column]}


def _without(rows: ByKey, keys: Collection[Key]) -> ByKey:
    return {key: row for key, row in rows.items() if key not in keys}


def _new_or_revised(rows: ByKey, stored: Stored) -> ByKey:
    return {
        key: row
        for key, row in rows.items()
        if key not in stored or (row.get("revision") or 0) > stored[key].revision
    }


def _put(connection: sa.Connection, table: sa.Table, stored: Stored, rows: ByKey) -> None:
    insert(connection, table, (row for key, row in rows.items() if key not in stored))
    update(connection, table, {stored[key].id: row for key, row in rows.items() if key in stored})
