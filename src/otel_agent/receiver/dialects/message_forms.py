"""Messages as senders flatten them into attributes, or copy them from a provider's format, as `{role, parts}`."""

from collections.abc import Mapping
from typing import Any

from otel_agent.protocols import BY_NAME, genai, lenient_json
from otel_agent.protocols.lenient_json import Object
from otel_agent.spans import SpanData

_ROLES = {
    "developer": "system",
    "ai": "assistant",
    "model": "assistant",
    "human": "user",
    "function": "tool",
}
_BEDROCKS = {
    "text",
    "toolUse",
    "toolResult",
    "reasoningContent",
    "image",
    "document",
    "cachePoint",
    "guardContent",
}
CUT = "otel_agent.cut"  # on a translated span whose sender has lost some of its messages
_USUAL_LIMIT = 128  # of a span's attributes, and of its events


def structured(value: Any) -> Any:
    """Senders give structured values as they are, or as JSON."""
    decoded = lenient_json.decode(value) if isinstance(value, str) else None
    return _with_lists(value) if decoded is None else decoded


def _with_lists(value: Any) -> Any:
    """The SDK turns lists into tuples."""
    if isinstance(value, tuple | list):
        return [_with_lists(item) for item in value]
    return (
        {key: _with_lists(item) for key, item in value.items()}
        if isinstance(value, Mapping)
        else value
    )


def numbered(attributes: Mapping[str, Any], prefix: str, inner: str = "") -> list[Object]:
    """`prefix.0.inner.role` and the like, as a list of objects."""
    items: dict[int, Object] = {}
    for key, value in attributes.items():
        if key.startswith(prefix):
            index, _, name = key[len(prefix) :].partition(".")
            if index.isdecimal() and len(index) < 9:
                items.setdefault(int(index), {})[name.removeprefix(inner)] = value
    return [items[index] for index in sorted(items)]


def has_lost_messages(span: SpanData, prefix: str) -> bool:
    """For messages that are flattened under `prefix`, or are events. Not every sender counts what it drops."""
    numbers = {
        key[len(prefix) :].partition(".")[0] for key in span.attributes if key.startswith(prefix)
    }
    has_gap = bool(numbers) and numbers != set(map(str, range(len(numbers))))
    return (
        has_gap
        or (bool(numbers) and len(span.attributes) == _USUAL_LIMIT)
        or len(span.events) == _USUAL_LIMIT
    )


def with_parts(given: Any, role: str = "user") -> list[Object]:
    """From a list of messages or a plain text."""
    value = structured(given)
    if type(value) is list and len(lenient_json.objects(value)) == len(value):
        return [message if "parts" in message else _with_parts(message, role) for message in value]
    return [{"role": role, "parts": genai.text_parts(given)}] if type(given) is str else []


def _with_parts(message: Object, default_role: str) -> Object:
    role, content = (
        lenient_json.text(message.get("role")).lower() or default_role,
        message.get("content"),
    )
    role = _ROLES.get(role, role)
    finish = {"finish_reason": message["finish_reason"]} if "finish_reason" in message else {}
    if native := _in_a_providers_form(role, content):
        return native | finish
    if role == "tool":
        call_id = message.get("tool_call_id", message.get("id"))
        return {
            "role": role,
            "parts": [{"type": "tool_call_response", "id": call_id, "response": content}],
        }
    parts = genai.text_parts(lenient_json.joined_text(content, "\n"))
    for call in lenient_json.objects(message.get("tool_calls")) or numbered(
        message, "tool_calls.", "tool_call."
    ):
        flat = {key.removeprefix("function."): value for key, value in call.items()}
        function = lenient_json.obj(call.get("function")) or flat
        arguments = lenient_json.structure(function.get("arguments"))
        parts.append(
            {
                "type": "tool_call",
                "id": call.get("id"),
                "name": function.get("name"),
                "arguments": arguments,
            }
        )
    return {"role": role, "parts": parts, **finish}


def _in_a_providers_form(role: str, content: Any) -> Object | None:
    """Content that has the blocks of Bedrock or Anthropic, as Strands sends it, or the parts of Gemini."""
    if "parts" in lenient_json.obj(content):
        return genai.write_message(BY_NAME["gemini"].read_message(content))
    blocks = lenient_json.objects(
        structured(content) if lenient_json.text(content)[:2] == "[{" else content
    )
    if blocks and all(len(block) == 1 and block.keys() <= _BEDROCKS for block in blocks):
        protocol = "bedrock-converse"
    elif any(block.get("type") in ("tool_use", "tool_result") for block in blocks):
        protocol = "anthropic-messages"
    else:
        return None
    message = BY_NAME[protocol].read_message({"role": role, "content": blocks})
    return None if role == "tool" and not message.tool_results else genai.write_message(message)
