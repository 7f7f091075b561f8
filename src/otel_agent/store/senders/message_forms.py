"""Messages as senders flatten them into attributes, or copy them from a provider's format, as `{role, parts}`."""

from collections.abc import Mapping
from typing import Any

from otel_agent.protocols import genai, lenient_json
from otel_agent.protocols.lenient_json import Object

_ROLES = {"developer": "system", "ai": "assistant", "model": "assistant", "human": "user", "function": "tool"}


def structured(value: Any) -> Any:
    """Senders give structured values as they are, or as JSON."""
    decoded = lenient_json.decode(value) if isinstance(value, str) else None
    return _with_lists(value) if decoded is None else decoded


def _with_lists(value: Any) -> Any:
    """The SDK turns lists into tuples."""
    if isinstance(value, tuple | list):
        return [_with_lists(item) for item in value]
    return {key: _with_lists(item) for key, item in value.items()} if isinstance(value, Mapping) else value


def numbered(attributes: Mapping[str, Any], prefix: str, inner: str = "") -> list[Object]:
    """`prefix.0.inner.role` and the like, as a list of objects."""
    items: dict[int, Object] = {}
    for key, value in attributes.items():
        if key.startswith(prefix):
            index, _, name = key[len(prefix) :].partition(".")
            if index.isdecimal() and len(index) < 9:
                items.setdefault(int(index), {})[name.removeprefix(inner)] = value
    return [items[index] for index in sorted(items)]


def with_parts(given: Any, role: str = "user") -> list[Object]:
    """From a list of messages or a plain text."""
    value = structured(given)
    if type(value) is list and len(lenient_json.objects(value)) == len(value):
        return [message if "parts" in message else _with_parts(message, role) for message in value]
    return [{"role": role, "parts": genai.text_parts(given)}] if type(given) is str else []


def _with_parts(message: Object, default_role: str) -> Object:
    role, content = lenient_json.text(message.get("role")).lower() or default_role, message.get("content")
    role = _ROLES.get(role, role)
    if role == "tool":
        call_id = message.get("tool_call_id", message.get("id"))
        return {"role": role, "parts": [{"type": "tool_call_response", "id": call_id, "response": content}]}
    parts = genai.text_parts(lenient_json.joined_text(content, "\n"))
    for call in lenient_json.objects(message.get("tool_calls")) or numbered(message, "tool_calls.", "tool_call."):
        flat = {key.removeprefix("function."): value for key, value in call.items()}
        function = lenient_json.obj(call.get("function")) or flat
        arguments = lenient_json.structure(function.get("arguments"))
        parts.append({"type": "tool_call", "id": call.get("id"), "name": function.get("name"), "arguments": arguments})
    finish = {"finish_reason": message["finish_reason"]} if "finish_reason" in message else {}
    return {"role": role, "parts": parts, **finish}
