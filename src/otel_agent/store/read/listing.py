"""The list of chats: filtered, searched and sorted."""

import itertools
from collections.abc import Iterator
from typing import Any, Literal

import sqlalchemy as sa
from msgspec import Struct

from otel_agent.store.db.schema import llm_calls, llm_chats
from otel_agent.store.db.statements import among, is_postgres
from otel_agent.store.read import search, sessions
from otel_agent.store.read.filters import Period, in_session

Sort = Literal["time", "cost", "tools", "latency"]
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
    sort: Sort = "time"


class Listing:
    def __init__(self, connection: sa.Connection, chosen: Selection, period: Period, index: search.Index) -> None:
        self._connection, self._key, self._query = connection, _SORTED[chosen.sort], search.Query(chosen.q)
        equal = {_chats.scenario_id: chosen.scenario, _chats.helper_name: chosen.helper}
        self._where = period.holds(llm_chats) + [column == value for column, value in equal.items() if value]
        if chosen.model:
            self._where.append(sa.or_(_chats.model == chosen.model, _chats.id.in_(_also_used(chosen.model))))
        if chosen.source:
            self._where.append(_chats.scenario_id.is_(None) if chosen.source == "live" else _chats.scenario_id != "")
        if chosen.session:
            self._where.append(in_session(llm_chats, chosen.session))
        if chosen.status:
            self._where.append(sessions.status_now(connection) == chosen.status)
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


def _also_used(model: str) -> Any:
    mixed, calls = llm_chats.alias("mixed").c, llm_calls.c
    same = (calls.chat_span_id == mixed.span_id, sa.func.coalesce(calls.response_model, calls.request_model) == model)
    return sa.select(mixed.id).where(mixed.models_count > sa.literal_column("1"), sa.exists().where(*same))


def choices(connection: sa.Connection) -> dict[str, list[str]]:
    """Values to filter by: those of the latest chats."""
    columns = {"helper": _chats.helper_name, "model": _chats.model, "session": _chats.session_id}
    found = {}
    for name, column in columns.items():
        query = sa.select(column).where(column != "").distinct().order_by(_chats.ts.desc()).limit(_MOST_CHOICES)
        if is_postgres(connection):  # which orders distinct values only by themselves
            latest = sa.select(column.label("value"), _chats.ts).order_by(_chats.ts.desc()).limit(_LATEST).subquery().c
            query = sa.select(latest.value).where(latest.value != "").group_by(latest.value)
            query = query.order_by(sa.func.max(latest.ts).desc()).limit(_MOST_CHOICES)
        found[name] = [str(value) for value in connection.scalars(query)]
    return found | {"helper": sorted(found["helper"]), "model": sorted(found["model"])}
