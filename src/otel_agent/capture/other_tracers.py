"""Keep a call from counting twice when another library makes a span for it too.

Anthropic's SDK does that, and so do other instrumentations.
"""

import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, TypeGuard

from opentelemetry import trace

from otel_agent.base import attributes as attr
from otel_agent.base.guard import guard
from otel_agent.base.patching import Function, patch
from otel_agent.tracing import scope, state
from otel_agent.tracing.state import Recorder

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import Span

_OPENINFERENCE_KIND = "openinference.span.kind"
_OPENINFERENCE_CALL_KINDS = ("LLM", "EMBEDDING")
# The attribute of Anthropic's span object in which we remember the tracer outside it
_OUTER_TRACER = "_otel_agent_outer_tracer"


class OtherTracer(NamedTuple):
    """What we need to know of another library that traces the same call."""

    parent: trace.SpanContext | None = None  # of its span, which becomes the parent of ours
    has_metrics: bool = False  # whether it records the call's tokens and duration as metrics


_NO_OTHER_TRACER = OtherTracer()


def install() -> None:
    patch("anthropic._base_client", "start_api_call_span", _wrap_anthropic_span, optional=True)


def _wrap_anthropic_span(original: Function) -> Function:
    def start(*args: Any, **kwargs: Any) -> Any:
        span = original(*args, **kwargs)
        with guard:
            _remember_outer_tracer(span)
            if _would_send_our_trace_id(span):
                return None
        return span

    return start


def _remember_outer_tracer(anthropic_span: object) -> None:
    """Take over any instrumentation's span now, as Anthropic's is about to hide it."""
    recorder = state.active
    if recorder and _is_sdk_span(anthropic_span) and _is_for_a_call(anthropic_span):
        outer = take_over(state.ready() or recorder)
        if outer.parent:
            vars(anthropic_span)[_OUTER_TRACER] = outer


def _would_send_our_trace_id(anthropic_span: Any) -> bool:
    """Whether Anthropic's SDK would add a `traceparent` header only because of our span.

    It adds one under any current span, and we must not change what the program sends.
    """
    if not anthropic_span or anthropic_span.is_recording():
        return False
    if not isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
        return False
    chat = scope.current().chat
    return chat is not None and chat.owns_trace


def take_over(recorder: Recorder) -> OtherTracer:
    """If the current span is another library's for the starting call, keep it from being counted.

    That span stays. If it is exported along with ours, its tokens are renamed to
    `gen_ai.aggregated_usage.*`. Whatever adds up or prices tokens then finds them once: on our
    span, beside the cost.
    """
    current = trace.get_current_span()
    span = getattr(current, "__wrapped__", current)  # OpenInference hands out a proxy
    if not _is_sdk_span(span) or not span.is_recording():
        return _NO_OTHER_TRACER
    if not _is_for_a_call(current):
        return _NO_OTHER_TRACER
    if attr.REPEATS_CALL not in (span.attributes or {}):
        span.set_attribute(attr.REPEATS_CALL, True)
        if _is_exported_with_ours(span, recorder):
            _rename_usage(span)
    outer: OtherTracer | None = vars(span).get(_OUTER_TRACER)
    if outer is not None:
        return outer
    is_openinference = current is not span
    return OtherTracer(
        parent=span.parent or trace.INVALID_SPAN_CONTEXT,
        has_metrics=not is_openinference and not _is_anthropics(span),
    )


def _is_sdk_span(span: object) -> "TypeGuard[Span]":
    """Whether this is a span of OpenTelemetry's SDK, without the slow import of that SDK."""
    sdk = sys.modules.get("opentelemetry.sdk.trace")
    return isinstance(span, getattr(sdk, "Span", ()))


def _is_anthropics(span: "Span") -> bool:
    library = span.instrumentation_scope
    return library is not None and library.name.startswith(attr.ANTHROPIC_SCOPE)


def _is_for_a_call(span: Any) -> bool:
    attributes = span.attributes or {}
    if attributes.get(attr.OPERATION) in attr.CALL_OPERATIONS:
        return True
    # OpenInference holds the kind back until the span ends.
    held_back = getattr(span, "_self_important_attributes", attributes)
    return held_back.get(_OPENINFERENCE_KIND) in _OPENINFERENCE_CALL_KINDS


def _is_exported_with_ours(span: "Span", recorder: Recorder) -> bool:
    our_processor = getattr(recorder.tracer(), "span_processor", None)
    return our_processor is not None and our_processor is getattr(span, "_span_processor", None)


def _rename_usage(span: "Span") -> None:
    """Make the span rename the tokens and the cost that its library sets from now on."""
    original_set_attributes = span.set_attributes

    def set_attributes(attributes: Mapping[str, Any]) -> None:
        original_set_attributes({_aggregated_name(key): value for key, value in attributes.items()})

    def set_attribute(key: str, value: Any) -> None:
        set_attributes({key: value})

    vars(span).update(set_attributes=set_attributes, set_attribute=set_attribute)


def _aggregated_name(key: str) -> str:
    if key == attr.COST:
        return attr.AGGREGATED_COST
    if str(key).startswith(attr.USAGE):
        return attr.AGGREGATED_USAGE + key.removeprefix(attr.USAGE)
    return key
