"""The list of chats: filtered, searched and sorted."""

import itertools
import operator
import re
from collections.abc import Iterator
from typing import Any, Literal

import sqlalchemy as sa
from msgspec import Struct

from otel_agent.store.db.schema import llm_chats, scores
from otel_agent.store.db.statements import is_postgres
from otel_agent.store.read import search
from otel_agent.store.read.filters import IS_A_TEST, SCORE, Condition
from otel_agent.store.read.periods import Period
from otel_agent.store.read.ra_h import in_sessions, session_of
from otel_agent.store.read.search_index import Index
from otel_agent.store.read.totals import Totals
from otel_agent.store.scores import IS_ABOUT_THE_CHAT, IS_CURRENT, names

Sort = Literal["time", "cost", "tools", "latency", "score"]
Status = Literal["running", "ok", "error", "limited", "interrupted", "unknown"]

_chats = llm_chats.c
_MAX_DEPTH = 100  # of sub-agents; it also ends a circle of parents
_SEARCHED_AT_ONCE = 100  # chats
_MAX_CHOICES = 200  # for each filter
# How many of the latest chats are read for a filter's choices on PostgreSQL, and for users anywhere
_CHATS_FOR_CHOICES = 20_000
_CHATS_FOR_USER_CHOICES = 2000

# The list is in descending order, so these put a chat last.
_UNKNOWN = -1
_NO_SCORE = -1e300


def _select_sub_agent_costs() -> sa.Subquery:
    """Select each chat that has sub-agents as `owner`, with what they cost, at any depth."""
    child = llm_chats.alias("child").c
    above = llm_chats.alias("above").c
    one: Any = sa.literal_column("1")
    # Each sub-agent's cost is listed under its parent, and then under each ancestor in turn.
    under_parents = sa.select(
        child.parent_chat_id.label("owner"),
        child.estimated_cost_usd.label("usd"),
        sa.func.coalesce(child.unpriced_calls, 0).label("unpriced"),
        one.label("depth"),
    ).where(child.parent_chat_span_id.is_not(None))
    costs = under_parents.cte("costs", recursive=True, nesting=True)
    under_ancestors = sa.select(
        above.parent_chat_id, costs.c.usd, costs.c.unpriced, costs.c.depth + one
    ).where(
        above.id == costs.c.owner, above.parent_chat_id.is_not(None), costs.c.depth < _MAX_DEPTH
    )
    costs = costs.union_all(under_ancestors)
    sums = sa.select(
        costs.c.owner,
        sa.func.sum(costs.c.usd).label("usd"),
        sa.func.sum(costs.c.unpriced).label("unpriced"),
    )
    return sums.group_by(costs.c.owner).subquery("below")


_SUB_AGENT_COSTS = _select_sub_agent_costs()
_CHATS_WITH_SUB_AGENT_COSTS = llm_chats.outerjoin(
    _SUB_AGENT_COSTS, _SUB_AGENT_COSTS.c.owner == _chats.id
)
_SORT_KEYS: dict[Sort, Any] = {
    "time": _chats.ts,
    "cost": sa.func.coalesce(
        _chats.estimated_cost_usd + _SUB_AGENT_COSTS.c.usd,
        _chats.estimated_cost_usd,
        _SUB_AGENT_COSTS.c.usd,
        _UNKNOWN,
    ),
    "tools": sa.func.coalesce(_chats.tool_calls_count, _UNKNOWN),
    "latency": sa.func.coalesce(_chats.latency_ms, _UNKNOWN),
}


class Selection(Struct):
    """The search, the filters and the order that a user has chosen."""

    q: str = ""
    source: Literal["live", "test", "scenario"] | None = None
    scenario: str | None = None
    session: str | None = None
    helper: str | None = None
    model: str | None = None
    status: Status | None = None
    user: str | None = None
    score: str | None = None  # a name, or a condition such as thumbs=0
    sort: Sort = "time"


