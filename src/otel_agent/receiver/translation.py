"""Giving a received span the form of one that we recorded."""

import re
from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from otel_agent.base import attributes as attr
from otel_agent.receiver.attribute_content import content_of
from otel_agent.receiver.dialects import DIALECTS
from otel_agent.receiver.dialects.attribute_maps import without_prefix
from otel_agent.rules.tool_results import PAUSE_EXCEPTIONS
from otel_agent.spans import RetrievalContent, SpanData

# An exception by which a framework pauses a run, as in "langgraph.errors.GraphInterrupt: ..."
_PAUSE = re.compile(rf"(\w+\.)*({'|'.join(PAUSE_EXCEPTIONS)})\b")


def translated(span: SpanData) -> SpanData:
    """Return a copy of a span in the current GenAI conventions, with its content read."""
    copy = replace(span, attributes=current_attributes(span))
    if span.library and _has_paused(span):
        copy.attributes = {**copy.attributes, attr.PAUSED: True}
        copy.error = None
    elif span.error is None and copy.attributes.get("gen_ai.tool.status") == "error":
        copy.error = ""
    copy.content = span.content or content_of(copy)
    if isinstance(copy.content, RetrievalContent):
        copy.attributes = without_prefix(copy.attributes, tuple(copy.content.attributes))
    return copy


def current_attributes(span: SpanData) -> Mapping[str, Any]:
    """Return a span's attributes as the first dialect that knows the span translates them."""
    if not span.library:  # it is ours
        return span.attributes
    for dialect in DIALECTS:
        attributes: Mapping[str, Any] | None = dialect.translate(span)
        if attributes:
            return attributes
    return span.attributes


def _has_paused(span: SpanData) -> bool:
    """Whether a span ended because its run was paused, which is no failure."""
    if span.error is None:
        return "pydantic_ai.tool.deferral.name" in span.attributes
    exceptions = [span.error, span.attributes.get(attr.ERROR_TYPE)]
    exceptions += [event.attributes.get("exception.type") for event in span.events]
    return any(_PAUSE.match(str(exception)) for exception in exceptions)
