"""A trace, its session and its scenario, on their way from one process to another."""

from collections.abc import Iterable, Mapping
from typing import Any

from opentelemetry import baggage, context, trace
from opentelemetry.baggage.propagation import W3CBaggagePropagator
from opentelemetry.propagators.composite import CompositePropagator
from opentelemetry.propagators.textmap import TextMapPropagator
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from otel_agent.base import attributes as attr
from otel_agent.base.guard import warn_once
from otel_agent.base.redaction import Redactor
from otel_agent.tracing.values import label

Headers = Mapping[Any, Any] | Iterable[tuple[Any, Any]]

_MAX_LABEL_CHARACTERS = 200
_LABELS = context.create_key("otel_agent.labels")


def scenario_labels(redactor: Redactor) -> dict[str, str]:
    if not (carried := baggage.get_all()):
        return {}
    keys = (key for key in (attr.DATASET_ID, attr.SCENARIO_ID) if carried.get(key))
    return {key: redactor.text(label(carried[key]))[:_MAX_LABEL_CHARACTERS] for key in keys}


def read_headers(headers: Headers) -> dict[str, str]:
    """From any framework's: in any case, as text or bytes, or in a WSGI environment."""
    found: dict[str, str] = {}
    for pair in headers.items() if hasattr(headers, "items") else headers:
        name, value = (
            part.decode("latin-1") if isinstance(part, bytes) else str(part) for part in pair
        )
        name = (
            name[5:].lower().replace("_", "-") if name.lower().startswith("http_") else name.lower()
        )
        found[name] = f"{found[name]},{value}" if name in found else value
    return found


def adopted(headers: Mapping[str, str]) -> context.Context:
    """The current context, with what the propagators of OTEL_PROPAGATORS or of the application find in the headers."""
    here = context.get_current()
    # `otel-agent evals` sends W3C's headers, whatever the application uses.
    is_scenario = f"{attr.SCENARIO_ID}=" in headers.get("baggage", "")
    there = (_w3c() if is_scenario else _configured()).extract(headers, here)
    ours, theirs = trace.get_current_span(here), trace.get_current_span(there)
    is_instrumented = ours.get_span_context().trace_id == theirs.get_span_context().trace_id
    return (
        trace.set_span_in_context(ours, there) if is_instrumented else there
    )  # its span is the better parent


def _configured() -> TextMapPropagator:
    try:
        from opentelemetry import propagate
    except ValueError as error:
        warn_once(f"OTEL_PROPAGATORS: {error} W3C's headers are used instead.")
        return _w3c()
    return propagate.get_global_textmap()


def _w3c() -> TextMapPropagator:
    return CompositePropagator([TraceContextTextMapPropagator(), W3CBaggagePropagator()])


def with_session(session: str, inside: context.Context) -> context.Context:
    """From the baggage, a propagator passes it on to the next service."""
    is_there = baggage.get_baggage(attr.SESSION, inside) == session
    return inside if is_there else baggage.set_baggage(attr.SESSION, session, inside)


def carried_session(inside: context.Context | None = None) -> str | None:
    carried = baggage.get_baggage(attr.SESSION, inside)
    return label(carried)[:_MAX_LABEL_CHARACTERS] if carried else None


def with_labels(labels: Mapping[str, object], inside: context.Context) -> context.Context:
    """The user and the attributes of a `session` block. They are not baggage, which would reach third parties."""
    return context.set_value(_LABELS, labels, inside)


def block_labels() -> Any:
    return context.get_value(_LABELS)


def scenario_headers(
    trace_id: str, span_id: str, dataset_id: str, scenario_id: str, session: str | None
) -> dict[str, str]:
    headers = {"traceparent": f"00-{trace_id}-{span_id}-01"}
    carried = baggage.set_baggage(attr.DATASET_ID, dataset_id, context.Context())
    carried = with_session(session, carried) if session else carried
    W3CBaggagePropagator().inject(
        headers, baggage.set_baggage(attr.SCENARIO_ID, scenario_id, carried)
    )
    return headers
