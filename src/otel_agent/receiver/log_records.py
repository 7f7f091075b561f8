"""Turning log records into spans.

The events of the GenAI conventions and those of coding agents count. The rest are left out.
"""

import bisect
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import sqlalchemy as sa

from otel_agent.base import attributes as attr
from otel_agent.protocols import lenient_json
from otel_agent.receiver.dialects import coding_agents
from otel_agent.receiver.dialects.message_forms import structured
from otel_agent.receiver.dialects.older_genai import DETAILS_EVENT, MESSAGE_EVENTS
from otel_agent.spans import LogRecord, SpanData, derived_id
from otel_agent.store.db.rows import as_text, epoch_ms
from otel_agent.store.db.schema import llm_calls, llm_chats, tool_calls
from otel_agent.store.db.statements import among, in_batches

_TRACES_BY_SPAN_ID = [
    sa.select(table.c.span_id, table.c.trace_id).where(among(table.c.span_id))
    for table in (llm_chats, llm_calls, tool_calls)
]
_SESSIONS_OF_CHATS = sa.select(llm_chats.c.span_id, llm_chats.c.session_id).where(
    among(llm_chats.c.span_id)
)


class _Prompt(NamedTuple):
    """A user's message to a coding agent, which starts a trace."""

    time_ms: int
    trace_id: int


def as_spans(
    connection: sa.Connection, records: Sequence[LogRecord], with_content: bool
) -> list[SpanData]:
    """Return a span for each record that tells of a chat, a call, a tool call or a score."""
    repeats: Counter[int] = Counter()
    spans = []
    for record in records:
        for span in _spans_of(connection, record, repeats):
            if with_content or span.name not in MESSAGE_EVENTS:
                spans.append(span)

    _move_into_sub_agents(connection, [span for span in spans if not span.trace_id])
    for session in {span.attributes.get(attr.SESSION) for span in spans if not span.trace_id}:
        of_session = [span for span in spans if span.attributes.get(attr.SESSION) == session]
        _assign_traces(connection, session, of_session)
    return spans


def _spans_of(
    connection: sa.Connection, record: LogRecord, repeats: Counter[int]
) -> list[SpanData]:
    if _event_name(record) == attr.EVALUATION_EVENT:
        span = _score_span(connection, record)
    elif coding_agents.is_theirs(record):
        return coding_agents.spans_of(record)
    else:
        span = _conventions_span(record, repeats)
    return [span] if span else []


def _event_name(record: LogRecord) -> object:
    return record.attributes.get("event.name") or record.name


def _score_span(connection: sa.Connection, record: LogRecord) -> SpanData | None:
    """Return the span of a score, which names its trace or else the response that it rates."""
    fields = {**lenient_json.obj(structured(record.body)), **record.attributes}
    trace_id = record.trace_id or _trace_of_response(connection, fields.get(attr.RESPONSE_ID))
    if not trace_id:
        return None
    span_id = derived_id(record.span_id, record.time, fields)
    span = record.as_span(
        attr.EVALUATION_EVENT,
        ids=(trace_id, span_id, record.span_id),
        attributes={attr.EVENT: attr.EVALUATION_EVENT},
        took_ms=0,
    )
    span.given = fields
    return span


def _trace_of_response(connection: sa.Connection, response_id: object) -> int | None:
    is_that_call = llm_calls.c.response_id == (as_text(response_id) or "")
    trace_id = connection.scalar(sa.select(llm_calls.c.trace_id).where(is_that_call))
    if not trace_id:
        return None
    return int(trace_id, 16)


