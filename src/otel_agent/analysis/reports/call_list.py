"""A session's calls, and their bodies."""

from msgspec import Struct

from otel_agent.analysis.session.tree import Session
from otel_agent.store.read import contents
from otel_agent.store.read.records import CallRecord


class CallSummary(Struct):
    call: int
    request: int | None
    trace_id: str | None
    span_id: str | None
    ts: str
    provider: str | None
    request_model: str | None
    response_model: str | None
    response_id: str | None
    input_tokens: int | None  # without cached ones
    output_tokens: int | None
    cache_read_tokens: int | None
    cache_write_tokens: int | None
    reasoning_tokens: int | None
    latency_ms: int | None
    first_token_latency_ms: int | None
    outcome: str | None
    http_status: int | None
    attempt: int | None
    finish_reason: str | None
    error: str | None
    cost_usd: float | None
    tools: list[str]
    replayed: bool


def describe(session: Session, call: CallRecord) -> CallSummary:
    chat = session.chat_of.get(call)
    cost = 0.0 if call.estimated_cost_usd is None and not call.unpriced else call.estimated_cost_usd
    tools = [str(request.get("name")) for request in call.tool_requests]
    fields = {name: getattr(call, name) for name in CallSummary.__struct_fields__[2:-3]}
    return CallSummary(
        session.call_numbers[call],
        chat.request if chat else None,
        **fields,
        cost_usd=cost,
        tools=tools,
        replayed=bool(call.replayed),
    )


def bodies(session: Session, call: CallRecord) -> dict[str, bytes | None]:
    """None is not stored."""
    store = session.store
    return {
        "request": contents.read_request_body(store, call),
        "response": contents.read_body(store, call.response_body_id),
    }
