"""Conditions that many queries share."""

import contextlib
import functools
import math
import operator
import re
from collections.abc import Collection
from datetime import UTC, datetime, timedelta, tzinfo
from typing import Any

import sqlalchemy as sa
from msgspec import Struct

from otel_agent.base.pseudonyms import spellings
from otel_agent.rules.budget_rules import ATTRIBUTE as ATTRIBUTE
from otel_agent.spans import CHAT_FIELDS
from otel_agent.store.db import liveness
from otel_agent.store.db.rows import text, timestamp
from otel_agent.store.db.schema import llm_calls, llm_chats, scores, tool_calls
from otel_agent.store.db.statements import is_postgres
from otel_agent.store.read.records import NO_SESSION
from otel_agent.store.scores import COUNTS, IS_ABOUT_THE_CHAT

_chats = llm_chats.c
# RA-H's rows have no status.
STORED_STATUS = sa.case(
    (_chats.status.is_not(None), _chats.status),
    (sa.or_(_chats.success == 0, sa.and_(_chats.success.is_(None), _chats.error != "")), "error"),
    (_chats.success.is_(None), "unknown"),
    else_="ok",
)
# What chats can be grouped and filtered by, besides `attr:NAME`
FIELDS = {
    field.keyword: _chats[field.column]
    for field in CHAT_FIELDS
    if field.keyword and field.kind is str
}
FIELDS |= {"agent": _chats.helper_name, "model": _chats.model, "session": _chats.session_id}
SCORE = "score:"
_COMPARISONS = {
    "=": operator.eq,
    "<": operator.lt,
    ">": operator.gt,
    "<=": operator.le,
    ">=": operator.ge,
}


class Condition(Struct, frozen=True):
    name: str
    value: str  # empty for none
    comparison: str = "="

    @staticmethod
    def parse(given: str) -> "Condition":
        """Raises ValueError."""
        if not (
            found := re.fullmatch(
                r"\s*([^=<>!]*[^=<>!:\s])\s*(==?|[<>]=?)\s*(.*?)\s*", text(given) or "", re.S
            )
        ):
            raise ValueError(
                f'"{given[:60]}" is not NAME=VALUE, such as customer=acme, user=ann or score:thumbs=0'
            )
        name, comparison, value = found[1], found[2].replace("==", "="), found[3]
        if comparison != "=" and not (name.startswith(SCORE) and _number(value) is not None):
            raise ValueError(
                f"{comparison} compares only a score with a number, as in score:helpful{comparison}0.5"
            )
        return Condition("user" if name in ("user_id", "user.id") else name, value, comparison)

    def holds(self, connection: sa.Connection) -> sa.ColumnElement[bool]:
        if self.name.startswith(SCORE):
            return self._of_scores()
        if self.name == "status":
            return status_now(connection) == self.value
        if self.name in ("tool", "failed_tool"):
            tools = tool_calls.c
            ran = (
                tools.tool_name == self.value,
                *[tools.success == 0] * (self.name == "failed_tool"),
            )
            return _chats.span_id.in_(sa.select(tools.parent_span_id).where(*ran))
        if self.name == "session":
            return in_sessions(llm_chats, spellings(self.value or NO_SESSION))
        column = value_of(connection, self.name)
        if self.name == "model" and self.value:
            return sa.or_(column == self.value, _chats.id.in_(_also_used(self.value)))
        if self.value in ("True", "False"):  # as Python spells what JSON has in lower case
            return column.in_([self.value, self.value.lower()])
        return (
            column.in_(spellings(self.value)) if self.value else sa.func.coalesce(column, "") == ""
        )

    def _of_scores(self) -> sa.ColumnElement[bool]:
        named = scores.c.name == self.name.removeprefix(SCORE).strip()
        rated = sa.select(_chats.id).where(named, IS_ABOUT_THE_CHAT, COUNTS).correlate(None)
        if not self.value:
            return _chats.id.not_in(rated)
        fits = [scores.c.label == self.value] * (self.comparison == "=")
        if (number := _number(self.value)) is not None:
            fits.append(_COMPARISONS[self.comparison](scores.c.value, number))
        return _chats.id.in_(rated.where(sa.or_(*fits)))


def _number(value: str) -> float | None:
    with contextlib.suppress(ValueError):
        number = float({"true": "1", "false": "0"}.get(value.lower(), value))
        return number if math.isfinite(number) else None
    return None


def _also_used(model: str) -> Any:
    mixed, calls = llm_chats.alias("mixed").c, llm_calls.c
    same = (
        calls.chat_span_id == mixed.span_id,
        sa.func.coalesce(calls.response_model, calls.request_model) == model,
    )
    return sa.select(mixed.id).where(
        mixed.models_count > sa.literal_column("1"), sa.exists().where(*same)
    )


def value_of(connection: sa.Connection, name: str) -> sa.ColumnElement[Any]:
    """A chat's field or attribute, as text."""
    if name in FIELDS:
        return FIELDS[name]
    name, stored = name.removeprefix(ATTRIBUTE), _chats.attributes_json
    if is_postgres(connection):  # which cannot read a NUL out of JSON
        parsed = sa.func.otel_agent_json(sa.func.replace(stored, r"\u0000", r"\u2400"))
        return sa.case(
            (stored.is_not(None), sa.func.json_extract_path_text(parsed, sa.cast(name, sa.Text)))
        )
    each = sa.func.json_each(stored).table_valued("key", "value", "type")
    value = sa.case(
        (each.c.type.in_(["true", "false"]), each.c.type), else_=sa.cast(each.c.value, sa.Text)
    )
    return sa.case(
        (
            sa.func.json_valid(stored) == 1,
            sa.select(value).where(each.c.key == name).scalar_subquery(),
        )
    )


