"""Log records as spans. The GenAI conventions' events and those of coding agents count, and the rest are left out."""

import bisect
from collections import Counter
from collections.abc import Sequence

import sqlalchemy as sa
from msgspec.structs import replace

from otel_agent.base import attributes as attr
from otel_agent.protocols import lenient_json
from otel_agent.receiver.dialects import coding_agents
from otel_agent.receiver.dialects.message_forms import structured
from otel_agent.receiver.dialects.older_genai import DETAILS_EVENT, MESSAGE_EVENTS
from otel_agent.spans import LogRecord, SpanData, SpanEvent, derived_id
from otel_agent.store.db.rows import Key, Rows, as_text, epoch_ms
from otel_agent.store.db.schema import llm_calls, llm_chats, spans, tool_calls
from otel_agent.store.db.statements import among, execute_for_values, in_batches

_MESSAGES = sa.select(spans).where(
    among(spans.c.trace_id), spans.c.name.in_(MESSAGE_EVENTS), spans.c.kind == "other"
)
_STORED = [
    sa.select(*one.c["span_id", "trace_id"]).where(among(one.c.span_id))
    for one in (llm_calls, tool_calls)
]
_CALLS = sa.select(
    *llm_calls.c["trace_id", "span_id", "error", "protocol", "ts", "session_id", "scope"]
)


def as_spans(
    connection: sa.Connection, records: Sequence[LogRecord], with_content: bool
) -> list[SpanData]:
    seen: Counter[int] = Counter()
    found = []
    for record in records:
        if (record.attributes.get("event.name") or record.name) == attr.EVALUATION_EVENT:
            span = _of_a_score(connection, record)
        else:
            span = (
                coding_agents.span_of(record)
                if coding_agents.is_theirs(record)
                else _of_the_conventions(record, seen)
            )
        if span and (with_content or span.name not in MESSAGE_EVENTS):
            found.append(span)
    for session in {span.attributes.get(attr.SESSION) for span in found if not span.trace_id}:
        _find_prompts(
            connection,
            session,
            [span for span in found if span.attributes.get(attr.SESSION) == session],
        )
    return found


def _of_a_score(connection: sa.Connection, record: LogRecord) -> SpanData | None:
    """It names its trace, or else the response that it rates."""
    fields = {**lenient_json.obj(structured(record.body)), **record.attributes}
    rated = sa.select(llm_calls.c.trace_id).where(
        llm_calls.c.response_id == (as_text(fields.get(attr.RESPONSE_ID)) or "")
    )
    if not (trace_id := record.trace_id or int(connection.scalar(rated) or "0", 16)):
        return None
    ids = (trace_id, derived_id(record.span_id, record.time, fields), record.span_id)
    return replace(
        record.as_span(attr.EVALUATION_EVENT, ids, {attr.EVENT: attr.EVALUATION_EVENT}, 0),
        given=fields,
    )


def _of_the_conventions(record: LogRecord, seen: Counter[int]) -> SpanData | None:
    name, body = (
        record.attributes.get("event.name") or record.name,
        lenient_json.obj(structured(record.body)),
    )
    if name != DETAILS_EVENT and not (name in MESSAGE_EVENTS and record.span_id):
        return None
    seen[
        alike := derived_id(name, record.span_id, record.time, record.attributes, record.body)
    ] += 1
    ids = (
        record.trace_id or derived_id(alike, size=16),
        derived_id(alike, seen[alike]),
        record.span_id,
    )
    if name != DETAILS_EVENT:
        return record.as_span(name, ids, {"body": body}, 0)
    # It counts as a call until the span that it belongs to takes over its content.
    span = record.as_span("chat", ids, {attr.OPERATION: "chat", **body, **record.attributes}, None)
    span.error = "" if attr.ERROR_TYPE in span.attributes else None
    return span


def _find_prompts(connection: sa.Connection, session: object, of_session: list[SpanData]) -> None:
    """An event that does not name its prompt belongs to the latest one before it."""
    chats = llm_chats.c
    query = sa.select(chats.ts, chats.trace_id).where(
        chats.session_id == as_text(session), chats.scope.like("log:%")
    )
    prompts = [(epoch_ms(ts), int(trace_id, 16)) for ts, trace_id in connection.execute(query)]
    prompts += [
        (span.start_time // 10**6, span.trace_id) for span in of_session if span.parent_id is None
    ]
    prompts = [(0, derived_id(session, size=16)), *sorted(prompts)]
    ids = [f"{span.span_id:016x}" for span in of_session if not span.trace_id]
    resent = {
        row.span_id: row.trace_id for query in _STORED for row in in_batches(connection, query, ids)
    }
    for span in of_session:
        if not span.trace_id:
            at_ms = (span.end_time or span.start_time) // 10**6
            latest = prompts[bisect.bisect(prompts, at_ms, key=lambda prompt: prompt[0]) - 1][1]
            span.trace_id = int(resent.get(f"{span.span_id:016x}", "0"), 16) or latest
            span.parent_id = span.parent_id or coding_agents.chat_id(span.trace_id)


def take_messages(connection: sa.Connection, rows: Rows) -> list[SpanData]:
    """Messages that come as an event each wait as plain spans, until their call and its answer are there too.

    Then they are deleted, and returned as one span that repeats the call.
    """
    is_news = any(row["name"] in MESSAGE_EVENTS for row in rows.others.values()) or rows.calls
    waiting: dict[Key, list[sa.Row[tuple[object, ...]]]] = {}
    for row in in_batches(
        connection, _MESSAGES.order_by(spans.c.id), rows.received_traces if is_news else ()
    ):
        waiting.setdefault((row.trace_id, row.parent_span_id), []).append(row)
    calls = (
        execute_for_values(
            connection, _CALLS, llm_calls.c.span_id, [span_id for _, span_id in waiting]
        )
        if waiting
        else []
    )
    found = []
    for trace_id, span_id, error, protocol, ts, session, scope in calls:
        told = sorted(
            waiting.get((trace_id, span_id), ()), key=lambda row: (row.ts, row.ts_extra_us)
        )
        sides = {row.name == "gen_ai.choice" for row in told}
        is_whole = (
            len(sides) == 2 or error or scope.startswith(attr.LOG_SCOPE)
        )  # a coding agent tells only the answer
        if not told or not (protocol or is_whole):
            continue
        connection.execute(
            spans.delete().where(among(spans.c.id)), {"values": [row.id for row in told]}
        )
        if not protocol:
            ids = (int(trace_id, 16), derived_id(span_id, "messages"), int(span_id, 16))
            call = SpanData(
                "chat",
                *ids,
                {attr.OPERATION: "chat", attr.SESSION: session},
                epoch_ms(ts) * 10**6,
                None,
            )
            call.error, call.resource, call.library = error, {}, told[0].scope
            fields = (
                lenient_json.obj(lenient_json.decode(row.attributes_json or "{}")) for row in told
            )
            call.events = [
                SpanEvent(row.name, one.get("body", one), 0)
                for row, one in zip(told, fields, strict=True)
            ]
            found.append(call)
    return found
