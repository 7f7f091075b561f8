"""Keeping a query's result for each day, until something of that day is written."""

from collections.abc import Callable, Hashable
from datetime import date, timedelta
from typing import Any, NamedTuple

import sqlalchemy as sa

from otel_agent.store.read import revisions
from otel_agent.store.read.periods import Period

Query = Callable[[Period], Any]  # makes the statement for a part of a period
Compute = Callable[[Period], list[Any]]  # returns the results for a part of a period
OnNewDay = Callable[[str], None]  # is told each day that is kept for the first time

_MAX_DAYS = 2000
_MAX_RESULTS = 30_000


class _Result(NamedTuple):
    revision: revisions.DayRevision
    items: list[Any]


class DayCache:
    """The results of queries on one store, for each whole UTC day."""

    def __init__(self) -> None:
        self._results: dict[tuple[Hashable, str], _Result] = {}

    def results(
        self,
        connection: sa.Connection,
        name: Hashable,
        compute: Compute,
        period: Period,
        on_new_day: OnNewDay | None,
    ) -> list[Any]:
        """Return the results for parts of the period that together make up all of it."""
        if len(self._results) > _MAX_RESULTS:  # each zone has its own
            self._results = {}
        items = []
        done_until = period.since
        for day, revision in _revisions_of_days(connection, period):
            whole_day = _as_period(day, period)
            if whole_day is None or not _lies_within(whole_day, done_until, period.until):
                continue
            if whole_day.since != done_until:
                items += compute(Period(done_until, whole_day.since, tests=period.tests))
            kept = result = self._results.get((name, day))
            if result is None or result.revision != revision:
                result = _Result(revision, compute(whole_day))
                self._results[name, day] = result
            if kept is None and on_new_day:
                on_new_day(day)
            items += result.items
            done_until = whole_day.until
        return items + compute(Period(done_until, period.until, tests=period.tests))


def results_of(
    connection: sa.Connection,
    name: Hashable,
    compute: Compute,
    period: Period,
    cache: DayCache | None,
    on_new_day: OnNewDay | None = None,
) -> list[Any]:
    """Compute something for a period. With a cache, that is done for each of its days.

    `name` must tell the computation from all others. Results under a condition are not kept.
    """
    if cache is None or period.where:
        return compute(period)
    return cache.results(connection, (name, period.tests), compute, period, on_new_day)


def rows_of(
    connection: sa.Connection, name: Hashable, query: Query, period: Period, cache: DayCache | None
) -> list[tuple[Any, ...]]:
    """Run a query for a period. With a cache, one group may come as several rows."""
    return results_of(connection, name, lambda part: _run(connection, query(part)), period, cache)


def _run(connection: sa.Connection, statement: Any) -> list[tuple[Any, ...]]:
    return [tuple(row) for row in connection.execute(statement).all()]


def _revisions_of_days(
    connection: sa.Connection, period: Period
) -> list[tuple[str, revisions.DayRevision]]:
    """Return the latest days of the period in order. They are read once for each snapshot."""
    key = ("revisions of days", period.since, period.until)
    if key not in connection.info:
        connection.info[key] = sorted(revisions.of_days(connection, period).items())[-_MAX_DAYS:]
    days: list[tuple[str, revisions.DayRevision]] = connection.info[key]
    return days


def _as_period(day: str, within: Period) -> Period | None:
    """Return a day as a period, or None if another writer left something that is no date."""
    try:
        start = date.fromisoformat(day)
        end = start + timedelta(days=1)
    except (TypeError, ValueError, OverflowError):
        return None
    if start.isoformat() != day:
        return None
    return Period(day, end.isoformat(), tests=within.tests)


def _lies_within(day: Period, since: str | None, until: str | None) -> bool:
    if since and (day.since or "") < since:
        return False
    return not until or (day.until or "") <= until
