"""Deleting old chats, and the content that nothing uses any more.

It works in short transactions, so that running programs can write in between. If it is stopped, what is left is whole.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import sqlalchemy as sa
from msgspec import Struct

from otel_agent.store import contents, sessions
from otel_agent.store.database import Database
from otel_agent.store.records import NO_SESSION
from otel_agent.store.schema import bodies, eval_comments, histories, llm_calls, llm_chats, messages, spans, tool_calls
from otel_agent.store.statements import among, batches, in_batches

_chats, _calls = llm_chats.c, llm_calls.c
_CHAT_COLUMNS = {llm_calls: _calls.chat_span_id, tool_calls: tool_calls.c.parent_span_id, spans: spans.c.chat_span_id}
_AT_ONCE = 500
_PAGES_AT_ONCE = 2000

Progress = Callable[[int, int], None]


class Plan(Struct):
    chats: list[tuple[int, str | None, str | None]]  # row id, trace id, span id; sub-agents before their parents
    sessions: int  # that lose a chat
    loose_rows: dict[str, list[int]]  # by table: those that belong to no chat by its span id


def plan(connection: sa.Connection, before: str | None, keep: int | None) -> Plan:
    """Whole requests go: those that began `before`, outside the `keep` latest sessions. One that runs stays."""
    kept = set(sessions.names(connection, keep)) if keep else set()
    columns = (_chats.id, _chats.trace_id, _chats.span_id, _chats.parent_chat_id, _chats.ts, _chats.session_id)
    chats = {
        row.id: row for row in connection.execute(sa.select(*columns, sessions.status_now(connection).label("now")))
    }

    def is_old(row: Any) -> bool:
        return (before is None or str(row.ts) < before) and (row.session_id or NO_SESSION) not in kept

    def ancestors(row: Any) -> list[int]:
        line = [row.id]
        while (parent := chats[line[-1]].parent_chat_id) in chats and parent not in line:
            line.append(parent)
        return line

    lines = {row_id: ancestors(row) for row_id, row in chats.items()}
    staying = {lines[row.id][-1] for row in chats.values() if row.now == "running" or not is_old(row)}
    going = sorted((row for row in chats.values() if lines[row.id][-1] not in staying), key=lambda r: -len(lines[r.id]))
    left = [row for row in chats.values() if lines[row.id][-1] in staying]
    # RA-H may give several chats the same ids. Their tool calls go by their own time, as do rows without a chat.
    shared = {row.span_id for row in left} & {row.span_id for row in going}
    owned = sa.select(_chats.span_id).where(_chats.span_id.is_not(None))
    loose_rows = {}
    for table, chat in _CHAT_COLUMNS.items():
        query = sa.select(table.c.id, table.c.ts, table.c.session_id, table.c.trace_id)
        rows = [
            *connection.execute(query.where(sa.or_(chat.is_(None), chat.not_in(owned)))),
            *in_batches(connection, query.where(among(chat)), shared),
        ]
        loose_rows[table.name] = [row.id for row in rows if is_old(row)]
    doomed = [(row.id, row.trace_id, None if row.span_id in shared else row.span_id) for row in going]
    return Plan(doomed, len({row.session_id for row in going}), loose_rows)


def carry_out(database: Database, chosen: Plan, progress: Progress) -> None:
    database.read(lambda connection: connection.exec_driver_sql("PRAGMA secure_delete = ON").close())
    for start in range(0, len(chosen.chats), _AT_ONCE):
        progress(start, len(chosen.chats))
        database.write(functools.partial(_delete_chats, chats=chosen.chats[start : start + _AT_ONCE]))
    for table in _CHAT_COLUMNS:
        for ids in batches(chosen.loose_rows[table.name]):
            database.write(functools.partial(_delete, column=table.c.id, values=ids))
    _free_content(database)
    database.shrink(_PAGES_AT_ONCE)


def _delete(connection: sa.Connection, column: sa.Column[Any], values: Iterable[Any]) -> None:
    connection.execute(column.table.delete().where(among(column)), {"values": list(values)})


def _delete_chats(connection: sa.Connection, chats: list[tuple[int, str | None, str | None]]) -> None:
    ids, traces, span_ids = zip(*chats, strict=True)
    for column in _CHAT_COLUMNS.values():
        _delete(connection, column, span_ids)
    _delete(connection, _chats.id, ids)
    left = {row[0] for row in in_batches(connection, sa.select(_chats.trace_id).where(among(_chats.trace_id)), traces)}
    _delete(connection, eval_comments.c.trace_id, set(traces) - left)


class _InUse:
    """The content of all calls. Those that are written meanwhile may take up old content again."""

    def __init__(self) -> None:
        self.ids: dict[sa.Table, set[str | None]] = {histories: set(), messages: set(), bodies: set()}
        self._last_call = 0

    def catch_up(self, connection: sa.Connection) -> None:
        columns = (
            _calls.history_id,
            _calls.system_id,
            _calls.tools_id,
            _calls.request_frame_id,
            _calls.response_body_id,
        )
        calls = connection.execute(sa.select(_calls.id, *columns).where(_calls.id > self._last_call)).all()
        links = contents.read_links(connection, (call.history_id for call in calls))
        self.ids[histories].update(links)
        self.ids[messages].update((link.message_id for link in links.values()), *(call[2:4] for call in calls))
        self.ids[bodies].update(*(call[4:] for call in calls))
        self._last_call = max([self._last_call, *(call.id for call in calls)])

    def unused(self, connection: sa.Connection, table: sa.Table) -> list[str]:
        self.catch_up(connection)
        # A writer takes a link that it finds as proof of those before it, so the last ones go first.
        query = sa.select(table.c.id).order_by(table.c.length.desc()) if table is histories else sa.select(table.c.id)
        return [found for found in connection.scalars(query) if found not in self.ids[table]]

    def free(self, connection: sa.Connection, table: sa.Table, ids: list[str]) -> None:
        self.catch_up(connection)
        _delete(connection, table.c.id, set(ids) - self.ids[table])


def _free_content(database: Database) -> None:
    in_use = _InUse()
    for table in in_use.ids:
        for ids in batches(database.read(functools.partial(in_use.unused, table=table))):
            database.write(functools.partial(in_use.free, table=table, ids=ids))
