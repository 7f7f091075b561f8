"""Which received call goes on from which, and the tools that ran between the two.

A call whose answer asks for a tool has an `asks_key`. The call that brings the result has the same `answers_key`.
"""

import bisect
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import sqlalchemy as sa

from otel_agent.base import attributes as attr
from otel_agent.protocols import lenient_json
from otel_agent.protocols.types import Request, ToolRequest, ToolResult
from otel_agent.receiver import joined_traces
from otel_agent.rules import actions, steps
from otel_agent.rules.sent import Sent
from otel_agent.rules.tool_results import error_in, has_failed
from otel_agent.spans import CallContent, SpanData, derived_id
from otel_agent.store.db.rows import Row, Rows, epoch_ms
from otel_agent.store.db.schema import llm_calls, tool_calls
from otel_agent.store.db.statements import among, in_batches
from otel_agent.store.reconcile.assign_chats import is_named, stored_content

_calls, _tools = llm_calls.c, tool_calls.c
_MIN_UNIQUE_ID_LENGTH = 16  # some providers count their tool calls from 0 in each conversation
_MAX_ERROR_CHARACTERS = 4000  # the result has the rest
_LINKED = sa.select(
    *_calls["id", "trace_id", "span_id", "parent_span_id", "session_id", "scope", "user_id"],
    *_calls["asks_key", "answers_key"],
    *_calls["ts", "ts_extra_us", "latency_ms", "latency_extra_us", "tool_requests_json"],
)
_PAUSED = sa.select(*_tools["trace_id", "tool_call_id", "tool_name", "session_id", "ts"]).where(
    among(_tools.tool_call_id), sa.text("success IS NULL AND scope > ''")
)


def keys(content: CallContent) -> Row:
    request, response, sent = content.request, content.response, Sent(content.request)
    asks = answers = None
    if response.tool_requests:
        asks = _key(request, response.tool_requests[0])
    elif response.text and actions.read(response.text):
        asks = _key(request, ToolRequest(None, response.text.strip()))
    if step := _step(sent):
        answers = _key(
            request, step[0][0] if sent.results else ToolRequest(None, sent.ending.echo.strip())
        )
    return {"asks_key": asks, "answers_key": answers}


def _key(request: Request, first: ToolRequest) -> str:
    is_unique = len(first.id or "") >= _MIN_UNIQUE_ID_LENGTH
    told = (
        () if is_unique else (lenient_json.structure(first.arguments), Sent(request).first_message)
    )
    return f"{derived_id(first.id if is_unique else None, first.name, *told, size=12):024x}"


def _step(sent: Sent) -> list[tuple[ToolRequest, ToolResult | None]]:
    """What the model last asked for, as the request repeats it, with the results. Empty if a person has the turn."""
    request, tail = sent.request, sent.tail
    if not tail or len(tail) == len(request.messages) or (sent.results and tail[-1].role == "user"):
        return []
    if not sent.results:
        reply = steps.Reply(sent.ending.echo, asked=sent.ending.before)
        follow = steps.FollowUp(list(map(steps.text_of, tail)), is_in_place=True)
        reading = reply.action and steps.read(reply, follow, sent.prompt(), None, is_declared=False)
        if not reading or not reading.action:
            return []
        action = ToolRequest(
            None, reading.action.name, lenient_json.encode(reading.action.arguments)
        )
        return [(action, ToolResult(None, None, reading.result))]
    asked: list[ToolRequest] = []
    for index in reversed(range(len(request.messages) - len(tail))):
        if (message := request.message(index)).role != "assistant":
            break
        asked[:0] = message.tool_requests
    by_id = {result.id: result for result in sent.results if result.id}
    if len(by_id) == len(sent.results) and any(one.id in by_id for one in asked):
        return [(one, by_id.get(one.id or "")) for one in asked]
    return list(zip(asked, sent.results, strict=False))


def follow(connection: sa.Connection, rows: Rows) -> tuple[set[str], list[SpanData]]:
    """Join the traces that this batch links. Return those that have grown, and the tool calls that have no span."""
    pairs = sorted(_pairs(connection, rows), key=lambda pair: _start_us(pair[1]))
    links = [(asker.trace_id, call.trace_id, call.ts) for asker, call in pairs] + list(
        _resumed_tools(connection, rows)
    )
    now_in: dict[str, str] = {}

    def current(trace_id: str) -> str:
        while trace_id in now_in:
            trace_id = now_in[trace_id]
        return trace_id

    for earlier, later, ts in links:
        earlier, later = current(earlier), current(later)
        has_begun_before = sa.exists().where(_calls.trace_id == later, _calls.ts < ts).select()
        if (
            earlier != later
            and not connection.scalar(has_begun_before)
            and joined_traces.join(connection, later, earlier)
        ):
            now_in[later] = earlier
    pairs = [
        (asker, call) for asker, call in pairs if current(asker.trace_id) == current(call.trace_id)
    ]
    query = sa.select(_tools.trace_id, _tools.tool_call_id, _tools.ts).where(among(_tools.trace_id))
    query = query.where(
        _tools.result_json.is_not(None), _tools.ts >= min((one.ts for one, _ in pairs), default="")
    )
    latest = {
        row[:2]: row[2]
        for row in in_batches(
            connection, query.order_by(_tools.ts), (current(c.trace_id) for _, c in pairs)
        )
    }
    tools: list[SpanData] = []
    for asker, call in pairs:
        trace_id, asked = (
            current(call.trace_id),
            lenient_json.objects(lenient_json.decode(asker.tool_requests_json)),
        )
        if not asked or not all(
            one["id"] and latest.get((trace_id, one["id"]), "") >= asker.ts for one in asked
        ):
            content = rows.contents.get((call.trace_id, call.span_id))
            if request := content.request if content else stored_content(connection, call.id)[0]:
                tools += _tool_spans(trace_id, asker, call, Sent(request))
    return set(map(current, now_in)), tools


