"""The content of a span that has it as attributes, as spans from other libraries and processes do."""

from collections.abc import Mapping
from typing import Any

from otel_agent import attributes as attr
from otel_agent.content import CallContent, ChatContent, Content, ToolContent
from otel_agent.protocols import genai, loose
from otel_agent.protocols.reader import read_response


def content_of(operation: object, attributes: Mapping[str, Any]) -> Content | None:
    def value(key: str) -> Any:
        """Senders give structured values as they are, or as JSON."""
        given = attributes.get(key)
        decoded = loose.decode(given) if isinstance(given, str) else None
        return given if decoded is None else decoded

    if operation == attr.EXECUTE_TOOL:
        return ToolContent(value(attr.TOOL_ARGUMENTS), value(attr.TOOL_RESULT), attr.TOOL_RESULT in attributes)
    if not any(key in attributes for key in (attr.INPUT_MESSAGES, attr.OUTPUT_MESSAGES, attr.SYSTEM_INSTRUCTIONS)):
        return None
    request = genai.GENAI.read_request(
        "", genai.request_body(value(attr.INPUT_MESSAGES), value(attr.SYSTEM_INSTRUCTIONS))
    )
    body = genai.response_body(value(attr.OUTPUT_MESSAGES))
    response = read_response(genai.GENAI, body)
    if operation == attr.INVOKE_AGENT:
        return ChatContent(request.system_text(), request.newest_user_text(), response.text or None)
    return CallContent(request, response, body)
