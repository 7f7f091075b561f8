"""Conditions that many queries share."""

from typing import Any

import sqlalchemy as sa
from msgspec import Struct

from otel_agent.store.read.records import NO_SESSION


class Period(Struct, frozen=True):
    """Timestamps as the store writes them. `until` is not included."""

    since: str | None = None
    until: str | None = None

    def holds(self, table: sa.Table) -> list[sa.ColumnElement[bool]]:
        return [*([table.c.ts >= self.since] if self.since else []), *([table.c.ts < self.until] if self.until else [])]


def in_session(table: sa.Table, session_id: str) -> sa.ColumnElement[bool]:
    named = table.c.session_id == session_id
    return sa.or_(named, table.c.session_id.is_(None)) if session_id == NO_SESSION else named


def starts_with(column: sa.Column[Any], prefix: str) -> sa.ColumnElement[bool]:
    """Unlike LIKE it tells case, has no wildcards, and uses an index."""
    return sa.and_(column >= prefix, column <= prefix + "\U0010ffff")
