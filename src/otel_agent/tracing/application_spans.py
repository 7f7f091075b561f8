"""The application's own spans, such as those of its HTTP client and its database, where they are inside a chat."""

import weakref
from typing import Any

from opentelemetry.sdk.trace import ReadableSpan, Span, SpanProcessor
from opentelemetry.trace import StatusCode

from otel_agent.base import attributes as attr
from otel_agent.base.guard import guard
from otel_agent.spans import SpanData, library_name
from otel_agent.tracing import scope, state
from otel_agent.tracing.chat import Chat
from otel_agent.tracing.values import PlainCopy, label

MAX_IN_A_CHAT = 100_000
# Such a span is about a model, an agent or a tool, which we record ourselves.
_OF_AN_AGENT = (
    attr.OPERATION,
    attr.REPEATS_CALL,
    "gen_ai.system",
    "openinference.span.kind",
    "traceloop.span.kind",
)


class ApplicationSpans(SpanProcessor):
    def __init__(self, recorder: state.Recorder) -> None:
        self._recorder = weakref.ref(recorder)  # a provider keeps its processors for ever
        # By span id, for as long as the span itself lives
        self._chats: dict[int, tuple[Chat, weakref.ref[Span]]] = {}

    def on_start(self, span: Span, parent_context: Any = None) -> None:
        with guard:
            if (
                (active := state.active) is None
                or active is not self._recorder()
                or not _library_of(span)
            ):
                return
            here, ids = scope.current(), span.get_span_context()
            chat = here.chat or (
                active.implicit.in_a_tool(active.owner_in(here)) if span.parent else None
            )
            if chat and ids and chat.span.context.trace_id == ids.trace_id:
                self._chats[ids.span_id] = (
                    chat,
                    weakref.ref(span, lambda _: self._chats.pop(ids.span_id, None)),
                )

    def on_end(self, span: ReadableSpan) -> None:
        with guard:
            chat, _ = self._chats.pop(span.context.span_id, (None, None))
            is_inside = chat and not chat.ended and state.active is chat.recorder
            if (
                chat
                and is_inside
                and not any(key in (span.attributes or ()) for key in _OF_AN_AGENT)
            ):
                _store(chat, span)

    def force_flush(self, timeout_millis: int = 30000) -> bool:
        return (
            True  # in older SDKs the default is None, which ends the provider's flush as a failure
        )


def _library_of(span: ReadableSpan) -> str:
    return library_name(span.instrumentation_scope.name if span.instrumentation_scope else None)


def _store(chat: Chat, span: ReadableSpan) -> None:
    chat.application_spans += 1
    if chat.application_spans > MAX_IN_A_CHAT:
        return chat.recorder.note_loss("a chat had too many spans of the application")
    chat.show()
    name, given = label(span.name), PlainCopy(dict(span.attributes or {}))
    name = (
        name if chat.recorder.settings.content else name.partition(" ")[0]
    )  # the rest may be a query or a path
    ours = {key: chat.shared[key] for key in (attr.SESSION, attr.USER) if key in chat.shared} | {
        attr.CHAT: chat.span.id
    }
    ids = (
        span.context.trace_id,
        span.context.span_id,
        span.parent.span_id if span.parent else None,
    )
    error = (
        label(span.status.description or "")
        if span.status.status_code is StatusCode.ERROR
        else None
    )
    data = SpanData(name, *ids, ours, span.start_time or 0, span.end_time, error, given=given.value)
    data.library = _library_of(span)
    return chat.recorder.store(data, given.size)
