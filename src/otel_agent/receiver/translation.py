"""A received span, in the form of one that we recorded."""

import re
from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from otel_agent.base import attributes as attr
from otel_agent.receiver.attribute_content import content_of
from otel_agent.receiver.dialects import DIALECTS
from otel_agent.rules.tool_results import PAUSE_EXCEPTIONS
from otel_agent.spans import SpanData

_PAUSE = re.compile(rf"(\w+\.)*({'|'.join(PAUSE_EXCEPTIONS)})\b")


def current_attributes(span: SpanData) -> Mapping[str, Any]:
    translations = (dialect.translate(span) for dialect in DIALECTS if span.library)
    return next(filter(None, translations), span.attributes)


def translated(span: SpanData) -> SpanData:
    attributes, error = current_attributes(span), span.error
    if span.library and _has_paused(span):
        attributes, error = {**attributes, attr.PAUSED: True}, None
    elif error is None and attributes.get("gen_ai.tool.status") == "error":
        error = ""
    span = replace(span, attributes=attributes, error=error)
    return replace(span, content=content_of(span))


def _has_paused(span: SpanData) -> bool:
    if span.error is None:
        return "pydantic_ai.tool.deferral.name" in span.attributes
    raised = (event.attributes.get("exception.type") for event in span.events)
    return any(
        _PAUSE.match(str(name))
        for name in (span.error, span.attributes.get(attr.ERROR_TYPE), *raised)
    )
