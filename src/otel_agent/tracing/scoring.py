"""`score` and `trace_id`: rating a trace."""

from opentelemetry import trace

from otel_agent.base import attributes as attr
from otel_agent.base.guard import guard, warn_once
from otel_agent.rules import scores
from otel_agent.tracing import scope, state
from otel_agent.tracing.span import Span
from otel_agent.tracing.state import Recorder
from otel_agent.tracing.values import clean, label


def score(
    name: str, value: bool | float | str, *, comment: str | None = None, trace_id: str | None = None
) -> None:
    """Rate the current trace, or with `trace_id` an earlier one, even another process's.

    `value` is a bool, a number or a label. Of a trace's scores with one name, the latest counts.
    A reviewer's thumb from a page counts beside it.
    A bad argument is a warning, and nothing is stored.
    """
    with guard:
        recorder = state.ready()
        if recorder is None:
            return
        try:
            rating = scores.rating(name, value)
            parent = _parent_in_trace(trace_id)
        except ValueError as error:
            warn_once(f"a score was left out, because {error}")
            return
        fields: dict[str, object] = {attr.EVALUATION_NAME: _safe_text(recorder, rating.name)}
        if rating.value is not None:
            fields[attr.EVALUATION_VALUE] = rating.value
        if rating.label is not None:
            fields[attr.EVALUATION_LABEL] = _safe_text(recorder, rating.label)
        if comment is not None and recorder.settings.content:
            fields[attr.EVALUATION_COMMENT] = _safe_text(recorder, label(comment))
        _record(recorder, fields, parent)


def trace_id() -> str | None:
    """Return the id of the current trace, or None outside any.

    Keep it to `score` the answer later.
    """
    with guard:
        current = _current_parent()
        if current.is_valid:
            return f"{current.trace_id:032x}"
    return None


def _safe_text(recorder: Recorder, text: str) -> str:
    """Redact a text of a score, and bound its length."""
    return clean(recorder.redactor.text(text)[: scores.MAX_COMMENT_CHARACTERS])


def _record(recorder: Recorder, fields: dict[str, object], parent: trace.SpanContext) -> None:
    """Record a score as the conventions' evaluation event.

    The event gets a span of its own, since those of the trace may have ended long ago.
    """
    attributes: dict[str, object] = {attr.SCORE: True}
    current_chat = scope.current().chat
    if current_chat:
        current_chat.ensure_row()
        if attr.USER in current_chat.shared and parent == _current_parent():
            attributes[attr.USER] = current_chat.shared[attr.USER]
    span = Span(recorder.sink, f"score {fields[attr.EVALUATION_NAME]}", attributes, parent)
    span.add_event(attr.EVALUATION_EVENT, fields)
    span.finish(store=False)


def _current_parent() -> trace.SpanContext:
    """Return the current span, or that of the implicit chat whose tool is running."""
    here = scope.current()
    parent = scope.parent_in(here.chat)
    recorder = state.active
    if recorder and not parent.is_valid:
        caller = recorder.implicit.running_tools_here(recorder.owner_in(here))
        if caller:
            return caller.span.context
    return parent


def _parent_in_trace(given_id: object) -> trace.SpanContext:
    """Return a parent in the trace with this id, or else in the current one. Raises ValueError."""
    current = _current_parent()
    if given_id is None:
        if not current.is_valid:
            raise ValueError("it was given outside a chat, and without a trace_id")
        return current
    wanted_id = int(scores.trace_id(given_id), 16)
    if wanted_id == current.trace_id:
        return current
    return trace.SpanContext(
        wanted_id,
        state.ids.generate_span_id(),
        is_remote=True,
        trace_flags=trace.TraceFlags(trace.TraceFlags.SAMPLED),
    )
