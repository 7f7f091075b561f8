"""The GenAI conventions as libraries follow them: in earlier versions, with events, with errors."""

import re
from collections.abc import Sequence

from otel_agent.base import attributes as attr
from otel_agent.protocols import lenient_json
from otel_agent.protocols.lenient_json import Object
from otel_agent.receiver.dialects.attribute_maps import (
    Attributes,
    flattened_items,
    in_order,
    renamed,
)
from otel_agent.receiver.dialects.message_forms import (
    CUT,
    as_genai_messages,
    has_lost_messages,
    structured,
)
from otel_agent.spans import SpanData, SpanEvent

DETAILS_EVENT = "gen_ai.client.inference.operation.details"
CHOICE_EVENT = "gen_ai.choice"
MESSAGE_EVENTS = (
    "gen_ai.system.message",
    "gen_ai.user.message",
    "gen_ai.assistant.message",
    "gen_ai.tool.message",
    CHOICE_EVENT,
)

# What the input and the output messages used to be called
_PROMPT = "gen_ai.prompt"
_COMPLETION = "gen_ai.completion"
_NEW_USAGE_NAMES = {
    "prompt_tokens": attr.INPUT_TOKENS,
    "completion_tokens": attr.OUTPUT_TOKENS,
    "cache_read_input_tokens": attr.CACHE_READ_TOKENS,
    "input_tokens.cached": attr.CACHE_READ_TOKENS,
    "details.cache_read_tokens": attr.CACHE_READ_TOKENS,
    "cache_creation.input_tokens": attr.CACHE_WRITE_TOKENS,
    "cache_creation_input_tokens": attr.CACHE_WRITE_TOKENS,
    "cache_write_input_tokens": attr.CACHE_WRITE_TOKENS,
    "details.cache_write_tokens": attr.CACHE_WRITE_TOKENS,
    "reasoning_tokens": attr.REASONING_TOKENS,
    "details.reasoning_tokens": attr.REASONING_TOKENS,
}
_NEW_NAMES = {attr.USAGE + old: attr.USAGE + new for old, new in _NEW_USAGE_NAMES.items()} | {
    "gen_ai.system": attr.PROVIDER,
    "gen_ai.client.operation.time_to_first_chunk": attr.FIRST_CHUNK,
    attr.WORKFLOW_NAME: attr.WORKFLOW_KEY,
}
_USUAL_OPERATIONS = {
    "invoke_workflow": attr.INVOKE_AGENT,
    "completion": "text_completion",
    "embedding": "embeddings",
    "text_completions": "text_completion",
}
# The name of a span that is only around tools that run side by side, such as "running 2 tools"
_TOOL_GROUP = re.compile(r"(execute_tool |running |execute[_ ])?(\(merged( tools)?\)|(\d+ )?tools)")
_MESSAGE_EVENT = re.compile(r"gen_ai\.(?P<role>[^.]*)\.message")
_MESSAGE_FIELDS = {"role", "content", "tool_calls"}


def translate(span: SpanData) -> Attributes | None:
    """Bring a span that has any `gen_ai.` attribute up to the current conventions."""
    if not any(key.startswith("gen_ai.") for key in span.attributes):
        return None
    attributes = renamed(span.attributes, _NEW_NAMES)
    attributes.update(span.attributes)
    operation = _operation(attributes)
    attributes[attr.OPERATION] = operation
    if operation == attr.EXECUTE_TOOL:
        return _tool(span, attributes)
    if operation == attr.INVOKE_AGENT or operation in attr.CALL_OPERATIONS:
        return _call_or_agent(span, attributes)
    return attributes


def _operation(attributes: Attributes) -> str | None:
    """Return the operation that a span names, or else the one that its attributes imply."""
    for key in (attr.OPERATION, "llm.request.type"):
        named = lenient_json.name(attributes.get(key))
        if named:
            return _USUAL_OPERATIONS.get(named, named)
    if attr.TOOL_NAME in attributes:
        return attr.EXECUTE_TOOL
    has_model = attr.REQUEST_MODEL in attributes or attr.RESPONSE_MODEL in attributes
    was_served = attr.PROVIDER in attributes or attr.USAGE + attr.INPUT_TOKENS in attributes
    if has_model and was_served:
        return "chat"
    return None


