"""The list of sessions.

A session is in it if one of its chats matches, and its figures are those of all its chats.
"""

import itertools
from typing import Any, Literal

import sqlalchemy as sa
from msgspec import Struct

from otel_agent.store.db.schema import llm_calls, llm_chats, spans, tool_calls
from otel_agent.store.db.statements import batches, is_postgres
from otel_agent.store.read import totals
from otel_agent.store.read.filters import status_now
from otel_agent.store.read.listing import Listing
from otel_agent.store.read.ra_h import in_sessions, session_of

Sort = Literal["time", "cost", "duration", "chats"]

_chats = llm_chats.c
_SESSION = session_of(llm_chats)
_WORST_FIRST = ("running", "interrupted", "limited", "error", "ok", "unknown")
_PREVIEW_CHARACTERS = 240
_JULIAN_DAY_OF_1970 = 2440587.5
_DAY_MS = 86_400_000


class SessionSummary(Struct):
    session_id: str
    ts: str
    chats: int
    cost_usd: float | None
    unpriced_calls: int
    status: str  # the worst of its chats'
    requests: int
    duration_ms: int | None  # from its first start to its last end
    user_message: str | None  # the start of its first one
    user: str | None  # the first that it names
    users: int
    # How many requests have each kind of finding. It is None until they are checked.
    findings: dict[str, int] | None = None


def page(
    connection: sa.Connection, listing: Listing, sort: Sort, part: slice
) -> list[SessionSummary]:
    """Return a part of the list. By time, the one whose last chat started latest comes first."""
    query = sa.select(sa.func.min(_SESSION)).group_by(_chats.session_id)
    latest_start = sa.func.max(_chats.ts)
    query = query.order_by(
        _sort_key(connection, sort).desc(), latest_start.desc(), _chats.session_id
    )
    possible = listing.possible_sessions()
    if possible is not None:
        query = query.where(_SESSION.in_(possible))

    with connection.scalars(query) as in_order:
        matching = filter(listing.has_match_in, in_order)
        names = list(dict.fromkeys(itertools.islice(matching, part.start, part.stop)))
    summaries: dict[str, SessionSummary] = {}
    for batch in batches(names):
        summaries |= _summaries(connection, batch)
    return [summaries[name] for name in names]


def summary(connection: sa.Connection, name: str) -> SessionSummary:
    """Return the row that the list has for a session, which must have a chat."""
    return _summaries(connection, [name])[name]


def failed_sub_agents(connection: sa.Connection, name: str, limit: int) -> list[int]:
    """Return the row ids of a session's first sub-agents that failed or were stopped."""
    query = sa.select(_chats.id).where(
        in_sessions(llm_chats, [name]),
        _chats.parent_chat_id.is_not(None),
        status_now(connection).in_(["error", "limited", "interrupted"]),
    )
    return list(connection.scalars(query.order_by(_chats.ts, _chats.id).limit(limit)))


def _sort_key(connection: sa.Connection, sort: Sort) -> Any:
    """Return what sessions are sorted by. Those for which it is unknown come last."""
    if sort == "time":
        return sa.func.max(_chats.ts)
    if sort == "chats":
        return sa.func.count()
    if sort == "duration":
        return sa.func.coalesce(_duration_ms(connection), -1)
    return sa.func.coalesce(sa.func.sum(_chats.estimated_cost_usd), -1)


def _summaries(connection: sa.Connection, names: list[str]) -> dict[str, SessionSummary]:
    chosen = in_sessions(llm_chats, names)
    bills = totals.read(connection, totals.query([_SESSION], [chosen]))
    ranks = {status: rank for rank, status in enumerate(_WORST_FIRST)}
    rank = sa.case(ranks, value=status_now(connection), else_=ranks["unknown"])
    query = sa.select(
        _SESSION.label("name"),
        sa.func.min(_chats.ts).label("ts"),
        sa.func.min(rank).label("worst"),
        sa.func.count(_chats.parent_chat_id).label("sub_agents"),
        _duration_ms(connection).label("duration_ms"),
        sa.func.count(_chats.user_id.distinct()).label("users"),
    )
    preview = sa.func.substr(_chats.user_message, 1, _PREVIEW_CHARACTERS)

    summaries = {}
    for row in connection.execute(query.where(chosen).group_by("name")).all():
        bill = bills[(row.name,)]
        summary = summaries[row.name] = SessionSummary(
            session_id=row.name,
            ts=str(row.ts),
            chats=bill.chats,
            cost_usd=bill.cost_usd,
            unpriced_calls=bill.unpriced_calls,
            status=_WORST_FIRST[row.worst],
            requests=bill.chats - row.sub_agents,
            duration_ms=None,
            user_message=_first_text(connection, row.name, preview),
            user=None,
            users=row.users,
        )
        if row.duration_ms is not None:
            summary.duration_ms = round(row.duration_ms)
        if row.users:
            summary.user = _first_text(connection, row.name, _chats.user_id)
    return summaries


def _first_text(connection: sa.Connection, session_id: str, value: Any) -> str | None:
    """Return a value of the first chat in the session that has it."""
    query = sa.select(value).where(in_sessions(llm_chats, [session_id]), value != "")
    found = connection.scalar(query.order_by(_chats.ts, _chats.ts_extra_us, _chats.id).limit(1))
    return found if type(found) is str else None


def _duration_ms(connection: sa.Connection) -> Any:
    """Return the time from a session's first start to its last end, if any end is known."""
    start_ms = _start_ms(connection, llm_chats)
    own_end_ms = start_ms + _chats.latency_ms + sa.func.coalesce(_chats.waited_ms, 0)
    # A chat that was killed has lasted until the last thing that it did.
    ends_ms = [
        own_end_ms,
        _last_end_ms(connection, llm_calls, llm_calls.c.chat_span_id),
        _last_end_ms(connection, tool_calls, tool_calls.c.parent_span_id),
        _last_end_ms(connection, spans, spans.c.chat_span_id),
    ]
    greatest = sa.func.greatest if is_postgres(connection) else sa.func.max
    latest_ms = greatest(*(sa.func.coalesce(end_ms, start_ms) for end_ms in ends_ms))
    is_unfinished = sa.or_(_chats.process.is_not(None), _chats.status == "interrupted")
    end_ms = sa.case((is_unfinished, latest_ms), else_=own_end_ms)
    last_end_ms = sa.func.max(sa.func.coalesce(end_ms, start_ms))
    is_known = sa.func.count(end_ms) > 0
    return sa.case((is_known, last_end_ms - sa.func.min(start_ms)))


def _last_end_ms(connection: sa.Connection, steps: sa.Table, chat_span_id: Any) -> Any:
    """Select when the last of a chat's steps in one table ended."""
    end_ms = _start_ms(connection, steps) + sa.func.coalesce(steps.c.latency_ms, 0)
    of_the_chat = [steps.c.trace_id == _chats.trace_id, chat_span_id == _chats.span_id]
    return sa.select(sa.func.max(end_ms)).where(*of_the_chat).scalar_subquery()


def _start_ms(connection: sa.Connection, table: sa.Table) -> Any:
    """Return the start of a row in milliseconds since 1970."""
    if is_postgres(connection):
        is_a_time = table.c.ts.regexp_match(r"^\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d")
        seconds = sa.extract("epoch", sa.cast(table.c.ts, sa.DateTime(timezone=True)))
        return sa.case((is_a_time, seconds * 1000))
    return sa.func.round((sa.func.julianday(table.c.ts) - _JULIAN_DAY_OF_1970) * _DAY_MS)