class Listing:
    """The chats of a period that match a selection, in its order."""

    def __init__(
        self,
        connection: sa.Connection,
        chosen: Selection,
        period: Period,
        index: Index | None,
    ) -> None:
        """Prepare the queries. Raises ValueError if the selection cannot be understood."""
        self.unchecked_chats = 0
        self._connection = connection
        self._search = search.Query(chosen.q)
        self._sort_key = _sort_key(chosen)
        self._tables = _CHATS_WITH_SUB_AGENT_COSTS if chosen.sort == "cost" else llm_chats
        self._conditions = period.chats(connection) + _filters(connection, chosen)
        # The chats that may match the search, or None if any may
        self._candidates = None
        if index:
            index.keep_up(connection)
            if self._search:
                self._candidates = index.candidates(connection, self._search)

    def keep_only(self, chat_ids: list[int], unchecked_chats: int) -> None:
        """Narrow the list to some chats. Those that are not checked yet may belong in it too."""
        self.unchecked_chats = unchecked_chats
        wanted: Any = sa.bindparam("wanted", chat_ids, literal_execute=True)
        self._conditions.append(_chats.id.in_(wanted))

    def after(self, chat_id: int | None, limit: int, *, backwards: bool = False) -> list[int]:
        """Return the ids of the chats that follow this one, the nearest first.

        Without such a chat, start at the top of the list.
        """
        query = (
            sa.select(_chats.id, self._sort_key.label("key"))
            .select_from(self._tables)
            .where(*self._conditions)
        )
        key = self._sort_key_of(chat_id)
        if key is not None:
            position = sa.tuple_(self._sort_key, _chats.id)
            comes_next = operator.gt if backwards else operator.lt
            query = query.where(comes_next(position, (key, chat_id)))
        direction = sa.asc if backwards else sa.desc
        query = self._only_candidates(query).order_by(direction("key"), direction("id"))

        if not self._search:
            with self._connection.scalars(query.limit(limit)) as ids:
                return list(ids)
        with self._connection.scalars(query) as ids:
            return list(itertools.islice(self._matching_search(ids), limit))

    def possible_sessions(self) -> Any:
        """Return a query for the sessions that may have a matching chat, or None if all may."""
        if not self._conditions and self._candidates is None:
            return None
        query = sa.select(session_of(llm_chats)).where(*self._conditions).correlate(None)
        return self._only_candidates(query)

    def has_match_in(self, session_id: str) -> bool:
        """Whether one of the `possible_sessions` really has a matching chat."""
        if not self._search:
            return True
        query = sa.select(_chats.id).where(in_sessions(llm_chats, [session_id]), *self._conditions)
        with self._connection.scalars(self._only_candidates(query)) as ids:
            return next(self._matching_search(ids), None) is not None

    def _sort_key_of(self, chat_id: int | None) -> Any:
        if not chat_id:
            return None
        query = sa.select(self._sort_key).select_from(self._tables).where(_chats.id == chat_id)
        return self._connection.scalar(query)

    def _only_candidates(self, query: sa.Select[Any]) -> Any:
        """Narrow a query to the chats that the search index has found."""
        if self._candidates is None:
            return query
        candidates: Any = sa.bindparam("found", self._candidates, literal_execute=True)
        return query.where(_chats.id.in_(candidates))

    def _matching_search(self, ids: sa.ScalarResult[int]) -> Iterator[int]:
        """Yield the ids of the chats whose text matches the search."""
        for batch in ids.partitions(_SEARCHED_AT_ONCE):
            texts = search.texts(self._connection, batch)
            for chat_id in batch:
                if self._search.matches(texts[chat_id]):
                    yield chat_id


