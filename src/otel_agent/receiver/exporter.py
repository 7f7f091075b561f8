"""An output as an OpenTelemetry exporter, for an application that wires up its own tracing."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult
from opentelemetry.trace import StatusCode

from otel_agent import settings
from otel_agent.base import attributes as attr
from otel_agent.base.guard import warn_once
from otel_agent.base.redaction import Redactor
from otel_agent.outputs.output import Output
from otel_agent.receiver import translation
from otel_agent.spans import SpanData, SpanEvent, library_name
from otel_agent.tracing import state


class OutputExporter(SpanExporter):
    """Writes the spans of OpenTelemetry's SDK to one of our outputs."""

    def __init__(
        self, output: Callable[..., Output], setting: str, given: object, default: object = None
    ) -> None:
        """Open the output at `given`, or else where `setting` says, or else at `default`."""
        chosen = settings.load({setting: given})
        for problem in chosen.problems:
            warn_once(problem)
        self._setting = setting
        self._target = getattr(chosen, setting) or default
        if self._target:
            redactor = Redactor(chosen.redact).learn_environment()
            session = chosen.session or settings.new_session_id()
            self._output = output(self._target, chosen, redactor, session)
        else:
            self._output = Output()  # which discards what it is given

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        """Write spans, and return SUCCESS once they are written.

        After FAILURE it is safe to export them again.
        """
        batch = [_span_data(span) for span in spans]
        if self._is_also_recorded_to():
            batch = [span for span in batch if not _is_second_copy(span)]
        if self._output.write(batch):
            return SpanExportResult.SUCCESS
        return SpanExportResult.FAILURE

    def force_flush(self, timeout_millis: int = 30000) -> bool:
        return True

    def shutdown(self) -> None:
        refused = self._output.refused
        if refused == 1:
            warn_once("the store refused 1 span")
        elif refused:
            warn_once(f"the store refused {refused} spans")
        self._output.close()

    def _is_also_recorded_to(self) -> bool:
        """Whether our own recording runs in this process, and writes to the same place."""
        active = state.active
        if active is None:
            return False
        return bool(getattr(active.settings, self._setting) == self._target)


def _is_second_copy(span: SpanData) -> bool:
    """Whether our own recording already stores what this span tells.

    We know agents and tools from the traffic. Another library's call is kept: either it is marked
    as repeating one of ours, or we did not see it.
    """
    if not span.library:
        return True
    operation = translation.current_attributes(span).get(attr.OPERATION)
    return operation in (attr.INVOKE_AGENT, attr.EXECUTE_TOOL)


def _span_data(span: Any) -> SpanData:
    """Convert one of the SDK's spans."""
    parent_id = span.parent.span_id if span.parent else None
    scope_name = None
    if span.instrumentation_scope:
        scope_name = span.instrumentation_scope.name
    error = None
    if span.status.status_code is StatusCode.ERROR:
        error = span.status.description or ""
    events = [
        SpanEvent(event.name, _with_lists(event.attributes or {}), event.timestamp)
        for event in span.events
    ]
    return SpanData(
        name=span.name,
        trace_id=span.context.trace_id,
        span_id=span.context.span_id,
        parent_id=parent_id,
        attributes=_with_lists(span.attributes or {}),
        start_time=span.start_time or 0,
        end_time=span.end_time,
        error=error,
        resource=span.resource.attributes,
        library=library_name(scope_name),
        events=events,
        dropped=span.dropped_attributes + span.dropped_events,
    )


def _with_lists(value: Any) -> Any:
    """Return a value made of lists and dicts, as OTLP gives it. The SDK turns lists into tuples."""
    if isinstance(value, tuple | list):
        return [_with_lists(item) for item in value]
    if isinstance(value, Mapping):
        return {key: _with_lists(item) for key, item in value.items()}
    return value
