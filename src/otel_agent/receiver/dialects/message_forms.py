"""Rewriting the many forms in which senders give messages as the conventions' `{role, parts}`."""

from typing import Any

from otel_agent.protocols import BY_NAME, genai, lenient_json
from otel_agent.protocols.lenient_json import Object
from otel_agent.receiver.dialects.attribute_maps import ItemsByIndex, flattened_items, in_order
from otel_agent.spans import SpanData

CUT = "otel_agent.cut"  # on a translated span whose sender has lost some of its messages

_DEFAULT_SPAN_LIMIT = 128  # how many attributes, and how many events, an SDK keeps of a span
_USUAL_ROLES = {
    "developer": "system",
    "ai": "assistant",
    "model": "assistant",
    "human": "user",
    "function": "tool",
}
_BEDROCK_BLOCKS = {
    "text",
    "toolUse",
    "toolResult",
    "reasoningContent",
    "image",
    "document",
    "cachePoint",
    "guardContent",
}
_ANTHROPIC_TOOL_BLOCKS = ("tool_use", "tool_result")


def structured(value: Any) -> Any:
    """Return a structured value, which a sender gives either as it is or as JSON in a string."""
    if not isinstance(value, str):
        return value
    decoded = lenient_json.decode(value)
    if decoded is None:
        return value
    return decoded


def has_lost_messages(span: SpanData, flattened_messages: ItemsByIndex) -> bool:
    """Whether a span seems to lack some of its messages, which are flattened or are events.

    Not every sender counts what it drops, so a gap or a full span is taken as a sign.
    """
    if len(span.events) == _DEFAULT_SPAN_LIMIT:
        return True
    if not flattened_messages:
        return False
    if len(span.attributes) == _DEFAULT_SPAN_LIMIT:
        return True
    return any(str(index) not in flattened_messages for index in range(len(flattened_messages)))


def as_genai_messages(given: Any, default_role: str = "user") -> list[Object]:
    """Return a list of messages in any form, or one plain text, as messages with parts."""
    value = structured(given)
    if type(value) is list and all(type(item) is dict for item in value):
        return [_as_genai_message(message, default_role) for message in value]
    if type(given) is str:
        return [{"role": default_role, "parts": genai.text_parts(given)}]
    return []


def _as_genai_message(message: Object, default_role: str) -> Object:
    if "parts" in message:
        return message
    role = lenient_json.text(message.get("role")).lower() or default_role
    role = _USUAL_ROLES.get(role, role)
    content = message.get("content")

    converted = _from_a_providers_form(role, content)
    if converted is None:
        if role == "tool":
            call_id = message.get("tool_call_id", message.get("id"))
            return {"role": role, "parts": [tool_result_part(call_id, content)]}
        parts = genai.text_parts(lenient_json.joined_text(content, "\n"))
        converted = {"role": role, "parts": parts + _tool_call_parts(message)}
    if "finish_reason" in message:
        converted["finish_reason"] = message["finish_reason"]
    return converted


def tool_call_part(call_id: Any, name: Any, arguments: Any) -> Object:
    """Return the part of a message that asks for a tool."""
    arguments = lenient_json.structure(arguments)
    return {"type": "tool_call", "id": call_id, "name": name, "arguments": arguments}


def tool_result_part(call_id: Any, result: Any) -> Object:
    """Return the part of a message that brings a tool's result."""
    return {"type": "tool_call_response", "id": call_id, "response": result}


def _tool_call_parts(message: Object) -> list[Object]:
    """Return the tool calls of a message in OpenAI's form, whether nested or flattened."""
    calls = lenient_json.objects(message.get("tool_calls"))
    if not calls:
        calls = in_order(flattened_items(message, "tool_calls.", item_prefix="tool_call."))
    parts = []
    for call in calls:
        function = lenient_json.obj(call.get("function"))
        if not function:
            function = {key.removeprefix("function."): value for key, value in call.items()}
        name = function.get("name")
        parts.append(tool_call_part(call.get("id"), name, function.get("arguments")))
    return parts


def _from_a_providers_form(role: str, content: Any) -> Object | None:
    """Convert content that has Gemini's parts, or the blocks of Bedrock or Anthropic.

    Strands sends such blocks. Return None for any other content.
    """
    if type(content) is str:
        if not content.startswith("[{"):
            return None
        content = structured(content)
    if "parts" in lenient_json.obj(content):
        return genai.write_message(BY_NAME["gemini"].read_message(content))

    blocks = lenient_json.objects(content)
    protocol = _protocol_of_blocks(blocks)
    if protocol is None:
        return None
    message = BY_NAME[protocol].read_message({"role": role, "content": blocks})
    if role == "tool" and not message.tool_results:
        return None
    return genai.write_message(message)


def _protocol_of_blocks(blocks: list[Object]) -> str | None:
    if not blocks:
        return None
    if all(_is_bedrock_block(block) for block in blocks):
        return "bedrock-converse"
    if any(block.get("type") in _ANTHROPIC_TOOL_BLOCKS for block in blocks):
        return "anthropic-messages"
    return None


def _is_bedrock_block(block: Object) -> bool:
    return len(block) == 1 and block.keys() <= _BEDROCK_BLOCKS
