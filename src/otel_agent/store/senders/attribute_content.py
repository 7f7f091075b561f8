"""The content of a span that has it as attributes, as spans from other libraries and processes do."""

from typing import Any

from otel_agent.base import attributes as attr
from otel_agent.protocols import genai
from otel_agent.protocols.reader import read_response
from otel_agent.spans import CallContent, ChatContent, Content, SpanData, ToolContent
from otel_agent.store.senders.message_forms import structured


def content_of(span: SpanData) -> Content | None:
    operation, attributes = span.operation, span.attributes

    def value(key: str) -> Any:
        return structured(attributes.get(key))

    if operation == attr.EXECUTE_TOOL:
        return ToolContent(value(attr.TOOL_ARGUMENTS), value(attr.TOOL_RESULT), attr.TOOL_RESULT in attributes)
    if not any(key in attributes for key in (attr.INPUT_MESSAGES, attr.OUTPUT_MESSAGES, attr.SYSTEM_INSTRUCTIONS)):
        return None
    sent = map(value, (attr.INPUT_MESSAGES, attr.SYSTEM_INSTRUCTIONS, attr.TOOL_DEFINITIONS))
    request = genai.GENAI.read_request("", genai.request_body(*sent))
    body = genai.response_body(value(attr.OUTPUT_MESSAGES))
    response = read_response(genai.GENAI, body)
    if operation == attr.INVOKE_AGENT:
        return ChatContent(request.system_text(), request.newest_user_text(), response.text or None)
    return CallContent(request, response, body, cut=bool(span.dropped_attributes))
