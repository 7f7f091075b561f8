"""Finding chats. The results are row ids, which `loading` turns into records."""

from collections.abc import Iterable, Mapping

import sqlalchemy as sa

from otel_agent.store.db.rows import as_int, epoch_ms, timestamp
from otel_agent.store.db.schema import llm_chats
from otel_agent.store.db.statements import among, in_batches
from otel_agent.store.read.filters import starts_with, status_now
from otel_agent.store.read.periods import Period
from otel_agent.store.read.ra_h import in_sessions
from otel_agent.store.read.records import ChatRecord
from otel_agent.store.read.sessions import MAX_MATCHES

_chats = llm_chats.c
_IS_A_REQUEST = _chats.parent_chat_id.is_(None)
_NEARBY_ROWS = 10_000
_DAY_MS = 86_400_000


def first_chat(connection: sa.Connection, trace_id: str) -> int | None:
    """Return the first request of a trace, or else its first sub-agent."""
    query = sa.select(_chats.id).where(_chats.trace_id == trace_id)
    query = query.order_by(_chats.parent_chat_id.is_not(None), _chats.ts, _chats.id)
    return connection.scalars(query.limit(1)).first()


def first_chats(connection: sa.Connection, prefix: str) -> list[int]:
    """Return the first chat in each of a few traces whose id starts so."""
    query = sa.select(_chats.trace_id).where(starts_with(_chats.trace_id, prefix)).distinct()
    trace_ids = connection.scalars(query.limit(MAX_MATCHES)).all()
    return [first_chat(connection, trace_id) or 0 for trace_id in trace_ids]


def count_requests(connection: sa.Connection, trace_id: str) -> int:
    query = sa.select(sa.func.count()).where(_chats.trace_id == trace_id, _IS_A_REQUEST)
    return connection.scalar(query) or 0


def request_at(connection: sa.Connection, trace_id: str, ts: str) -> int | None:
    """Return the request of a trace that was the last to begin by a time."""
    query = sa.select(_chats.id).where(_chats.trace_id == trace_id, _IS_A_REQUEST, _chats.ts <= ts)
    return connection.scalars(query.order_by(_chats.ts.desc(), _chats.id.desc()).limit(1)).first()


def lowest_chat_id(connection: sa.Connection) -> int:
    return connection.scalar(sa.select(sa.func.min(_chats.id))) or 0


def similar_chats(connection: sa.Connection, chat: ChatRecord, limit: int) -> list[int]:
    """Return other chats of the same agent: those with the same message, and then the nearest."""
    own_id = chat.id or 0
    query = sa.select(_chats.id).where(
        _chats.id != own_id,
        _chats.id.between(own_id - _NEARBY_ROWS, own_id + _NEARBY_ROWS),
        _chats.helper_name.is_not_distinct_from(chat.helper_name),
    )
    same_message_first = sa.case((_chats.user_message == (chat.user_message or ""), 0), else_=1)
    query = query.order_by(same_message_first, sa.func.abs(_chats.id - own_id))
    return list(connection.scalars(query.limit(limit)))


def chats_of_traces(
    connection: sa.Connection, trace_ids: Iterable[str | None], period: Period
) -> list[int]:
    """Return the chats of these traces that are in the period."""
    query = sa.select(_chats.id).where(among(_chats.trace_id), *period.chats(connection))
    return [row.id for row in in_batches(connection, query, trace_ids)]


def with_their_traces(connection: sa.Connection, chat_ids: list[int]) -> list[int]:
    """Return these chats, and the others of their traces."""
    traces = sa.select(_chats.trace_id).where(_chats.id.in_(chat_ids))
    others = connection.scalars(sa.select(_chats.id).where(_chats.trace_id.in_(traces)))
    return list({*chat_ids, *others})


def chats_before(connection: sa.Connection, session_id: str, ts: str, limit: int) -> list[int]:
    """Return the last few chats of a session that started before a time."""
    query = sa.select(_chats.id).where(in_sessions(llm_chats, [session_id]), _chats.ts < ts)
    return list(connection.scalars(query.order_by(_chats.ts.desc()).limit(limit)))


def matching_requests(connection: sa.Connection, period: Period) -> dict[int, str | None]:
    """Return each request that has a chat in the period, with its trace, the oldest first."""
    chats = sa.select(_chats.id, _chats.trace_id, _chats.parent_chat_id)
    in_period = chats.where(*period.chats(connection)).order_by(_chats.ts, _chats.id)
    matches = connection.execute(in_period).all()

    known = {row.id: row for row in matches}
    newly_known = list(matches)
    while newly_known:
        missing = {row.parent_chat_id for row in newly_known} - known.keys()
        newly_known = list(in_batches(connection, chats.where(among(_chats.id)), missing))
        known |= {row.id: row for row in newly_known}

    parents = {row.id: row.parent_chat_id for row in known.values()}
    roots = (root_of(row.id, parents) for row in matches)
    return {root: known[root].trace_id for root in roots}


def root_of(chat_id: int, parents: Mapping[int, int | None]) -> int:
    """Return the request that a chat works for. `parents` has the parent of each known chat."""
    seen = {chat_id}  # parents may form a loop
    parent = parents[chat_id]
    while parent is not None and parent in parents and parent not in seen:
        chat_id = parent
        seen.add(chat_id)
        parent = parents[chat_id]
    return chat_id


def lasting_into(connection: sa.Connection, period: Period) -> list[int]:
    """Return the chats that began in the day before a period, and had not ended at its start."""
    if not period.since:
        return []
    start_ms = epoch_ms(period.since)
    since = timestamp(max(0, start_ms - _DAY_MS) * 10**6)
    day_before = Period(since, period.since, where=period.where)
    query = sa.select(_chats.id, _chats.ts, _chats.latency_ms, status_now(connection))
    lasting = []
    for row_id, ts, latency_ms, status in connection.execute(
        query.where(*day_before.chats(connection))
    ):
        if status == "running" or epoch_ms(ts) + (as_int(latency_ms) or 0) >= start_ms:
            lasting.append(row_id)
    return lasting


def with_an_answer(connection: sa.Connection, trace_ids: Iterable[str | None]) -> set[str]:
    """Return those of these traces in which a request has ended with an answer."""
    query = sa.select(_chats.trace_id).where(
        among(_chats.trace_id),
        _chats.assistant_message != "",
        _chats.parent_chat_id.is_(None),
        _chats.process.is_(None),
    )
    return {row.trace_id for row in in_batches(connection, query, trace_ids)}


def statuses(connection: sa.Connection, trace_id: str) -> dict[int, str]:
    """Return the status of each chat of a trace, in order of start."""
    query = sa.select(_chats.id, status_now(connection)).where(_chats.trace_id == trace_id)
    rows = connection.execute(query.order_by(_chats.ts, _chats.ts_extra_us, _chats.id))
    return {row[0]: row[1] for row in rows}