def _filters(connection: sa.Connection, chosen: Selection) -> list[sa.ColumnElement[bool]]:
    """Return a condition for each filter that is set."""
    wanted = {
        "session": chosen.session,
        "helper": chosen.helper,
        "model": chosen.model,
        "status": chosen.status,
        "user": chosen.user,
        "scenario_id": chosen.scenario,
    }
    conditions = []
    for name, value in wanted.items():
        if value:
            conditions.append(Condition(name, value).holds(connection))
    if chosen.source == "live":
        conditions.append(~IS_A_TEST)
    elif chosen.source == "test":
        conditions.append(IS_A_TEST)
    elif chosen.source:
        conditions.append(_chats.scenario_id != "")
    if chosen.score:
        conditions.append(_score_filter(connection, chosen.score))
    return conditions


def _score_filter(connection: sa.Connection, score: str) -> sa.ColumnElement[bool]:
    """Return the condition for a filter such as `thumbs=0`, or `thumbs` for any such score."""
    is_only_a_name = _score_name(score) == score
    if is_only_a_name:
        # A condition with an empty value matches the chats that have none.
        lacks_the_score = Condition.parse(f"{SCORE}{score}=").holds(connection)
        return ~lacks_the_score
    return Condition.parse(f"{SCORE}{score}").holds(connection)


def _score_name(score_filter: str) -> str:
    return re.split("[=<>]", score_filter)[0]


def _sort_key(chosen: Selection) -> Any:
    """Return the value by which the list descends. By score, the worst chat comes first."""
    if chosen.sort != "score":
        return _SORT_KEYS[chosen.sort]
    lowest = sa.select(sa.func.min(scores.c.value)).where(IS_ABOUT_THE_CHAT, IS_CURRENT)
    if chosen.score:
        lowest = lowest.where(scores.c.name == _score_name(chosen.score).strip())
    return sa.func.coalesce(-lowest.scalar_subquery(), _NO_SCORE)


def cost_of_sub_agents(connection: sa.Connection, span_ids: list[str | None]) -> dict[int, Totals]:
    """Return what the sub-agents of these chats cost, by the row id of each chat that has any."""
    parents = sa.select(_chats.parent_chat_id).where(_chats.parent_chat_span_id.in_(span_ids))
    parent_ids = [row_id for row_id in set(connection.scalars(parents)) if row_id]
    if not parent_ids:
        return {}
    query = sa.select(_SUB_AGENT_COSTS).where(_SUB_AGENT_COSTS.c.owner.in_(parent_ids))
    return {
        row.owner: Totals(known_cost_usd=row.usd, unpriced_calls=int(row.unpriced))
        for row in connection.execute(query)
    }


def choices(connection: sa.Connection) -> dict[str, list[str]]:
    """Return the values that each filter offers, which are those of the latest chats."""
    return {
        "helper": sorted(_latest_values(connection, _chats.helper_name)),
        "model": sorted(_latest_values(connection, _chats.model)),
        "session": _latest_values(connection, _chats.session_id),
        "user": sorted(_latest_users(connection)),
        "score": names(connection),
    }


def _latest_users(connection: sa.Connection) -> list[str]:
    query = sa.select(_chats.user_id).order_by(_chats.id.desc()).limit(_CHATS_FOR_USER_CHOICES)
    users = [user for user in dict.fromkeys(connection.scalars(query)) if user]
    return users[:_MAX_CHOICES]


def _latest_values(connection: sa.Connection, column: sa.Column[Any]) -> list[str]:
    """Return the distinct values of a column of chats, the latest first."""
    if is_postgres(connection):  # it cannot order a SELECT DISTINCT by another column
        latest = (
            sa.select(column.label("value"), _chats.ts)
            .order_by(_chats.ts.desc())
            .limit(_CHATS_FOR_CHOICES)
            .subquery()
        )
        query = (
            sa.select(latest.c.value)
            .where(latest.c.value != "")
            .group_by(latest.c.value)
            .order_by(sa.func.max(latest.c.ts).desc())
        )
    else:
        query = sa.select(column).where(column != "").distinct().order_by(_chats.ts.desc())
    return [str(value) for value in connection.scalars(query.limit(_MAX_CHOICES))]
