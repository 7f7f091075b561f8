"""Deleting old chats, or those of one user or session, and the content that nothing uses any more.

It works in short transactions, so that running programs can write in between. If it is stopped, what is left is whole.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any, Literal

import sqlalchemy as sa
from msgspec import Struct

from otel_agent.base.errors import Full
from otel_agent.base.pseudonyms import spellings
from otel_agent.store.db import schema
from otel_agent.store.db.database import Database
from otel_agent.store.db.deletion import delete_chats
from otel_agent.store.db.schema import (
    bodies,
    eval_runs,
    histories,
    llm_calls,
    llm_chats,
    messages,
    scores,
    spans,
    tool_calls,
)
from otel_agent.store.db.statements import among, in_batches
from otel_agent.store.read import contents, sessions
from otel_agent.store.read.filters import status_now
from otel_agent.store.read.ra_h import NO_SESSION, in_sessions

_chats, _calls, _results = llm_chats.c, llm_calls.c, schema.eval_results.c
_CHAT_COLUMNS = {
    llm_calls: _calls.chat_span_id,
    tool_calls: tool_calls.c.parent_span_id,
    spans: spans.c.chat_span_id,
}
_revisions = schema.trace_revisions.c
_IS_EMPTIED = (
    _revisions.trace_id != "",  # which stands for all the rows without a trace
    ~sa.exists().where(_chats.trace_id == _revisions.trace_id),
    ~sa.exists().where(tool_calls.c.trace_id == _revisions.trace_id),
)
_AT_ONCE = 500
_PAGES_AT_ONCE = 2000

Progress = Callable[[int, int], None]


class Plan(Struct):
    before: str | None = None
    kept: set[str] = set()  # sessions
    whose: tuple[str, str] | None = (
        None  # a column and its value, if all of one user or session is to go
    )
    chats: list[
        tuple[int, str | None, str | None]
    ] = []  # row id, trace id, span id; sub-agents before their parents
    sessions: int = 0  # that lose a chat
    running: int = 0  # of those chats
    traces: set[str | None] = set()  # that lose all their chats
    runs: list[int] = []  # of scenarios, which go whole
    results: int = 0  # that go from other runs

    def is_old(self, ts: object, session_id: str | None) -> bool:
        return (self.before is None or str(ts) < self.before) and (
            session_id or NO_SESSION
        ) not in self.kept


def plan(connection: sa.Connection, before: str | None, keep: int | None) -> Plan:
    """Whole requests go: those that began `before`, outside the `keep` latest sessions. One that runs stays."""
    chosen = Plan(before, set(sessions.names(connection, keep)) if keep else set())
    nested = sa.select(_chats.id, _chats.parent_chat_id).where(_chats.parent_chat_id.is_not(None))
    parents = {row_id: parent for row_id, parent in connection.execute(nested)}  # noqa: C416
    query = sa.select(_chats.id, _chats.trace_id, _chats.span_id, _chats.session_id, _chats.ts)
    query = query.where(
        status_now(connection) != "running", *([_chats.ts < before] if before else [])
    )
    old = {row[0]: row for row in connection.execute(query).all() if chosen.is_old(row[4], row[3])}

    def line(row_id: int) -> list[int]:
        found = [row_id]
        while (parent := parents.get(found[-1])) is not None and parent not in found:
            found.append(parent)
        return found

    lines = {row_id: line(row_id) for row_id in {*parents, *parents.values()}}
    present = {
        row[0]
        for row in in_batches(connection, sa.select(_chats.id).where(among(_chats.id)), lines)
    }
    staying = {lines[row_id][-1] for row_id in present if row_id not in old}
    going = [
        row
        for row_id, row in old.items()
        if row_id not in lines or lines[row_id][-1] not in staying
    ]
    chosen.chats = sorted((row[:3] for row in going), key=lambda row: -len(lines.get(row[0], ())))
    chosen.sessions = len({row[3] for row in going})
    chosen.traces = _emptied_traces(connection, chosen)
    chosen.runs = _old_runs(connection, chosen)
    return chosen


def plan_to_forget(
    connection: sa.Connection, column: Literal["user_id", "session_id"], value: str
) -> Plan:
    """Their chats go, with the sub-agents of those, whether they run or not."""
    chosen = Plan(whose=(column, value))
    query = sa.select(
        *_chats["id", "trace_id", "span_id", "session_id"], status_now(connection).label("status")
    )
    going: dict[int, Any] = {}
    found = [*connection.execute(query.where(_is_theirs(llm_chats, column, value)))]
    if (
        column == "user_id"
    ):  # a block inside a chat names the user of its calls, but not of the chat
        their_calls = sa.select(_calls.chat_span_id).where(_is_theirs(llm_calls, column, value))
        found += connection.execute(query.where(_chats.span_id.in_(their_calls)))
    while found:
        going |= {row.id: row for row in found}
        below = in_batches(
            connection,
            query.where(among(_chats.parent_chat_span_id)),
            (row.span_id for row in found),
        )
        traces = {row.trace_id for row in found}
        found = [row for row in below if row.id not in going and row.trace_id in traces]
    chosen.chats = [tuple(row[:3]) for row in reversed(going.values())]
    chosen.sessions = len({row.session_id for row in going.values()})
    chosen.running = sum(row.status == "running" for row in going.values())
    chosen.traces = _emptied_traces(connection, chosen)
    chosen.results = len(
        list(
            in_batches(
                connection, sa.select(_results.id).where(among(_results.trace_id)), chosen.traces
            )
        )
    )
    return chosen


def chats_shared_with_others(connection: sa.Connection, chosen: Plan) -> int:
    """Return how many of the chats that go with a user also have another user's calls."""
    if chosen.whose is None or chosen.whose[0] != "user_id":
        return 0
    of_others = sa.select(_calls.chat_span_id).where(
        among(_calls.chat_span_id), ~_is_theirs(llm_calls, *chosen.whose)
    )
    return len(set(in_batches(connection, of_others, (chat[2] for chat in chosen.chats))))


