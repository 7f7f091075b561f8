"""Deleting what a plan names, and then the content that no call uses any more.

It works in short transactions, so that running programs can write in between. If it is stopped,
what is left is whole.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import sqlalchemy as sa

from otel_agent.base.errors import Full
from otel_agent.store.db.database import Database
from otel_agent.store.db.deletion import delete_chats
from otel_agent.store.db.schema import (
    bodies,
    eval_comments,
    eval_results,
    eval_runs,
    histories,
    joined_traces,
    llm_calls,
    llm_chats,
    messages,
    scores,
    spans,
    tool_calls,
    trace_revisions,
)
from otel_agent.store.db.statements import among, in_batches
from otel_agent.store.read import contents
from otel_agent.store.write.pruning.planning import ChatIds, Plan

Progress = Callable[[int, int], None]  # takes the number of chats deleted so far, and their total

_chats = llm_chats.c
_calls = llm_calls.c
_revisions = trace_revisions.c

# For each table of steps, the column with the span id of the step's chat
_CHAT_COLUMNS = {
    llm_calls: _calls.chat_span_id,
    tool_calls: tool_calls.c.parent_span_id,
    spans: spans.c.chat_span_id,
}
_TRACE_IS_EMPTY = (
    _revisions.trace_id != "",  # which stands for all the rows without a trace
    ~sa.exists().where(_chats.trace_id == _revisions.trace_id),
    ~sa.exists().where(tool_calls.c.trace_id == _revisions.trace_id),
)
_ITEMS_PER_TRANSACTION = 500
_PAGES_PER_TRANSACTION = 2000
_BEYOND_ANY_ROW_ID = 1 << 62


def carry_out(database: Database, plan: Plan, progress: Progress) -> None:
    """Delete all that a plan names, and give the space back. Raises StoreError."""
    database.erase_what_is_deleted()
    shared_span_ids = database.read(partial(_shared_span_ids, chats=plan.chats))
    loose_rows = _find_loose_rows(database, plan, shared_span_ids)

    _in_transactions(database, plan.runs, _delete_runs)
    if plan.subject:
        delete_results = partial(_delete, column=eval_results.c.trace_id)
        _in_transactions(database, list(plan.emptied_traces), delete_results)
    delete_planned_chats = partial(_delete_chats, shared_span_ids=shared_span_ids)
    _in_transactions(database, plan.chats, delete_planned_chats, progress)
    for table, row_ids in loose_rows.items():
        _in_transactions(database, row_ids, partial(_delete, column=table.c.id))
    _in_transactions(database, database.read(_empty_traces_with_revisions), _delete_revisions)

    _delete_unused_content(database)
    database.shrink(_PAGES_PER_TRANSACTION)


def _in_transactions(
    database: Database,
    items: list[Any],
    delete: Callable[[sa.Connection, list[Any]], None],
    progress: Progress | None = None,
) -> None:
    """Call `delete` on some of the items at a time, each time in a new transaction.

    Deleting takes room in the log, so on a disk that is nearly full the batches get smaller.
    Raises Full if there is no room to delete even one item.
    """
    done = 0
    batch_size = _ITEMS_PER_TRANSACTION
    while done < len(items):
        batch = items[done : done + batch_size]
        if progress is not None:
            progress(done, len(items))
        try:
            database.write(lambda connection: delete(connection, batch))  # noqa: B023
            done += len(batch)
        except Full:
            if len(batch) == 1:
                raise
            batch_size = (len(batch) + 3) // 4  # a quarter, rounded up
        database.empty_the_log()


def _shared_span_ids(connection: sa.Connection, chats: list[ChatIds]) -> set[str]:
    """Return the span ids that these chats share with chats that stay. RA-H may repeat an id."""
    row_ids = {chat.row_id for chat in chats}
    query = sa.select(_chats.id, _chats.span_id).where(among(_chats.span_id))
    with_those_ids = in_batches(connection, query, [chat.span_id for chat in chats])
    return {row.span_id for row in with_those_ids if row.id not in row_ids}


def _find_loose_rows(
    database: Database, plan: Plan, shared_span_ids: set[str]
) -> dict[sa.Table, list[int]]:
    """Return the ids of the rows to delete that belong to no chat, or to several, by table."""
    row_ids = {}
    for table in _CHAT_COLUMNS:
        find = partial(_loose_steps, table=table, plan=plan, shared_span_ids=shared_span_ids)
        row_ids[table] = database.read(find)
    row_ids[scores] = database.read(partial(_loose_scores, plan=plan))
    return row_ids


def _loose_steps(
    connection: sa.Connection, table: sa.Table, plan: Plan, shared_span_ids: set[str]
) -> list[int]:
    """Return the steps that are deleted for their own owner or time, and not for their chat's."""
    chat_span_id = _CHAT_COLUMNS[table]
    has_no_chat = ~sa.exists().where(_chats.span_id == chat_span_id)
    query = sa.select(table.c.id, table.c.ts, table.c.session_id)
    if plan.subject:
        rows = list(connection.execute(query.where(plan.subject.owns(table), has_no_chat)))
        rows += in_batches(connection, query.where(among(table.c.trace_id)), plan.emptied_traces)
        return [row.id for row in rows]

    rows = list(connection.execute(query.where(has_no_chat)))
    rows += in_batches(connection, query.where(among(chat_span_id)), shared_span_ids)
    return [row.id for row in rows if plan.is_old(row.ts, row.session_id)]


