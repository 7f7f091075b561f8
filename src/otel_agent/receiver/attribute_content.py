"""The content of a span that has it as attributes, as spans from other libraries and processes do."""

from typing import Any

from otel_agent.base import attributes as attr
from otel_agent.protocols import genai
from otel_agent.protocols.lenient_json import objects
from otel_agent.protocols.reader import read_response
from otel_agent.receiver.dialects.message_forms import CUT, structured
from otel_agent.spans import CallContent, ChatContent, Content, SpanData, ToolContent


def content_of(span: SpanData) -> Content | None:
    operation, attributes = span.operation, span.attributes

    def value(key: str) -> Any:
        return structured(attributes.get(key))

    if operation == attr.EXECUTE_TOOL:
        return ToolContent(
            value(attr.TOOL_ARGUMENTS), value(attr.TOOL_RESULT), attr.TOOL_RESULT in attributes
        )
    if not any(
        key in attributes
        for key in (attr.INPUT_MESSAGES, attr.OUTPUT_MESSAGES, attr.SYSTEM_INSTRUCTIONS)
    ):
        return None
    sent = map(value, (attr.INPUT_MESSAGES, attr.SYSTEM_INSTRUCTIONS, attr.TOOL_DEFINITIONS))
    request = genai.GENAI.read_request("", genai.request_body(*sent))
    if operation == attr.INVOKE_AGENT:  # its output may be all the run's messages
        said = (
            genai.GENAI.read_message(message).text
            for message in reversed(objects(value(attr.OUTPUT_MESSAGES)))
        )
        return ChatContent(
            request.system_text(), request.newest_user_text(), next(filter(None, said), None)
        )
    body = genai.response_body(value(attr.OUTPUT_MESSAGES))
    return CallContent(
        request, read_response(genai.GENAI, body), body, cut=bool(span.dropped) or CUT in attributes
    )
