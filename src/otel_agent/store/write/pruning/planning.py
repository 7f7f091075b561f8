"""Choosing what `prune` and `forget` delete. Nothing here changes the store."""

from typing import Any, Literal, NamedTuple

import sqlalchemy as sa
from msgspec import Struct

from otel_agent.base.pseudonyms import spellings
from otel_agent.store.db.schema import eval_results, eval_runs, llm_calls, llm_chats
from otel_agent.store.db.statements import among, in_batches
from otel_agent.store.read import sessions
from otel_agent.store.read.filters import status_now
from otel_agent.store.read.ra_h import NO_SESSION, in_sessions

_chats = llm_chats.c
_calls = llm_calls.c
_results = eval_results.c


class ChatIds(NamedTuple):
    row_id: int
    trace_id: str | None
    span_id: str | None


class Subject(NamedTuple):
    """The user or the session that is to be forgotten."""

    column: Literal["user_id", "session_id"]
    value: str

    @property
    def is_user(self) -> bool:
        return self.column == "user_id"

    def owns(self, table: sa.Table) -> sa.ColumnElement[bool]:
        """Return the condition that a row of this table is the subject's."""
        names = spellings(self.value)
        if self.is_user:
            return table.c.user_id.in_(names)
        return in_sessions(table, names)


class Plan(Struct):
    """What is to be deleted."""

    # What was asked for: `prune` sets the first two, and `forget` the third.
    before: str | None = None
    kept_sessions: set[str] = set()
    subject: Subject | None = None

    chats: list[ChatIds] = []  # sub-agents come before their parents
    sessions: int = 0  # how many lose a chat
    running: int = 0  # how many of the chats still run
    emptied_traces: set[str | None] = set()  # those that lose all their chats
    runs: list[int] = []  # the scenario runs that are deleted whole
    results: int = 0  # how many results are deleted from other scenario runs

    def is_old(self, ts: object, session_id: str | None) -> bool:
        """Whether a row with this time and this session is old enough to prune."""
        if self.before is not None and str(ts) >= self.before:
            return False
        return (session_id or NO_SESSION) not in self.kept_sessions


def plan(connection: sa.Connection, before: str | None, keep: int | None) -> Plan:
    """Plan to delete the requests that began `before`, outside the `keep` latest sessions.

    A request is deleted whole or not at all. It stays if any of its chats is too new, or runs.
    """
    planned = Plan(before=before)
    if keep:
        planned.kept_sessions = set(sessions.names(connection, keep))
    lineages = _lineages(connection)
    old_chats = _old_chats(connection, planned)
    chats = _in_whole_requests(connection, old_chats, lineages)
    chats.sort(key=lambda chat: len(lineages.get(chat.id, ())), reverse=True)  # deepest first

    planned.chats = [ChatIds(chat.id, chat.trace_id, chat.span_id) for chat in chats]
    planned.sessions = len({chat.session_id for chat in chats})
    planned.emptied_traces = _emptied_traces(connection, planned.chats)
    planned.runs = _old_runs(connection, planned)
    return planned


def _lineages(connection: sa.Connection) -> dict[int, list[int]]:
    """Return, for each chat that has a parent or a sub-agent, the row ids from it up to the top."""
    query = sa.select(_chats.id, _chats.parent_chat_id).where(_chats.parent_chat_id.is_not(None))
    parents = {row.id: row.parent_chat_id for row in connection.execute(query)}
    lineages = {}
    for chat_id in {*parents, *parents.values()}:
        lineage = [chat_id]
        parent = parents.get(chat_id)
        while parent is not None and parent not in lineage:  # parents may form a circle
            lineage.append(parent)
            parent = parents.get(parent)
        lineages[chat_id] = lineage
    return lineages


def _old_chats(connection: sa.Connection, planned: Plan) -> dict[int, Any]:
    """Return the rows of the chats that have ended and are old enough, by row id."""
    query = sa.select(_chats.id, _chats.trace_id, _chats.span_id, _chats.session_id, _chats.ts)
    query = query.where(status_now(connection) != "running")
    if planned.before:
        query = query.where(_chats.ts < planned.before)
    rows = connection.execute(query).all()
    return {row.id: row for row in rows if planned.is_old(row.ts, row.session_id)}


def _in_whole_requests(
    connection: sa.Connection, old_chats: dict[int, Any], lineages: dict[int, list[int]]
) -> list[Any]:
    """Return the old chats whose request has no chat that must stay."""
    top_of = {chat_id: lineage[-1] for chat_id, lineage in lineages.items()}
    # A chat may name a parent that has been deleted since.
    stored = in_batches(connection, sa.select(_chats.id).where(among(_chats.id)), lineages)
    kept_tops = {top_of[row.id] for row in stored if row.id not in old_chats}
    return [chat for chat_id, chat in old_chats.items() if top_of.get(chat_id) not in kept_tops]


