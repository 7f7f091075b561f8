"""The spans of Google's Agent Development Kit, which puts content in attributes of its own."""

import re
from typing import Any

from otel_agent.base import attributes as attr
from otel_agent.protocols import genai
from otel_agent.protocols.lenient_json import Object, obj, objects, text
from otel_agent.receiver import billing
from otel_agent.receiver.dialects import older_genai
from otel_agent.receiver.dialects.attribute_maps import Attributes, without_prefix
from otel_agent.receiver.dialects.message_forms import as_genai_messages, structured
from otel_agent.spans import SpanData

_LIBRARY = "gcp.vertex.agent"
_PREFIX = "gcp.vertex.agent."
_UNDERSCORE_AND_LETTER = re.compile("_(.)")


def translate(span: SpanData) -> Attributes | None:
    """Add ADK's own attributes to what a span says in the GenAI conventions."""
    is_adks = span.library.endswith(_LIBRARY) or f"{_PREFIX}llm_request" in span.attributes
    if not is_adks:
        return None
    attributes = dict(older_genai.translate(span) or span.attributes)
    added: Object = {attr.SESSION: attributes.get(f"{_PREFIX}session_id")}
    operation = attributes.get(attr.OPERATION)
    if operation == attr.EXECUTE_TOOL:
        added[attr.TOOL_ARGUMENTS] = _own_object(span, "tool_call_args")
        added[attr.TOOL_RESULT] = _own_object(span, "tool_response")
    elif operation in attr.CALL_OPERATIONS:
        response = _own_object(span, "llm_response")
        added |= _call_content(_own_object(span, "llm_request"), response)
        attributes |= _usage(response)
    # ADK writes {} for what it leaves out.
    not_empty = {key: value for key, value in added.items() if value}
    return not_empty | without_prefix(attributes, _PREFIX)


def _own_object(span: SpanData, name: str) -> Object:
    return obj(structured(span.attributes.get(_PREFIX + name)))


def _call_content(request: Object, response: Object) -> Object:
    system = text(obj(request.get("config")).get("system_instruction"))
    return {
        attr.SYSTEM_INSTRUCTIONS: genai.text_parts(system),
        attr.INPUT_MESSAGES: _messages(request.get("contents")),
        attr.OUTPUT_MESSAGES: _messages([response.get("content")]),
    }


def _messages(gemini_contents: Any) -> list[Object]:
    return as_genai_messages([{"content": content} for content in objects(gemini_contents)])


def _usage(response: Object) -> Object:
    """Return a call's usage, which ADK gives in Gemini's form but with names in snake case."""
    document = {"usageMetadata": _with_camel_case_keys(response.get("usage_metadata"))}
    copy = billing.read_copy("gemini", document)
    if copy is None:
        return {}
    return billing.attributes_of_copy(copy)


def _with_camel_case_keys(value: Any) -> Any:
    if type(value) is list:
        return [_with_camel_case_keys(item) for item in value]
    if type(value) is dict:
        return {_camel_case(key): _with_camel_case_keys(item) for key, item in value.items()}
    return value


def _camel_case(name: str) -> str:
    return _UNDERSCORE_AND_LETTER.sub(lambda match: match[1].upper(), name)
