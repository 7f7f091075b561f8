"""Keeping a query's result for each day, until a chat or a tool call of that day changes."""

import contextlib
from collections.abc import Callable, Hashable
from datetime import date, timedelta
from typing import Any

import sqlalchemy as sa

from otel_agent.store.read.filters import Period

Query = Callable[[Period], list[Any]]

_DAYS = sa.table("otel_agent_days", sa.column("day"), sa.column("mark"))
_MAX_DAYS, _MAX_KEPT = 2000, 30_000


class DayCache:
    """For one store. PostgreSQL has no marks, since writers would wait for each other to set them."""

    def __init__(self) -> None:
        self._kept: dict[tuple[Hashable, str], tuple[object, list[Any]]] = {}

    @staticmethod
    def works_on(connection: sa.Connection) -> bool:
        return sa.inspect(connection).has_table(_DAYS.name)

    def rows(
        self, connection: sa.Connection, name: Hashable, query: Query, period: Period, also: object
    ) -> list[Any]:
        """The rows of `query` for stretches of time that together make up the period. They hold while `also` stays."""
        rows, since = [], period.since
        if len(self._kept) > _MAX_KEPT:  # each zone has its own
            self._kept = {}
        latest = connection.execute(
            _DAYS.select().order_by(_DAYS.c.day.desc()).limit(_MAX_DAYS)
        ).all()
        for day, mark in reversed(latest):
            start, end = _edges(day)
            if not start or start < (since or "") or (period.until and end > period.until):
                continue
            if start != since:
                rows += query(Period(since, start))
            if (kept := self._kept.get((name, day))) is None or kept[0] != (mark, also):
                kept = self._kept[name, day] = ((mark, also), query(Period(start, end)))
            rows += kept[1]
            since = end
        return rows + query(Period(since, period.until))


def rows_of(
    connection: sa.Connection,
    name: Hashable,
    query: Callable[[Period], Any],
    period: Period,
    cache: DayCache | None,
    also: object = None,
) -> list[Any]:
    """With a cache, a group may come in several rows."""

    def run(part: Period) -> list[Any]:
        return list(map(tuple, connection.execute(query(part)).all()))

    return (
        cache.rows(connection, name, run, period, also)
        if cache and not period.where
        else run(period)
    )


def _edges(day: str) -> tuple[str, str]:
    """Empty if another writer left something that is no date."""
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        if (found := date.fromisoformat(day)).isoformat() == day:
            return day, (found + timedelta(days=1)).isoformat()
    return "", ""
