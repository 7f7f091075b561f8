"""OctoHub's form of `POST /v1/completions`, served by an upstream that speaks Chat Completions.

The client sends only its new input, and names the completion that it continues. We read the
earlier messages from the store, and send the upstream the whole conversation.
"""

import secrets
import time
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct
from starlette.exceptions import HTTPException

from otel_agent.base import attributes as attr
from otel_agent.protocols import BY_NAME, excerpts, lenient_json
from otel_agent.protocols.lenient_json import Object, joined_text
from otel_agent.protocols.reader import read_response
from otel_agent.protocols.types import Response
from otel_agent.proxy import stored_calls
from otel_agent.proxy.routing import Route, Router, top_level_fields
from otel_agent.proxy.usage_reports import CompletionUsage, total_tokens
from otel_agent.rules.replay import redaction_rule_in
from otel_agent.store.db.snapshots import Snapshot
from otel_agent.store.read import contents
from otel_agent.tracing.call import Call

UPSTREAM_PATH = "/v1/chat/completions"
# A conversation and its answer are only text, and are decoded whole.
MAX_ANSWER_BYTES = excerpts.MAX_TEXT_BYTES
_MAX_CONVERSATION_BYTES = 8 << 20

_CHAT_COMPLETIONS = BY_NAME["openai-chat"]
# Many other hosts know only `max_tokens`.
_HOSTS_WITH_MAX_COMPLETION_TOKENS = ("openai.com", "azure.com")


class _InputItem(Struct):
    """A message, or the output of a function."""

    type: str = "message"
    role: str = "user"
    content: str | list[Object] = ""
    call_id: str = ""
    output: Any = ""


class CompletionRequest(Struct):
    """The request body that a client of OctoHub sends."""

    model: str
    input: str | list[_InputItem]
    instructions: str | None = None
    previous_completion_id: str | None = None
    temperature: float | None = None
    max_output_tokens: int | None = None
    tools: list[Object] | None = None


class Conversation(NamedTuple):
    """The messages that come before a client's new input, and the session that they are in."""

    messages: list[Any]
    session: str | None


def read_request(path: str, body: bytes) -> CompletionRequest | None:
    """Read a request body in OctoHub's form. Return None for any other, such as OpenAI's."""
    if path != "/v1/completions":
        return None
    fields = top_level_fields(body)
    if "input" not in fields or "prompt" in fields:
        return None
    _check_size(body)
    try:
        return msgspec.convert(lenient_json.decode(body), CompletionRequest)
    except msgspec.ValidationError as error:
        raise HTTPException(400, f"The request body is malformed: {error}.") from None


def _check_size(body: bytes) -> None:
    if len(body) > _MAX_CONVERSATION_BYTES:
        raise HTTPException(
            413, f"The conversation is over the limit of {_MAX_CONVERSATION_BYTES >> 20} MiB."
        )


def new_completion_id() -> str:
    return f"cmpl_{secrets.token_hex(16)}"


def read_conversation(store: Snapshot, completion_id: str, key_id: str | None) -> Conversation:
    """Return the conversation up to and including a completion's answer, or raise HTTPException."""
    call = stored_calls.find_completion(store, completion_id, key_id)
    if call is None:
        raise _cannot_continue(f'there is no completion "{completion_id[:200]}"')
    if not call.history_id:
        raise _cannot_continue(f'the text of "{completion_id}" was not stored')

    response_body = contents.read_body(store, call.response_body_id) or b""
    response = read_response(_CHAT_COMPLETIONS, response_body)
    history = contents.read_history(store, call.history_id)
    messages = [lenient_json.decode(message) for message in history]
    messages.append(_assistant_message(response, completion_id))

    rule = redaction_rule_in(msgspec.json.encode(messages))
    if rule:
        raise _cannot_continue(
            f'a secret was redacted from "{completion_id}" ({rule}), '
            "so send the conversation in input"
        )
    return Conversation(messages, call.session_id)


def _cannot_continue(reason: str) -> HTTPException:
    return HTTPException(400, f"previous_completion_id: {reason}.")


