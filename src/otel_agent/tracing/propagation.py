"""A trace, and the scenario that it is for, on their way from one process to another."""

from collections.abc import Iterable, Mapping
from typing import Any

from opentelemetry import baggage, context, trace

from otel_agent.base import attributes as attr
from otel_agent.base.redaction import Redactor
from otel_agent.tracing.values import label

Headers = Mapping[Any, Any] | Iterable[tuple[Any, Any]]

_NAMES = ("traceparent", "tracestate", "baggage")
_MOST_LABEL_CHARACTERS = 200


def scenario_labels(redactor: Redactor) -> dict[str, str]:
    if not (carried := baggage.get_all()):
        return {}
    keys = (key for key in (attr.DATASET_ID, attr.SCENARIO_ID) if carried.get(key))
    return {key: redactor.text(label(carried[key]))[:_MOST_LABEL_CHARACTERS] for key in keys}


def read_headers(headers: Headers) -> dict[str, str]:
    """From any framework's: in any case, as text or bytes, or in a WSGI environment."""
    found: dict[str, str] = {}
    for pair in headers.items() if hasattr(headers, "items") else headers:
        name, value = (part.decode("latin-1") if isinstance(part, bytes) else str(part) for part in pair)
        if (name := name.lower().removeprefix("http_")) in _NAMES:
            found[name] = f"{found[name]},{value}" if name in found else value
    return found


def adopted(headers: Mapping[str, str]) -> context.Context:
    from opentelemetry.baggage.propagation import W3CBaggagePropagator
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    here = W3CBaggagePropagator().extract(headers, context.get_current())
    there = TraceContextTextMapPropagator().extract(headers, here)
    ours, theirs = (trace.get_current_span(one).get_span_context().trace_id for one in (here, there))
    return here if ours == theirs else there  # an instrumentation has been first, and its span is the better parent


def scenario_headers(trace_id: str, span_id: str, dataset_id: str, scenario_id: str) -> dict[str, str]:
    from opentelemetry.baggage.propagation import W3CBaggagePropagator

    headers = {"traceparent": f"00-{trace_id}-{span_id}-01"}
    carried = baggage.set_baggage(attr.DATASET_ID, dataset_id, context.Context())
    W3CBaggagePropagator().inject(headers, baggage.set_baggage(attr.SCENARIO_ID, scenario_id, carried))
    return headers
