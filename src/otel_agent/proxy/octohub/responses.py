"""Translating an answer of Chat Completions to OctoHub's form."""

import secrets
import time

from msgspec import Struct
from starlette.exceptions import HTTPException

from otel_agent.base import attributes as attr
from otel_agent.protocols import BY_NAME, excerpts
from otel_agent.protocols.lenient_json import Object
from otel_agent.protocols.reader import read_response
from otel_agent.protocols.types import Response
from otel_agent.tracing.call import Call

CHAT_COMPLETIONS = BY_NAME["openai-chat"]
MAX_BYTES = excerpts.MAX_TEXT_BYTES  # an answer is only text, and is decoded whole


class _Usage(Struct):
    """Counts a call's tokens in parts that do not overlap. The client cannot parse a null there."""

    input_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    output_tokens: int = 0
    reasoning_tokens: int = 0
    total_tokens: int = 0
    cost: float | None = None
    request_time_ms: int | None = None


# The client stops trying to keep a cache warm once a reply has read nothing from it.
NOT_PREWARMED = {"object": "completion", "output": [], "usage": _Usage(cost=0)}


def new_completion_id() -> str:
    return f"cmpl_{secrets.token_hex(16)}"


def made_up_call_id(completion_id: str, number: int) -> str:
    """Return an id for a tool call. Some hosts give none, and a client needs one to answer."""
    return f"call_{completion_id[-16:]}_{number}"


def translate(completion_id: str, body: bytes, call: Call | None) -> Object:
    """Translate the upstream's response body to OctoHub's form, or raise HTTPException."""
    response = read_response(CHAT_COMPLETIONS, body)
    if response.error:
        raise HTTPException(502, f"The upstream's answer is no completion: {response.error[:500]}")
    started_ns = call.span.start_ns if call else time.time_ns()
    return {
        "id": completion_id,
        "object": "completion",
        "model": response.model,
        "finish_reason": response.finish_reason,
        "output": _output_items(response, completion_id),
        "usage": _usage(response, call),
        "created_at": started_ns // 10**9,
    }


def _output_items(response: Response, completion_id: str) -> list[Object]:
    id_suffix = completion_id.removeprefix("cmpl_")
    items: list[Object] = []
    if response.reasoning:
        content = [{"type": "output_text", "text": response.reasoning}]
        items.append({"type": "reasoning", "id": f"rs_{id_suffix}", "content": content})
    text = response.text or response.refusal
    if text or not response.tool_requests:
        content = [{"type": "output_text", "text": text}]
        items.append(
            {"type": "message", "id": f"msg_{id_suffix}", "role": "assistant", "content": content}
        )
    for number, tool in enumerate(response.tool_requests):
        function_call = {
            "type": "function_call",
            "id": f"fc_{id_suffix}_{number}",
            "call_id": tool.id or made_up_call_id(completion_id, number),
            "name": tool.name,
            "arguments": tool.arguments,
        }
        items.append(function_call)
    return items


def _usage(response: Response, call: Call | None) -> _Usage:
    usage = _Usage()
    counted = response.usage
    if counted:
        output = counted.output or 0
        usage.input_tokens = counted.uncached_input
        usage.cache_read_tokens = counted.cache_read
        usage.cache_write_tokens = counted.cache_write
        usage.reasoning_tokens = min(counted.reasoning, output)
        usage.output_tokens = output - usage.reasoning_tokens
        usage.total_tokens = counted.input + output
    if call and call.span.end_ns:
        usage.cost = call.span.recorded.get(attr.COST)
        usage.request_time_ms = round((call.span.end_ns - call.span.start_ns) / 1e6)
    return usage