def _assistant_message(response: Response, completion_id: str) -> Object:
    """Write an earlier answer as a message of Chat Completions."""
    text = response.text or response.refusal
    if not response.tool_requests:
        return {"role": "assistant", "content": text or ""}
    tool_calls = []
    for number, tool in enumerate(response.tool_requests):
        call_id = tool.id or _made_up_call_id(completion_id, number)
        function = {"name": tool.name, "arguments": tool.arguments}
        tool_calls.append({"id": call_id, "type": "function", "function": function})
    return {"role": "assistant", "content": text or None, "tool_calls": tool_calls}


def _made_up_call_id(completion_id: str, number: int) -> str:
    """Return an id for a tool call. Some hosts give none, and a client needs one to answer."""
    return f"call_{completion_id[-16:]}_{number}"


def route(router: Router, request: CompletionRequest, earlier_messages: list[Any]) -> Route:
    """Translate a client's request body to Chat Completions, and say where that goes."""
    target = router.resolve_model(request.model)
    destination = router.destination("openai", target.upstream, UPSTREAM_PATH)
    fields: Object = {"model": target.model, "messages": _messages(request, earlier_messages)}
    if request.temperature is not None:
        fields["temperature"] = request.temperature
    if request.max_output_tokens:
        fields[_output_limit_name(destination.url.host)] = request.max_output_tokens
    if request.tools:
        fields["tools"] = [_function_tool(tool) for tool in request.tools]
    body = msgspec.json.encode(fields)
    _check_size(body)
    return Route(destination, body, alias=request.model)


def _output_limit_name(host: str) -> str:
    if host.endswith(_HOSTS_WITH_MAX_COMPLETION_TOKENS):
        return "max_completion_tokens"
    return "max_tokens"


def _function_tool(tool: Object) -> Object:
    function = {name: value for name, value in tool.items() if name != "type"}
    return {"type": "function", "function": function}


def _messages(request: CompletionRequest, earlier_messages: list[Any]) -> list[Any]:
    """Return the whole conversation. New instructions replace the earlier ones."""
    messages = list(earlier_messages)
    if request.instructions:
        if messages and messages[0]["role"] == "system":
            del messages[0]
        messages.insert(0, {"role": "system", "content": request.instructions})
    if isinstance(request.input, str):
        messages.append({"role": "user", "content": request.input})
    else:
        messages.extend(_input_message(item) for item in request.input)
    return messages


def _input_message(item: _InputItem) -> Object:
    """Write an item of the input as a message of Chat Completions, or raise HTTPException."""
    if item.type == "function_call_output":
        content = lenient_json.arguments(item.output)
        return {"role": "tool", "tool_call_id": item.call_id, "content": content}
    if item.type != "message":
        expected = '"message" or "function_call_output"'
        raise HTTPException(400, f'input: an item\'s type is {expected}, not "{item.type[:50]}".')
    if any("text" not in part for part in lenient_json.objects(item.content)):
        raise HTTPException(400, "input: a message's content must be text.")
    return {"role": item.role, "content": joined_text(item.content, "\n")}


def translate_response(completion_id: str, body: bytes, call: Call | None) -> Object:
    """Translate the upstream's response body to OctoHub's form, or raise HTTPException."""
    response = read_response(_CHAT_COMPLETIONS, body)
    if response.error:
        raise HTTPException(502, f"The upstream's answer is no completion: {response.error[:500]}")
    started_ns = call.span.start_ns if call else time.time_ns()
    return {
        "id": completion_id,
        "object": "completion",
        "output": _output_items(response, completion_id),
        "usage": _usage(response, call),
        "created_at": started_ns // 10**9,
    }


def _output_items(response: Response, completion_id: str) -> list[Object]:
    id_suffix = completion_id.removeprefix("cmpl_")
    items: list[Object] = []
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
            "call_id": tool.id or _made_up_call_id(completion_id, number),
            "name": tool.name,
            "arguments": tool.arguments,
        }
        items.append(function_call)
    return items


def _usage(response: Response, call: Call | None) -> CompletionUsage:
    usage = CompletionUsage()
    if response.usage:
        usage.input_tokens = response.usage.input
        usage.output_tokens = response.usage.output
        usage.total_tokens = total_tokens(usage.input_tokens, usage.output_tokens)
    if call and call.span.end_ns:
        usage.cost = call.span.recorded.get(attr.COST)
        usage.request_time_ms = round((call.span.end_ns - call.span.start_ns) / 1e6)
    return usage
