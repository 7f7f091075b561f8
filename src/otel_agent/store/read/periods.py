"""A period of time in a zone, and how to group rows by its hours, days and months."""

import functools
import math
from datetime import UTC, datetime, timedelta, tzinfo
from typing import Any, Literal

import sqlalchemy as sa
from msgspec import Struct
from msgspec.structs import replace

from otel_agent.store.db.rows import timestamp
from otel_agent.store.db.schema import llm_chats, tool_calls
from otel_agent.store.read.filters import IS_A_TEST, Condition

TIME_UNITS = ("hour", "day", "month")


class Period(Struct, frozen=True):
    """A stretch of time, and conditions on its chats.

    Times are text, as the store writes them. `until` is not included.
    """

    since: str | None = None
    until: str | None = None
    zone: tzinfo = UTC  # of its days and hours
    where: tuple[Condition, ...] = ()
    # What to do with the chats of scenarios, replays and reruns. "apart" groups them together.
    tests: Literal["included", "apart", "left out"] = "included"

    def holds(self, table: sa.Table) -> list[sa.ColumnElement[bool]]:
        """Return the conditions that a row of a table began in this time."""
        conditions = []
        if self.since:
            conditions.append(table.c.ts >= self.since)
        if self.until:
            conditions.append(table.c.ts < self.until)
        return conditions

    def chats(self, connection: sa.Connection) -> list[sa.ColumnElement[bool]]:
        """Return the conditions that a chat began in this time, and matches."""
        conditions = [*self.holds(llm_chats), *self._matches(connection)]
        if self.tests == "left out":
            conditions.append(~IS_A_TEST)
        return conditions

    def tools(self, connection: sa.Connection) -> list[sa.ColumnElement[bool]]:
        """Return the conditions that a tool call began in this time, and that its chat matches."""
        conditions = self.holds(tool_calls)
        if self.where:
            matching = sa.select(llm_chats.c.span_id).where(*self._matches(connection))
            conditions.append(tool_calls.c.parent_span_id.in_(matching))
        if self.tests == "left out":
            its_chat = llm_chats.c.span_id == tool_calls.c.parent_span_id
            conditions.append(~sa.exists().where(its_chat, IS_A_TEST))
        return conditions

    def _matches(self, connection: sa.Connection) -> list[sa.ColumnElement[bool]]:
        return [condition.holds(connection) for condition in self.where]

    def without_tests(self) -> "Period":
        """Leave out the chats of scenarios, replays and reruns, unless a condition names them."""
        return self if self._asks_for_tests() else replace(self, tests="left out")

    def with_tests_apart(self) -> "Period":
        """Give such chats a group of their own, unless a condition names them."""
        return self if self._asks_for_tests() else replace(self, tests="apart")

    def _asks_for_tests(self) -> bool:
        names = {condition.name for condition in self.where if condition.value}
        return not names.isdisjoint({"dataset_id", "scenario_id", "session"})

    def at_any_time(self) -> "Period":
        """Return a period with the same conditions, but without a start or an end."""
        return replace(self, since=None, until=None)

    def before(self, now: datetime) -> "Period | None":
        """Return as long a period just before this one, or None if this one has no start.

        If this one starts at midnight, that is the same hours of earlier days.
        """
        start = in_zone(self.since or "", self.zone)
        if start is None or start.year < 1970:
            return None
        end = now.astimezone(self.zone)
        until = in_zone(self.until or "", self.zone)
        if until:
            end = min(until, end)

        if start.time() == datetime.min.time():
            # Whole days go by the clock, also when that changes for the summer.
            shift = timedelta(days=math.ceil((end - start) / timedelta(days=1)))
        else:
            start = start.astimezone(UTC)
            end = end.astimezone(UTC)
            shift = end - start
        earlier_since = _as_stored(start - shift)
        earlier_until = _as_stored(end - shift)
        if earlier_since >= earlier_until:
            return None
        return replace(self, since=earlier_since, until=earlier_until)

    def slot(self, ts: sa.Column[Any], unit: str) -> sa.ColumnElement[str]:
        """Return the start of the slot that a time falls in, to group rows by.

        A slot is a part of a UTC hour or day that lies within one hour or day of the zone. So the
        database needs to know nothing of zones, and `name_of` tells where each slot belongs.
        """
        if unit == "hour":
            prefix_length = len("2026-01-31T09:")
            starts = [f"{minute:02}" for minute in _slot_starts(self.zone, 60)]
        else:
            prefix_length = len("2026-01-31T")
            minutes = _slot_starts(self.zone, 24 * 60)
            starts = [f"{minute // 60:02}:{minute % 60:02}" for minute in minutes]

        prefix = sa.func.substr(ts, 1, prefix_length)
        *later_starts, first_start = starts
        if not later_starts:
            return prefix.concat(first_start)
        rest = sa.func.substr(ts, prefix_length + 1, len(first_start))
        cases = [(rest >= start, start) for start in later_starts]
        return prefix.concat(sa.case(*cases, else_=first_start))

    def name_of(self, ts: str, unit: str) -> str:
        """Name the hour, day or month of the zone that a time lies in."""
        local = in_zone(ts, self.zone)
        if local is None:
            return ts[:10]  # another writer left something that is no time
        day = local.date().isoformat()
        if unit == "month":
            return day[:7]
        if unit == "day":
            return day
        hour = local.replace(minute=0).isoformat(timespec="minutes")
        if self.zone is UTC:
            return hour.replace("+00:00", "Z")
        return hour


ALWAYS = Period()


def in_zone(ts: str, zone: tzinfo) -> datetime | None:
    """Return a stored time in a zone, or None if it is no time."""
    try:
        moment = datetime.fromisoformat(ts)
        return moment.replace(tzinfo=moment.tzinfo or UTC).astimezone(zone)
    except (ValueError, OverflowError):
        return None


def _as_stored(moment: datetime) -> str:
    milliseconds = max(0, round(moment.timestamp() * 1000))
    return timestamp(milliseconds * 10**6)


@functools.cache
def _slot_starts(zone: tzinfo, length_in_minutes: int) -> list[int]:
    """Return the minutes of a UTC day or hour at which the zone's begins, the latest first."""
    starts = {0}
    for year in range(2000, 2050):
        for month in range(1, 13):
            offset = datetime(year, month, 1, tzinfo=UTC).astimezone(zone).utcoffset()
            starts.add(-(offset or timedelta()) // timedelta(minutes=1) % length_in_minutes)
    return sorted(starts, reverse=True)
