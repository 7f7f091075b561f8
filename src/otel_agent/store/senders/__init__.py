"""Spans from other libraries and processes: translating their attributes, finding their chats, dropping repeats."""

from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from otel_agent.spans import SpanData
from otel_agent.store.senders import older_genai, openinference
from otel_agent.store.senders.attribute_content import content_of

# Each takes a span, and returns its attributes in the current GenAI conventions, or None if it does not know the span.
# The first that knows it wins.
SENDERS = (
    openinference.translate,
    older_genai.translate,
)


def current_attributes(span: SpanData) -> Mapping[str, Any]:
    translations = (translate(span) for translate in SENDERS if span.library)
    return next(filter(None, translations), span.attributes)


def translated(span: SpanData) -> SpanData:
    """A received span, in the form of one that we recorded."""
    span = replace(span, attributes=current_attributes(span))
    return replace(span, content=content_of(span))
