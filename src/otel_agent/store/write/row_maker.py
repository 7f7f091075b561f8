"""Spans to rows."""

import os
import re
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec
from msgspec.structs import replace

from otel_agent.base import attributes as attr
from otel_agent.base import pseudonyms
from otel_agent.base.redaction import Redactor
from otel_agent.protocols import lenient_json
from otel_agent.receiver import billing, continuations, translation
from otel_agent.receiver.dialects.message_forms import structured
from otel_agent.receiver.dialects.older_genai import DETAILS_EVENT, MESSAGE_EVENTS
from otel_agent.rules import scores
from otel_agent.settings import RUN_VARIABLE, Settings
from otel_agent.spans import (
    CHAT_FIELDS,
    CallContent,
    ChatContent,
    Json,
    SpanData,
    ToolContent,
    plain_name,
)
from otel_agent.store.db import liveness
from otel_agent.store.db.rows import (
    BORROWS_ALL,
    RUNNING,
    Row,
    Rows,
    latency,
    text,
    timestamp,
    whole,
)

Attributes = Mapping[str, Any]

_CHAT_COLUMNS = [
    (field.column, field.attribute, text if field.kind is str else whole) for field in CHAT_FIELDS
]
_TOOL_TEXTS = {
    "helper_name": attr.HELPER,
    "dataset_id": attr.DATASET_ID,
    "scenario_id": attr.SCENARIO_ID,
    "tool_call_id": attr.TOOL_CALL_ID,
    "server": attr.TOOL_SERVER,
    "parent_span_id": attr.CHAT,
}
_CALL_TEXTS = {
    "chat_span_id": attr.CHAT,
    "operation": attr.OPERATION,
    "request_model": attr.REQUEST_MODEL,
    "response_model": attr.RESPONSE_MODEL,
    "response_id": attr.RESPONSE_ID,
    "input_model": attr.INPUT_MODEL,
    "key_id": attr.KEY_ID,
    "proxy_call": attr.PROXY_CALL,
    "completion_id": attr.COMPLETION_ID,
}
_AGENT_SPAN = re.compile(r"^(invoke_(agent|workflow)|ai\.\w+$)")
_READ_EVENTS = (
    *MESSAGE_EVENTS,
    DETAILS_EVENT,
    "gen_ai.content.",
    "ai.stream.",
)  # into the content, or a column
_OTHER_NAMES_FOR_USER = (
    *(
        "enduser.id",
        "langfuse.user.id",
        "traceloop.association.properties.user_id",
        "ai.telemetry.metadata.userId",
    ),
)
_NO_LATENCY = dict.fromkeys(latency(0))
_OTHER_ID = 0xA5A5A5A5A5A5A5A5
_OURS = ("otel_agent.", attr.SESSION, attr.ERROR_TYPE)
_IN_COLUMNS = (*_OURS, "gen_ai.", attr.COST)