def _conventions_span(record: LogRecord, repeats: Counter[int]) -> SpanData | None:
    """Return the span for an event of the GenAI conventions: one message, or a call's details.

    `repeats` counts the equal records of a batch, so that each gets an id of its own.
    """
    name = _event_name(record)
    is_message_of_a_span = name in MESSAGE_EVENTS and record.span_id != 0
    if name != DETAILS_EVENT and not is_message_of_a_span:
        return None
    fingerprint = derived_id(name, record.span_id, record.time, record.attributes, record.body)
    repeats[fingerprint] += 1
    trace_id = record.trace_id or derived_id(fingerprint, size=16)
    ids = (trace_id, derived_id(fingerprint, repeats[fingerprint]), record.span_id)

    body = lenient_json.obj(structured(record.body))
    if is_message_of_a_span:
        return record.as_span(str(name), ids, {"body": body}, took_ms=0)
    # The details count as a call until the span that they belong to takes over their content.
    attributes = {attr.OPERATION: "chat", **body, **record.attributes}
    span = record.as_span("chat", ids, attributes, took_ms=None)
    if attr.ERROR_TYPE in attributes:
        span.error = ""
    return span


def _move_into_sub_agents(connection: sa.Connection, spans: list[SpanData]) -> None:
    """Put the spans of Codex's sub-agents under their parents. Each names a session of its own."""
    span_ids = {f"{_chat_of_its_session(span):016x}" for span in spans}
    stored = in_batches(connection, _SESSIONS_OF_CHATS, list(span_ids))
    sessions = {int(row.span_id, 16): row.session_id for row in stored}
    for span in sorted(spans, key=lambda span: span.start_time):
        chat_id = _chat_of_its_session(span)
        if chat_id in sessions:
            span.parent_id = chat_id
            span.attributes = {**span.attributes, attr.SESSION: sessions[chat_id]}
        if span.operation == attr.INVOKE_AGENT:
            sessions[span.span_id] = span.attributes.get(attr.SESSION)


def _chat_of_its_session(span: SpanData) -> int:
    return coding_agents.sub_agents_chat_id(span.attributes.get(attr.SESSION))


def _assign_traces(connection: sa.Connection, session: object, spans: list[SpanData]) -> None:
    """Put each of a session's spans that has no trace into that of the latest prompt before it.

    A span that is stored already, and was sent again, stays in its trace.
    """
    prompts = _prompts(connection, session, spans)
    without_trace = [span for span in spans if not span.trace_id]
    stored_traces = _stored_traces(connection, without_trace)
    for span in without_trace:
        time_ms = (span.end_time or span.start_time) // 10**6
        earlier_prompts = bisect.bisect(prompts, time_ms, key=lambda prompt: prompt.time_ms)
        latest = prompts[earlier_prompts - 1]
        span.trace_id = stored_traces.get(span.span_id) or latest.trace_id
        span.parent_id = span.parent_id or coding_agents.chat_id(span.trace_id)


def _prompts(connection: sa.Connection, session: object, spans: list[SpanData]) -> list[_Prompt]:
    """Return a session's prompts in order of time, from the store and from this batch.

    A made-up one comes first, for the events that come before any real one.
    """
    chats = llm_chats.c
    query = sa.select(chats.ts, chats.trace_id).where(
        chats.session_id == as_text(session),
        chats.scope.like("log:%"),
        chats.parent_span_id.is_(None),
    )
    prompts = [
        _Prompt(epoch_ms(row.ts), int(row.trace_id, 16)) for row in connection.execute(query)
    ]
    for span in spans:
        if span.parent_id is None:
            prompts.append(_Prompt(span.start_time // 10**6, span.trace_id))
    made_up = _Prompt(time_ms=0, trace_id=derived_id(session, size=16))
    return [made_up, *sorted(prompts)]


def _stored_traces(connection: sa.Connection, spans: list[SpanData]) -> dict[int, int]:
    """Return the trace id of each of these spans that is stored already, by its span id."""
    span_ids = [f"{span.span_id:016x}" for span in spans]
    traces = {}
    for query in _TRACES_BY_SPAN_ID:
        for row in in_batches(connection, query, span_ids):
            traces[int(row.span_id, 16)] = int(row.trace_id, 16)
    return traces
