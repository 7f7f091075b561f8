"""A trace, its session and its scenario, on their way from one process to another."""

from collections.abc import Iterable, Mapping
from typing import Any, cast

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
# A user and other attributes, which chats inherit
Labels = Mapping[str, Any]

_MAX_BAGGAGE_CHARACTERS = 200
_WSGI_PREFIX = "http_"
_LABELS_KEY = context.create_key("otel_agent.labels")


def read_headers(headers: Headers) -> dict[str, str]:
    """Return any framework's HTTP headers by their names in lower case.

    They may come in any case, as text or bytes, or in a WSGI environment.
    """
    pairs = headers.items() if hasattr(headers, "items") else headers
    found: dict[str, str] = {}
    for given_name, given_value in pairs:
        name = _header_text(given_name).lower()
        value = _header_text(given_value)
        if name.startswith(_WSGI_PREFIX):
            name = name.removeprefix(_WSGI_PREFIX).replace("_", "-")
        if name in found:
            found[name] += f",{value}"
        else:
            found[name] = value
    return found


def _header_text(part: object) -> str:
    if isinstance(part, bytes):
        return part.decode("latin-1")
    return str(part)


def extract_context(headers: Mapping[str, str]) -> context.Context:
    """Return the current context, with the trace and the baggage that these headers carry."""
    current = context.get_current()
    extracted = _propagator_for(headers).extract(headers, current)
    current_span = trace.get_current_span(current)
    remote_span = trace.get_current_span(extracted)
    if current_span.get_span_context().trace_id == remote_span.get_span_context().trace_id:
        # The application's server is instrumented, and its span is the better parent.
        return trace.set_span_in_context(current_span, extracted)
    return extracted


def _propagator_for(headers: Mapping[str, str]) -> TextMapPropagator:
    """Return the propagator that OTEL_PROPAGATORS or the application has chosen."""
    # `otel-agent evals` sends W3C's headers, whatever the application uses.
    if f"{attr.SCENARIO_ID}=" in headers.get("baggage", ""):
        return _w3c_propagator()
    try:
        from opentelemetry import propagate  # which reads OTEL_PROPAGATORS
    except ValueError as error:
        warn_once(f"OTEL_PROPAGATORS: {error} W3C's headers are used instead.")
        return _w3c_propagator()
    return propagate.get_global_textmap()


def _w3c_propagator() -> TextMapPropagator:
    return CompositePropagator([TraceContextTextMapPropagator(), W3CBaggagePropagator()])


def with_session(session: str, inside: context.Context) -> context.Context:
    """Return a context with the session in its baggage, which goes on to the next service."""
    if baggage.get_baggage(attr.SESSION, inside) == session:
        return inside
    return baggage.set_baggage(attr.SESSION, session, inside)


def carried_session(inside: context.Context | None = None) -> str | None:
    """Return the session in the baggage of this context, or else of the current one."""
    session = baggage.get_baggage(attr.SESSION, inside)
    if not session:
        return None
    return label(session)[:_MAX_BAGGAGE_CHARACTERS]


def carried_scenario(redactor: Redactor) -> dict[str, str]:
    """Return the dataset and the scenario in the current baggage, as attributes."""
    carried = baggage.get_all()
    attributes: dict[str, str] = {}
    if not carried:
        return attributes
    for key in (attr.DATASET_ID, attr.SCENARIO_ID):
        if carried.get(key):
            attributes[key] = redactor.text(label(carried[key]))[:_MAX_BAGGAGE_CHARACTERS]
    return attributes


def with_labels(labels: Labels, inside: context.Context) -> context.Context:
    """Return a context with the user and the attributes of a `session` block.

    They are not baggage, which would reach third parties.
    """
    return context.set_value(_LABELS_KEY, labels, inside)


def block_labels() -> Labels | None:
    """Return the labels of the innermost `session` block that has any."""
    return cast("Labels | None", context.get_current().get(_LABELS_KEY))


def scenario_headers(
    trace_id: str, span_id: str, dataset_id: str, scenario_id: str, session: str | None
) -> dict[str, str]:
    """Return the W3C headers that put an agent's work into a scenario's trace."""
    carried = baggage.set_baggage(attr.DATASET_ID, dataset_id, context.Context())
    if session:
        carried = with_session(session, carried)
    carried = baggage.set_baggage(attr.SCENARIO_ID, scenario_id, carried)
    headers = {"traceparent": f"00-{trace_id}-{span_id}-01"}
    W3CBaggagePropagator().inject(headers, carried)
    return headers
