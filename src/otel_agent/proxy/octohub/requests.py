"""Reading a request in OctoHub's form, and translating it to Chat Completions."""

from typing import Any

import msgspec
from msgspec import Struct
from starlette.exceptions import HTTPException

from otel_agent.protocols import lenient_json
from otel_agent.protocols.lenient_json import Object, joined_text
from otel_agent.proxy.routing import Route, Router, top_level_fields

UPSTREAM_PATH = "/v1/chat/completions"
_MAX_CONVERSATION_BYTES = 8 << 20  # it is decoded whole

# Many other hosts know only `max_tokens`.
_HOSTS_WITH_MAX_COMPLETION_TOKENS = ("openai.com", "azure.com")
_MEDIA_PARTS = ("input_image", "input_video")


class _InputItem(Struct):
    """A message, a call of a function, its output, or the model's earlier reasoning."""

    type: str = "message"
    role: str = "user"
    content: str | list[Object] | None = None
    call_id: str = ""
    name: str = ""
    arguments: Any = "{}"
    output: Any = ""


class _TextOptions(Struct):
    format: Object | None = None


class CompletionRequest(Struct):
    """The request body that a client of OctoHub sends."""

    model: str
    input: str | list[_InputItem]
    instructions: str | list[Object] | None = None
    previous_completion_id: str | None = None
    temperature: float | None = None
    top_p: float | None = None
    reasoning_effort: str | None = None
    max_output_tokens: int | None = None
    tools: list[Object] | None = None
    text: _TextOptions | None = None
    cache_prewarm: bool = False  # the client wants no answer, only that the cache is kept


def read(path: str, body: bytes) -> CompletionRequest | None:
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


def route(router: Router, request: CompletionRequest, earlier_messages: list[Any]) -> Route:
    """Translate a client's request body to Chat Completions, and say where that goes."""
    target = router.resolve_model(request.model)
    destination = router.destination("openai", target.upstream, UPSTREAM_PATH)
    fields: Object = {"model": target.model, "messages": _messages(request, earlier_messages)}
    for name in ("temperature", "top_p", "reasoning_effort"):
        if getattr(request, name) is not None:
            fields[name] = getattr(request, name)
    if request.text and request.text.format:
        fields["response_format"] = _response_format(request.text.format)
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


def _response_format(text_format: Object) -> Object:
    if text_format.get("type") != "json_schema":
        return text_format
    schema = {name: value for name, value in text_format.items() if name != "type"}
    return {"type": "json_schema", "json_schema": schema}


def _function_tool(tool: Object) -> Object:
    # Chat Completions has no cache marks.
    function = {key: value for key, value in tool.items() if key not in ("type", "cache_control")}
    return {"type": "function", "function": function}


def _messages(request: CompletionRequest, earlier_messages: list[Any]) -> list[Any]:
    """Return the whole conversation. New instructions replace the earlier ones."""
    messages = list(earlier_messages)
    if request.instructions:
        if messages and messages[0]["role"] == "system":
            del messages[0]
        messages.insert(0, {"role": "system", "content": joined_text(request.instructions, "\n")})
    if isinstance(request.input, str):
        return [*messages, {"role": "user", "content": request.input}]
    return messages + _input_messages(request.input)


def _input_messages(items: list[_InputItem]) -> list[Object]:
    """Write the items of an input as messages of Chat Completions, or raise HTTPException."""
    messages: list[Object] = []
    for item in items:
        if item.type == "message":
            messages.append({"role": item.role, "content": _content(item.content)})
        elif item.type == "function_call":
            _add_tool_call(messages, item)
        elif item.type == "function_call_output":
            content = _tool_output(item.output)
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": content})
        elif item.type != "reasoning":  # which Chat Completions does not take back
            expected = "message, function_call, function_call_output or reasoning"
            raise HTTPException(
                400, f'input: an item\'s type is {expected}, not "{item.type[:50]}".'
            )
    return messages


def _add_tool_call(messages: list[Object], item: _InputItem) -> None:
    """Add a call to the assistant's message, which holds its text and all the calls of a turn."""
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": None})
    function = {"name": item.name, "arguments": lenient_json.arguments(item.arguments)}
    tool_call = {"id": item.call_id, "type": "function", "function": function}
    messages[-1].setdefault("tool_calls", []).append(tool_call)


def _content(content: str | list[Object] | None) -> str | list[Object]:
    parts = lenient_json.objects(content)
    if all("text" in part for part in parts):
        return joined_text(content, "\n")
    return [_part(part) for part in parts]


def _part(part: Object) -> Object:
    if "text" in part:
        return {"type": "text", "text": part["text"]}
    if "image_url" in part:
        return {"type": "image_url", "image_url": {"url": part["image_url"]}}
    raise HTTPException(400, "input: a message's content must be text or images.")


def _tool_output(output: Any) -> str:
    if any(part.get("type") in _MEDIA_PARTS for part in lenient_json.objects(output)):
        raise HTTPException(400, "input: Chat Completions takes only text as a function's output.")
    return lenient_json.arguments(output)
