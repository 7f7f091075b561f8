"""Google's Agent Development Kit, where it puts content in attributes of its own."""

import re
from collections.abc import Mapping
from typing import Any

from otel_agent.base import attributes as attr
from otel_agent.protocols import genai
from otel_agent.protocols.lenient_json import Object, obj, objects, text
from otel_agent.receiver import billing
from otel_agent.receiver.dialects import older_genai
from otel_agent.receiver.dialects.message_forms import structured, with_parts
from otel_agent.spans import SpanData

_PREFIX = "gcp.vertex.agent."


def translate(span: SpanData) -> Mapping[str, Any] | None:
    if not (
        span.library.endswith("gcp.vertex.agent") or f"{_PREFIX}llm_request" in span.attributes
    ):
        return None

    def own(name: str) -> Object:
        """It writes {} for what it leaves out."""
        return obj(structured(span.attributes.get(_PREFIX + name)))

    attributes = dict(older_genai.translate(span) or span.attributes)
    found: Object = {attr.SESSION: attributes.get(f"{_PREFIX}session_id")}
    if attributes.get(attr.OPERATION) == attr.EXECUTE_TOOL:
        found |= {
            attr.TOOL_ARGUMENTS: own("tool_call_args"),
            attr.TOOL_RESULT: own("tool_response"),
        }
    elif attributes.get(attr.OPERATION) in attr.CALL_OPERATIONS:
        request, response = own("llm_request"), own("llm_response")
        found[attr.SYSTEM_INSTRUCTIONS] = genai.text_parts(
            text(obj(request.get("config")).get("system_instruction"))
        )
        found[attr.INPUT_MESSAGES] = with_parts(
            [{"content": one} for one in objects(request.get("contents"))]
        )
        found[attr.OUTPUT_MESSAGES] = with_parts(
            [{"content": one} for one in objects([response.get("content")])]
        )
        if copy := billing.read_copy(
            "gemini", {"usageMetadata": _in_camel_case(response.get("usage_metadata"))}
        ):
            attributes |= billing.usage_of(copy)
    rest = {key: value for key, value in attributes.items() if not key.startswith(_PREFIX)}
    return {key: value for key, value in found.items() if value} | rest


def _in_camel_case(value: Any) -> Any:
    if type(value) is not dict:
        return list(map(_in_camel_case, value)) if type(value) is list else value
    return {
        re.sub("_(.)", lambda found: found[1].upper(), key): _in_camel_case(item)
        for key, item in value.items()
    }
