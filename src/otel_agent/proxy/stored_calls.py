"""The calls that came through the proxy."""

from typing import Any

import sqlalchemy as sa

from otel_agent.store.db.rows import text
from otel_agent.store.db.schema import llm_calls
from otel_agent.store.read import records
from otel_agent.store.read.filters import Period
from otel_agent.store.read.records import CallRecord

_calls = llm_calls.c
SUMMED = (
    "input_tokens",
    "output_tokens",
    "cache_read_tokens",
    "cache_write_tokens",
    "estimated_cost_usd",
    "unpriced",
)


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


def sums(connection: sa.Connection, key_id: str | None, period: Period, by: str) -> list[Any]:
    """The start of the time, the key and the model; then the number of calls, and SUMMED."""
    model = sa.func.coalesce(_calls.response_model, _calls.request_model).label("model")
    keys = (period.piece(_calls.ts, by).label("start"), _calls.key_id.label("key"), model)
    query = sa.select(*keys, sa.func.count(), *(sa.func.sum(_calls[name]) for name in SUMMED))
    return list(
        connection.execute(
            query.where(*_where(key_id, period)).group_by(*(key.name for key in keys))
        )
    )


def completion(connection: sa.Connection, completion_id: str, key_id: str | None) -> Any:
    """Its row, if it succeeded and this key made it."""
    same = (
        _calls.completion_id == text(completion_id),
        _calls.key_id == key_id,
        _calls.outcome == "completed",
    )
    return connection.execute(llm_calls.select().where(*same)).first()
