"""OctoHub's form of `POST /v1/completions`, answered by an upstream that speaks Chat Completions."""

import secrets
import time
from typing import Any

import msgspec
from msgspec import Struct
from starlette.exceptions import HTTPException

from otel_agent.base import attributes as attr
from otel_agent.protocols import BY_NAME, excerpts, lenient_json
from otel_agent.protocols.lenient_json import Object, joined_text
from otel_agent.protocols.reader import read_response
from otel_agent.protocols.types import Response
from otel_agent.proxy import stored_calls
from otel_agent.proxy.routing import Route, Router
from otel_agent.proxy.usage_reports import CompletionUsage
from otel_agent.rules.replay import redaction_rule_in
from otel_agent.store.db.snapshots import Snapshot
from otel_agent.store.read import contents
from otel_agent.tracing.call import Call

UPSTREAM_PATH = "/v1/chat/completions"
# A conversation and its answer are only text, and are decoded whole.
MAX_ANSWER_BYTES = excerpts.MAX_TEXT_BYTES
_MAX_CONVERSATION_BYTES = 8 << 20

_FIELDS = msgspec.json.Decoder(dict[str, msgspec.Raw])
_CHAT = BY_NAME["openai-chat"]
_ONLY_NEW_NAME = (
    "openai.com",
    "azure.com",
)  # for the limit on output; many other hosts know only `max_tokens`


class _Item(Struct):
    type: str = "message"
    role: str = "user"
    content: str | list[Object] = ""
    call_id: str = ""
    output: Any = ""


class Completion(Struct):
    model: str
    input: str | list[_Item]
    instructions: str | None = None
    previous_completion_id: str | None = None
    temperature: float | None = None
    max_output_tokens: int | None = None
    tools: list[Object] | None = None


def read(path: str, body: bytes) -> Completion | None:
    """None for any other request, such as one in OpenAI's form."""
    if path != "/v1/completions":
        return None
    fields = lenient_json.decode_as(_FIELDS, body) or {}
    if "input" not in fields or "prompt" in fields:
        return None
    _check_size(body)
    try:
        return msgspec.convert(lenient_json.decode(body), Completion)
    except msgspec.ValidationError as error:
        raise HTTPException(400, f"The completion request is malformed: {error}.") from None


def _check_size(body: bytes) -> None:
    if len(body) > _MAX_CONVERSATION_BYTES:
        raise HTTPException(
            413, f"The conversation is over the limit of {_MAX_CONVERSATION_BYTES >> 20} MiB."
        )


def new_id() -> str:
    return f"cmpl_{secrets.token_hex(16)}"


def conversation(
    store: Snapshot, completion_id: str, key_id: str | None
) -> tuple[list[Any], str | None]:
    """The messages up to and with that completion's answer, and its session."""
    if (call := stored_calls.completion(store, completion_id, key_id)) is None:
        raise HTTPException(
            400, f'previous_completion_id: there is no completion "{completion_id[:200]}".'
        )
    if not call.history_id:
        raise HTTPException(
            400, f'previous_completion_id: the text of "{completion_id}" was not stored.'
        )
    said = read_response(_CHAT, contents.read_body(store, call.response_body_id) or b"")
    answer: Object = {
        "role": "assistant",
        "content": said.text or said.refusal or (None if said.tool_requests else ""),
    }
    if said.tool_requests:
        functions = [
            (call_id, {"name": one.name, "arguments": one.arguments})
            for call_id, one in _asked(said, completion_id)
        ]
        answer["tool_calls"] = [
            {"id": call_id, "type": "function", "function": one} for call_id, one in functions
        ]
    messages = [*map(lenient_json.decode, contents.read_history(store, call.history_id)), answer]
    if rule := redaction_rule_in(msgspec.json.encode(messages)):
        problem = f'a secret was redacted from "{completion_id}" ({rule}), so send the conversation in input'
        raise HTTPException(400, f"previous_completion_id: {problem}.")
    return messages, call.session_id


def route(router: Router, asked: Completion, earlier: list[Any]) -> Route:
    model, upstream = router.named(asked.model)
    url, key = router.upstream("openai", upstream, UPSTREAM_PATH)
    if asked.instructions:  # they replace the earlier ones
        earlier = [
            {"role": "system", "content": asked.instructions},
            *earlier[bool(earlier) and earlier[0]["role"] == "system" :],
        ]
    items = [_Item(content=asked.input)] if isinstance(asked.input, str) else asked.input
    tools = [
        {name: value for name, value in tool.items() if name != "type"}
        for tool in asked.tools or ()
    ]
    options = {
        "temperature": asked.temperature,
        "max_completion_tokens"
        if url.host.endswith(_ONLY_NEW_NAME)
        else "max_tokens": asked.max_output_tokens or None,
        "tools": [{"type": "function", "function": tool} for tool in tools] or None,
    }
    body = {"model": model, "messages": earlier + list(map(_message, items))}
    encoded = msgspec.json.encode(
        body | {name: value for name, value in options.items() if value is not None}
    )
    _check_size(encoded)
    return Route(url, key, encoded, asked.model)


def _message(item: _Item) -> Object:
    if item.type == "function_call_output":
        return {
            "role": "tool",
            "tool_call_id": item.call_id,
            "content": lenient_json.arguments(item.output),
        }
    if item.type != "message":
        raise HTTPException(
            400,
            f'input: an item\'s type is "message" or "function_call_output", not "{item.type[:50]}".',
        )
    if any("text" not in part for part in lenient_json.objects(item.content)):
        raise HTTPException(400, "input: a message's content must be text.")
    return {"role": item.role, "content": joined_text(item.content, "\n")}


def answer(completion_id: str, body: bytes, call: Call | None) -> Object:
    said = read_response(_CHAT, body)
    if said.error:
        raise HTTPException(502, f"The upstream's answer is no completion: {said.error[:500]}")
    own = completion_id.removeprefix("cmpl_")
    content = [{"type": "output_text", "text": said.text or said.refusal}]
    output: list[Object] = [
        {"type": "message", "id": f"msg_{own}", "role": "assistant", "content": content}
    ]
    output = output if said.text or said.refusal or not said.tool_requests else []
    for number, (call_id, one) in enumerate(_asked(said, completion_id)):
        function = {"call_id": call_id, "name": one.name, "arguments": one.arguments}
        output.append({"type": "function_call", "id": f"fc_{own}_{number}", **function})
    sent, written = (said.usage.input, said.usage.output) if said.usage else (None, None)
    usage = CompletionUsage(
        sent, written, None if sent is None or written is None else sent + written, None, None
    )
    started_ns = call.span.start_ns if call else time.time_ns()
    if call and call.span.end_ns:
        usage.cost, usage.request_time_ms = (
            call.span.recorded.get(attr.COST),
            round((call.span.end_ns - started_ns) / 1e6),
        )
    return {
        "id": completion_id,
        "object": "completion",
        "output": output,
        "usage": usage,
        "created_at": started_ns // 10**9,
    }


def _asked(said: Response, completion_id: str) -> list[tuple[str, Any]]:
    """Some hosts give tool calls no id, and a client needs one to answer."""
    return [
        (one.id or f"call_{completion_id[-16:]}_{n}", one)
        for n, one in enumerate(said.tool_requests)
    ]