def _pairs(connection: sa.Connection, rows: Rows) -> Iterator[tuple[Any, Any]]:
    """Each call that brings results, with the latest call before it that asked for them."""
    wanted = {row.get(name) for row in rows.calls.values() for name in ("asks_key", "answers_key")}
    askers = defaultdict(list)
    for asker in sorted(
        in_batches(connection, _LINKED.where(among(_calls.asks_key)), wanted), key=_start_us
    ):
        askers[asker.asks_key, asker.trace_id].append(asker)
        askers[asker.asks_key, _named(rows, asker.session_id)].append(asker)
    for call in in_batches(connection, _LINKED.where(among(_calls.answers_key)), wanted):
        for place in (call.trace_id, _named(rows, call.session_id)):
            candidates = askers[call.answers_key, place]
            if asker := _latest_before(candidates, call):
                if not rows.received_traces.isdisjoint((call.trace_id, asker.trace_id)):
                    yield asker, call
                break


def _latest_before(askers: list[Any], call: Any) -> Any:
    """Return the last of these calls that began before the other one, and was not made for another user."""
    for place in reversed(range(bisect.bisect_left(askers, _start_us(call), key=_start_us))):
        user = askers[place].user_id
        if user is None or call.user_id is None or user == call.user_id:
            return askers[place]
    return None


def _resumed_tools(connection: sa.Connection, rows: Rows) -> Iterator[tuple[str, str, str]]:
    """The trace in which a tool paused, and the trace and the time at which it ran."""
    ran = {
        (row["tool_call_id"], row["tool_name"], _named(rows, row["session_id"])): row
        for row in rows.tools.values()
    }
    for paused in in_batches(
        connection, _PAUSED.order_by(_tools.ts.desc()), (key[0] for key in ran)
    ):
        key = (paused.tool_call_id, paused.tool_name, _named(rows, paused.session_id))
        if key in ran and paused.ts <= ran[key]["ts"] and paused.trace_id != ran[key]["trace_id"]:
            yield paused.trace_id, ran[key]["trace_id"], ran.pop(key)["ts"]


def _named(rows: Rows, session: str | None) -> str | None:
    """A run without a session may go on in another process."""
    return session if is_named(rows, session) else None


def _start_us(call: Any) -> int:
    return epoch_ms(call.ts) * 1000 + int(call.ts_extra_us or 0)


def _tool_spans(trace_id: str, asker: Any, call: Any, sent: Sent) -> Iterator[SpanData]:
    """As at the wire, a tool's time is the whole gap between the two calls."""
    end_us = _start_us(call)
    start_us = min(
        end_us, _start_us(asker) + (asker.latency_ms or 0) * 1000 + (asker.latency_extra_us or 0)
    )
    for number, (request, result) in enumerate(_step(sent)):
        if result is None:
            continue
        arguments = lenient_json.structure(request.arguments)
        attributes = {
            attr.OPERATION: attr.EXECUTE_TOOL,
            attr.INFERRED: True,
            attr.SESSION: call.session_id,
        }
        attributes |= {attr.TOOL_NAME: request.name, attr.TOOL_CALL_ID: request.id}
        attributes |= {attr.TOOL_ARGUMENTS: arguments, attr.TOOL_RESULT: result.content}
        if not sent.results and request.name in (actions.GENERIC, "bash"):
            attributes |= (
                {attr.SUCCESS_UNKNOWN: True}
                if has_failed(request.name, arguments, result.content) is None
                else {}
            )
        ids = (
            int(trace_id, 16),
            derived_id(asker.answers_key, call.answers_key, len(sent.request.messages), number),
        )
        parent_id = int(call.parent_span_id, 16) if call.parent_span_id else None
        span = SpanData(request.name, *ids, parent_id, attributes, start_us * 1000, end_us * 1000)
        span.error = (
            error[:_MAX_ERROR_CHARACTERS]
            if (error := error_in(request.name, arguments, result.content, result.failed))
            else None
        )
        span.resource, span.library = {}, call.scope
        yield span
