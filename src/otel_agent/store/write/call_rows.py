"""The columns of a model call, from its span's attributes."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from otel_agent.base import attributes as attr
from otel_agent.pricing.prices import Quote
from otel_agent.protocols import lenient_json
from otel_agent.protocols.endpoints.usage import WITHOUT_OUTPUT
from otel_agent.protocols.lenient_json import count, money
from otel_agent.protocols.types import Usage
from otel_agent.spans import CallContent, SpanData
from otel_agent.store.db.rows import RUNNING, Row, as_int, as_text

Attributes = Mapping[str, Any]

_TEXT_COLUMNS = {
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
_MAX_SAVING_USD = 1e15


class CallBill(NamedTuple):
    """Who served a call, its tokens, and what they cost."""

    provider: str | None
    usage: Usage | None
    quote: Quote


def stated_usage(span: SpanData) -> Usage | None:
    """Return a call's tokens as its span gives them, or None if it does not give the input."""
    attributes = span.attributes
    input_tokens = count(attributes.get(attr.USAGE + attr.INPUT_TOKENS))
    if input_tokens is None:
        return None
    output_tokens = count(attributes.get(attr.USAGE + attr.OUTPUT_TOKENS))
    if span.operation in WITHOUT_OUTPUT:
        output_tokens = output_tokens or 0
    return Usage(
        input=input_tokens,
        output=output_tokens,
        cache_read=count(attributes.get(attr.USAGE + attr.CACHE_READ_TOKENS)) or 0,
        cache_write=count(attributes.get(attr.USAGE + attr.CACHE_WRITE_TOKENS)) or 0,
        reasoning=count(attributes.get(attr.USAGE + attr.REASONING_TOKENS)) or 0,
    )


def stated_bill(span: SpanData) -> CallBill:
    """Return the bill of a call that otel-agent recorded, and so has priced already."""
    attributes = span.attributes
    saved = attributes.get(attr.CACHE_SAVED)
    is_an_amount = type(saved) is float and abs(saved) < _MAX_SAVING_USD  # it may be negative
    quote = Quote(
        cost=money(attributes.get(attr.COST)),
        cache_saved=saved if is_an_amount else None,
        input_price=money(attributes.get(attr.INPUT_PRICE)),
        cache_read_price=money(attributes.get(attr.CACHE_READ_PRICE)),
    )
    return CallBill(as_text(attributes.get(attr.PROVIDER)), stated_usage(span), quote)


def call_columns(span: SpanData, bill: CallBill) -> Row:
    """Return the columns that only a call has, apart from those of its content."""
    attributes = span.attributes
    status = as_int(attributes.get(attr.HTTP_STATUS))
    is_free = attributes.get(attr.REJECTED) or (status or 0) >= 400
    is_unknown = bill.quote.cost is None and not is_free
    recorder_column = "proxy_recorder" if attr.IN_PROXY in attributes else "recorder"
    return {
        **{column: as_text(attributes.get(key)) for column, key in _TEXT_COLUMNS.items()},
        **_token_columns(bill.usage),
        recorder_column: as_text(attributes.get(attr.RECORDER)),
        "budget_estimate_usd": money(attributes.get(attr.BUDGET_ESTIMATE)),
        "provider": bill.provider,
        "estimated_cost_usd": bill.quote.cost,
        "cache_saved_usd": bill.quote.cache_saved,
        "input_price": bill.quote.input_price,
        "cache_read_price": bill.quote.cache_read_price,
        "unpriced": int(is_unknown or attr.PARTIAL_USAGE in attributes),
        "replayed": 1 if attributes.get(attr.REPLAYED) else None,
        "replayed_cost_usd": money(attributes.get(attr.REPLAYED_COST)),
        "tool_requests_json": _tool_requests_json(span),
        "outcome": _outcome(span),
        "finish_reason": _first_finish_reason(attributes.get(attr.FINISH_REASONS)),
        "http_status": status,
        "attempt": as_int(attributes.get(attr.ATTEMPT)) or 1,
        "first_chunk_latency_ms": as_int(attributes.get(attr.FIRST_CHUNK), 1000),
        "first_token_latency_ms": as_int(attributes.get(attr.FIRST_TOKEN), 1000),
    }


def _token_columns(usage: Usage | None) -> Row:
    """Return the token columns. A span's input includes the cached tokens, and a row's does not."""
    if usage is None:
        return {}
    return {
        "input_tokens": usage.uncached_input,
        "output_tokens": usage.output,
        "cache_read_tokens": usage.cache_read,
        "cache_write_tokens": usage.cache_write,
        "reasoning_tokens": None if usage.output is None else usage.reasoning,
    }


def _tool_requests_json(span: SpanData) -> str | None:
    stated = span.attributes.get(attr.TOOL_REQUESTS)
    if stated is not None:
        return as_text(stated)
    if isinstance(span.content, CallContent):
        return as_text(lenient_json.encode(span.content.response.function_requests))
    return "[]"


def _outcome(call: SpanData) -> str:
    stated = as_text(call.attributes.get(attr.OUTCOME))
    if stated:
        return stated
    if call.end_time is None and not call.is_received:
        return RUNNING
    return "completed" if call.error is None else "error"


def _first_finish_reason(reasons: Any) -> str | None:
    """Read the attribute, which some senders give as JSON or as a single reason."""
    if isinstance(reasons, str):
        reasons = lenient_json.structure(reasons)
    if not reasons:
        return None
    if isinstance(reasons, tuple | list):
        return as_text(reasons[0])
    return as_text(reasons)