def _old_runs(connection: sa.Connection, planned: Plan) -> list[int]:
    """Return the scenario runs to delete. A run stays whole until its last chat is deleted."""
    chat_exists = sa.exists().where(_chats.trace_id == _results.trace_id)
    query = sa.select(_results.run_id, eval_runs.c.ts, _results.trace_id, chat_exists).where(
        eval_runs.c.id == _results.run_id
    )
    deleted = set()
    kept = set()
    for run_id, ts, trace_id, has_chat in connection.execute(query):
        if trace_id in planned.emptied_traces:
            deleted.add(run_id)
        elif has_chat:
            kept.add(run_id)
        elif planned.before and ts < planned.before:
            deleted.add(run_id)
    return sorted(deleted - kept)


def plan_to_forget(
    connection: sa.Connection, column: Literal["user_id", "session_id"], value: str
) -> Plan:
    """Plan to delete the chats of a user or a session, and their sub-agents, even if they run."""
    subject = Subject(column, value)
    chats = _chats_of(connection, subject)

    planned = Plan(subject=subject)
    planned.chats = [ChatIds(chat.id, chat.trace_id, chat.span_id) for chat in reversed(chats)]
    planned.sessions = len({chat.session_id for chat in chats})
    planned.running = len([chat for chat in chats if chat.status == "running"])
    planned.emptied_traces = _emptied_traces(connection, planned.chats)
    results = sa.select(_results.id).where(among(_results.trace_id))
    planned.results = len(list(in_batches(connection, results, planned.emptied_traces)))
    return planned


def _chats_of(connection: sa.Connection, subject: Subject) -> list[Any]:
    """Return the rows of the subject's chats, followed by their sub-agents, level by level."""
    status = status_now(connection).label("status")
    query = sa.select(_chats.id, _chats.trace_id, _chats.span_id, _chats.session_id, status)
    level = list(connection.execute(query.where(subject.owns(llm_chats))))
    if subject.is_user:
        # A block inside a chat names the user of its calls, but not of the chat.
        with_their_calls = sa.select(_calls.chat_span_id).where(subject.owns(llm_calls))
        level += connection.execute(query.where(_chats.span_id.in_(with_their_calls)))

    by_parent = query.where(among(_chats.parent_chat_span_id))
    found: dict[int, Any] = {}
    while level:
        found |= {chat.id: chat for chat in level}
        traces = {chat.trace_id for chat in level}
        children = in_batches(connection, by_parent, [chat.span_id for chat in level])
        level = [chat for chat in children if chat.id not in found and chat.trace_id in traces]
    return list(found.values())


def _emptied_traces(connection: sa.Connection, chats: list[ChatIds]) -> set[str | None]:
    """Return the traces that have no chats but these."""
    row_ids = {chat.row_id for chat in chats}
    traces = [chat.trace_id for chat in chats]
    query = sa.select(_chats.id, _chats.trace_id).where(among(_chats.trace_id))
    in_those_traces = in_batches(connection, query, traces)
    with_other_chats = {row.trace_id for row in in_those_traces if row.id not in row_ids}
    return set(traces) - with_other_chats


def chats_shared_with_others(connection: sa.Connection, planned: Plan) -> int:
    """Return how many of the chats that are deleted with a user also have another user's calls."""
    if planned.subject is None or not planned.subject.is_user:
        return 0
    calls_of_others = sa.select(_calls.chat_span_id).where(
        among(_calls.chat_span_id), ~planned.subject.owns(llm_calls)
    )
    span_ids = [chat.span_id for chat in planned.chats]
    return len(set(in_batches(connection, calls_of_others, span_ids)))


def runs_with_same_messages(connection: sa.Connection, planned: Plan) -> list[int]:
    """Return the scenario runs that stay, and sent the same message as a chat that is deleted.

    Their scenarios were probably made from that chat.
    """
    message_query = sa.select(_chats.user_message).where(among(_chats.id))
    row_ids = [chat.row_id for chat in planned.chats]
    messages = {row.user_message for row in in_batches(connection, message_query, row_ids)}
    messages.discard(None)

    results = sa.select(_results.run_id, _results.trace_id, _chats.user_message).where(
        _chats.trace_id == _results.trace_id
    )
    runs = set()
    for run_id, trace_id, message in connection.execute(results):
        if message in messages and trace_id not in planned.emptied_traces:
            runs.add(run_id)
    return sorted(runs)
