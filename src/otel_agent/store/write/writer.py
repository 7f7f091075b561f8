"""Writing a batch of rows. Spans may come in any order, and twice."""

from collections.abc import Collection

import sqlalchemy as sa

from otel_agent.store.db import postgres
from otel_agent.store.db.rows import Key, Row, Rows
from otel_agent.store.db.schema import llm_calls, llm_chats, scores, spans, tool_calls
from otel_agent.store.db.statements import (
    existing_spans,
    insert,
    insert_new,
    is_postgres,
    run_for,
    update,
)
from otel_agent.store.reconcile.assign_chats import ChatAssignment
from otel_agent.store.write import fetched_calls, inheritance, proxied_calls, totals
from otel_agent.store.write.content_writer import ContentWriter

Stored = dict[Key, tuple[int, int]]  # row id and revision

_parent = llm_chats.alias("parent")
_PARENT_ID = (
    sa.select(sa.func.min(_parent.c.id))
    .where(
        _parent.c.span_id == llm_chats.c.parent_chat_span_id,
        _parent.c.trace_id.concat("") == llm_chats.c.trace_id,
    )
    .scalar_subquery()
)
_UNLINKED = sa.and_(llm_chats.c.parent_chat_id.is_(None), _PARENT_ID.is_not(None))
_LINK_SUB_AGENTS = llm_chats.update().where(_UNLINKED).values(parent_chat_id=_PARENT_ID)


def write(connection: sa.Connection, rows: Rows, contents: ContentWriter | None = None) -> None:
    chats, calls, tools = rows.awaited_chats | rows.chats, rows.calls, rows.tools
    if is_postgres(connection):
        for row in (*chats.values(), *calls.values(), *tools.values(), *rows.others.values()):
            postgres.fit(row)
        _lock(connection, rows)
    if rows.scores:
        insert_new(connection, scores, rows.scores.values())
    if rows.received_traces:
        repeats = existing_spans(connection, spans, {*chats, *calls, *tools})
        chats, calls, tools = (
            {k: v for k, v in some.items() if k not in repeats} for some in (chats, calls, tools)
        )
    stored, calls = _news(connection, llm_calls, calls)
    if contents:
        contents.write(
            connection,
            [(row, rows.contents[key]) for key, row in calls.items() if key in rows.contents],
        )
    for key in (
        calls.keys() & stored.keys()
    ):  # a later revision does not know what the store has added
        calls[key] = {
            n: v
            for n, v in calls[key].items()
            if v is not None or n not in proxied_calls.FROM_THE_PROXY
        }
    _put(connection, llm_calls, stored, calls)
    _put(connection, spans, *_news(connection, spans, rows.others))
    stored, tools = _news(connection, tool_calls, tools)
    _put(connection, tool_calls, stored, tools)

    touched = {
        (row["trace_id"], row["chat_span_id"]) for row in calls.values() if row["chat_span_id"]
    }
    touched |= {
        (key[0], row["parent_span_id"])
        for key, row in tools.items()
        if row["parent_span_id"] and key not in stored
    }
    if rows.proxy_chats or any(row.get("proxy_call") for row in calls.values()):
        touched |= (merged := proxied_calls.count_once(connection, calls.values()))
        emptied = proxied_calls.delete_emptied(connection, rows.proxy_chats | merged)
        chats = {key: row for key, row in chats.items() if key not in emptied}
    answered = fetched_calls.complete(connection, rows, contents)
    touched |= answered.keys()
    stored, chats = _news(connection, llm_chats, chats, touched)
    for key in chats.keys() & stored.keys():
        if (
            chats[key]["assistant_message"] is None and chats[key]["status"] == "ok"
        ):  # another process may have set it
            chats[key] = {
                name: value for name, value in chats[key].items() if name != "assistant_message"
            }
    assignment = ChatAssignment(connection, rows, chats)
    assignment.run(list(calls.values()))
    if rows.received_traces or assignment.amended:
        stored = existing_spans(connection, llm_chats, {*chats, *touched, *assignment.amended})
    changes: dict[Key, Row] = chats | {
        key: {} for key in touched if key not in chats
    }  # new ones keep their order
    for key, values in (*assignment.amended.items(), *answered.items()):
        changes[key] = changes.get(key, {}) | values
    _write_chats(
        connection,
        stored,
        {key: row for key, row in changes.items() if key in stored or "ts" in row},
    )


def _lock(connection: sa.Connection, rows: Rows) -> None:
    """Their traces, and their responses, which another library may have recorded in another trace."""
    traces = {
        key[0] for table in (rows.chats, rows.calls, rows.tools, rows.others) for key in table
    }
    traces |= {
        proxied_calls.proxys_chat(row)[0] for row in rows.calls.values() if row.get("proxy_call")
    }
    traces |= rows.received_traces
    answered = [row for row in rows.calls.values() if row["response_id"]]
    theirs = {row["response_id"] for row in answered if row["scope"]}
    postgres.lock(
        connection, traces | theirs, shared={row["response_id"] for row in answered} - theirs
    )


def _news(
    connection: sa.Connection, table: sa.Table, rows: dict[Key, Row], also: Collection[Key] = ()
) -> tuple[Stored, dict[Key, Row]]:
    """What is stored of them, and those that are new or of a later revision."""
    stored = existing_spans(connection, table, {*rows, *also})
    return stored, {
        k: row
        for k, row in rows.items()
        if k not in stored or (row.get("revision") or 0) > stored[k][1]
    }


def _put(connection: sa.Connection, table: sa.Table, stored: Stored, rows: dict[Key, Row]) -> None:
    insert(connection, table, (row for key, row in rows.items() if key not in stored))
    update(connection, table, {stored[key][0]: row for key, row in rows.items() if key in stored})


def _write_chats(connection: sa.Connection, stored: Stored, changes: dict[Key, Row]) -> None:
    """Each row is written once, with its totals, so that no reader or trigger sees one without the other."""
    rows = {key: changes[key] | sums for key, sums in totals.derive(connection, changes).items()}
    labels = inheritance.labels_of(connection, inheritance.givers(changes) & stored.keys())
    _put(connection, llm_chats, stored, rows)
    parents = [row.get("parent_chat_span_id") for row in changes.values()]
    parents += [span_id for trace_id, span_id in changes if (trace_id, span_id) not in stored]
    run_for(
        connection, _LINK_SUB_AGENTS, llm_chats.c.parent_chat_span_id, list(filter(None, parents))
    )
    inheritance.hand_down(connection, changes, labels)