def status_now(connection: sa.Connection) -> sa.ColumnElement[str]:
    """A killed chat's row still says `running`."""
    killed: Any = sa.bindparam(
        "killed", sorted(liveness.interrupted_chats(connection)), literal_execute=True
    )
    return sa.case((_chats.id.in_(killed), "interrupted"), else_=STORED_STATUS)


class Period(Struct, frozen=True):
    """A stretch of time, and conditions on its chats. Times are as the store writes them. `until` is not included."""

    since: str | None = None
    until: str | None = None
    zone: tzinfo = UTC  # of its days and hours
    where: tuple[Condition, ...] = ()

    def piece(self, ts: sa.Column[Any], by: str) -> sa.ColumnElement[str]:
        """The start of a stretch of a UTC day or hour that lies within one day or hour of the zone.

        Grouping by these needs no database to know about zones.
        """
        start, edges = (
            (14, _edges(self.zone, 60)) if by == "hour" else (11, _edges(self.zone, 24 * 60))
        )
        marks = [
            f"{edge:02}" if by == "hour" else f"{edge // 60:02}:{edge % 60:02}" for edge in edges
        ]
        rest = sa.func.substr(ts, start + 1, len(marks[0]))
        mark = (
            sa.case(*((rest >= one, one) for one in marks[:-1]), else_=marks[-1])
            if marks[1:]
            else marks[0]
        )
        return sa.func.substr(ts, 1, start).concat(mark)

    def name_of(self, piece: str, by: str) -> str:
        """Of the day or the hour that this time lies in."""
        if (found := in_zone(piece, self.zone)) is None:
            return piece[:10]  # another writer left something that is no time
        hour = found.replace(minute=0).isoformat(timespec="minutes")
        return (
            hour[:10] if by == "day" else hour.replace("+00:00", "Z") if self.zone is UTC else hour
        )

    def without_scenarios(self) -> "Period":
        """Tests are no traffic, unless a condition asks for them."""
        is_asked_for = any(
            one.name in ("dataset_id", "scenario_id", "session") for one in self.where
        )
        return (
            self
            if is_asked_for
            else Period(
                self.since, self.until, self.zone, (*self.where, Condition("scenario_id", ""))
            )
        )

    def before(self, now: datetime) -> "Period | None":
        """As long a stretch just before it. If it starts at midnight, that is the same hours of earlier days."""
        if (start := in_zone(self.since or "", self.zone)) is None or start.year < 1970:
            return None
        end = min(filter(None, (in_zone(self.until or "", self.zone), now.astimezone(self.zone))))
        if start.time() == datetime.min.time():
            shift = timedelta(
                days=math.ceil((end - start) / timedelta(days=1))
            )  # by the clock, also when that changes
        else:
            start, end = start.astimezone(UTC), end.astimezone(UTC)
            shift = end - start
        since, until = (
            timestamp(max(0, round((one - shift).timestamp() * 1000)) * 10**6)
            for one in (start, end)
        )
        return Period(since, until, self.zone, self.where) if since < until else None

    def holds(self, table: sa.Table) -> list[sa.ColumnElement[bool]]:
        """Of its times alone."""
        return [
            *([table.c.ts >= self.since] if self.since else []),
            *([table.c.ts < self.until] if self.until else []),
        ]

    def chats(self, connection: sa.Connection) -> list[sa.ColumnElement[bool]]:
        return [*self.holds(llm_chats), *(one.holds(connection) for one in self.where)]

    def tools(self, connection: sa.Connection) -> list[sa.ColumnElement[bool]]:
        chats = sa.select(_chats.span_id).where(*(one.holds(connection) for one in self.where))
        return self.holds(tool_calls) + [tool_calls.c.parent_span_id.in_(chats)] * bool(self.where)


ALWAYS = Period()


def in_zone(ts: str, zone: tzinfo) -> datetime | None:
    try:
        found = datetime.fromisoformat(ts)
        return found.replace(tzinfo=found.tzinfo or UTC).astimezone(zone)
    except (ValueError, OverflowError):
        return None


@functools.cache
def _edges(zone: tzinfo, minutes: int) -> list[int]:
    """The minutes of a UTC day or hour at which one of the zone's has ever begun, the latest first."""
    months = (
        datetime(year, month, 1, tzinfo=UTC) for year in range(2000, 2050) for month in range(1, 13)
    )
    offsets = {month.astimezone(zone).utcoffset() or timedelta() for month in months}
    return sorted(
        {0, *(-offset // timedelta(minutes=1) % minutes for offset in offsets)}, reverse=True
    )


def in_session(table: sa.Table, session_id: str) -> sa.ColumnElement[bool]:
    named = table.c.session_id == session_id
    return sa.or_(named, table.c.session_id.is_(None)) if session_id == NO_SESSION else named


def in_sessions(table: sa.Table, names: Collection[str]) -> sa.ColumnElement[bool]:
    named = table.c.session_id.in_(list(names))
    return sa.or_(named, table.c.session_id.is_(None)) if NO_SESSION in names else named


def starts_with(column: sa.Column[Any], prefix: str) -> sa.ColumnElement[bool]:
    """Unlike LIKE it tells case, has no wildcards, and uses an index."""
    return sa.and_(column >= prefix, column <= prefix + "\U0010ffff")
