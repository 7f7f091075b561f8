"""The list of chats: filtered, searched and sorted."""

import itertools
import re
from collections.abc import Iterator
from typing import Any, Literal

import sqlalchemy as sa
from msgspec import Struct

from otel_agent.store.db.schema import llm_chats, scores
from otel_agent.store.db.statements import is_postgres
from otel_agent.store.read import search
from otel_agent.store.read.filters import SCORE, Condition
from otel_agent.store.read.periods import Period
from otel_agent.store.read.ra_h import in_sessions, session_of
from otel_agent.store.read.search_index import Index
from otel_agent.store.read.totals import Totals
from otel_agent.store.scores import COUNTS, IS_ABOUT_THE_CHAT, names

Sort = Literal["time", "cost", "tools", "latency", "score"]
Status = Literal["running", "ok", "error", "limited", "interrupted", "unknown"]

_chats = llm_chats.c
_MAX_DEPTH = 100  # which also ends a circle of parents


def _of_sub_agents() -> sa.Subquery:
    """For each chat that has sub-agents, what they and theirs cost."""
    child, above = llm_chats.alias("child").c, llm_chats.alias("above").c
    unpriced = sa.func.coalesce(child.unpriced_calls, 0).label("unpriced")
    own = (child.parent_chat_id.label("owner"), child.estimated_cost_usd.label("usd"), unpriced)
    first: Any = sa.select(*own, sa.literal_column("1").label("depth")).where(
        child.parent_chat_span_id.is_not(None)
    )
    line = first.cte("line", recursive=True, nesting=True)
    further = sa.select(
        above.parent_chat_id, line.c.usd, line.c.unpriced, line.c.depth + sa.literal_column("1")
    )
    further = further.where(
        above.id == line.c.owner, above.parent_chat_id.is_not(None), line.c.depth < _MAX_DEPTH
    )
    line = line.union_all(further)
    sums = (sa.func.sum(line.c.usd).label("usd"), sa.func.sum(line.c.unpriced).label("unpriced"))
    return sa.select(line.c.owner, *sums).group_by(line.c.owner).subquery("below")


_BELOW = _of_sub_agents()
_WITH_SUB_AGENTS = llm_chats.outerjoin(_BELOW, _BELOW.c.owner == _chats.id)
_SORTED: dict[Sort, Any] = {
    "time": _chats.ts,
    # The unknown come last.
    "cost": sa.func.coalesce(
        _chats.estimated_cost_usd + _BELOW.c.usd, _chats.estimated_cost_usd, _BELOW.c.usd, -1
    ),
    "tools": sa.func.coalesce(_chats.tool_calls_count, -1),
    "latency": sa.func.coalesce(_chats.latency_ms, -1),
}
_CHECKED_AT_ONCE = 100
_MAX_CHOICES, _LATEST = 200, 20_000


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
    def __init__(
        self,
        connection: sa.Connection,
        chosen: Selection,
        period: Period,
        index: Index | None,
    ) -> None:
        """Raises ValueError."""
        self._connection, self._query = connection, search.Query(chosen.q)
        self._key = _lowest_score(chosen.score) if chosen.sort == "score" else _SORTED[chosen.sort]
        self._rows = _WITH_SUB_AGENTS if chosen.sort == "cost" else llm_chats
        equal = {
            name: getattr(chosen, name) for name in ("session", "helper", "model", "status", "user")
        }
        equal["scenario_id"] = chosen.scenario
        self._where = period.chats(connection) + [
            Condition(*one).holds(connection) for one in equal.items() if one[1]
        ]
        if chosen.source:
            self._where.append(
                _chats.scenario_id.is_(None)
                if chosen.source == "live"
                else _chats.scenario_id != ""
            )
        if chosen.score:
            is_compared = _score_name(chosen.score) != chosen.score
            holds = Condition.parse(SCORE + chosen.score + "=" * (not is_compared)).holds(
                connection
            )
            self._where.append(holds if is_compared else ~holds)
        if index:
            index.keep_up(connection)
        self._candidates = (
            index.candidates(connection, self._query) if index and self._query else None
        )

    def after(self, chat_id: int | None, limit: int, *, backwards: bool = False) -> list[int]:
        """The ids that follow this chat in the list, or else come first. The nearest is first."""
        query = (
            sa.select(_chats.id, self._key.label("key")).select_from(self._rows).where(*self._where)
        )
        own = sa.select(self._key).select_from(self._rows).where(_chats.id == chat_id)
        key = self._connection.scalar(own) if chat_id else None
        if key is not None:
            place = sa.tuple_(self._key, _chats.id)
            query = query.where(place > (key, chat_id) if backwards else place < (key, chat_id))
        chosen = self._narrowed(query).order_by(
            *(sa.asc(name) if backwards else sa.desc(name) for name in ("key", "id"))
        )
        with self._connection.scalars(chosen if self._query else chosen.limit(limit)) as ids:
            return list(itertools.islice(self._matching(ids) if self._query else ids, limit))

    def possible_sessions(self) -> Any:
        """A query for those that may have a matching chat, or None for all."""
        query = sa.select(session_of(llm_chats)).where(*self._where).correlate(None)
        return self._narrowed(query) if self._where or self._candidates is not None else None

    def has_match_in(self, session_id: str) -> bool:
        """For one of the possible sessions."""
        if not self._query:
            return True
        query = self._narrowed(
            sa.select(_chats.id).where(in_sessions(llm_chats, [session_id]), *self._where)
        )
        with self._connection.scalars(query) as ids:
            return next(self._matching(ids), None) is not None

    def _narrowed(self, query: sa.Select[Any]) -> Any:
        if self._candidates is None:
            return query
        candidates: Any = sa.bindparam("found", self._candidates, literal_execute=True)
        return query.where(_chats.id.in_(candidates))

    def _matching(self, ids: sa.ScalarResult[int]) -> Iterator[int]:
        for some in ids.partitions(_CHECKED_AT_ONCE):
            texts = search.texts(self._connection, some)
            yield from (row_id for row_id in some if self._query.matches(texts[row_id]))


