"""Storing the application's own spans, such as its HTTP client's, where they are inside a chat."""

import weakref
from typing import Any, NamedTuple

from opentelemetry.sdk.trace import ReadableSpan, Span, SpanProcessor
from opentelemetry.trace import StatusCode

from otel_agent.base import attributes as attr
from otel_agent.base.guard import guard
from otel_agent.spans import SpanData, library_name
from otel_agent.tracing import scope, state
from otel_agent.tracing.chat import Chat
from otel_agent.tracing.sink import Outputs
from otel_agent.tracing.values import PlainCopy, label

MAX_IN_A_CHAT = 100_000
# A span with one of these is about a model, an agent or a tool, which we record ourselves.
_AGENT_ATTRIBUTES = (
    attr.OPERATION,
    attr.REPEATS_CALL,
    "gen_ai.system",
    "openinference.span.kind",
    "traceloop.span.kind",
)


class _Started(NamedTuple):
    """A span that has started inside a chat."""

    chat: Chat
    span: weakref.ref[Span]  # its callback drops this entry if the span never ends


class ApplicationSpans(SpanProcessor):
    """Notes the chat of each span when it starts, and stores the span when it ends."""

    def __init__(self, outputs: Outputs) -> None:
        """It works only while the active recorder has these `outputs`."""
        self._outputs = weakref.ref(outputs)  # a provider keeps its processors for ever
        self._started: dict[int, _Started] = {}  # by span id

    def on_start(self, span: Span, parent_context: Any = None) -> None:
        with guard:
            chat = self._chat_around(span)
            if chat is None:
                return
            span_id = span.context.span_id
            reference = weakref.ref(span, lambda _: self._started.pop(span_id, None))
            self._started[span_id] = _Started(chat, reference)

    def _chat_around(self, span: Span) -> Chat | None:
        """Return the chat in which another library's span starts, if they share a trace."""
        recorder = state.active
        if recorder is None or recorder.sink.outputs is not self._outputs():
            return None
        if not _library_of(span):  # it is a twin of ours
            return None
        here = scope.current()
        chat = here.chat
        if chat is None and span.parent:
            chat = recorder.implicit.running_tools_here(recorder.owner_in(here))
        if chat and span.context and chat.span.context.trace_id == span.context.trace_id:
            return chat
        return None

    def on_end(self, span: ReadableSpan) -> None:
        with guard:
            started = self._started.pop(span.context.span_id, None)
            if started and _is_being_recorded(started.chat) and not _is_about_an_agent(span):
                _store(started.chat, span)

    def force_flush(self, timeout_millis: int = 30000) -> bool:
        # In older SDKs the default is None, which ends the provider's flush as a failure.
        return True


def _library_of(span: ReadableSpan) -> str:
    """Return the name of the instrumentation that made a span, or "" if we did."""
    if span.instrumentation_scope is None:
        return library_name(None)
    return library_name(span.instrumentation_scope.name)


def _is_being_recorded(chat: Chat) -> bool:
    recorder = state.active
    return not chat.ended and recorder is not None and recorder.sink is chat.sink


def _is_about_an_agent(span: ReadableSpan) -> bool:
    attributes = span.attributes or {}
    return any(key in attributes for key in _AGENT_ATTRIBUTES)


def _store(chat: Chat, span: ReadableSpan) -> None:
    """Store a span as a part of this chat."""
    sink = chat.sink
    chat.application_spans += 1
    if chat.application_spans > MAX_IN_A_CHAT:
        sink.note_loss("a chat had too many spans of the application")
        return
    chat.ensure_row()

    name = label(span.name)
    if not sink.settings.content:
        name = name.partition(" ")[0]  # the rest may be a query or a path
    attributes = {key: chat.shared[key] for key in (attr.SESSION, attr.USER) if key in chat.shared}
    attributes[attr.CHAT] = chat.span.id
    given = PlainCopy(dict(span.attributes or {}))
    data = SpanData(
        name=name,
        trace_id=span.context.trace_id,
        span_id=span.context.span_id,
        parent_id=span.parent.span_id if span.parent else None,
        attributes=attributes,
        start_time=span.start_time or 0,
        end_time=span.end_time,
        given=given.value,
        library=_library_of(span),
    )
    if span.status.status_code is StatusCode.ERROR:
        data.error = label(span.status.description or "")
    sink.outputs.store(data, given.size)
