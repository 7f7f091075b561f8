"""The one way to know what has changed: every write raises the revision of its trace.

A cache compares a chat's or a day's revision with the one that it saw. A reader that follows the
store keeps a `Position`, and asks which traces were written since.

A store of an older format has no revisions until a writer migrates it. Meanwhile all its days
share one, which changes whenever anything is written, and only new rows are followed.
"""

from typing import Any, NamedTuple

import sqlalchemy as sa

from otel_agent.store.db.schema import llm_calls, llm_chats, spans, tool_calls, trace_revisions
from otel_agent.store.db.snapshots import revision_of_older_format
from otel_agent.store.db.statements import is_postgres
from otel_agent.store.read import ra_h
from otel_agent.store.read.periods import ALWAYS, Period

_chats = llm_chats.c
_revisions = trace_revisions.c
_SPAN_TABLES = (llm_chats, llm_calls, tool_calls, spans)
_DAY_LENGTH = len("2026-01-31")
_SUMMED_BITS = 32  # of each revision, so that a day's sum cannot overflow

DayRevision = str  # only ever compared


class Position(NamedTuple):
    """How far the store had come in one snapshot."""

    revision: int = 0  # no later write has a lower one
    last_ids: tuple[int, ...] | None = None  # of each table, if the store has no revisions


def day_of(table: sa.Table) -> sa.ColumnElement[str]:
    """Return the UTC day on which a row began."""
    return sa.func.substr(table.c.ts, sa.literal_column("1"), sa.literal_column(str(_DAY_LENGTH)))


def of_chat(connection: sa.Connection) -> sa.ColumnElement[int]:
    """Return the revision of a row of `llm_chats`."""
    shared = revision_of_older_format(connection)
    if shared is not None:
        # RA-H only adds rows, and its file may stay unmigrated for good.
        last_tool = sa.select(sa.func.max(tool_calls.c.id)).where(
            tool_calls.c.trace_id == _chats.trace_id
        )
        last_tool_id = sa.func.coalesce(last_tool.correlate(llm_chats).scalar_subquery(), 0)
        # The latency tells the chat from one with the same id in a file that was replaced.
        of_ra_h = last_tool_id + sa.func.coalesce(_chats.latency_ms, 0)
        return sa.case((ra_h.IS_ITS_CHAT, of_ra_h), else_=sa.literal(shared, sa.BigInteger))
    own = sa.select(_revisions.revision).where(
        _revisions.trace_id == sa.func.coalesce(_chats.trace_id, ""),
        _revisions.day == day_of(llm_chats),
    )
    return sa.func.coalesce(own.correlate(llm_chats).scalar_subquery(), 0)


def of_days(connection: sa.Connection, period: Period = ALWAYS) -> dict[str, DayRevision]:
    """Return a revision for each UTC day of the period on which a chat or a tool call began."""
    shared = revision_of_older_format(connection)
    if shared is not None:
        each_table = (
            sa.select(day_of(table)).where(*period.holds(table))
            for table in (llm_chats, tool_calls)
        )
        return {str(day): str(shared) for day in connection.scalars(sa.union(*each_table))}

    # On PostgreSQL a lower revision can be committed later, so the highest would not do.
    total = sa.func.sum(_revisions.revision % (1 << _SUMMED_BITS))
    query = sa.select(_revisions.day, sa.func.count(), total).group_by(_revisions.day)
    if period.since:
        query = query.where(_revisions.day >= period.since[:_DAY_LENGTH])
    if period.until:
        query = query.where(_revisions.day <= period.until[:_DAY_LENGTH])
    return {day: f"{traces}:{summed}" for day, traces, summed in connection.execute(query)}


def position(connection: sa.Connection) -> Position:
    """Return how far the store has come in this snapshot."""
    if revision_of_older_format(connection) is not None:
        last_ids = (connection.scalar(sa.func.max(table.c.id)) or 0 for table in _SPAN_TABLES)
        return Position(last_ids=tuple(last_ids))
    if is_postgres(connection):  # the oldest transaction that may still commit
        oldest = sa.func.txid_snapshot_xmin(sa.func.txid_current_snapshot())
        return Position(connection.scalars(sa.select(oldest)).one())
    return Position((connection.scalar(sa.func.max(_revisions.revision)) or 0) + 1)


def written_since(connection: sa.Connection, earlier: Position) -> Any:
    """Select the ids of the traces that were written since a position. It may name some twice.

    Rows without a trace id have the empty one.
    """
    if earlier.last_ids is not None:
        new_rows = (
            sa.select(sa.func.coalesce(table.c.trace_id, "")).where(table.c.id > last_id)
            for table, last_id in zip(_SPAN_TABLES, earlier.last_ids, strict=True)
        )
        return sa.union_all(*new_rows)
    # A dump from another server may hold revisions that this server has yet to reach. On SQLite,
    # the second bound makes it use the index.
    end: Any = sa.select(sa.func.max(_revisions.revision)).correlate(None).scalar_subquery()
    if is_postgres(connection):
        end = sa.func.txid_snapshot_xmax(sa.func.txid_current_snapshot())
    is_later = _revisions.revision.between(earlier.revision, end)
    return sa.select(_revisions.trace_id).where(is_later)


def rows_written_since(connection: sa.Connection, table: sa.Table, earlier: Position) -> Any:
    """Return the condition that a row's trace was written since a position."""
    traces = written_since(connection, earlier).subquery()
    trace_id = traces.c[0]
    in_a_trace = table.c.trace_id.in_(sa.select(trace_id))
    if not connection.scalar(sa.select(sa.exists().where(trace_id == ""))):
        return in_a_trace
    return sa.or_(in_a_trace, table.c.trace_id.is_(None))
