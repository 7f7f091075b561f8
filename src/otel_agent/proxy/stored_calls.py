"""The queries for the calls that came through the proxy."""

from typing import Any

import sqlalchemy as sa

from otel_agent.store.db.rows import as_text
from otel_agent.store.db.schema import llm_calls
from otel_agent.store.read import records, totals
from otel_agent.store.read.filters import CALL_MODEL
from otel_agent.store.read.periods import Period
from otel_agent.store.read.records import CallRecord

_calls = llm_calls.c


def latest_calls(
    connection: sa.Connection, key_id: str | None, period: Period, limit: int, offset: int
) -> list[CallRecord]:
    """Return one page of the proxy's calls, with the latest first."""
    query = (
        sa.select(*_calls[CallRecord.__struct_fields__])
        .where(*_conditions(key_id, period))
        .order_by(_calls.ts.desc(), _calls.ts_extra_us.desc(), _calls.id.desc())
        .limit(limit)
        .offset(offset)
    )
    oldest_first = records.from_values(CallRecord, connection.execute(query))
    return oldest_first[::-1]


def sums(
    connection: sa.Connection, key_id: str | None, period: Period, unit: str
) -> dict[tuple[Any, ...], totals.Totals]:
    """Add up the proxy's calls by their slot of time, their key and their model."""
    group_by = [period.slot(_calls.ts, unit), _calls.key_id, CALL_MODEL]
    query = totals.query(group_by, _conditions(key_id, period), from_calls=True)
    return totals.read(connection, query)


def find_completion(connection: sa.Connection, completion_id: str, key_id: str | None) -> Any:
    """Return the row of a completion, or None unless it succeeded and this key made it."""
    query = llm_calls.select().where(
        _calls.completion_id == as_text(completion_id),
        _calls.key_id == key_id,
        _calls.outcome == "completed",
    )
    return connection.execute(query).first()


def _conditions(key_id: str | None, period: Period) -> list[Any]:
    """Return the conditions for the proxy's calls in a period, of one key or of all."""
    came_through_proxy = _calls.input_model.is_not(None)
    conditions = [came_through_proxy, *period.holds(llm_calls)]
    if key_id:
        conditions.append(_calls.key_id == key_id)
    return conditions
