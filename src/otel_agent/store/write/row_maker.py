"""Spans to rows."""

import os
import zlib
from collections.abc import Mapping
from typing import Any

import msgspec

from otel_agent.base import attributes as attr
from otel_agent.base.redaction import Redactor
from otel_agent.pricing import providers
from otel_agent.pricing.prices import Prices, Quote
from otel_agent.protocols import lenient_json
from otel_agent.protocols.types import Charge, Response, Usage
from otel_agent.settings import RUN_VARIABLE, Settings
from otel_agent.spans import CHAT_FIELDS, CallContent, ChatContent, Json, SpanData, ToolContent
from otel_agent.store import senders
from otel_agent.store.db import liveness
from otel_agent.store.db.rows import BORROWS_ALL, Row, Rows, text, timestamp, whole

Attributes = Mapping[str, Any]

_CHAT_COLUMNS = [(field.column, field.attribute, text if field.kind is str else whole) for field in CHAT_FIELDS]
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
}
_OTHER_ID = 0xA5A5A5A5A5A5A5A5
_OURS = ("otel_agent.", attr.SESSION, attr.ERROR_TYPE)
_IN_COLUMNS = (*_OURS, "gen_ai.", attr.COST)


class RowMaker:
    def __init__(self, redactor: Redactor, chosen: Settings, session: str | None) -> None:
        self._redactor, self._content, self._session = redactor, chosen.content, session
        self._prices, self._providers = Prices(chosen.prices), providers.Providers(chosen.providers)
        self._run = os.environ.get(RUN_VARIABLE)

    def batch(self) -> Rows:
        return Rows(unnamed_session=self._session, redact=self._redactor.text)

    def add(self, rows: Rows, span: SpanData) -> None:
        span = senders.translated(span) if span.is_received else span
        row, operation = self._shared(span), span.operation
        key = (row["trace_id"], row["span_id"])
        if operation == attr.INVOKE_AGENT:
            rows.chats[key] = row | self._chat(row, span)
        elif operation == attr.EXECUTE_TOOL:
            rows.tools[key] = row | self._tool(row, span)
        elif operation in attr.CALL_OPERATIONS:
            rows.calls[key] = row | self._call(row, span) | {"revision": int(not span.is_received)}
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
        if not span.library:
            if chat_id := text(span.attributes.get(attr.CHAT)):
                rows.awaited_chats.setdefault((trace_id, chat_id), _awaited_chat(row, chat_id, span.attributes))
            for number, event in enumerate(span.events):
                self.add(rows, span.event_as_span(number, event))
        if span.operation != attr.INVOKE_AGENT:
            return
        chat = rows.chats[trace_id, span_id]
        chat["borrows"] = " ".join(role for role in BORROWS_ALL.split() if not chat[f"{role}_message"])
        if span.library and attr.AGENT_NAME not in span.attributes:
            chat["helper_name"] = self._text(span.name.removeprefix(attr.INVOKE_AGENT).strip() or None)
        if span.library and _usage(span.attributes):
            # A hosted agent reports no calls. If some do come, `dedupe` drops this one.
            ids = {"span_id": f"{span.span_id ^ _OTHER_ID:016x}", "parent_span_id": span_id}
            rows.calls[trace_id, ids["span_id"]] = row | ids | self._call(row, span)

    def _shared(self, span: SpanData) -> Row:
        """The columns that every table of spans has."""
        start, end, attributes = span.start_time, span.end_time, span.attributes
        latency_us = None if end is None else max(0, end // 1000 - start // 1000)
        session = attributes.get(attr.SESSION) or attributes.get(attr.CONVERSATION) or self._session
        return {
            "ts": timestamp(start),
            "ts_extra_us": start // 1000 % 1000,
            "trace_id": f"{span.trace_id:032x}",
            "span_id": f"{span.span_id:016x}",
            "parent_span_id": f"{span.parent_id:016x}" if span.parent_id else None,
            "session_id": text(session or _session_of(span)),
            "scope": text(span.library),
            "latency_ms": None if latency_us is None else (latency_us + 500) // 1000,
            "latency_extra_us": None if latency_us is None else (latency_us + 500) % 1000 - 500,
            "error": self._error(span),
        }

    def _chat(self, row: Row, span: SpanData) -> Row:
        attributes, running = span.attributes, span.end_time is None
        status = attributes.get(attr.STATUS) or ("error" if row["error"] else "ok")
        texts = span.content if self._content and isinstance(span.content, ChatContent) else ChatContent()
        return {
            **{column: read(attributes[key]) if key in attributes else None for column, key, read in _CHAT_COLUMNS},
            "status": "running" if running else text(status),
            "run_id": self._run,
            "borrows": None,
            "process": liveness.this_process() if running else None,
            "success": None if running else int(status == "ok"),
            "system_message": self._text(texts.system),
            "user_message": self._text(texts.user),
            "assistant_message": self._text(texts.answer),
            "attributes_json": self._own_attributes(span),
            "revision": span.revision,
        }

    def _tool(self, row: Row, span: SpanData) -> Row:
        content = span.content if self._content and isinstance(span.content, ToolContent) else ToolContent()
        attributes, error = span.attributes, self._text(content.error) or row["error"]
        is_open = span.end_time is None or attr.PAUSED in attributes
        by_provider = attr.INFERRED in attributes and attributes.get(attr.TOOL_TYPE) == attr.PROVIDER_TOOL
        return {
            **{column: text(attributes.get(key)) for column, key in _TOOL_TEXTS.items()},
            "direct_parent_span_id": row["parent_span_id"],
            "tool_name": text(attributes.get(attr.TOOL_NAME) or span.name.removeprefix(f"{attr.EXECUTE_TOOL} ")),
            "args_json": None if content.arguments is None else self._json(content.arguments),
            "result_json": self._json(content.result) if content.has_result else None,
            "error": error,
            "latency_ms": None if by_provider else row["latency_ms"],
            "success": None if is_open or attr.SUCCESS_UNKNOWN in attributes else int(error is None),
            "inferred": int(bool(attributes.get(attr.INFERRED))),
            "attributes_json": self._own_attributes(span),
            "revision": span.revision,
        }

    def _call(self, row: Row, span: SpanData) -> Row:
        attributes, content = span.attributes, span.content
        call: Row = {column: text(attributes.get(key)) for column, key in _CALL_TEXTS.items()}
        provider, usage, quote = text(attributes.get(attr.PROVIDER)), _usage(attributes), _quote(attributes)
        if span.library:
            provider = self._provider(provider, attributes, call["response_model"] or call["request_model"])
            if usage and usage.input < (cached := usage.cache_read + usage.cache_write):  # Anthropic's own way to count
                usage = msgspec.structs.replace(usage, input=usage.input + cached)
        if usage:
            # The one place where the spans' count, which includes cached tokens, becomes the tables'.
            call["input_tokens"], call["output_tokens"] = usage.uncached_input, usage.output
            call["cache_read_tokens"], call["cache_write_tokens"] = usage.cache_read, usage.cache_write
            call["reasoning_tokens"] = None if usage.output is None else usage.reasoning
        if usage and span.library:
            quote = self._price(call, provider, usage, quote.cost, span)
        tools = attributes.get(attr.TOOL_REQUESTS)
        if tools is None:
            tools = lenient_json.encode(content.response.function_requests if isinstance(content, CallContent) else [])
        reasons, status = attributes.get(attr.FINISH_REASONS), whole(attributes.get(attr.HTTP_STATUS))
        return call | {
            "provider": provider,
            "estimated_cost_usd": quote.cost,
            "cache_saved_usd": quote.cache_saved,
            "input_price": quote.input_price,
            "cache_read_price": quote.cache_read_price,
            "unpriced": int(quote.cost is None and not attributes.get(attr.REJECTED) and (status or 0) < 400),
            "replayed": 1 if attributes.get(attr.REPLAYED) else None,
            "replayed_cost_usd": lenient_json.money(attributes.get(attr.REPLAYED_COST)),
            "tool_requests_json": text(tools),
            "outcome": text(attributes.get(attr.OUTCOME)) or ("error" if row["error"] else "completed"),
            "finish_reason": text(reasons[0] if isinstance(reasons, tuple | list) and reasons else reasons or None),
            "http_status": status,
            "attempt": whole(attributes.get(attr.ATTEMPT)) or 1,
            "first_chunk_latency_ms": whole(attributes.get(attr.FIRST_CHUNK), 1000),
            "first_token_latency_ms": whole(attributes.get(attr.FIRST_TOKEN), 1000),
        }

    def _price(self, call: Row, provider: str | None, usage: Usage, stated: float | None, span: SpanData) -> Quote:
        model = call["response_model"] or call["request_model"]
        one_hour = lenient_json.count(span.attributes.get("anthropic.usage.cache_creation.ephemeral_1h_input_tokens"))
        response = Response(model=call["response_model"], charges=[Charge(usage, cache_write_1h=one_hour or 0)])
        for seller in filter(None, (provider, providers.maker(model))):
            quote = self._prices.quote(seller, call["request_model"], response, span.start_time)
            if quote.cost is not None:
                return quote
        if stated is not None:
            return Quote(stated)
        return self._prices.quote("", call["request_model"], response, span.start_time)

    def _provider(self, named: str | None, attributes: Attributes, model: str | None) -> str | None:
        """A library names the maker of the SDK, also when that talks to another host."""
        name = providers.usual_name(named) if named else None
        host = lenient_json.name(attributes.get(attr.SERVER_ADDRESS))
        if host and name in (None, "openai", "anthropic"):
            return text(self._providers.identify(host, whole(attributes.get("server.port")), "/", model))
        return name

    def _other(self, span: SpanData) -> Row:
        attributes = span.attributes
        kind = "event" if attr.EVENT in attributes else "phase" if attr.PHASE in attributes else "other"
        is_ours = kind != "other" or attr.REPEATS_CALL in attributes
        return {
            "kind": kind,
            "name": self._text(text(attributes.get(attr.EVENT) or attributes.get(attr.PHASE) or span.name)),
            "chat_span_id": text(attributes.get(attr.CHAT)),
            "attributes_json": self._own_attributes(span, _IN_COLUMNS if is_ours else _OURS),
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
        own.update(span.given or ())
        if not self._content:
            own = {key: value for key, value in own.items() if isinstance(value, int | float)}
        own |= {key: msgspec.Raw(value.encode()) for key, value in own.items() if type(value) is Json}
        return self._json(own) if own else None

    def _text(self, value: str | None) -> str | None:
        return None if value is None else text(self._redactor.text(value))

    def _json(self, value: object) -> str:
        return self._redactor.body(msgspec.json.encode(value, enc_hook=str)).decode()


def _session_of(span: SpanData) -> object:
    """One for each process, or for each day where the sender does not tell its processes apart."""
    given = span.resource or {}
    process = given.get("service.instance.id") or given.get("process.pid") or span.start_time // (86_400 * 10**9)
    mark = zlib.crc32(ascii((given.get("host.name"), process)).encode())
    return given.get(attr.SESSION) or f"{given.get('service.name') or 'otlp'}@{mark:08x}"


def _awaited_chat(member: Row, span_id: str, attributes: Attributes) -> Row:
    """Another process sends a chat's span when it ends, which a killed one never does."""
    return {name: member[name] for name in ("ts", "ts_extra_us", "trace_id", "session_id", "scope")} | {
        **{name: text(attributes.get(_TOOL_TEXTS[name])) for name in ("helper_name", "dataset_id", "scenario_id")},
        "span_id": span_id,
        "status": "running",
        "process": "elsewhere",
        "borrows": BORROWS_ALL,
        "revision": -1,
    }


def _quote(attributes: Attributes) -> Quote:
    keys = (attr.COST, attr.INPUT_PRICE, attr.CACHE_READ_PRICE)
    cost, *prices = (lenient_json.money(attributes.get(key)) for key in keys)
    saved = attributes.get(attr.CACHE_SAVED)
    return Quote(cost, saved if type(saved) is float and abs(saved) < 1e15 else None, *prices)


def _usage(attributes: Attributes) -> Usage | None:
    def count(name: str) -> int | None:
        return lenient_json.count(attributes.get(attr.USAGE + name))

    if (all_input := count(attr.INPUT_TOKENS)) is None:
        return None
    output = count(attr.OUTPUT_TOKENS)
    output = output or 0 if attributes.get(attr.OPERATION) == "embeddings" else output
    parts = (attr.CACHE_READ_TOKENS, attr.CACHE_WRITE_TOKENS, attr.REASONING_TOKENS)
    return Usage(all_input, output, *(count(name) or 0 for name in parts))
