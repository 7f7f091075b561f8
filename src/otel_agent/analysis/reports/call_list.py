"""A session's calls, and their bodies."""

import base64

from msgspec import Struct, structs

from otel_agent.analysis.session import figures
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


class Bodies(Struct):
    number: int
    parts: dict[str, bytes | None]  # the request and the response; None if one is not stored
    cut: bool


def describe(session: Session, call: CallRecord) -> CallSummary:
    chat = session.chat_of.get(call)
    cost = figures.bill([call]).cost_usd
    tools = [str(request.get("name")) for request in call.tool_requests]
    fields = {name: getattr(call, name) for name in CallSummary.__struct_fields__[2:-3]}
    number, request = session.call_numbers[call], chat.request if chat else None
    return CallSummary(
        number, request, **fields, cost_usd=cost, tools=tools, replayed=bool(call.replayed)
    )


def bodies(session: Session, call: CallRecord) -> Bodies:
    parts = {"request": contents.read_request_body(session.store, call)}
    parts["response"] = contents.read_body(session.store, call.response_body_id)
    return Bodies(session.call_numbers[call], parts, bool(call.cut))


def as_json(session: Session, call: CallRecord, with_bodies: bool) -> dict[str, object]:
    fields = structs.asdict(describe(session, call))
    for part, body in bodies(session, call).parts.items() if with_bodies else ():
        forms = text_or_base64(body) if body is not None else {}
        fields[f"{part}_body"] = forms.get("text")
        fields |= {f"{part}_body_base64": forms["base64"]} if "base64" in forms else {}
    return fields


def text_or_base64(body: bytes) -> dict[str, str]:
    try:
        return {"text": body.decode()}
    except UnicodeDecodeError:
        return {"base64": base64.b64encode(body).decode()}
