"""The GenAI conventions as libraries really follow them: in earlier versions, with events, and with slips."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from otel_agent.base import attributes as attr
from otel_agent.protocols import lenient_json
from otel_agent.receiver.dialects.message_forms import (
    CUT,
    has_lost_messages,
    numbered,
    structured,
    with_parts,
)
from otel_agent.spans import SpanData, SpanEvent

_USAGE = {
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
_RENAMED = {attr.USAGE + old: attr.USAGE + new for old, new in _USAGE.items()} | {
    "gen_ai.system": attr.PROVIDER,
    "gen_ai.client.operation.time_to_first_chunk": attr.FIRST_CHUNK,
    attr.WORKFLOW_NAME: attr.WORKFLOW_KEY,
}
DETAILS_EVENT = "gen_ai.client.inference.operation.details"
MESSAGE_EVENTS = (
    *(f"gen_ai.{role}.message" for role in ("system", "user", "assistant", "tool")),
    "gen_ai.choice",
)
# A span with such a name is only around the tools that run side by side.
_GROUP = re.compile(r"(execute_tool |running |execute[_ ])?(\(merged( tools)?\)|(\d+ )?tools)")
_OPERATIONS = {
    "invoke_workflow": attr.INVOKE_AGENT,
    "completion": "text_completion",
    "embedding": "embeddings",
    "text_completions": "text_completion",
}
# Side: (its attribute now, what it was called, whose it is unless it says otherwise)
_SIDES = (
    (attr.INPUT_MESSAGES, "gen_ai.prompt", "user"),
    (attr.OUTPUT_MESSAGES, "gen_ai.completion", "assistant"),
)


def translate(span: SpanData) -> Mapping[str, Any] | None:
    given = span.attributes
    if not any(key.startswith("gen_ai.") for key in given):
        return None
    attributes = {new: given[old] for old, new in _RENAMED.items() if old in given} | dict(given)
    operation = attributes[attr.OPERATION] = _operation(attributes)
    if operation == attr.EXECUTE_TOOL:
        return _tool(span, attributes)
    if operation not in attr.CALL_OPERATIONS and operation != attr.INVOKE_AGENT:
        return attributes
    told = _from_events(span.events)
    attributes = (
        told | attributes | ({CUT: True} if has_lost_messages(span, "gen_ai.prompt.") else {})
    )
    if reason := lenient_json.name(given.get("gen_ai.response.finish_reason")):
        attributes.setdefault(attr.FINISH_REASONS, reason.removeprefix("FinishReason.").lower())
    if attr.WORKFLOW_NAME in given and given.get(attr.OPERATION) == "invoke_workflow":
        attributes.setdefault(attr.AGENT_NAME, given[attr.WORKFLOW_NAME])
    for key, old, role in _SIDES:
        messages = (
            attributes.get(key) or numbered(given, f"{old}.") or given.get(old) or told.get(old)
        )
        attributes.pop(old, None)
        if messages:
            attributes[key] = with_parts(messages, role)
    return attributes


def _tool(span: SpanData, attributes: dict[str, Any]) -> dict[str, Any]:
    name = attributes.get(attr.TOOL_NAME)
    if name == "(merged tools)" or (name is None and _GROUP.fullmatch(span.name)):
        return attributes | {attr.OPERATION: None}
    for event in span.events:  # Strands
        if event.name == "gen_ai.tool.message":
            attributes.setdefault(attr.TOOL_ARGUMENTS, event.attributes.get("content"))
        elif event.name == "gen_ai.choice":
            attributes.setdefault(attr.TOOL_RESULT, event.attributes.get("message"))
    if span.library.startswith("strands") and attr.TOOL_RESULT in attributes:
        attributes[attr.TOOL_RESULT] = lenient_json.text_if_plain(
            structured(attributes[attr.TOOL_RESULT])
        )
    return attributes


def _operation(attributes: Mapping[str, Any]) -> str | None:
    if named := lenient_json.name(attributes.get(attr.OPERATION)) or lenient_json.name(
        attributes.get("llm.request.type")
    ):
        return _OPERATIONS.get(named, named)
    if attr.TOOL_NAME in attributes:
        return attr.EXECUTE_TOOL
    is_call = attr.PROVIDER in attributes or attr.USAGE + attr.INPUT_TOKENS in attributes
    return (
        "chat"
        if is_call and (attr.REQUEST_MODEL in attributes or attr.RESPONSE_MODEL in attributes)
        else None
    )


def _from_events(events: Sequence[SpanEvent]) -> dict[str, Any]:
    told: dict[str, Any] = {}
    prompt, completion = [], []
    for event in events:
        fields, words = dict(event.attributes), event.name.split(".")
        if event.name.startswith("gen_ai.content.") or event.name == DETAILS_EVENT:
            told |= fields
            continue
        fields = lenient_json.obj(structured(fields.get("gen_ai.event.content"))) or fields
        if event.name == "gen_ai.choice":
            message = fields.get("message", fields.get("content"))
            is_whole = not {"role", "content", "tool_calls"}.isdisjoint(
                lenient_json.obj(structured(message))
            )
            is_whole = is_whole and "parts" not in structured(message)
            completion.append(fields | (structured(message) if is_whole else {"content": message}))
        elif (words[0], words[2:]) == ("gen_ai", ["message"]):
            prompt.append(
                {"role": words[1], **fields, "tool_calls": structured(fields.get("tool_calls"))}
            )
    return {"gen_ai.prompt": prompt, "gen_ai.completion": completion} | told