def runs_with_their_words(connection: sa.Connection, chosen: Plan) -> list[int]:
    """Return the runs of scenarios that asked the same as a chat that goes, and so were probably made from it."""
    asked = sa.select(_chats.user_message).where(among(_chats.id))
    messages = {
        row[0] for row in in_batches(connection, asked, (chat[0] for chat in chosen.chats))
    } - {None}
    query = sa.select(_results.run_id, _results.trace_id, _chats.user_message)
    results = connection.execute(query.where(_chats.trace_id == _results.trace_id))
    return sorted(
        {
            run
            for run, trace, message in results
            if message in messages and trace not in chosen.traces
        }
    )


def _is_theirs(table: sa.Table, column: str, value: str) -> sa.ColumnElement[bool]:
    names = spellings(value)
    return in_sessions(table, names) if column == "session_id" else table.c[column].in_(names)


def _emptied_traces(connection: sa.Connection, chosen: Plan) -> set[str | None]:
    going = {row_id: trace_id for row_id, trace_id, _ in chosen.chats}
    rows = in_batches(
        connection,
        sa.select(_chats.id, _chats.trace_id).where(among(_chats.trace_id)),
        going.values(),
    )
    return {*going.values()} - {trace_id for row_id, trace_id in rows if row_id not in going}


def _old_runs(connection: sa.Connection, chosen: Plan) -> list[int]:
    """A run's results stay as they are until the last of its chats goes."""
    has_chat = sa.exists().where(_chats.trace_id == _results.trace_id)
    query = sa.select(_results.run_id, eval_runs.c.ts, _results.trace_id, has_chat).where(
        eval_runs.c.id == _results.run_id
    )
    going, staying = set(), set()
    for run_id, ts, trace_id, is_there in connection.execute(query):
        if trace_id in chosen.traces or (not is_there and ts < (chosen.before or "")):
            going.add(run_id)
        elif is_there:
            staying.add(run_id)
    return sorted(going - staying)


def carry_out(database: Database, chosen: Plan, progress: Progress) -> None:
    database.erase_what_is_deleted()
    shared = database.read(functools.partial(_shared_span_ids, chosen=chosen))
    find = functools.partial(_loose_rows, chosen=chosen, shared=shared)
    loose = {
        table: database.read(functools.partial(find, table=table))
        for table in (*_CHAT_COLUMNS, scores)
    }
    chats = [
        (row_id, trace, None if span in shared else span) for row_id, trace, span in chosen.chats
    ]
    _in_steps(database, chosen.runs, _delete_runs)
    if chosen.whose:
        _in_steps(
            database,
            list(chosen.traces),
            lambda connection, some: _delete(connection, _results.trace_id, some),
        )
    _in_steps(database, chats, _delete_chats, progress)
    for table, rows in loose.items():
        _in_steps(database, rows, functools.partial(_delete_rows, table=table))
    _in_steps(database, database.read(_emptied_revisions), _delete_revisions)
    _free_content(database)
    database.shrink(_PAGES_AT_ONCE)


def _in_steps(
    database: Database,
    items: list[Any],
    delete: Callable[[sa.Connection, list[Any]], None],
    progress: Progress = lambda *_: None,
) -> None:
    """Deleting takes room in the log, so on a disk that is nearly full the steps get smaller. Raises Full."""
    done, size = 0, _AT_ONCE
    while step := items[done : done + size]:
        progress(done, len(items))
        try:
            database.write(lambda connection: delete(connection, step))
            done += len(step)
        except Full:
            if len(step) == 1:
                raise
            size = (len(step) + 3) // 4
        database.empty_the_log()


def _shared_span_ids(connection: sa.Connection, chosen: Plan) -> set[str]:
    """RA-H may give the same id to a chat that goes and to one that stays."""
    going = {row_id: span_id for row_id, _, span_id in chosen.chats}
    query = sa.select(_chats.id, _chats.span_id).where(among(_chats.span_id))
    return {
        span_id
        for row_id, span_id in in_batches(connection, query, going.values())
        if row_id not in going
    }


