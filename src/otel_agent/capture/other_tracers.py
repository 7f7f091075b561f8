"""Living beside libraries that make spans for the same calls, as Anthropic's SDK does."""

from collections.abc import Mapping
from typing import Any

from opentelemetry import trace
from opentelemetry.sdk.trace import Span

from otel_agent import attributes as attr
from otel_agent.diagnostics import guard
from otel_agent.patching import Function, patch
from otel_agent.tracing import scope


def install() -> None:
    patch("anthropic._base_client", "start_api_call_span", _only_for_the_application, optional=True)


def _only_for_the_application(original: Function) -> Function:
    """Under any current span the SDK adds a `traceparent` header. Ours must not be the cause of that."""

    def start(*args: Any, **kwargs: Any) -> Any:
        span = original(*args, **kwargs)
        with guard:
            chat = scope.current().chat
            no_provider = isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider)
            if span and not span.is_recording() and no_provider and chat and chat.owns_trace:
                return None
        return span

    return start


def take_over() -> trace.SpanContext | None:
    """If the current span is another library's for the call that is starting, return its parent.

    That span stays, but its tokens are renamed to `gen_ai.aggregated_usage.*`. So whatever adds up tokens, or
    prices them, finds them once: on our span, beside the cost.
    """
    span = trace.get_current_span()
    if not isinstance(span, Span) or not span.is_recording():
        return None
    attributes = span.attributes or {}
    if attributes.get(attr.OPERATION) not in attr.CALL_OPERATIONS:
        return None
    if attr.REPEATS_CALL not in attributes:
        span.set_attribute(attr.REPEATS_CALL, True)
        set_attributes = span.set_attributes

        def set_renamed(attributes: Mapping[str, Any]) -> None:
            set_attributes({_renamed(key): value for key, value in attributes.items()})

        vars(span).update(set_attributes=set_renamed, set_attribute=lambda key, value: set_renamed({key: value}))
    return span.parent or trace.INVALID_SPAN_CONTEXT


def _renamed(key: str) -> str:
    return attr.AGGREGATED_USAGE + key.removeprefix(attr.USAGE) if str(key).startswith(attr.USAGE) else key
