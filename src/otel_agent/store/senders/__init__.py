"""Other senders' spans, with their attributes put into the current GenAI conventions."""

from collections.abc import Mapping
from typing import Any

from opentelemetry.sdk.trace import ReadableSpan

from otel_agent.base import attributes as attr
from otel_agent.store.senders import older_genai, openinference


def scope_of(span: ReadableSpan) -> str:
    """The library that made it. For us it is empty."""
    name = span.instrumentation_scope.name if span.instrumentation_scope else ""
    return "" if name == attr.SCOPE else name or "unnamed"


def current(span: ReadableSpan) -> Mapping[str, Any]:
    attributes = span.attributes or {}
    if not scope_of(span):
        return attributes
    if openinference.KIND in attributes:
        return openinference.translate(attributes, is_root=span.parent is None, is_cut=bool(span.dropped_attributes))
    return older_genai.translate(attributes, span.events)
