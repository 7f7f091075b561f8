"""Writing a batch of rows. Spans may come in any order, and twice."""

from collections.abc import Collection
from typing import TYPE_CHECKING

import sqlalchemy as sa

from otel_agent.store import adoption, totals
from otel_agent.store.fields import Key, Row, Rows
from otel_agent.store.schema import llm_calls, llm_chats, spans, tool_calls
from otel_agent.store.statements import among, existing_spans, insert, update

if TYPE_CHECKING:  # it loads the OpenTelemetry SDK, which the commands do without
    from otel_agent.store.content_writer import ContentWriter

_parent = llm_chats.alias("parent")
_PARENT_ID = (
    sa.select(sa.func.min(_parent.c.id))
    .where(_parent.c.span_id == llm_chats.c.parent_chat_span_id, _parent.c.trace_id.concat("") == llm_chats.c.trace_id)
    .scalar_subquery()
)
_LINK_SUB_AGENTS = (
    llm_chats.update()
    .where(among(llm_chats.c.parent_chat_span_id), llm_chats.c.parent_chat_id.is_(None), _PARENT_ID.is_not(None))
    .values(parent_chat_id=_PARENT_ID)
)


def write(connection: sa.Connection, rows: Rows, contents: "ContentWriter | None" = None) -> None:
    stored = existing_spans(connection, llm_calls, rows.calls)
    calls = {key: row for key, row in rows.calls.items() if key not in stored}
    if contents:
        contents.write(connection, [(row, rows.contents[key]) for key, row in calls.items() if key in rows.contents])
    insert(connection, llm_calls, calls.values())
    _upsert(connection, spans, rows.others)
    tools = _upsert(connection, tool_calls, rows.tools)

    touched = {(row["trace_id"], row["chat_span_id"]) for row in calls.values() if row["chat_span_id"]}
    touched |= {(row["trace_id"], row["parent_span_id"]) for row in tools if row["parent_span_id"]}
    _write_chats(connection, rows.chats, touched)
    for trace_id in sorted(rows.foreign_traces):
        if changed := adoption.adopt(connection, trace_id):
            _write_chats(connection, {}, changed)


def _upsert(connection: sa.Connection, table: sa.Table, rows: dict[Key, Row]) -> list[Row]:
    """Return the rows that were new."""
    stored = existing_spans(connection, table, rows)
    new = [row for key, row in rows.items() if key not in stored]
    insert(connection, table, new)
    later = {
        row_id: rows[key] for key, (row_id, revision) in stored.items() if (rows[key].get("revision") or 0) > revision
    }
    update(connection, table, later)
    return new


def _write_chats(connection: sa.Connection, chats: dict[Key, Row], touched: Collection[Key]) -> None:
    """Each row is written once, with its totals, so that no reader or trigger sees one without the other."""
    stored = existing_spans(connection, llm_chats, {*chats, *touched})
    chats = {key: row for key, row in chats.items() if key not in stored or (row["revision"] or 0) > stored[key][1]}
    derived = totals.derive(connection, [*chats, *(key for key in touched if key in stored and key not in chats)])
    rows = {key: chats.get(key, {}) | sums for key, sums in derived.items()}
    new = [row for key, row in rows.items() if key not in stored]
    insert(connection, llm_chats, new)
    update(connection, llm_chats, {stored[key][0]: row for key, row in rows.items() if key in stored})
    if new:
        parents = [span_id for row in new for span_id in (row["span_id"], row["parent_chat_span_id"]) if span_id]
        connection.execute(_LINK_SUB_AGENTS, {"values": parents})
