"""A session's calls, and their bodies."""

import base64

from msgspec import Struct, structs

from otel_agent.analysis.session.tree import Session
from otel_agent.protocols import BY_NAME
from otel_agent.protocols.endpoints.endpoint import Endpoint
from otel_agent.store.read import contents
from otel_agent.store.read.records import CallRecord
from otel_agent.store.read.totals import Totals


class CallSummary(Struct):
    """Holds the figures of one call."""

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


class Bodies(Struct):
    """Holds the bytes that one call sent and received."""

    number: int
    parts: dict[str, bytes | None]  # the request and the response; None if one is not stored
    cut: bool


def describe(session: Session, call: CallRecord) -> CallSummary:
    """Return the figures of a call."""
    chat = session.chat_of.get(call)
    return CallSummary(
        call=session.call_numbers[call],
        request=chat.request if chat else None,
        trace_id=call.trace_id,
        span_id=call.span_id,
        ts=call.ts,
        provider=call.provider,
        request_model=call.request_model,
        response_model=call.response_model,
        response_id=call.response_id,
        input_tokens=call.input_tokens,
        output_tokens=call.output_tokens,
        cache_read_tokens=call.cache_read_tokens,
        cache_write_tokens=call.cache_write_tokens,
        reasoning_tokens=call.reasoning_tokens,
        latency_ms=call.latency_ms,
        first_token_latency_ms=call.first_token_latency_ms,
        outcome=call.outcome,
        http_status=call.http_status,
        attempt=call.attempt,
        finish_reason=call.finish_reason,
        error=call.error,
        cost_usd=Totals.of_record(call).cost_usd,
        tools=[str(request.get("name")) for request in call.tool_requests],
        replayed=bool(call.replayed),
    )


def bodies(session: Session, call: CallRecord) -> Bodies:
    """Read the request body and the response body of a call."""
    parts = {
        "request": contents.read_request_body(session.store, call),
        "response": contents.read_body(session.store, call.response_body_id),
    }
    return Bodies(number=session.call_numbers[call], parts=parts, cut=bool(call.cut))


def as_json(session: Session, call: CallRecord, with_bodies: bool) -> dict[str, object]:
    """Return a call's fields for JSON. A body that is not text gets a field in base64."""
    fields = structs.asdict(describe(session, call))
    if not with_bodies:
        return fields
    for part, body in bodies(session, call).parts.items():
        forms = {} if body is None else text_or_base64(body)
        fields[f"{part}_body"] = forms.get("text")
        if "base64" in forms:
            fields[f"{part}_body_base64"] = forms["base64"]
    return fields


def text_or_base64(body: bytes) -> dict[str, str]:
    """Return a body under the key "text", or under "base64" if it is not UTF-8."""
    try:
        return {"text": body.decode()}
    except UnicodeDecodeError:
        return {"base64": base64.b64encode(body).decode()}


def why_it_cannot_be_rerun(call: CallRecord) -> str | None:
    """Say what in a call's row keeps `rerun` from sending it again, if anything does."""
    if call.cut:
        return "it was over the size limit, so only a part of it is stored"
    if call.request_frame_id is None:
        return "its request was never stored (OTEL_AGENT_CONTENT=0, or another library recorded it)"
    if not call.has_its_real_bodies:
        return "its request was never stored, but only a transcript's or a library's report of it"
    if isinstance(BY_NAME.get(call.protocol or ""), Endpoint):
        return f"it is a call of the kind {call.protocol}, and rerun sends only chats"
    return None
