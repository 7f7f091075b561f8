"""Reading and writing the comment that a reviewer can leave on a trace."""

import time
from collections.abc import Iterable

import sqlalchemy as sa

from otel_agent.store.db.rows import as_text, timestamp
from otel_agent.store.db.schema import eval_comments
from otel_agent.store.db.statements import among, in_batches

_comments = eval_comments.c


def read(connection: sa.Connection, trace_ids: Iterable[str | None]) -> dict[str | None, str]:
    """Return the comment of each of these traces that has one, by trace id."""
    query = sa.select(_comments.trace_id, _comments.comment).where(
        among(_comments.trace_id), _comments.comment != ""
    )
    rows = in_batches(connection, query, trace_ids)
    return {trace_id: str(comment) for trace_id, comment in rows}


def write(
    connection: sa.Connection,
    trace_id: str,
    scenario_id: str | None,
    comment: str,
    previous: str | None = None,
) -> str | None:
    """Replace the comment of a trace. An empty comment removes it.

    `previous` is the comment that the reviewer started from. If somebody has changed it since,
    nothing is written, and their comment is returned.
    """
    stored = read(connection, [trace_id]).get(trace_id, "")
    if previous is not None:
        is_unchanged = _has_same_words(stored, previous)
        if not is_unchanged and not _has_same_words(stored, comment):
            return stored

    connection.execute(eval_comments.delete().where(_comments.trace_id == trace_id))
    if comment:
        statement = eval_comments.insert().values(
            trace_id=trace_id,
            scenario_id=scenario_id,
            comment=as_text(comment),
            updated_at=timestamp(time.time_ns()),
        )
        connection.execute(statement)
    return None


def _has_same_words(stored: str, given: str) -> bool:
    """Whether a text would be stored as this one is, apart from white space."""
    return stored.split() == (as_text(given) or "").split()
