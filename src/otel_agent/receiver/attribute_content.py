"""Reading a span's content from its attributes, where other libraries and processes put it."""

from collections.abc import Mapping
from typing import Any

from otel_agent.base import attributes as attr
from otel_agent.protocols import genai
from otel_agent.protocols.lenient_json import name, objects
from otel_agent.protocols.reader import read_response
from otel_agent.protocols.types import Request
from otel_agent.receiver.dialects.message_forms import CUT, structured
from otel_agent.rules.documents import MAX_DOCUMENTS, Document, read_document
from otel_agent.spans import (
    CallContent,
    ChatContent,
    Content,
    RetrievalContent,
    SpanData,
    ToolContent,
)

_MESSAGE_ATTRIBUTES = (attr.INPUT_MESSAGES, attr.OUTPUT_MESSAGES, attr.SYSTEM_INSTRUCTIONS)


def content_of(span: SpanData) -> Content | None:
    """Return the content of a span in the GenAI conventions, or None if it has none."""
    attributes = span.attributes
    if span.operation == attr.EXECUTE_TOOL:
        return ToolContent(
            arguments=structured(attributes.get(attr.TOOL_ARGUMENTS)),
            result=structured(attributes.get(attr.TOOL_RESULT)),
            has_result=attr.TOOL_RESULT in attributes,
        )
    if span.operation == attr.RETRIEVAL:
        return RetrievalContent(
            query=name(attributes.get(attr.RETRIEVAL_QUERY)),
            documents=_documents(attributes.get(attr.RETRIEVAL_DOCUMENTS)),
            dropped=_documents(attributes.get(attr.DROPPED_DOCUMENTS)),
        )
    if not any(key in attributes for key in _MESSAGE_ATTRIBUTES):
        return None

    request = _request(attributes)
    output_messages = structured(attributes.get(attr.OUTPUT_MESSAGES))
    if span.operation == attr.INVOKE_AGENT:
        return ChatContent(
            system=request.system_text(),
            user=request.newest_user_text(),
            answer=_last_text(output_messages),
        )
    body = genai.response_body(output_messages)
    is_cut = span.dropped > 0 or CUT in attributes
    return CallContent(request, read_response(genai.GENAI, body), body, cut=is_cut)


def _documents(given: Any) -> list[Document] | None:
    items = structured(given)
    if not isinstance(items, list | tuple):
        return None
    return [read_document(structured(item)) for item in items[:MAX_DOCUMENTS]]


def _request(attributes: Mapping[str, Any]) -> Request:
    body = genai.request_body(
        messages=structured(attributes.get(attr.INPUT_MESSAGES)),
        system=structured(attributes.get(attr.SYSTEM_INSTRUCTIONS)),
        tools=structured(attributes.get(attr.TOOL_DEFINITIONS)),
    )
    return genai.GENAI.read_request("", body)


def _last_text(messages: Any) -> str | None:
    """Return the last text in an agent's output, which may be all the messages of its run."""
    for message in reversed(objects(messages)):
        text = genai.GENAI.read_message(message).text
        if text:
            return text
    return None
