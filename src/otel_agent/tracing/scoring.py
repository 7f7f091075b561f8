"""`score` and `trace_id`."""

from opentelemetry import trace

from otel_agent.base import attributes as attr
from otel_agent.base.guard import guard, warn_once
from otel_agent.rules import scores
from otel_agent.tracing import scope, state
from otel_agent.tracing.span import Span
from otel_agent.tracing.values import clean, label


def score(
    name: str, value: bool | float | str, *, comment: str | None = None, trace_id: str | None = None
) -> None:
    """Rate the current trace, or with `trace_id` an earlier one, which another process may have recorded.

    `value` is a bool, a number or a label. Of a trace's scores with one name, the latest counts.
    A bad argument is a warning, and nothing is stored.
    """
    with guard:
        if (active := state.ready()) is None:
            return
        try:
            rating, parent = scores.rating(name, value), _parent(trace_id)
        except ValueError as error:
            warn_once(f"a score was left out, because {error}")
            return
        said = None if comment is None or not active.settings.content else label(comment)
        fields = {
            attr.EVALUATION_NAME: rating.name,
            attr.EVALUATION_VALUE: rating.value,
            attr.EVALUATION_LABEL: rating.label,
            attr.EVALUATION_COMMENT: said,
        }
        most = scores.MAX_COMMENT_CHARACTERS
        fields = {
            k: clean(active.redactor.text(v)[:most]) if isinstance(v, str) else v
            for k, v in fields.items()
        }
        # The conventions' event needs a span, and those of the trace may have ended long ago.
        own: dict[str, object] = {attr.SCORE: True}
        if (chat := scope.current().chat) and attr.USER in chat.shared and parent == _current():
            own[attr.USER] = chat.shared[attr.USER]
        span = Span(active, f"score {fields[attr.EVALUATION_NAME]}", own, parent)
        span.add_event(
            attr.EVALUATION_EVENT, {key: one for key, one in fields.items() if one is not None}
        )
        span.finish(store=False)


def trace_id() -> str | None:
    """Return the id of the current trace, or None outside any. Keep it to `score` the answer later."""
    with guard:
        if (current := _current()).is_valid:
            return f"{current.trace_id:032x}"
    return None


def _current() -> trace.SpanContext:
    here, active = scope.current(), state.active
    parent = scope.parent_in(here.chat)
    chat = (
        active.implicit.in_a_tool(active.owner_in(here)) if active and not parent.is_valid else None
    )
    return chat.span.context if chat else parent


def _parent(given: object) -> trace.SpanContext:
    """Raises ValueError."""
    current = _current()
    if given is None and not current.is_valid:
        raise ValueError("it was given outside a chat, and without a trace_id")
    if given is None or (wanted := int(scores.trace_id(given), 16)) == current.trace_id:
        return current
    return trace.SpanContext(
        wanted, state.ids.generate_span_id(), True, trace.TraceFlags(trace.TraceFlags.SAMPLED)
    )
