"""Changing a recorded request, within its protocol."""

from typing import Any

from otel_agent.protocols import BY_NAME, lenient_json
from otel_agent.protocols.lenient_json import Object
from otel_agent.rerun.errors import CannotRerun
from otel_agent.rules.replay import redaction_rule_in

MODEL_IS_IN_THE_PATH = ("gemini", "bedrock-converse")

_SYSTEM_ROLES = ("system", "developer")
# Without these, the whole reply comes at once. `anthropic_version` is for Bedrock and Vertex.
_DELIVERY_FIELDS = ("stream", "stream_options", "background", "anthropic_version")
_REMOTE_TOOL_TYPES = ("mcp", "mcp_server", "mcp_toolset")


def for_one_reply(request: Object, protocol: str, model: str | None) -> Object:
    """Return a request that asks a model for its whole reply at once."""
    request = {name: value for name, value in request.items() if name not in _DELIVERY_FIELDS}
    if protocol == "ollama-chat":  # which streams by default
        request["stream"] = False
    if model and protocol not in MODEL_IS_IN_THE_PATH:
        request["model"] = model
    return request


def with_system_prompt(request: Object, protocol: str, text: str) -> Object:
    """Return a request with another system prompt. Raises CannotRerun."""
    match protocol:
        case "openai-chat" | "ollama-chat" | "cohere-chat":
            return request | {"messages": _with_system_message(request.get("messages"), text)}
        case "openai-responses":
            return _with_instructions(request, text)
        case "anthropic-messages":
            return request | {"system": _anthropic_system(request.get("system"), text)}
        case "gemini":
            name = "system_instruction" if "system_instruction" in request else "systemInstruction"
            return request | {name: {"parts": [{"text": text}]}}
        case "gemini-interactions":
            return request | {"system_instruction": text}
        case "bedrock-converse":
            old_blocks = lenient_json.objects(request.get("system"))
            cache_points = [block for block in old_blocks if "cachePoint" in block]
            return request | {"system": [{"text": text}, *cache_points[-1:]]}
    raise CannotRerun("its API has no system prompt; change the prompt with --edit")


def count_system_parts(request: Object) -> int:
    """Count the messages or blocks that make up a request's system prompt."""
    parts = 0
    for name in ("messages", "input"):
        parts += _count_system_messages(lenient_json.objects(request.get(name)))
    for name in ("instructions", "system", "systemInstruction", "system_instruction"):
        prompt = request.get(name)
        if type(prompt) is str:
            parts += bool(prompt)
        else:
            blocks = lenient_json.objects(lenient_json.obj(prompt).get("parts", prompt))
            parts += sum("text" in block for block in blocks)
    return parts


def _count_system_messages(messages: list[Any]) -> int:
    """Count the system messages with which a history opens."""
    for index, message in enumerate(messages):
        if lenient_json.obj(message).get("role") not in _SYSTEM_ROLES:
            return index
    return len(messages)


def _with_system_message(given: Any, text: str) -> list[Any]:
    messages = given if type(given) is list else []
    opening = _count_system_messages(messages)
    role = messages[0]["role"] if opening else "system"
    return [{"role": role, "content": text}, *messages[opening:]]


def _with_instructions(request: Object, text: str) -> Object:
    """Replace the instructions of a Responses call, wherever it has them."""
    items = request.get("input")
    if type(items) is not list or not _count_system_messages(items):
        return request | {"instructions": text}
    if request.get("instructions"):
        return request | {"instructions": text, "input": items[_count_system_messages(items) :]}
    return request | {"input": _with_system_message(items, text)}


def _anthropic_system(old: Any, text: str) -> Any:
    """Keep the old prompt's mark for the cache, or the two costs could not be compared."""
    for block in reversed(lenient_json.objects(old)):
        if block.get("cache_control"):
            return [{"type": "text", "text": text, "cache_control": block["cache_control"]}]
    return text


def check_safe_to_send(request: Object, protocol: str) -> None:
    """Raise CannotRerun if a request is not the real one, or would do more than get a reply."""
    rule = redaction_rule_in(lenient_json.encode(request).encode())
    if rule:
        raise CannotRerun(
            f"a secret was redacted from its request ({rule}), so the model would get another "
            "text; replace each [REDACTED:...] with --edit"
        )
    if BY_NAME[protocol].earlier(request).conversation:
        raise CannotRerun(
            "it would add to a real conversation that the provider keeps; "
            'take the field "conversation" out with --edit'
        )
    tool_types = [tool.get("type") for tool in lenient_json.objects(request.get("tools"))]
    if request.get("mcp_servers") or any(kind in _REMOTE_TOOL_TYPES for kind in tool_types):
        raise CannotRerun(
            "the provider could run the tools of its MCP servers; take those out with --edit"
        )
