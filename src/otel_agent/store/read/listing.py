"""The list of chats: filtered, searched and sorted."""

import itertools
import re
from collections.abc import Iterator
from typing import Any, Literal

import sqlalchemy as sa
from msgspec import Struct

from otel_agent.store.db.schema import llm_chats, scores
from otel_agent.store.db.statements import among, is_postgres
from otel_agent.store.read import search
from otel_agent.store.read.filters import SCORE, Condition, Period
from otel_agent.store.scores import COUNTS, names

Sort = Literal["time", "cost", "tools", "latency", "score"]
Status = Literal["running", "ok", "error", "limited", "interrupted", "unknown"]

_chats = llm_chats.c
_SORTED: dict[Sort, Any] = {
    "time": _chats.ts,
    # The unknown come last.
    "cost": sa.func.coalesce(_chats.estimated_cost_usd, -1),
    "tools": sa.func.coalesce(_chats.tool_calls_count, -1),
    "latency": sa.func.coalesce(_chats.latency_ms, -1),
}
_TEXTS = sa.select(_chats.id, *search.SEARCHED).where(among(_chats.id))
_CHECKED_AT_ONCE = 200
_MOST_CHOICES, _LATEST = 200, 20_000


class Selection(Struct):
    q: str = ""
    source: Literal["live", "scenario"] | None = None
    scenario: str | None = None
    session: str | None = None
    helper: str | None = None
    model: str | None = None
    status: Status | None = None
    user: str | None = None
    score: str | None = None  # a name, or a condition such as thumbs=0
    sort: Sort = "time"


class Listing:
    def __init__(self, connection: sa.Connection, chosen: Selection, period: Period, index: search.Index) -> None:
        """Raises ValueError."""
        self._connection, self._query = connection, search.Query(chosen.q)
        self._key = _lowest_score(chosen.score) if chosen.sort == "score" else _SORTED[chosen.sort]
        equal = {name: getattr(chosen, name) for name in ("session", "helper", "model", "status", "user")}
        equal["scenario_id"] = chosen.scenario
        self._where = period.chats(connection) + [Condition(*one).holds(connection) for one in equal.items() if one[1]]
        if chosen.source:
            self._where.append(_chats.scenario_id.is_(None) if chosen.source == "live" else _chats.scenario_id != "")
        if chosen.score:
            is_compared = _score_name(chosen.score) != chosen.score
            holds = Condition.parse(SCORE + chosen.score + "=" * (not is_compared)).holds(connection)
            self._where.append(holds if is_compared else ~holds)
        index.keep_up(connection)
        self._candidates = index.candidates(self._query) if self._query else None

    def after(self, chat_id: int | None, limit: int, *, backwards: bool = False) -> list[int]:
        """The ids that follow this chat in the list, or else come first. The nearest is first."""
        query = sa.select(_chats.id, self._key.label("key")).where(*self._where)
        key = self._connection.scalar(sa.select(self._key).where(_chats.id == chat_id)) if chat_id else None
        if key is not None:
            place = sa.tuple_(self._key, _chats.id)
            query = query.where(place > (key, chat_id) if backwards else place < (key, chat_id))
        chosen: Any = query
        if found := self._candidates:
            known = _chats.id.in_(sa.bindparam("found", found.ids, literal_execute=True))
            newer = sa.and_(_chats.id > found.and_after, _chats.id < 1 << 62)  # two bounds make SQLite go by the id
            chosen = sa.union(query.where(known), query.where(newer))
        chosen = chosen.order_by(*(sa.asc(name) if backwards else sa.desc(name) for name in ("key", "id")))
        with self._connection.scalars(chosen if self._query else chosen.limit(limit)) as ids:
            return list(itertools.islice(self._matching(ids) if self._query else ids, limit))

    def _matching(self, ids: sa.ScalarResult[int]) -> Iterator[int]:
        for some in ids.partitions(_CHECKED_AT_ONCE):
            texts = {row[0]: row for row in self._connection.execute(_TEXTS, {"values": some}).all()}
            yield from (row_id for row_id in some if self._query.matches(texts[row_id]))


def _score_name(given: str) -> str:
    return re.split("[=<>]", given)[0]


def _lowest_score(given: str | None) -> Any:
    """The worst come first, and chats without a score last."""
    named = [scores.c.name == _score_name(given).strip()] if given else []
    lowest = sa.select(sa.func.min(scores.c.value)).where(scores.c.trace_id == _chats.trace_id, COUNTS, *named)
    return sa.func.coalesce(-lowest.scalar_subquery(), -1e300)


def choices(connection: sa.Connection) -> dict[str, list[str]]:
    """Values to filter by: those of the latest chats."""
    columns = {"helper": _chats.helper_name, "model": _chats.model, "session": _chats.session_id}
    latest_users = sa.select(_chats.user_id).order_by(_chats.id.desc()).limit(_LATEST // 10)
    users = [user for user in dict.fromkeys(connection.scalars(latest_users)) if user][:_MOST_CHOICES]
    found = {}
    for name, column in columns.items():
        query = sa.select(column).where(column != "").distinct().order_by(_chats.ts.desc()).limit(_MOST_CHOICES)
        if is_postgres(connection):  # which orders distinct values only by themselves
            latest = sa.select(column.label("value"), _chats.ts).order_by(_chats.ts.desc()).limit(_LATEST).subquery().c
            query = sa.select(latest.value).where(latest.value != "").group_by(latest.value)
            query = query.order_by(sa.func.max(latest.ts).desc()).limit(_MOST_CHOICES)
        found[name] = [str(value) for value in connection.scalars(query)]
    return found | {
        "helper": sorted(found["helper"]),
        "model": sorted(found["model"]),
        "user": sorted(users),
        "score": names(connection),
    }
