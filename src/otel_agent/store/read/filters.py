"""Conditions that many queries share."""

import functools
from datetime import UTC, datetime, timedelta, tzinfo
from typing import Any

import sqlalchemy as sa
from msgspec import Struct

from otel_agent.store.read.records import NO_SESSION


class Period(Struct, frozen=True):
    """Timestamps as the store writes them. `until` is not included."""

    since: str | None = None
    until: str | None = None
    zone: tzinfo = UTC  # of its days and hours

    def piece(self, ts: sa.Column[Any], by: str) -> sa.ColumnElement[str]:
        """The start of a stretch of a UTC day or hour that lies within one day or hour of the zone.

        Grouping by these needs no database to know about zones.
        """
        start, edges = (14, _edges(self.zone, 60)) if by == "hour" else (11, _edges(self.zone, 24 * 60))
        marks = [f"{edge:02}" if by == "hour" else f"{edge // 60:02}:{edge % 60:02}" for edge in edges]
        rest = sa.func.substr(ts, start + 1, len(marks[0]))
        mark = sa.case(*((rest >= one, one) for one in marks[:-1]), else_=marks[-1]) if marks[1:] else marks[0]
        return sa.func.substr(ts, 1, start).concat(mark)

    def name_of(self, piece: str, by: str) -> str:
        """Of the day or the hour that this time lies in."""
        if (found := in_zone(piece, self.zone)) is None:
            return piece[:10]  # another writer left something that is no time
        hour = found.replace(minute=0).isoformat(timespec="minutes")
        return hour[:10] if by == "day" else hour.replace("+00:00", "Z") if self.zone is UTC else hour

    def holds(self, table: sa.Table) -> list[sa.ColumnElement[bool]]:
        return [*([table.c.ts >= self.since] if self.since else []), *([table.c.ts < self.until] if self.until else [])]


def in_zone(ts: str, zone: tzinfo) -> datetime | None:
    try:
        found = datetime.fromisoformat(ts)
        return found.replace(tzinfo=found.tzinfo or UTC).astimezone(zone)
    except (ValueError, OverflowError):
        return None


@functools.cache
def _edges(zone: tzinfo, minutes: int) -> list[int]:
    """The minutes of a UTC day or hour at which one of the zone's has ever begun, the latest first."""
    months = (datetime(year, month, 1, tzinfo=UTC) for year in range(2000, 2050) for month in range(1, 13))
    offsets = {month.astimezone(zone).utcoffset() or timedelta() for month in months}
    return sorted({0, *(-offset // timedelta(minutes=1) % minutes for offset in offsets)}, reverse=True)


def in_session(table: sa.Table, session_id: str) -> sa.ColumnElement[bool]:
    named = table.c.session_id == session_id
    return sa.or_(named, table.c.session_id.is_(None)) if session_id == NO_SESSION else named


def starts_with(column: sa.Column[Any], prefix: str) -> sa.ColumnElement[bool]:
    """Unlike LIKE it tells case, has no wildcards, and uses an index."""
    return sa.and_(column >= prefix, column <= prefix + "\U0010ffff")
