"""One span of ours.

The store gets every span, whatever the sampler and the attribute limits say, since a bill with
gaps is wrong. So what we record lives here. A tracer provider, if there is one, gets a "twin": a
span of its own with the same ids.
"""

import time
import traceback
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from opentelemetry import trace
from opentelemetry.trace import SpanContext, SpanKind, Status, StatusCode, TraceFlags

from otel_agent.base import attributes as attr
from otel_agent.base.guard import guard
from otel_agent.spans import Content, SpanData, SpanEvent, plain_name
from otel_agent.tracing.sink import SpanSink
from otel_agent.tracing.values import PlainCopy, clean, describe, label

MAX_GIVEN = 10_000  # attributes that a program may give one span, and as many events
_MAX_ERROR_CHARACTERS = 4000
_SAMPLED = TraceFlags(TraceFlags.SAMPLED)
# What programs read from a span that says it is recording, beyond the API
_SDK_DEFAULTS = {
    "events": (),
    "links": (),
    "kind": SpanKind.INTERNAL,
    "status": Status(),
    "instrumentation_scope": None,
}


class Span(trace.Span):
    """Records one chat, call, tool call, phase or event.

    Inside a chat, a tool or a phase, this is what `trace.get_current_span()` returns. What the
    program sets through that is called "given", and is kept apart from what we have `recorded`.
    """

    # The defaults are on the class, so that a span costs less to make.
    twin: trace.Span | None = None
    end_ns: int | None = None
    own_error: str | None = None
    given_error: str | None = None
    calls_made: int | None = None  # only a chat counts them
    has_unpublished_attributes = False
    # A chat that has no row yet sets this, because an event's row needs that of its chat.
    before_event: Callable[[], None] | None = None
    _has_ended_twin = False
    _root: SpanContext | None = None  # the parent of its further twins
    _given: dict[str, Any] | None = None
    _given_size = 0
    _annotated_size = 0
    _event_count = 0
    _has_given_ok = False

    def __init__(
        self,
        sink: SpanSink,
        name: str,
        recorded: dict[str, Any],
        parent: SpanContext,
        kind: SpanKind = SpanKind.INTERNAL,
        start_ns: int | None = None,
    ) -> None:
        """`recorded` are our own attributes. An invalid `parent` starts a new trace."""
        self.sink = sink
        self.name = name
        self.recorded = recorded
        self.parent = parent if parent.is_valid else None
        self.start_ns = start_ns or time.time_ns()
        self._forks = sink.forks
        tracer = sink.tracer()
        if tracer:
            self.twin = self._start_twin(tracer, parent, kind, self.start_ns)
        if self.twin is None:
            self.context = self._new_context()
        else:
            self.context = self.twin.get_span_context()
        self._stored_id = self.context.span_id
        self.id = f"{self._stored_id:016x}"

    def _start_twin(
        self, tracer: trace.Tracer, parent: SpanContext, kind: SpanKind, start_ns: int
    ) -> trace.Span | None:
        """Start the provider's span. Return None if the tracer is switched off."""
        under_parent = trace.set_span_in_context(trace.NonRecordingSpan(parent))
        twin = tracer.start_span(
            self.name, under_parent, kind, dict(self.recorded), start_time=start_ns
        )
        context = twin.get_span_context()
        # A tracer that is switched off hands back the parent's ids.
        if context.is_valid and context.span_id != parent.span_id:
            return twin
        return None

    def renew_twin(self, start_ns: int) -> None:
        """Start a further twin for a span that goes on after its end. Later children are its own.

        Each twin has only its own totals, so that they add up.
        """
        tracer = self.sink.tracer()
        if tracer is None or not self._has_ended_twin:
            return
        self._has_ended_twin = False
        for key in list(self.recorded):
            if key.startswith((attr.AGGREGATED_USAGE, attr.UNPRICED_CALLS)):
                del self.recorded[key]
        self.recorded[attr.RESUMES] = self.id
        self.recorded[attr.RESUMES_START] = self.start_ns
        self.recorded[attr.RESUMES_COUNT] = self.recorded.get(attr.RESUMES_COUNT, 0) + 1
        self._root = self._root or self.parent or self.context
        twin = self._start_twin(tracer, self._root, SpanKind.INTERNAL, start_ns)
        if twin:
            self.twin = twin
            self.context = twin.get_span_context()

    def _new_context(self) -> SpanContext:
        """Make the ids of a span that has no twin."""
        ids = self.sink.ids
        span_id = ids.generate_span_id()
        if self.parent is None:
            trace_id = ids.generate_trace_id()
            return SpanContext(trace_id, span_id, is_remote=False, trace_flags=_SAMPLED)
        return SpanContext(
            self.parent.trace_id,
            span_id,
            is_remote=False,
            trace_flags=self.parent.trace_flags,
            trace_state=self.parent.trace_state,
        )

    @property
    def error(self) -> str | None:
        return self.own_error or self.given_error

    def attribute(self, name: str) -> Any:
        """Return the value that the store will have for an attribute, whoever has set it."""
        if self._given and name in self._given:
            return self.sink.redactor.value(self._given[name])
        return self.recorded.get(name)

    def fail(self, kind: str, message: str | None = None) -> None:
        """Mark the span as failed. The message is content, since it can quote a prompt."""
        self.recorded[attr.ERROR_TYPE] = kind
        self.own_error = kind
        if message and self.sink.settings.content:
            self.own_error = f"{kind}: {self._safe_error_text(message)}"

    def fail_with(self, error: BaseException) -> None:
        self.fail(type(error).__name__, describe(error, str))

    def recover(self) -> None:
        """Take back an earlier `fail`."""
        self.recorded.pop(attr.ERROR_TYPE, None)
        self.own_error = None

    def annotate(self, attributes: Mapping[str, object]) -> None:
        """Record attributes that the program passed to our API. They replace any given ones.

        They can be long, so they count against the size of the queue.
        """
        self.recorded.update(attributes)
        if self._given:
            for key in attributes.keys() & self._given.keys():
                self._given_size -= PlainCopy(self._given.pop(key)).size
        self._annotated_size = sum(
            len(value) for value in self.recorded.values() if isinstance(value, str)
        )

    def publish(self, content: Content | None = None, revision: int = 0) -> None:
        """Give the store the span as it stands. The highest revision wins there."""
        self.has_unpublished_attributes = False
        if not self.sink.settings.content:
            content = None
        size = self._annotated_size + self._given_size
        self.sink.outputs.store(self._snapshot(content, revision), size)

    def finish(
        self,
        content: Content | None = None,
        end_ns: int | None = None,
        revision: int = 0,
        *,
        store: bool = True,
    ) -> None:
        """End the span and its twin. Without `store`, it gets no row."""
        self.end_ns = max(end_ns or time.time_ns(), self.start_ns)
        if store:
            self.publish(content, revision)
        if self.twin and self.twin.is_recording():
            self._end_twin(self.twin, content)
        if not self.sink.unfinished:
            self.sink.outputs.note_idle()

    def _snapshot(self, content: Content | None = None, revision: int = 0) -> SpanData:
        """Return a copy that another thread can read while the span goes on."""
        data = SpanData(
            self.name,
            self.context.trace_id,
            self._stored_id,
            self.parent.span_id if self.parent else None,
            self.recorded.copy(),
            self.start_ns,
            self.end_ns,
            self.error,
            content,
            revision,
        )
        data.calls_made = self.calls_made
        if self._given is not None:
            data.given = self._given.copy()
        return data

    def _safe_error_text(self, message: str) -> str:
        return clean(self.sink.redactor.text(message)[:_MAX_ERROR_CHARACTERS])

    def _end_twin(self, twin: trace.Span, content: Content | None) -> None:
        """Copy what we have recorded to the twin, and end it."""
        exports_content = self.sink.settings.export_content
        if content and exports_content:
            with guard:
                twin.set_attributes(self.sink.exported_content.attributes(content))
        twin.set_attributes(self.recorded)  # last, since a full span drops its oldest attributes
        if self.own_error and exports_content:
            twin.set_status(StatusCode.ERROR, self.own_error)
        elif self.own_error:  # its message is content
            twin.set_status(StatusCode.ERROR, self.recorded.get(attr.ERROR_TYPE))
        twin.update_name(self.name)
        twin.end(self.end_ns)
        self._has_ended_twin = True

    # The rest is OpenTelemetry's interface, for the program. The twin gets each call as it is, and
    # the store gets a copy.

    @property
    def _twin_or_no_op(self) -> trace.Span:
        return self.twin or trace.INVALID_SPAN

    def get_span_context(self) -> SpanContext:
        return self.context

    def is_recording(self) -> bool:
        return self.end_ns is None

    def set_attribute(self, key: str, value: Any) -> None:
        self._twin_or_no_op.set_attribute(key, value)
        with guard:
            self._keep_attributes({key: value})

    def set_attributes(self, attributes: Mapping[str, Any]) -> None:
        self._twin_or_no_op.set_attributes(attributes)
        with guard:
            self._keep_attributes(attributes)

    def add_event(self, name: str, attributes: Any = None, timestamp: int | None = None) -> None:
        self._twin_or_no_op.add_event(name, attributes, timestamp)
        with guard:
            self._store_event(name, attributes, timestamp, defaults={})

    def record_exception(
        self,
        exception: BaseException,
        attributes: Any = None,
        timestamp: int | None = None,
        escaped: bool = False,
    ) -> None:
        self._twin_or_no_op.record_exception(exception, attributes, timestamp, escaped)
        with guard:
            defaults = {
                "exception.type": type(exception).__name__,
                "exception.message": describe(exception, str),
                "exception.stacktrace": describe(exception, _stack_trace),
            }
            self._store_event("exception", attributes, timestamp, defaults)

    def set_status(self, status: Status | StatusCode, description: str | None = None) -> None:
        self._twin_or_no_op.set_status(status, description)
        with guard:
            if isinstance(status, Status):
                self._keep_status(status.status_code, status.description)
            else:
                self._keep_status(status, description)

    def add_link(self, context: SpanContext, attributes: Any = None) -> None:
        self._twin_or_no_op.add_link(context, attributes)

    def update_name(self, name: str) -> None:
        self._twin_or_no_op.update_name(name)

    def end(self, end_time: int | None = None) -> None:
        """End only the twin. In the store, a chat or a tool call ends when its code does."""
        self._twin_or_no_op.end(end_time)

    def __exit__(self, *exception: Any) -> None:
        self._twin_or_no_op.__exit__(*exception)

    def _keep_attributes(self, attributes: Mapping[str, Any]) -> None:
        """Copy the program's attributes, to be stored with the span."""
        if self._given is None:
            self._given = {}
        if not self.is_recording():
            return
        for key, value in attributes.items():
            name = label(key)
            if name not in self._given and len(self._given) >= MAX_GIVEN:
                self.sink.note_loss("a span had too many attributes")
                return
            copy = PlainCopy(value)
            if name in self._given:
                self._given_size -= PlainCopy(self._given[name]).size
            self._given_size += copy.size
            self._given[name] = copy.value
            self.has_unpublished_attributes = True

    def _keep_status(self, code: StatusCode, description: str | None) -> None:
        """Keep the status that the program sets. OK is final, as in the SDK."""
        if not self.is_recording() or self._has_given_ok:
            return
        if code is StatusCode.OK:
            self._has_given_ok = True
            self.given_error = None
        elif code is StatusCode.ERROR:
            self.given_error = self._safe_error_text(label(description or "error"))

    def _store_event(
        self, name: str, attributes: Any, timestamp: int | None, defaults: dict[str, Any]
    ) -> None:
        """Store an event at once, as a span of its own. Its `attributes` override `defaults`."""
        belongs_to_parent_process = self._forks != self.sink.forks
        if not self.is_recording() or belongs_to_parent_process:
            return
        number = self._event_count
        if number >= MAX_GIVEN:
            self.sink.note_loss("a span had too many events")
            return
        self._event_count += 1
        before_event = self.before_event
        if before_event:
            before_event()

        name = label(name)
        if not self.sink.settings.content:
            name = plain_name(name)
        if not isinstance(attributes, Mapping):
            attributes = {}
        copy = PlainCopy(defaults | dict(attributes))
        if type(timestamp) is not int:
            timestamp = time.time_ns()
        data = self._snapshot().event_as_span(number, SpanEvent(name, copy.value, timestamp))
        self.sink.outputs.store(data, copy.size + len(name))

    # Programs and span processors take the current span for the SDK's, and read from it. This is
    # hidden from type checkers, which would otherwise accept any attribute.
    if not TYPE_CHECKING:

        @property
        def __class__(self):
            """Pass for the SDK's span in `isinstance`, if the twin is one."""
            if hasattr(self.twin, "attributes"):
                return type(self.twin)
            return type(self)

        def __getattr__(self, name):
            """Return what the SDK's span has under this name."""
            if hasattr(self.twin, name):
                return getattr(self.twin, name)
            as_in_the_sdk = _SDK_DEFAULTS | {
                "attributes": self.recorded | (self._given or {}),
                "start_time": self.start_ns,
                "end_time": self.end_ns,
            }
            if name not in as_in_the_sdk:
                raise AttributeError(f"'Span' object has no attribute {name!r}")
            return as_in_the_sdk[name]

        def __reduce__(self):
            """Pickle and copy only the span's ids."""
            return trace.NonRecordingSpan, (self.context,)


def _stack_trace(exception: BaseException) -> str:
    return "".join(traceback.format_exception(exception))
