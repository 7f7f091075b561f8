"""Spans to rows. The spans are ours, with content beside them, or anybody's in the GenAI conventions."""

import os
import zlib
from collections.abc import Mapping
from typing import Any

import msgspec
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.trace import StatusCode

from otel_agent.base import attributes as attr
from otel_agent.base.redaction import Redactor
from otel_agent.pricing import providers
from otel_agent.pricing.prices import Prices, Quote
from otel_agent.protocols import lenient_json
from otel_agent.protocols.types import Charge, Response, Usage
from otel_agent.settings import RUN_VARIABLE, Settings
from otel_agent.spans import CallContent, ChatContent, Content, Json, SpanData, ToolContent
from otel_agent.store import senders
from otel_agent.store.db import liveness
from otel_agent.store.db.rows import BORROWS_ALL, Row, Rows, text, timestamp, whole
from otel_agent.store.senders.attribute_content import content_of

Attributes = Mapping[str, Any]

_CHAT_TEXTS = {
    "helper_name": attr.AGENT_NAME,
    "prompt_version": attr.PROMPT_VERSION,
    "mode": attr.MODE,
    "workflow_key": attr.WORKFLOW_KEY,
    "dataset_id": attr.DATASET_ID,
    "scenario_id": attr.SCENARIO_ID,
    "parent_chat_span_id": attr.PARENT_CHAT,
}
_CHAT_NUMBERS = {
    "workflow_node_id": attr.WORKFLOW_NODE_ID,
    "first_chunk_latency_ms": attr.CHAT_FIRST_CHUNK_MS,
    "first_token_latency_ms": attr.CHAT_FIRST_TOKEN_MS,
    **{f"{phase}_ms": key for phase, key in attr.PHASE_MS.items()},
}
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

    def add(self, rows: Rows, span: ReadableSpan) -> None:
        recorded = isinstance(span, SpanData)
        attributes, context = span.attributes or {} if recorded else senders.current(span), span.context
        key = (f"{context.trace_id:032x}", f"{context.span_id:016x}")
        start, end = span.start_time or 0, span.end_time
        latency_us = None if end is None else max(0, end // 1000 - start // 1000)
        row: Row = {
            "ts": timestamp(start),
            "ts_extra_us": start // 1000 % 1000,
            "trace_id": key[0],
            "span_id": key[1],
            "parent_span_id": f"{span.parent.span_id:016x}" if span.parent else None,
            "session_id": text(attributes.get(attr.SESSION) or attributes.get(attr.CONVERSATION) or self._session)
            or _session_of(span),
            "scope": "" if recorded else text(senders.scope_of(span)),
            "latency_ms": None if latency_us is None else (latency_us + 500) // 1000,
            "latency_extra_us": None if latency_us is None else (latency_us + 500) % 1000 - 500,
            "error": self._error(span, attributes),
        }
        operation = None if attr.REPEATS_CALL in attributes else attributes.get(attr.OPERATION)
        content: Content | None
        if isinstance(span, SpanData):
            content, revision = span.content, span.revision
        else:
            content, revision = content_of(operation, attributes), 0
            rows.received_traces.add(key[0])
            if not row["scope"] and (chat_id := text(attributes.get(attr.CHAT))):
                rows.awaited_chats.setdefault((key[0], chat_id), _awaited_chat(row, chat_id, attributes))
            if isinstance(content, CallContent) and span.dropped_attributes:
                content.cut = True
        kept = content if self._content else None
        if operation == attr.INVOKE_AGENT:
            rows.chats[key] = row | self._chat(row, attributes, kept) | {"revision": revision}
            if not recorded:
                lacks = (role for role in BORROWS_ALL.split() if not rows.chats[key][f"{role}_message"])
                rows.chats[key]["borrows"] = " ".join(lacks)
                if row["scope"] and attr.AGENT_NAME not in attributes:
                    rows.chats[key]["helper_name"] = self._text(
                        span.name.removeprefix(attr.INVOKE_AGENT).strip() or None
                    )
                if row["scope"] and _usage(attributes):
                    # A hosted agent reports no calls. If some do come, `repeats` drops this one.
                    ids = {"span_id": f"{context.span_id ^ _OTHER_ID:016x}", "parent_span_id": key[1]}
                    rows.calls[key[0], ids["span_id"]] = row | ids | self._call(row, span, attributes, None)
        elif operation == attr.EXECUTE_TOOL:
            rows.tools[key] = row | self._tool(row, span, attributes, kept) | {"revision": revision}
        elif operation in attr.CALL_OPERATIONS:
            rows.calls[key] = row | self._call(row, span, attributes, content) | {"revision": int(recorded)}
            if isinstance(kept, CallContent):
                rows.contents[key] = kept
            elif isinstance(span, SpanData) and span.lost_content:
                rows.calls[key]["cut"] = 1
        else:
            rows.others[key] = row | self._other(span, attributes)

    def _chat(self, row: Row, attributes: Attributes, content: Content | None) -> Row:
        status = attributes.get(attr.STATUS) or ("error" if row["error"] else "ok")
        running = row["latency_ms"] is None
        texts = content if isinstance(content, ChatContent) else ChatContent()
        return {
            **{column: text(attributes.get(key)) for column, key in _CHAT_TEXTS.items()},
            **{column: whole(attributes[key]) if key in attributes else None for column, key in _CHAT_NUMBERS.items()},
            "status": "running" if running else text(status),
            "run_id": self._run,
            "borrows": None,
            "process": liveness.this_process() if running else None,
            "success": None if running else int(status == "ok"),
            "system_message": self._text(texts.system),
            "user_message": self._text(texts.user),
            "assistant_message": self._text(texts.answer),
            "attributes_json": self._own_attributes(attributes),
        }

    def _tool(self, row: Row, span: ReadableSpan, attributes: Attributes, content: Content | None) -> Row:
        content = content if isinstance(content, ToolContent) else ToolContent()
        error = self._text(content.error) or row["error"]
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
            "attributes_json": self._own_attributes(attributes),
        }

    def _call(self, row: Row, span: ReadableSpan, attributes: Attributes, content: Content | None) -> Row:
        call: Row = {column: text(attributes.get(key)) for column, key in _CALL_TEXTS.items()}
        provider, usage, quote = text(attributes.get(attr.PROVIDER)), _usage(attributes), _quote(attributes)
        if row["scope"]:
            provider = self._provider(provider, attributes, call["response_model"] or call["request_model"])
            if usage and usage.input < (cached := usage.cache_read + usage.cache_write):  # Anthropic's own way to count
                usage = msgspec.structs.replace(usage, input=usage.input + cached)
        if usage:
            # The one place where the spans' count, which includes cached tokens, becomes the tables'.
            call["input_tokens"], call["output_tokens"] = usage.uncached_input, usage.output
            call["cache_read_tokens"], call["cache_write_tokens"] = usage.cache_read, usage.cache_write
            call["reasoning_tokens"] = None if usage.output is None else usage.reasoning
        if usage and row["scope"]:
            quote = self._price(call, provider, usage, quote.cost, span)
        cost = quote.cost
        tools = attributes.get(attr.TOOL_REQUESTS)
        if tools is None:
            tools = lenient_json.encode(content.response.function_requests if isinstance(content, CallContent) else [])
        reasons, status = attributes.get(attr.FINISH_REASONS), whole(attributes.get(attr.HTTP_STATUS))
        return call | {
            "provider": provider,
            "estimated_cost_usd": cost,
            "cache_saved_usd": quote.cache_saved,
            "input_price": quote.input_price,
            "cache_read_price": quote.cache_read_price,
            "unpriced": int(cost is None and not attributes.get(attr.REJECTED) and (status or 0) < 400),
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

    def _price(self, call: Row, provider: str | None, usage: Usage, stated: float | None, span: ReadableSpan) -> Quote:
        model = call["response_model"] or call["request_model"]
        one_hour = lenient_json.count(
            (span.attributes or {}).get("anthropic.usage.cache_creation.ephemeral_1h_input_tokens")
        )
        response = Response(model=call["response_model"], charges=[Charge(usage, cache_write_1h=one_hour or 0)])
        for seller in filter(None, (provider, providers.maker(model))):
            quote = self._prices.quote(seller, call["request_model"], response, span.start_time or 0)
            if quote.cost is not None:
                return quote
        return (
            self._prices.quote("", call["request_model"], response, span.start_time or 0)
            if stated is None
            else Quote(stated)
        )

    def _provider(self, named: str | None, attributes: Attributes, model: str | None) -> str | None:
        """A library names the maker of the SDK, also when that talks to another host."""
        name, host = (
            providers.usual_name(named) if named else None,
            lenient_json.name(attributes.get(attr.SERVER_ADDRESS)),
        )
        if host and name in (None, "openai", "anthropic"):
            return text(self._providers.identify(host, whole(attributes.get("server.port")), "/", model))
        return name

    def _other(self, span: ReadableSpan, attributes: Attributes) -> Row:
        kind = "event" if attr.EVENT in attributes else "phase" if attr.PHASE in attributes else "other"
        is_ours = kind != "other" or attr.REPEATS_CALL in attributes
        return {
            "kind": kind,
            "name": self._text(text(attributes.get(attr.EVENT) or attributes.get(attr.PHASE) or span.name)),
            "chat_span_id": text(attributes.get(attr.CHAT)),
            "attributes_json": self._own_attributes(attributes, _IN_COLUMNS if is_ours else _OURS),
        }

    def _error(self, span: ReadableSpan, attributes: Attributes) -> str | None:
        if span.status.status_code is not StatusCode.ERROR:
            return None
        raised = next((event.attributes or {} for event in span.events if event.name == "exception"), {})
        description = span.status.description or raised.get("exception.message") if self._content else None
        return self._text(
            text(description or attributes.get(attr.ERROR_TYPE) or raised.get("exception.type") or "error")
        )

    def _own_attributes(self, attributes: Attributes, known: tuple[str, ...] = _IN_COLUMNS) -> str | None:
        own = {key: value for key, value in attributes.items() if not key.startswith(known)}
        if not self._content:
            own = {key: value for key, value in own.items() if isinstance(value, int | float)}
        own |= {key: msgspec.Raw(value.encode()) for key, value in own.items() if type(value) is Json}
        return self._json(own) if own else None

    def _text(self, value: str | None) -> str | None:
        return None if value is None else text(self._redactor.text(value))

    def _json(self, value: object) -> str:
        return self._redactor.body(msgspec.json.encode(value, enc_hook=str)).decode()


def _session_of(span: ReadableSpan) -> str | None:
    """One for each process, or for each day where the sender does not tell its processes apart."""
    given = span.resource.attributes
    process = given.get("service.instance.id") or given.get("process.pid") or (span.start_time or 0) // (86_400 * 10**9)
    mark = zlib.crc32(ascii((given.get("host.name"), process)).encode())
    return text(given.get(attr.SESSION) or f"{given.get('service.name') or 'otlp'}@{mark:08x}")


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
    cost, *prices = (
        lenient_json.money(attributes.get(key)) for key in (attr.COST, attr.INPUT_PRICE, attr.CACHE_READ_PRICE)
    )
    saved = attributes.get(attr.CACHE_SAVED)
    return Quote(cost, saved if type(saved) is float and abs(saved) < 1e15 else None, *prices)


def _usage(attributes: Attributes) -> Usage | None:
    def count(name: str) -> int | None:
        return lenient_json.count(attributes.get(attr.USAGE + name))

    if (all_input := count(attr.INPUT_TOKENS)) is None:
        return None
    output = count(attr.OUTPUT_TOKENS)
    return Usage(
        all_input,
        output or 0 if attributes.get(attr.OPERATION) == "embeddings" else output,
        count(attr.CACHE_READ_TOKENS) or 0,
        count(attr.CACHE_WRITE_TOKENS) or 0,
        count(attr.REASONING_TOKENS) or 0,
    )
