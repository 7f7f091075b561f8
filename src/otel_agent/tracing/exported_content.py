"""Content as span attributes, for users who ask for it."""

from otel_agent.base import attributes as attr
from otel_agent.base.redaction import Redactor
from otel_agent.protocols import lenient_json
from otel_agent.protocols.genai import text_parts, write_message
from otel_agent.protocols.types import Message
from otel_agent.spans import CallContent, Content, ToolContent


def content_attributes(content: Content, redactor: Redactor) -> dict[str, str]:
    values: dict[str, object]
    if isinstance(content, ToolContent):
        values = {attr.TOOL_ARGUMENTS: content.arguments}
        if content.has_result:
            values[attr.TOOL_RESULT] = content.result
    else:
        if isinstance(content, CallContent):
            request, finish_reason = content.request, content.response.finish_reason
            system = request.protocol.read_system(lenient_json.decode(request.system)) if request.system else None
            sent = [request.message(index) for index in range(len(request.messages))]
            answer = content.response.message
        else:
            system, finish_reason = content.system, "stop"
            sent = [Message("user", content.user)] if content.user else []
            answer = Message("assistant", content.answer or "")
        output = write_message(answer) | {"finish_reason": finish_reason or "error"}
        keys = (attr.SYSTEM_INSTRUCTIONS, attr.INPUT_MESSAGES, attr.OUTPUT_MESSAGES)
        lists = (text_parts(system), list(map(write_message, sent)), [output] if output["parts"] else [])
        values = {key: value for key, value in zip(keys, lists, strict=True) if value}
    return {key: lenient_json.encode(redactor.value(value)) for key, value in values.items()}