def cost_of_sub_agents(connection: sa.Connection, span_ids: list[str | None]) -> dict[int, Totals]:
    """For those of these chats that have any: the cost, and the number of calls that it leaves out."""
    has_any = sa.select(_chats.parent_chat_id).where(_chats.parent_chat_span_id.in_(span_ids))
    parents = [parent for parent in set(connection.scalars(has_any)) if parent]
    rows = (
        connection.execute(sa.select(_BELOW).where(_BELOW.c.owner.in_(parents))) if parents else ()
    )
    return {
        row.owner: Totals(known_cost_usd=row.usd, unpriced_calls=int(row.unpriced)) for row in rows
    }


def _score_name(given: str) -> str:
    return re.split("[=<>]", given)[0]


def _lowest_score(given: str | None) -> Any:
    """The worst come first, and chats without a score last."""
    named = [scores.c.name == _score_name(given).strip()] if given else []
    lowest = sa.select(sa.func.min(scores.c.value)).where(IS_ABOUT_THE_CHAT, COUNTS, *named)
    return sa.func.coalesce(-lowest.scalar_subquery(), -1e300)


def choices(connection: sa.Connection) -> dict[str, list[str]]:
    """Values to filter by: those of the latest chats."""
    columns = {"helper": _chats.helper_name, "model": _chats.model, "session": _chats.session_id}
    latest_users = sa.select(_chats.user_id).order_by(_chats.id.desc()).limit(_LATEST // 10)
    users = [user for user in dict.fromkeys(connection.scalars(latest_users)) if user][
        :_MAX_CHOICES
    ]
    found = {}
    for name, column in columns.items():
        query = (
            sa.select(column)
            .where(column != "")
            .distinct()
            .order_by(_chats.ts.desc())
            .limit(_MAX_CHOICES)
        )
        if is_postgres(connection):  # which orders distinct values only by themselves
            latest = (
                sa.select(column.label("value"), _chats.ts)
                .order_by(_chats.ts.desc())
                .limit(_LATEST)
                .subquery()
                .c
            )
            query = sa.select(latest.value).where(latest.value != "").group_by(latest.value)
            query = query.order_by(sa.func.max(latest.ts).desc()).limit(_MAX_CHOICES)
        found[name] = [str(value) for value in connection.scalars(query)]
    return found | {
        "helper": sorted(found["helper"]),
        "model": sorted(found["model"]),
        "user": sorted(users),
        "score": names(connection),
    }
