"""An output as an OpenTelemetry exporter, for an application that wires up its own tracing."""

from collections.abc import Callable, Sequence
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
    def __init__(
        self, output: Callable[..., Output], setting: str, given: object, default: object = None
    ) -> None:
        """`setting` names where the output writes to, and `given` overrides it."""
        chosen = settings.load({setting: given})
        for problem in chosen.problems:
            warn_once(problem)
        self._setting, self._place = setting, getattr(chosen, setting) or default
        setup = (
            chosen,
            Redactor(chosen.redact).learn_environment(),
            chosen.session or settings.new_session_id(),
        )
        self._output = output(self._place, *setup) if self._place else Output()

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        """SUCCESS once the spans are written. After FAILURE it is safe to export them again."""
        captures_too = state.active and getattr(state.active.settings, self._setting) == self._place
        news = [
            span for span in map(span_data, spans) if not (captures_too and _is_second_copy(span))
        ]
        return SpanExportResult.SUCCESS if self._output.write(news) else SpanExportResult.FAILURE

    def force_flush(self, timeout_millis: int = 30000) -> bool:
        return True

    def shutdown(self) -> None:
        if refused := self._output.refused:
            warn_once(f"the store refused {refused} span{'s' * (refused > 1)}")
        self._output.close()


def span_data(span: Any) -> SpanData:
    return SpanData(
        *(
            span.name,
            span.context.trace_id,
            span.context.span_id,
            span.parent and span.parent.span_id,
        ),
        *(span.attributes or {}, span.start_time or 0, span.end_time),
        error=span.status.description or ""
        if span.status.status_code is StatusCode.ERROR
        else None,
        resource=span.resource.attributes,
        library=library_name(span.instrumentation_scope and span.instrumentation_scope.name),
        events=[
            SpanEvent(event.name, event.attributes or {}, event.timestamp) for event in span.events
        ],
        dropped=span.dropped_attributes + span.dropped_events,
    )


def _is_second_copy(span: SpanData) -> bool:
    """We know agents and tools from the traffic. Another library's call is marked as repeating ours, or is news."""
    operation = translation.current_attributes(span).get(attr.OPERATION)
    return not span.library or operation in (attr.INVOKE_AGENT, attr.EXECUTE_TOOL)
