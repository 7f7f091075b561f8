"""Living beside libraries that make spans for the same calls: Anthropic's SDK, and other instrumentations."""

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
_KEPT = "_otel_agent_around"


class Around(NamedTuple):
    """What other libraries have put around a call."""

    parent: trace.SpanContext | None = None  # the span above theirs
    has_metrics: bool = False


_NOTHING = Around()


def _is_the_sdks(span: object) -> "TypeGuard[Span]":
    """Without importing the SDK, which is slow."""
    return isinstance(span, getattr(sys.modules.get("opentelemetry.sdk.trace"), "Span", ()))


def install() -> None:
    patch("anthropic._base_client", "start_api_call_span", _anthropic_span, optional=True)


def _anthropic_span(original: Function) -> Function:
    def start(*args: Any, **kwargs: Any) -> Any:
        span = original(*args, **kwargs)
        with guard:
            active, chat = state.active, scope.current().chat
            if active and _is_the_sdks(span) and _is_for_a_call(span):
                # It is about to hide any instrumentation's span that is around it.
                outer = take_over(state.ready() or active)
                if outer.parent:
                    vars(span)[_KEPT] = outer
            # Under any current span the SDK adds a `traceparent` header. Ours must not be the cause of that.
            no_provider = isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider)
            if span and not span.is_recording() and no_provider and chat and chat.owns_trace:
                return None
        return span

    return start


def take_over(active: Recorder) -> Around:
    """If the current span is another library's for the call that is starting, make sure that it is not counted.

    That span stays. Where it goes the same way as ours, its tokens are renamed to `gen_ai.aggregated_usage.*`,
    so that whatever adds up tokens, or prices them, finds them once: on our span, beside the cost.
    """
    current = trace.get_current_span()
    span = getattr(current, "__wrapped__", current)  # OpenInference hands out a proxy
    if not _is_the_sdks(span) or not span.is_recording() or not _is_for_a_call(current):
        return _NOTHING
    if attr.REPEATS_CALL not in (span.attributes or {}):
        span.set_attribute(attr.REPEATS_CALL, True)
        if getattr(active.tracer(), "span_processor", None) is getattr(
            span, "_span_processor", span
        ):
            _rename_usage(span)
    library = span.instrumentation_scope.name if span.instrumentation_scope else ""
    has_metrics = current is span and not library.startswith(attr.ANTHROPIC_SCOPE)
    around: Around = vars(span).get(_KEPT) or Around(
        span.parent or trace.INVALID_SPAN_CONTEXT, has_metrics
    )
    return around


def _is_for_a_call(span: Any) -> bool:
    attributes = span.attributes or {}
    # OpenInference holds this one back until the span ends.
    kind = getattr(span, "_self_important_attributes", attributes).get(_OPENINFERENCE_KIND)
    return attributes.get(attr.OPERATION) in attr.CALL_OPERATIONS or kind in ("LLM", "EMBEDDING")


def _rename_usage(span: "Span") -> None:
    set_attributes = span.set_attributes

    def set_renamed(attributes: Mapping[str, Any]) -> None:
        set_attributes({_renamed(key): value for key, value in attributes.items()})

    vars(span).update(
        set_attributes=set_renamed, set_attribute=lambda key, value: set_renamed({key: value})
    )


def _renamed(key: str) -> str:
    if key == attr.COST:
        return attr.AGGREGATED_COST
    return (
        attr.AGGREGATED_USAGE + key.removeprefix(attr.USAGE)
        if str(key).startswith(attr.USAGE)
        else key
    )