def _loose_scores(connection: sa.Connection, plan: Plan) -> list[int]:
    """Return the scores of the user to forget, or else the old scores that have no chat."""
    query = sa.select(scores.c.id)
    if plan.subject and plan.subject.is_user:
        return list(connection.scalars(query.where(plan.subject.owns(scores))))
    # The chat has not come, or is in another store.
    has_no_chat = ~sa.exists().where(_chats.trace_id == scores.c.trace_id)
    is_old = scores.c.ts < (plan.before or "")
    return list(connection.scalars(query.where(has_no_chat, is_old)))


def _delete(connection: sa.Connection, values: Iterable[Any], column: sa.Column[Any]) -> None:
    """Delete the rows that have one of these values in `column`."""
    connection.execute(column.table.delete().where(among(column)), {"values": list(values)})


def _delete_runs(connection: sa.Connection, run_ids: list[int]) -> None:
    _delete(connection, run_ids, eval_results.c.run_id)
    _delete(connection, run_ids, eval_runs.c.id)


def _delete_chats(
    connection: sa.Connection, chats: list[ChatIds], shared_span_ids: set[str]
) -> None:
    """Delete chats with their steps, and what belongs to the traces that this leaves empty."""
    # NULL matches no row, so the steps under a shared id stay.
    span_ids = [None if chat.span_id in shared_span_ids else chat.span_id for chat in chats]
    for column in _CHAT_COLUMNS.values():
        _delete(connection, span_ids, column)
    delete_chats(connection, [chat.row_id for chat in chats])

    traces = [chat.trace_id for chat in chats]
    query = sa.select(_chats.trace_id).where(among(_chats.trace_id))
    with_chats_left = {row.trace_id for row in in_batches(connection, query, traces)}
    emptied = set(traces) - with_chats_left
    _delete(connection, emptied, joined_traces.c.into_trace_id)
    _delete(connection, emptied, eval_comments.c.trace_id)
    _delete(connection, emptied, scores.c.trace_id)


def _empty_traces_with_revisions(connection: sa.Connection) -> list[str]:
    """Return the traces that have a revision, but no chat or tool call any more."""
    query = sa.select(_revisions.trace_id).where(*_TRACE_IS_EMPTY).distinct()
    return list(connection.scalars(query))


def _delete_revisions(connection: sa.Connection, trace_ids: list[str]) -> None:
    statement = trace_revisions.delete().where(among(_revisions.trace_id), *_TRACE_IS_EMPTY)
    connection.execute(statement, {"values": trace_ids})


def _delete_unused_content(database: Database) -> None:
    """Delete the histories, messages and bodies that no call refers to."""
    # On a server, row ids are committed out of order. Only a writer that is alone knows up to
    # which id all calls are there.
    last_call_id = database.write(_last_call_id)
    usage = _ContentUsage()
    for table in (histories, messages, bodies):
        unused = database.read(partial(usage.find_unused, table=table, last_call_id=last_call_id))
        _in_transactions(database, unused, partial(usage.delete_if_still_unused, table=table))


def _last_call_id(connection: sa.Connection) -> int:
    return connection.scalar(sa.func.max(_calls.id)) or 0


class _ContentUsage:
    """Tracks which content the calls use. A call written meanwhile may use old content again."""

    def __init__(self) -> None:
        self._used_ids: dict[sa.Table, set[str | None]] = {
            histories: set(),
            messages: set(),
            bodies: set(),
        }
        self._last_seen_call_id = 0

    def find_unused(
        self, connection: sa.Connection, table: sa.Table, last_call_id: int
    ) -> list[str]:
        """Return the ids in a table of content that no call up to `last_call_id` uses."""
        self._read_new_calls(connection, last_call_id)
        query = sa.select(table.c.id)
        if table is histories:
            # A writer that finds a link assumes the links before it, so the last ones go first.
            query = query.order_by(table.c.length.desc())
        used = self._used_ids[table]
        return [content_id for content_id in connection.scalars(query) if content_id not in used]

    def delete_if_still_unused(
        self, connection: sa.Connection, ids: list[str], table: sa.Table
    ) -> None:
        self._read_new_calls(connection, _BEYOND_ANY_ROW_ID)
        _delete(connection, set(ids) - self._used_ids[table], table.c.id)

    def _read_new_calls(self, connection: sa.Connection, last_call_id: int) -> None:
        """Note the content of the calls that have not been seen yet, up to `last_call_id`."""
        query = sa.select(
            _calls.id,
            _calls.history_id,
            _calls.system_id,
            _calls.tools_id,
            _calls.request_frame_id,
            _calls.response_body_id,
        ).where(_calls.id > self._last_seen_call_id, _calls.id <= last_call_id)
        calls = connection.execute(query).all()

        links = contents.read_links(connection, (call.history_id for call in calls))
        self._used_ids[histories].update(links)
        self._used_ids[messages].update(link.message_id for link in links.values())
        for call_id, _, system_id, tools_id, request_frame_id, response_body_id in calls:
            self._used_ids[messages].update((system_id, tools_id))
            self._used_ids[bodies].update((request_frame_id, response_body_id))
            self._last_seen_call_id = max(self._last_seen_call_id, call_id)