def _loose_rows(
    connection: sa.Connection, table: sa.Table, chosen: Plan, shared: set[str]
) -> list[int]:
    """Rows that belong to no chat, or to several, go by their own time."""
    if table is scores and chosen.whose and chosen.whose[0] == "user_id":
        return list(
            connection.scalars(sa.select(scores.c.id).where(_is_theirs(scores, *chosen.whose)))
        )
    if table is scores:  # whose chat has not come, or is in another store
        orphans = sa.select(scores.c.id).where(
            ~sa.exists().where(_chats.trace_id == scores.c.trace_id)
        )
        return list(connection.scalars(orphans.where(scores.c.ts < (chosen.before or ""))))
    chat = _CHAT_COLUMNS[table]
    query = sa.select(table.c.id, table.c.ts, table.c.session_id)
    if chosen.whose:
        theirs = connection.execute(
            query.where(
                _is_theirs(table, *chosen.whose), ~sa.exists().where(_chats.span_id == chat)
            )
        )
        return [
            row.id
            for row in (
                *theirs,
                *in_batches(connection, query.where(among(table.c.trace_id)), chosen.traces),
            )
        ]
    rows = [
        *connection.execute(query.where(~sa.exists().where(_chats.span_id == chat))),
        *in_batches(connection, query.where(among(chat)), shared),
    ]
    return [row.id for row in rows if chosen.is_old(row.ts, row.session_id)]


def _delete(connection: sa.Connection, column: sa.Column[Any], values: Iterable[Any]) -> None:
    connection.execute(column.table.delete().where(among(column)), {"values": list(values)})


def _delete_rows(connection: sa.Connection, ids: list[int], table: sa.Table) -> None:
    _delete(connection, table.c.id, ids)


def _emptied_revisions(connection: sa.Connection) -> list[str]:
    """Return the traces that have a revision, but no chat or tool call any more."""
    return list(connection.scalars(sa.select(_revisions.trace_id).where(*_IS_EMPTIED).distinct()))


def _delete_revisions(connection: sa.Connection, trace_ids: list[str]) -> None:
    statement = schema.trace_revisions.delete().where(among(_revisions.trace_id), *_IS_EMPTIED)
    connection.execute(statement, {"values": trace_ids})


def _delete_runs(connection: sa.Connection, ids: list[int]) -> None:
    _delete(connection, _results.run_id, ids)
    _delete(connection, eval_runs.c.id, ids)


def _delete_chats(
    connection: sa.Connection, chats: list[tuple[int, str | None, str | None]]
) -> None:
    ids, traces, span_ids = zip(*chats, strict=True)
    for column in _CHAT_COLUMNS.values():
        _delete(connection, column, span_ids)
    delete_chats(connection, ids)
    left = {
        row[0]
        for row in in_batches(
            connection, sa.select(_chats.trace_id).where(among(_chats.trace_id)), traces
        )
    }
    _delete(connection, schema.joined_traces.c.into_trace_id, set(traces) - left)
    _delete(connection, schema.eval_comments.c.trace_id, set(traces) - left)
    _delete(connection, scores.c.trace_id, set(traces) - left)


class _InUse:
    """The content of all calls. Those that are written meanwhile may take up old content again."""

    def __init__(self) -> None:
        self.ids: dict[sa.Table, set[str | None]] = {
            histories: set(),
            messages: set(),
            bodies: set(),
        }
        self._last_call = 0

    def catch_up(self, connection: sa.Connection, until: int = 1 << 62) -> None:
        columns = _calls[
            "history_id", "system_id", "tools_id", "request_frame_id", "response_body_id"
        ]
        query = sa.select(_calls.id, *columns).where(
            _calls.id > self._last_call, _calls.id <= until
        )
        calls = connection.execute(query).all()
        links = contents.read_links(connection, (call.history_id for call in calls))
        self.ids[histories].update(links)
        self.ids[messages].update(
            (link.message_id for link in links.values()), *(call[2:4] for call in calls)
        )
        self.ids[bodies].update(*(call[4:] for call in calls))
        self._last_call = max([self._last_call, *(call.id for call in calls)])

    def unused(self, connection: sa.Connection, table: sa.Table, until: int) -> list[str]:
        self.catch_up(connection, until)
        # A writer takes a link that it finds as proof of those before it, so the last ones go first.
        query = (
            sa.select(table.c.id).order_by(table.c.length.desc())
            if table is histories
            else sa.select(table.c.id)
        )
        return [found for found in connection.scalars(query) if found not in self.ids[table]]

    def free(self, connection: sa.Connection, ids: list[str], table: sa.Table) -> None:
        self.catch_up(connection)
        _delete(connection, table.c.id, set(ids) - self.ids[table])


def _free_content(database: Database) -> None:
    # On a server, ids are committed out of order. Only a writer that is alone knows how far they are all there.
    in_use, settled = (
        _InUse(),
        database.write(lambda connection: connection.scalar(sa.func.max(_calls.id))) or 0,
    )
    for table in in_use.ids:
        unused = database.read(functools.partial(in_use.unused, table=table, until=settled))
        _in_steps(database, unused, functools.partial(in_use.free, table=table))
