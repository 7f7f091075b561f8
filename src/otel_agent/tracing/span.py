"""One span of ours.

The store gets every span, whatever the sampler and the attribute limits say, since a bill with gaps is wrong.
So what we record lives here, and a tracer provider, if there is one, gets a twin with the same ids.
"""

import time
import traceback
import types
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from opentelemetry import trace
from opentelemetry.trace import SpanContext, SpanKind, Status, StatusCode, TraceFlags

from otel_agent.base import attributes as attr
from otel_agent.base.guard import guard
from otel_agent.spans import Content, SpanData, SpanEvent, plain_name
from otel_agent.tracing import scope
from otel_agent.tracing.state import Recorder, ids
from otel_agent.tracing.values import PlainCopy, clean, describe, label

_SAMPLED = TraceFlags(TraceFlags.SAMPLED)
_MAX_ERROR_CHARACTERS = 4000
MAX_GIVEN = 10_000  # attributes of one span, and as many events
# What programs read from a span that says it is recording, beyond the API
_AS_IN_THE_SDK = {
    "events": (),
    "links": (),
    "kind": SpanKind.INTERNAL,
    "status": Status(),
    "instrumentation_scope": None,
}


class Span(trace.Span):
    """Inside a chat, a tool or a phase, this is what `trace.get_current_span()` returns."""

    twin: trace.Span | None = None
    end_ns: int | None = None
    own_error: str | None = None
    given_error: str | None = None  # by the program
    calls_made: int | None = None  # of a chat
    has_news = _is_declared_ok = False
    _annotated_size = _given_size = _events = 0
    _given: dict[str, Any] | None = None

    def __init__(
        self,
        recorder: Recorder,
        name: str,
        recorded: dict[str, Any],
        parent: SpanContext,
        kind: SpanKind = SpanKind.INTERNAL,
        start_ns: int | None = None,
    ) -> None:
        """`recorded` are our own attributes."""
        self.recorder, self.name, self.recorded = recorder, name, recorded
        self.parent = parent if parent.is_valid else None
        self.start_ns, self._forks = start_ns or time.time_ns(), recorder.forks
        if tracer := recorder.tracer():
            under = trace.set_span_in_context(trace.NonRecordingSpan(parent))
            twin = tracer.start_span(name, under, kind, dict(recorded), start_time=self.start_ns)
            self.context = twin.get_span_context()
            # A tracer that is switched off hands back the parent's ids.
            if self.context.is_valid and self.context.span_id != parent.span_id:
                self.twin = twin
        if self.twin is None:
            span_id = ids.generate_span_id()
            if self.parent:
                self.context = SpanContext(
                    parent.trace_id, span_id, False, parent.trace_flags, parent.trace_state
                )
            else:
                self.context = SpanContext(ids.generate_trace_id(), span_id, False, _SAMPLED)
        self.id = f"{self.context.span_id:016x}"

    @property
    def error(self) -> str | None:
        return self.own_error or self.given_error

    def attribute(self, name: str) -> Any:
        """Return the value that the store will have for an attribute, whether we or the program set it."""
        if self._given and name in self._given:
            return self.recorder.redactor.value(self._given[name])
        return self.recorded.get(name)

    def fail(self, kind: str, message: str | None = None) -> None:
        self.recorded[attr.ERROR_TYPE] = self.own_error = kind
        if message and self.recorder.settings.content:  # an error can quote a prompt
            self.own_error = f"{kind}: {self._shortened(message)}"

    def fail_with(self, error: BaseException) -> None:
        self.fail(type(error).__name__, describe(error, str))

    def recover(self) -> None:
        self.recorded.pop(attr.ERROR_TYPE, None)
        self.own_error = None

    def annotate(self, attributes: Mapping[str, object]) -> None:
        """Add the program's own attributes. They can be long, so they count against the size of the queue."""
        self.recorded.update(attributes)
        for key in attributes.keys() & (given := self._given or {}):
            self._given_size -= PlainCopy(given.pop(key)).size
        self._annotated_size = sum(
            len(value) for value in self.recorded.values() if isinstance(value, str)
        )

    def publish(self, content: Content | None = None, revision: int = 0) -> None:
        """Give the store the span as it stands."""
        self.has_news = False
        size = self._annotated_size + self._given_size
        self.recorder.store(
            self._data(content if self.recorder.settings.content else None, revision), size
        )

    def finish(
        self,
        content: Content | None = None,
        end_ns: int | None = None,
        revision: int = 0,
        *,
        store: bool = True,
    ) -> None:
        self.end_ns = max(end_ns or time.time_ns(), self.start_ns)
        if store:
            self.publish(content, revision)
        if self.twin and self.twin.is_recording():
            self._end_twin(self.twin, content)
        if self.recorder.settle and not self.recorder.unfinished:
            self.recorder.settle()

    def _data(self, content: Content | None = None, revision: int = 0) -> SpanData:
        ids = (
            self.context.trace_id,
            self.context.span_id,
            self.parent.span_id if self.parent else None,
        )
        recorded, given = self.recorded.copy(), self._given and self._given.copy()
        data = SpanData(
            self.name,
            *ids,
            recorded,
            self.start_ns,
            self.end_ns,
            self.error,
            content,
            revision,
            given,
        )
        data.calls_made = self.calls_made
        return data

    def _shortened(self, message: str) -> str:
        return clean(self.recorder.redactor.text(message)[:_MAX_ERROR_CHARACTERS])

    def _end_twin(self, twin: trace.Span, content: Content | None) -> None:
        exports_content = self.recorder.settings.export_content
        if content and exports_content:
            with guard:
                twin.set_attributes(self.recorder.exported_content.attributes(content))
        twin.set_attributes(self.recorded)  # last, since a full span drops its oldest attributes
        if self.own_error:  # its message is content
            twin.set_status(
                StatusCode.ERROR,
                self.own_error if exports_content else self.recorded.get(attr.ERROR_TYPE),
            )
        twin.update_name(self.name)
        twin.end(self.end_ns)

    # OpenTelemetry's interface, for the program. The twin gets each call as it is, and the store gets a copy.

    @property
    def _exported(self) -> trace.Span:
        return self.twin or trace.INVALID_SPAN

    def get_span_context(self) -> SpanContext:
        return self.context

    def is_recording(self) -> bool:
        return self.end_ns is None

    def set_attribute(self, key: str, value: Any) -> None:
        self._exported.set_attribute(key, value)
        self._keep({key: value})

    def set_attributes(self, attributes: Mapping[str, Any]) -> None:
        self._exported.set_attributes(attributes)
        self._keep(attributes)

    def add_event(self, name: str, attributes: Any = None, timestamp: int | None = None) -> None:
        self._exported.add_event(name, attributes, timestamp)
        self._keep_event(name, attributes, timestamp)

    def record_exception(
        self,
        exception: BaseException,
        attributes: Any = None,
        timestamp: int | None = None,
        escaped: bool = False,
    ) -> None:
        self._exported.record_exception(exception, attributes, timestamp, escaped)
        stack = describe(exception, lambda _: "".join(traceback.format_exception(exception)))
        told = {
            "type": type(exception).__name__,
            "message": describe(exception, str),
            "stacktrace": stack,
        }
        self._keep_event(
            "exception", attributes, timestamp, **{f"exception.{key}": told[key] for key in told}
        )

    def set_status(self, status: Status | StatusCode, description: str | None = None) -> None:
        self._exported.set_status(status, description)
        code, said = (
            (status.status_code, status.description)
            if isinstance(status, Status)
            else (status, description)
        )
        with guard:
            if (
                self.is_recording()
                and not self._is_declared_ok
                and code in (StatusCode.OK, StatusCode.ERROR)
            ):
                self._is_declared_ok = code is StatusCode.OK  # which is final, as in the SDK
                self.given_error = (
                    None if self._is_declared_ok else self._shortened(label(said or "error"))
                )

    def add_link(self, context: SpanContext, attributes: Any = None) -> None:
        self._exported.add_link(context, attributes)

    def update_name(self, name: str) -> None:
        self._exported.update_name(name)

    def end(self, end_time: int | None = None) -> None:
        """In the store, a chat or a tool call ends when its code does."""
        self._exported.end(end_time)

    def _keep(self, attributes: Mapping[str, Any]) -> None:
        with guard:
            given = self._given = self._given or {}
            for key, value in attributes.items() if self.is_recording() else ():
                if (key := label(key)) not in given and len(given) >= MAX_GIVEN:
                    return self.recorder.note_loss("a span had too many attributes")
                copy = PlainCopy(value)
                self._given_size += copy.size - (PlainCopy(given[key]).size if key in given else 0)
                given[key], self.has_news = copy.value, True
        return None

    def _keep_event(self, name: str, attributes: Any, timestamp: int | None, **more: str) -> None:
        with guard:
            if (
                not self.is_recording() or self._forks != self.recorder.forks
            ):  # the parent process stores this span
                return None
            if (number := self._events) >= MAX_GIVEN:
                return self.recorder.note_loss("a span had too many events")
            self._events += 1
            if chat := scope.current().chat:
                chat.show()
            name = label(name) if self.recorder.settings.content else plain_name(label(name))
            copy = PlainCopy(more | dict(attributes if isinstance(attributes, Mapping) else {}))
            event = SpanEvent(
                name, copy.value, timestamp if type(timestamp) is int else time.time_ns()
            )
            self.recorder.store(self._data().event_as_span(number, event), copy.size + len(name))
        return None

    def __exit__(self, *exception: Any) -> None:
        self._exported.__exit__(*exception)

    if (
        not TYPE_CHECKING
    ):  # Programs and span processors take the current span for the SDK's, and read from it.
        __class__ = property(
            lambda self: type(self.twin if hasattr(self.twin, "attributes") else self)
        )

        def __getattr__(self, name):
            if hasattr(self.twin, name):
                return getattr(self.twin, name)
            own = {"attributes": self.recorded | (self._given or {}), "start_time": self.start_ns}
            return getattr(
                types.SimpleNamespace(end_time=self.end_ns, **own, **_AS_IN_THE_SDK), name
            )

        def __reduce__(self):
            return trace.NonRecordingSpan, (self.context,)