class RowMaker:
    def __init__(self, redactor: Redactor, chosen: Settings, session: str | None) -> None:
        self._redactor, self._content, self._session = redactor, chosen.content, session
        self._budget_attributes = chosen.budget_attributes
        self._billing = billing.Billing(chosen)
        self._run = os.environ.get(RUN_VARIABLE)

    def rows(self, spans: Iterable[SpanData]) -> Rows:
        rows = Rows(unnamed_session=self._session, redact=self._redactor.text)
        for span in spans:
            self.add(rows, span)
        return rows

    def add(self, rows: Rows, span: SpanData) -> None:
        span = translation.translated(span) if span.is_received else span
        row, operation = self._shared(span), span.operation
        key = (row["trace_id"], row["span_id"])
        if attr.IN_PROXY in span.attributes:
            rows.proxy_chats.add((key[0], text(span.attributes.get(attr.CHAT)) or key[1]))
        if span.attributes.get(attr.EVENT) == attr.EVALUATION_EVENT and (
            score := self._score(row, span)
        ):
            rows.scores[key] = score
        elif attr.SCORE in span.attributes:
            pass  # it only carries its event
        elif attr.FETCHED in span.attributes and not span.is_received:
            content = span.content if isinstance(span.content, CallContent) else None
            rows.fetched.append((row | self._call(row, span), content))
        elif operation == attr.INVOKE_AGENT:
            rows.chats[key] = row | self._chat(row, span)
        elif operation == attr.EXECUTE_TOOL:
            rows.tools[key] = row | self._tool(row, span)
        elif operation in attr.CALL_OPERATIONS:
            rows.calls[key] = (
                row
                | self._call(row, span)
                | {"revision": int(not span.is_received) + span.revision}
            )
            if self._content and isinstance(span.content, CallContent):
                rows.contents[key] = span.content
            elif span.lost_content:
                rows.calls[key]["cut"] = 1
        else:
            rows.others[key] = row | self._other(span)
        if span.is_received:
            self._add_received(rows, row, span)

    def _add_received(self, rows: Rows, row: Row, span: SpanData) -> None:
        trace_id, span_id = row["trace_id"], row["span_id"]
        rows.received_traces.add(trace_id)
        if not span.library and (chat_id := text(span.attributes.get(attr.CHAT))):
            rows.awaited_chats.setdefault(
                (trace_id, chat_id), _awaited_chat(row, chat_id, span.attributes)
            )
        for number, event in enumerate(span.events):
            if not (span.library and event.name.startswith(_READ_EVENTS)):
                named = event if self._content else event._replace(name=plain_name(event.name))
                self.add(rows, span.event_as_span(number, named))
        if span.operation != attr.INVOKE_AGENT:
            return
        chat = rows.chats[trace_id, span_id]
        chat["borrows"] = " ".join(
            role for role in BORROWS_ALL.split() if not chat[f"{role}_message"]
        )
        if span.library and attr.AGENT_NAME not in span.attributes:
            chat["helper_name"] = self._text(_AGENT_SPAN.sub("", span.name).strip() or None)
        if span.library and billing.usage(span):
            # A hosted agent reports no calls. If some do come, `dedupe` drops this one.
            ids = {"span_id": f"{span.span_id ^ _OTHER_ID:016x}", "parent_span_id": span_id}
            rows.calls[trace_id, ids["span_id"]] = row | ids | self._call(row, span)

    def _shared(self, span: SpanData) -> Row:
        """The columns that every table of spans has."""
        start, end, attributes = span.start_time, span.end_time, span.attributes
        named = text(attributes.get(attr.SESSION) or attributes.get(attr.CONVERSATION) or None)
        if span.is_received:  # our own are redacted already
            named = self._id(named)
        return {
            "ts": timestamp(start),
            "ts_extra_us": start // 1000 % 1000,
            "trace_id": f"{span.trace_id:032x}",
            "span_id": f"{span.span_id:016x}",
            "parent_span_id": f"{span.parent_id:016x}" if span.parent_id else None,
            "session_id": text(named or self._session or _session_of(span)),
            "user_id": self._id(_user_of(span)),
            "scope": text(span.library),
            **(_NO_LATENCY if end is None else latency(max(0, end // 1000 - start // 1000))),
            "error": self._error(span),
        }

    def _chat(self, row: Row, span: SpanData) -> Row:
        attributes, running = span.attributes, span.end_time is None
        status = attributes.get(attr.STATUS) or ("error" if row["error"] else "ok")
        texts = (
            span.content
            if self._content and isinstance(span.content, ChatContent)
            else ChatContent()
        )
        return {
            **{
                column: read(attributes[key]) if key in attributes else None
                for column, key, read in _CHAT_COLUMNS
            },
            "user_id": row["user_id"],
            "status": "running" if running else text(status),
            "run_id": self._run,
            "calls_made": span.calls_made,
            "borrows": None,
            "process": liveness.this_process() if running else None,
            "success": None if running else int(status == "ok"),
            "system_message": self._text(texts.system),
            "user_message": self._text(texts.user),
            "assistant_message": self._text(texts.answer),
            "invocation_json": texts.invocation and self._json(replace(texts.invocation, size=0)),
            "attributes_json": self._own_attributes(span),
            "revision": span.revision,
        }

    def _tool(self, row: Row, span: SpanData) -> Row:
        content = (
            span.content
            if self._content and isinstance(span.content, ToolContent)
            else ToolContent()
        )
        attributes, error = span.attributes, self._text(content.error) or row["error"]
        is_open = span.end_time is None or attr.PAUSED in attributes
        by_provider = (
            attr.INFERRED in attributes and attributes.get(attr.TOOL_TYPE) == attr.PROVIDER_TOOL
        )
        return {
            **{column: text(attributes.get(key)) for column, key in _TOOL_TEXTS.items()},
            "direct_parent_span_id": row["parent_span_id"],
            "tool_name": text(
                attributes.get(attr.TOOL_NAME) or span.name.removeprefix(f"{attr.EXECUTE_TOOL} ")
            ),
            "args_json": None if content.arguments is None else self._json(content.arguments),
            "result_json": self._json(content.result) if content.has_result else None,
            "error": error,
            "latency_ms": None if by_provider else row["latency_ms"],
            "success": None
            if is_open or attr.SUCCESS_UNKNOWN in attributes
            else int(error is None),
            "inferred": int(bool(attributes.get(attr.INFERRED))),
            "attributes_json": self._own_attributes(span),
            "revision": span.revision,
        }

    def _call(self, row: Row, span: SpanData) -> Row:
        attributes, content = span.attributes, span.content
        call: Row = {column: text(attributes.get(key)) for column, key in _CALL_TEXTS.items()}
        provider, usage, quote = (
            text(attributes.get(attr.PROVIDER)),
            billing.usage(span),
            billing.our_quote(attributes),
        )
        if span.library:
            provider = self._billing.provider(attributes)
            quote = self._billing.quote(span, provider, usage)
            call |= continuations.keys(content) if isinstance(content, CallContent) else {}
        if usage:
            # The one place where the spans' count, which includes cached tokens, becomes the tables'.
            call["input_tokens"], call["output_tokens"] = usage.uncached_input, usage.output
            call["cache_read_tokens"], call["cache_write_tokens"] = (
                usage.cache_read,
                usage.cache_write,
            )
            call["reasoning_tokens"] = None if usage.output is None else usage.reasoning
        tools = attributes.get(attr.TOOL_REQUESTS)
        if tools is None:
            tools = lenient_json.encode(
                content.response.function_requests if isinstance(content, CallContent) else []
            )
        reasons, status = (
            structured(attributes.get(attr.FINISH_REASONS)),
            whole(attributes.get(attr.HTTP_STATUS)),
        )
        recorder_column = "proxy_recorder" if attr.IN_PROXY in attributes else "recorder"
        return call | {
            recorder_column: text(attributes.get(attr.RECORDER)),
            "budget_estimate_usd": lenient_json.money(attributes.get(attr.BUDGET_ESTIMATE)),
            "provider": provider,
            "estimated_cost_usd": quote.cost,
            "cache_saved_usd": quote.cache_saved,
            "input_price": quote.input_price,
            "cache_read_price": quote.cache_read_price,
            "unpriced": int(
                quote.cost is None and not attributes.get(attr.REJECTED) and (status or 0) < 400
            ),
            "replayed": 1 if attributes.get(attr.REPLAYED) else None,
            "replayed_cost_usd": lenient_json.money(attributes.get(attr.REPLAYED_COST)),
            "tool_requests_json": text(tools),
            "outcome": _outcome(span),
            "finish_reason": text(
                reasons[0] if isinstance(reasons, tuple | list) and reasons else reasons or None
            ),
            "http_status": status,
            "attempt": whole(attributes.get(attr.ATTEMPT)) or 1,
            "first_chunk_latency_ms": whole(attributes.get(attr.FIRST_CHUNK), 1000),
            "first_token_latency_ms": whole(attributes.get(attr.FIRST_TOKEN), 1000),
        }

    def _other(self, span: SpanData) -> Row:
        attributes = span.attributes
        kind = (
            "event"
            if attr.EVENT in attributes
            else "phase"
            if attr.PHASE in attributes
            else "other"
        )
        is_ours = kind != "other" or attr.REPEATS_CALL in attributes
        return {
            "kind": kind,
            "name": self._text(
                text(attributes.get(attr.EVENT) or attributes.get(attr.PHASE) or span.name)
            ),
            "chat_span_id": text(attributes.get(attr.CHAT)),
            "attributes_json": self._own_attributes(span, _IN_COLUMNS if is_ours else _OURS),
        }

    def _score(self, row: Row, span: SpanData) -> Row | None:
        """None if the event has no score, as when the evaluation failed. Then it stays an event."""
        given = span.given or {}
        value, label = given.get(attr.EVALUATION_VALUE), given.get(attr.EVALUATION_LABEL)
        try:
            rating = scores.rating(
                given.get(attr.EVALUATION_NAME), label if value is None else value
            )
        except ValueError:
            return None
        comment = self._text(text(given.get(attr.EVALUATION_COMMENT))) if self._content else None
        return {
            name: row[name] for name in ("ts", "ts_extra_us", "trace_id", "span_id", "user_id")
        } | {
            "name": self._text(rating.name),
            "value": rating.value,
            "label": self._text(rating.label or (label if type(label) is str and label else None)),
            "comment": comment and comment[: scores.MAX_COMMENT_CHARACTERS],
            "source": "otlp" if span.library else "python",
        }

    def _error(self, span: SpanData) -> str | None:
        if span.error is None:
            return None
        raised = next((event.attributes for event in span.events if event.name == "exception"), {})
        description = span.error or raised.get("exception.message") if self._content else None
        kind = span.attributes.get(attr.ERROR_TYPE) or raised.get("exception.type")
        return self._text(text(description or kind or "error"))

    def _own_attributes(self, span: SpanData, known: tuple[str, ...] = _IN_COLUMNS) -> str | None:
        own = {key: value for key, value in span.attributes.items() if not key.startswith(known)}
        may_be_the_programs = span.library or (
            span.is_received and span.operation == attr.INVOKE_AGENT
        )
        if known is _IN_COLUMNS and not may_be_the_programs:
            own.pop(attr.USER, None)
        own.update(span.given or ())
        if not self._content:
            own = {
                k: v
                for k, v in own.items()
                if isinstance(v, int | float) or k in self._budget_attributes
            }
        own |= {
            key: msgspec.Raw(value.encode()) for key, value in own.items() if type(value) is Json
        }
        return self._json(own) if own else None

    def _text(self, value: str | None) -> str | None:
        return None if value is None else text(self._redactor.text(value))

    def _id(self, value: str | None) -> str | None:
        return None if value is None else pseudonyms.stored_id(value, self._redactor.text)

    def _json(self, value: object) -> str:
        return self._redactor.body(msgspec.json.encode(value, enc_hook=str)).decode()


def _outcome(call: SpanData) -> str | None:
    if outcome := text(call.attributes.get(attr.OUTCOME)):
        return outcome
    if call.end_time is None and not call.is_received:
        return RUNNING
    return "completed" if call.error is None else "error"


def _user_of(span: SpanData) -> str | None:
    attributes = span.attributes
    user = attributes.get(attr.USER, (span.given or {}).get(attr.USER))
    if user is None and span.library:
        user = next((attributes[key] for key in _OTHER_NAMES_FOR_USER if key in attributes), None)
    return text(user) or None


def _session_of(span: SpanData) -> object:
    """One for each process, or for each day where the sender does not tell its processes apart."""
    given = span.resource or {}
    process = (
        given.get("service.instance.id")
        or given.get("process.pid")
        or span.start_time // (86_400 * 10**9)
    )
    mark = zlib.crc32(ascii((given.get("host.name"), process)).encode())
    return given.get(attr.SESSION) or f"{given.get('service.name') or 'otlp'}@{mark:08x}"


def _awaited_chat(member: Row, span_id: str, attributes: Attributes) -> Row:
    """Another process sends a chat's span when it ends, which a killed one never does."""
    return {
        name: member[name]
        for name in ("ts", "ts_extra_us", "trace_id", "session_id", "user_id", "scope")
    } | {
        **{
            name: text(attributes.get(_TOOL_TEXTS[name]))
            for name in ("helper_name", "dataset_id", "scenario_id")
        },
        "span_id": span_id,
        "status": "running",
        "process": "elsewhere",
        "borrows": BORROWS_ALL,
        "revision": -1,
    }
