"""A reviewer's comment on a trace."""

import time
from collections.abc import Iterable

import sqlalchemy as sa

from otel_agent.store.db.rows import as_text, timestamp
from otel_agent.store.db.schema import eval_comments
from otel_agent.store.db.statements import among, in_batches

_comments = eval_comments.c


def read(connection: sa.Connection, trace_ids: Iterable[str | None]) -> dict[str | None, str]:
    query = sa.select(_comments.trace_id, _comments.comment).where(
        among(_comments.trace_id), _comments.comment != ""
    )
    return {
        trace_id: str(comment) for trace_id, comment in in_batches(connection, query, trace_ids)
    }


def write(
    connection: sa.Connection,
    trace_id: str,
    scenario_id: str | None,
    comment: str,
    previous: str | None = None,
) -> str | None:
    """An empty one removes it. If the stored one is no longer the `previous`, it stays, and is returned."""
    stored = read(connection, [trace_id]).get(trace_id, "")
    if previous is not None and stored.split() not in (
        (as_text(one) or "").split() for one in (previous, comment)
    ):
        return stored
    connection.execute(eval_comments.delete().where(_comments.trace_id == trace_id))
    if comment:
        row = {
            "scenario_id": scenario_id,
            "comment": as_text(comment),
            "updated_at": timestamp(time.time_ns()),
        }
        connection.execute(eval_comments.insert().values(trace_id=trace_id, **row))
    return None
