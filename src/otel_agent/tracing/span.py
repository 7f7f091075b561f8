"""One span of ours.

The store gets every span, whatever the sampler and the attribute limits say, since a bill with gaps is wrong.
So the attributes live here, and a tracer provider, if there is one, gets a twin with the same ids.
"""

import time
from typing import Any

from opentelemetry import trace
from opentelemetry.trace import SpanContext, SpanKind, Status, StatusCode, TraceFlags

from otel_agent.base import attributes as attr
from otel_agent.base.guard import guard
from otel_agent.spans import Content, SpanData
from otel_agent.tracing.exported_content import content_attributes
from otel_agent.tracing.state import Recorder, ids
from otel_agent.tracing.values import clean, describe

_UNSET = Status()
_SAMPLED = TraceFlags(TraceFlags.SAMPLED)
_MOST_ERROR_CHARACTERS = 4000


class Span:
    __slots__ = (
        "attributes",
        "context",
        "end_ns",
        "given_size",
        "id",
        "name",
        "parent",
        "recorder",
        "start_ns",
        "status",
        "twin",
    )

    def __init__(
        self,
        recorder: Recorder,
        name: str,
        attributes: dict[str, Any],
        parent: SpanContext,
        kind: SpanKind = SpanKind.INTERNAL,
        start_ns: int | None = None,
    ) -> None:
        self.recorder, self.name, self.attributes = recorder, name, attributes
        self.parent = parent if parent.is_valid else None
        self.start_ns = start_ns or time.time_ns()
        self.end_ns: int | None = None
        self.status = _UNSET
        self.given_size = 0  # of the attributes that the program gave, which can be long
        self.twin: trace.Span | None = None
        if tracer := recorder.tracer():
            under = trace.set_span_in_context(trace.NonRecordingSpan(parent))
            twin = tracer.start_span(name, under, kind, dict(attributes), start_time=self.start_ns)
            self.context = twin.get_span_context()
            # A tracer that is switched off hands back the parent's ids.
            if self.context.is_valid and self.context.span_id != parent.span_id:
                self.twin = twin
        if self.twin is None:
            span_id = ids.generate_span_id()
            if self.parent:
                self.context = SpanContext(parent.trace_id, span_id, False, parent.trace_flags, parent.trace_state)
            else:
                self.context = SpanContext(ids.generate_trace_id(), span_id, False, _SAMPLED)
        self.id = f"{self.context.span_id:016x}"

    def for_context(self) -> trace.Span:
        """What the application sees as the current span."""
        return self.twin or trace.NonRecordingSpan(self.context)

    def weigh(self) -> None:
        self.given_size = sum(len(value) for value in self.attributes.values() if isinstance(value, str))

    def fail(self, kind: str, message: str | None = None) -> None:
        self.attributes[attr.ERROR_TYPE] = kind
        # An error can quote a prompt.
        if message and self.recorder.settings.content:
            message = clean(self.recorder.redactor.text(message)[:_MOST_ERROR_CHARACTERS])
            self.status = Status(StatusCode.ERROR, f"{kind}: {message}")
        else:
            self.status = Status(StatusCode.ERROR, kind)

    def fail_with(self, error: BaseException) -> None:
        self.fail(type(error).__name__, describe(error, str))

    def recover(self) -> None:
        self.attributes.pop(attr.ERROR_TYPE, None)
        self.status = _UNSET

    def publish(self, content: Content | None = None, revision: int = 0) -> None:
        """Give the store the span as it stands."""
        recorder = self.recorder
        if recorder.store:
            span = SpanData(
                self.name,
                self.context,
                self.parent,
                self.attributes.copy(),
                self.status,
                self.start_ns,
                self.end_ns,
                content if recorder.settings.content else None,
                revision,
            )
            recorder.store(span, self.given_size)

    def end(
        self, content: Content | None = None, end_ns: int | None = None, revision: int = 0, *, store: bool = True
    ) -> None:
        self.end_ns = max(end_ns or time.time_ns(), self.start_ns)
        if store:
            self.publish(content, revision)
        if self.twin and self.twin.is_recording():
            self._end_twin(self.twin, content)
        if self.recorder.settle and not self.recorder.unfinished:
            self.recorder.settle()

    def _end_twin(self, twin: trace.Span, content: Content | None) -> None:
        status = self.status
        if not self.recorder.settings.export_content and not status.is_ok:
            status = Status(StatusCode.ERROR, self.attributes.get(attr.ERROR_TYPE))  # the message is content
        elif content and self.recorder.settings.export_content:
            with guard:
                twin.set_attributes(content_attributes(content, self.recorder.redactor))
        twin.set_attributes(self.attributes)  # last, since a full span drops its oldest attributes
        twin.set_status(status)
        twin.update_name(self.name)
        twin.end(self.end_ns)
