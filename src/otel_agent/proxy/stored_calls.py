"""The calls that came through the proxy."""

from typing import Any

import sqlalchemy as sa

from otel_agent.store.db.rows import as_text
from otel_agent.store.db.schema import llm_calls
from otel_agent.store.read import records, totals
from otel_agent.store.read.filters import CALL_MODEL
from otel_agent.store.read.periods import Period
from otel_agent.store.read.records import CallRecord

_calls = llm_calls.c


def _where(key_id: str | None, period: Period) -> list[Any]:
    return [
        _calls.input_model.is_not(None),
        *period.holds(llm_calls),
        *([_calls.key_id == key_id] if key_id else []),
    ]


def calls(
    connection: sa.Connection, key_id: str | None, period: Period, limit: int, offset: int
) -> list[CallRecord]:
    """The latest first."""
    query = sa.select(*(_calls[name] for name in CallRecord.__struct_fields__)).where(
        *_where(key_id, period)
    )
    query = (
        query.order_by(_calls.ts.desc(), _calls.ts_extra_us.desc(), _calls.id.desc())
        .limit(limit)
        .offset(offset)
    )
    return records.from_values(CallRecord, connection.execute(query))[::-1]


def sums(
    connection: sa.Connection, key_id: str | None, period: Period, unit: str
) -> dict[tuple[Any, ...], totals.Totals]:
    """Add up the calls by their slot of time, their key and their model."""
    keys = [period.slot(_calls.ts, unit), _calls.key_id, CALL_MODEL]
    return totals.read(connection, totals.query(keys, _where(key_id, period), from_calls=True))


def completion(connection: sa.Connection, completion_id: str, key_id: str | None) -> Any:
    """Its row, if it succeeded and this key made it."""
    same = (
        _calls.completion_id == as_text(completion_id),
        _calls.key_id == key_id,
        _calls.outcome == "completed",
    )
    return connection.execute(llm_calls.select().where(*same)).first()
