"""Finding sessions, and a few facts about each."""

from typing import NamedTuple

import sqlalchemy as sa

from otel_agent.base.pseudonyms import spellings
from otel_agent.store.db.schema import llm_calls, llm_chats
from otel_agent.store.read import totals
from otel_agent.store.read.filters import starts_with
from otel_agent.store.read.periods import ALWAYS, Period
from otel_agent.store.read.ra_h import NO_SESSION, in_sessions, session_of

_chats = llm_chats.c
_calls = llm_calls.c
_SESSION = session_of(llm_chats)
MAX_MATCHES = 6  # for the start of an id; enough to say that it is ambiguous


class Size(NamedTuple):
    chats: int
    spans: int


class LastRun(NamedTuple):
    run_id: str | None
    chat_span_ids: set[str]


def latest(connection: sa.Connection) -> str | None:
    """Return the session of the chat that started last. That of a rerun holds only its bill."""
    query = sa.select(_SESSION).where(_chats.trial.is_distinct_from("rerun"))
    return connection.scalar(query.order_by(_chats.ts.desc(), _chats.id.desc()).limit(1))


def matching(connection: sa.Connection, given: str) -> list[str]:
    """Return the sessions that a user may mean.

    That is the one of this name, or else a few whose name starts so, or else a few with a trace
    whose id does.
    """
    name = exactly(connection, given)
    if name is not None:
        return [name]
    for column in (_chats.session_id, _chats.trace_id):
        query = sa.select(_SESSION).where(starts_with(column, given)).distinct()
        found = list(connection.scalars(query.limit(MAX_MATCHES)))
        if found:
            return found
    if NO_SESSION.startswith(given) and _exists(connection, NO_SESSION):
        return [NO_SESSION]
    return []


def exactly(connection: sa.Connection, given: str) -> str | None:
    """Return the id under which the session of this name is stored, if there is one."""
    return next((name for name in spellings(given) if _exists(connection, name)), None)


def _exists(connection: sa.Connection, name: str) -> bool:
    return bool(connection.scalar(sa.select(sa.exists().where(in_sessions(llm_chats, [name])))))


def with_call(connection: sa.Connection, prefix: str) -> list[str]:
    """Return a few sessions that have a call whose span id starts so."""
    query = sa.select(_calls.session_id).where(starts_with(_calls.span_id, prefix)).distinct()
    return list(connection.scalars(query.limit(MAX_MATCHES)))


def names(
    connection: sa.Connection, limit: int | None = None, period: Period = ALWAYS
) -> list[str]:
    """Return the sessions with a chat in the period, by their last such chat, the latest first."""
    query = sa.select(sa.func.min(_SESSION)).where(*period.chats(connection))
    query = query.group_by(_chats.session_id).order_by(sa.func.max(_chats.ts).desc())
    return list(dict.fromkeys(connection.scalars(query.limit(limit))))


def bill(connection: sa.Connection, session_id: str) -> totals.Totals:
    """Add up a session's chats."""
    return totals.of_chats(connection, [in_sessions(llm_chats, [session_id])])


def size(connection: sa.Connection, session_id: str, max_chats: int) -> Size:
    """Count a session's chats and spans. Counting stops at `max_chats`."""
    calls = sa.func.coalesce(_chats.llm_calls_count, 0)
    tools = sa.func.coalesce(_chats.tool_calls_count, 0)
    each_chat = sa.select((1 + calls + tools).label("spans"))
    counted = each_chat.where(in_sessions(llm_chats, [session_id])).limit(max_chats).subquery()
    query = sa.select(sa.func.count(), sa.func.sum(counted.c.spans))
    chats, spans = connection.execute(query).one()
    return Size(chats, spans or 0)


def last_run(connection: sa.Connection, session_id: str, span_ids: set[str | None]) -> LastRun:
    """Return the latest `otel-agent run` that made one of these chats, with all its chats."""
    query = sa.select(_chats.span_id, _chats.run_id).where(in_sessions(llm_chats, [session_id]))
    chats = connection.execute(query.order_by(_chats.ts)).all()
    run_id = next((chat.run_id for chat in reversed(chats) if chat.span_id in span_ids), None)
    return LastRun(run_id, {chat.span_id for chat in chats if chat.run_id == run_id})


def of_run(connection: sa.Connection, run_id: str) -> list[str]:
    """Return the sessions that one `otel-agent run` recorded into."""
    return list(connection.scalars(sa.select(_SESSION).where(_chats.run_id == run_id).distinct()))


def has_calls(connection: sa.Connection, session_id: str | None) -> bool:
    """Whether any model call of a session is stored."""
    return bool(connection.scalar(sa.select(sa.exists().where(_calls.session_id == session_id))))
