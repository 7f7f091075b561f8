"""Joining a call with its messages, where a sender logs each message as an event of its own.

Such messages wait in the store as plain spans, until their call and its answer are there too.
"""

from typing import Any, NamedTuple

import sqlalchemy as sa

from otel_agent.base import attributes as attr
from otel_agent.protocols import lenient_json
from otel_agent.receiver.dialects.older_genai import CHOICE_EVENT, MESSAGE_EVENTS
from otel_agent.spans import SpanData, SpanEvent, derived_id
from otel_agent.store.db.rows import Key, Rows, epoch_ms
from otel_agent.store.db.schema import llm_calls, spans
from otel_agent.store.db.statements import among, execute_for_values, in_batches

_WAITING_MESSAGES = (
    sa.select(spans)
    .where(among(spans.c.trace_id), spans.c.name.in_(MESSAGE_EVENTS), spans.c.kind == "other")
    .order_by(spans.c.id)
)
_DELETE_MESSAGES = spans.delete().where(among(spans.c.id))


class _StoredCall(NamedTuple):
    trace_id: str
    span_id: str
    error: str | None
    protocol: str | None
    ts: str
    session_id: str | None
    scope: str


_CALLS = sa.select(*llm_calls.c[_StoredCall._fields])


def take_messages(connection: sa.Connection, rows: Rows) -> list[SpanData]:
    """Delete the messages that a stored batch has made complete, and return them as spans.

    Each span repeats one call, and has its messages as events.
    """
    waiting = _waiting_messages(connection, rows)
    if not waiting:
        return []
    span_ids = [span_id for _, span_id in waiting]
    calls_with_messages = []
    for values in execute_for_values(connection, _CALLS, llm_calls.c.span_id, span_ids):
        call = _StoredCall(*values)
        messages = waiting.get((call.trace_id, call.span_id))
        if not messages:
            continue
        if call.protocol:  # the call has content already, so these only repeat it
            _delete(connection, messages)
        elif _are_complete(messages, call):
            _delete(connection, messages)
            calls_with_messages.append(_call_with_messages(call, messages))
    return calls_with_messages


def _waiting_messages(connection: sa.Connection, rows: Rows) -> dict[Key, list[Any]]:
    """Return the messages that wait in a batch's traces, by the key of their call."""
    has_messages = any(row["name"] in MESSAGE_EVENTS for row in rows.others.values())
    if not has_messages and not rows.calls:
        return {}
    waiting: dict[Key, list[Any]] = {}
    for row in in_batches(connection, _WAITING_MESSAGES, rows.received_traces):
        waiting.setdefault((row.trace_id, _call_of(connection, row)), []).append(row)
    return waiting


def _call_of(connection: sa.Connection, message: Any) -> Any:
    """Return the span id of a message's call.

    A coding agent's answer names only its chat, and belongs to the latest call before it.
    """
    if message.parent_span_id != message.chat_span_id:
        return message.parent_span_id
    calls = llm_calls.c
    latest_first = (
        sa.select(calls.span_id)
        .where(calls.trace_id == message.trace_id, calls.parent_span_id == message.parent_span_id)
        .where(calls.ts <= message.ts, calls.scope.startswith(attr.LOG_SCOPE))
        .order_by(calls.ts.desc(), calls.ts_extra_us.desc())
    )
    return connection.scalar(latest_first.limit(1)) or message.parent_span_id


def _are_complete(messages: list[Any], call: _StoredCall) -> bool:
    """Whether no more messages are to be expected for a call."""
    if call.error:
        return True
    has_prompt = any(message.name != CHOICE_EVENT for message in messages)
    has_answer = any(message.name == CHOICE_EVENT for message in messages)
    if has_prompt and has_answer:
        return True
    return call.scope.startswith(attr.LOG_SCOPE)  # a coding agent logs only the answer


def _delete(connection: sa.Connection, messages: list[Any]) -> None:
    connection.execute(_DELETE_MESSAGES, {"values": [message.id for message in messages]})


def _call_with_messages(call: _StoredCall, messages: list[Any]) -> SpanData:
    in_order = sorted(messages, key=lambda message: (message.ts, message.ts_extra_us))
    return SpanData(
        name="chat",
        trace_id=int(call.trace_id, 16),
        span_id=derived_id(call.span_id, "messages"),
        parent_id=int(call.span_id, 16),
        attributes={attr.OPERATION: "chat", attr.SESSION: call.session_id},
        start_time=epoch_ms(call.ts) * 10**6,
        end_time=None,
        error=call.error,
        resource={},
        library=in_order[0].scope,
        events=[_as_event(message) for message in in_order],
    )


def _as_event(message: Any) -> SpanEvent:
    attributes = lenient_json.obj(lenient_json.decode(message.attributes_json or "{}"))
    return SpanEvent(message.name, attributes.get("body", attributes), time=0)