def _tool(span: SpanData, attributes: Object) -> Object:
    """Complete the attributes of a tool call."""
    if _is_group_of_tools(span):
        return attributes | {attr.OPERATION: None}
    for event in span.events:  # Strands puts the arguments and the result in events
        if event.name == "gen_ai.tool.message":
            attributes.setdefault(attr.TOOL_ARGUMENTS, event.attributes.get("content"))
        elif event.name == CHOICE_EVENT:
            attributes.setdefault(attr.TOOL_RESULT, event.attributes.get("message"))
    if span.library.startswith("strands") and attr.TOOL_RESULT in attributes:
        blocks = structured(attributes[attr.TOOL_RESULT])
        attributes[attr.TOOL_RESULT] = lenient_json.text_if_plain(blocks)
    return attributes


def _is_group_of_tools(span: SpanData) -> bool:
    tool_name = span.attributes.get(attr.TOOL_NAME)
    if tool_name is None:
        return _TOOL_GROUP.fullmatch(span.name) is not None
    return bool(tool_name == "(merged tools)")


def _call_or_agent(span: SpanData, attributes: Object) -> Object:
    """Complete the attributes of a call or an agent, with its messages from wherever they are."""
    given = span.attributes
    from_events = _attributes_in_events(span.events)
    attributes = from_events | attributes
    if has_lost_messages(span, flattened_items(given, f"{_PROMPT}.")):
        attributes[CUT] = True
    reason = lenient_json.name(given.get("gen_ai.response.finish_reason"))
    if reason:
        attributes.setdefault(attr.FINISH_REASONS, reason.removeprefix("FinishReason.").lower())
    if given.get(attr.OPERATION) == "invoke_workflow" and attr.WORKFLOW_NAME in given:
        attributes.setdefault(attr.AGENT_NAME, given[attr.WORKFLOW_NAME])

    for name, old_name, default_role in (
        (attr.INPUT_MESSAGES, _PROMPT, "user"),
        (attr.OUTPUT_MESSAGES, _COMPLETION, "assistant"),
    ):
        messages = (
            attributes.get(name)
            or in_order(flattened_items(given, f"{old_name}."))
            or given.get(old_name)
            or from_events[old_name]
        )
        del attributes[old_name]
        if messages:
            attributes[name] = as_genai_messages(messages, default_role)
    return attributes


def _attributes_in_events(events: Sequence[SpanEvent]) -> Object:
    """Return what a span's events say, as attributes. Messages come under their old names."""
    attributes: Object = {}
    prompt = []
    completion = []
    for event in events:
        if event.name.startswith("gen_ai.content.") or event.name == DETAILS_EVENT:
            attributes.update(event.attributes)
            continue
        if event.name == CHOICE_EVENT:
            completion.append(_choice_message(_fields_of(event)))
            continue
        match = _MESSAGE_EVENT.fullmatch(event.name)
        if match:
            fields = _fields_of(event)
            tool_calls = structured(fields.get("tool_calls"))
            prompt.append({"role": match["role"], **fields, "tool_calls": tool_calls})
    return {_PROMPT: prompt, _COMPLETION: completion} | attributes


def _fields_of(event: SpanEvent) -> Object:
    """Return the fields of a message's event, which some senders pack into one attribute."""
    packed = lenient_json.obj(structured(event.attributes.get("gen_ai.event.content")))
    return packed or dict(event.attributes)


def _choice_message(fields: Object) -> Object:
    """Return the message in a choice's event, which holds all of it or only its content."""
    given = fields.get("message", fields.get("content"))
    message = lenient_json.obj(structured(given))
    if "parts" in message or _MESSAGE_FIELDS.isdisjoint(message):
        return fields | {"content": given}
    return fields | message
