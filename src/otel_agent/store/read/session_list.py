"""The list of sessions. A session is in it if one of its chats matches, and its figures are those of all its chats."""

import itertools
from typing import Any, Literal

import sqlalchemy as sa
from msgspec import Struct

from otel_agent.store.db.schema import llm_chats
from otel_agent.store.db.statements import batches, is_postgres
from otel_agent.store.read.filters import in_session, in_sessions, status_now
from otel_agent.store.read.listing import Listing
from otel_agent.store.read.records import NO_SESSION
from otel_agent.store.read.sessions import UNPRICED

Sort = Literal["time", "cost", "duration", "chats"]

_chats = llm_chats.c
_NAME = sa.func.coalesce(_chats.session_id, NO_SESSION)
_WORST_FIRST = ("running", "interrupted", "limited", "error", "ok", "unknown")


class SessionSummary(Struct):
    session_id: str
    ts: str
    chats: int
    cost_usd: float | None
    unpriced_calls: int
    status: str
    requests: int
    duration_ms: int | None  # from its first start to its last end
    user_message: str | None  # the start of its first request
    user: str | None  # the first that it names
    users: int
    findings: dict[str, int] | None = (
        None  # how many requests have each kind; None until they are checked
    )


def page(
    connection: sa.Connection, among: Listing, sort: Sort, part: slice
) -> list[SessionSummary]:
    """By time, the one whose last chat started latest comes first."""
    latest = sa.func.max(_chats.ts)
    keys = {
        "time": latest,
        "chats": sa.func.count(),
        "duration": sa.func.coalesce(_duration_ms(connection), -1),
    }
    key = keys.get(sort, sa.func.coalesce(sa.func.sum(_chats.estimated_cost_usd), -1))
    query = (
        sa.select(_chats.session_id)
        .group_by(_chats.session_id)
        .order_by(key.desc(), latest.desc(), _chats.session_id)
    )
    if (possible := among.possible_sessions()) is not None:
        query = query.where(_NAME.in_(possible))
    with connection.scalars(query) as found:
        matching = filter(among.has_match_in, (name or NO_SESSION for name in found))
        names = list(dict.fromkeys(itertools.islice(matching, part.start, part.stop)))
    summaries = {
        one.session_id: one for some in batches(names) for one in _summaries(connection, some)
    }
    return [summaries[name] for name in names]


def _summaries(connection: sa.Connection, names: list[str]) -> list[SessionSummary]:
    rank = sa.case(
        {name: place for place, name in enumerate(_WORST_FIRST)},
        value=status_now(connection),
        else_=5,
    )
    query = sa.select(
        *(
            _NAME.label("name"),
            sa.func.min(_chats.ts),
            sa.func.count(),
            sa.func.sum(_chats.estimated_cost_usd),
        ),
        *(
            sa.func.sum(UNPRICED),
            sa.func.min(rank),
            sa.func.count(_chats.parent_chat_id),
            _duration_ms(connection),
        ),
        sa.func.count(_chats.user_id.distinct()),
    )
    found = []
    for name, ts, chats, cost, unpriced, worst, nested, ms, users in connection.execute(
        query.where(in_sessions(llm_chats, names)).group_by("name")
    ).all():
        usd = round(cost, 12) if cost else None if unpriced and cost is None else 0.0
        asked = _first(connection, name, sa.func.substr(_chats.user_message, 1, 240))
        own = (
            chats - nested,
            ms and round(ms),
            asked,
            _first(connection, name, _chats.user_id) if users else None,
        )
        found.append(
            SessionSummary(
                name, str(ts), chats, usd, int(unpriced), _WORST_FIRST[worst], *own, users
            )
        )
    return found


def _first(connection: sa.Connection, session_id: str, value: Any) -> str | None:
    query = sa.select(value).where(in_session(llm_chats, session_id), value != "")
    found = connection.scalar(query.order_by(_chats.ts, _chats.ts_extra_us, _chats.id).limit(1))
    return found if type(found) is str else None


def _duration_ms(connection: sa.Connection) -> Any:
    """A chat that has not ended counts with its start. It is unknown if no chat has ended."""
    start: Any = sa.func.round((sa.func.julianday(_chats.ts) - 2440587.5) * 86_400_000)
    if is_postgres(connection):
        is_a_time = _chats.ts.regexp_match(r"^\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d")
        start = sa.case(
            (is_a_time, sa.extract("epoch", sa.cast(_chats.ts, sa.DateTime(timezone=True))) * 1000)
        )
    span = sa.func.max(start + sa.func.coalesce(_chats.latency_ms, 0)) - sa.func.min(start)
    return sa.case((sa.func.count(_chats.latency_ms) > 0, span))
