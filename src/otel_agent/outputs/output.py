"""What the exporters that make rows share."""

from collections.abc import Mapping, Sequence

from opentelemetry.sdk.trace import ReadableSpan

from otel_agent import settings
from otel_agent.base import attributes as attr
from otel_agent.base.guard import warn_once
from otel_agent.base.redaction import Redactor
from otel_agent.spans import SpanData
from otel_agent.store import senders


def own_setup(arguments: Mapping[str, object]) -> tuple[settings.Settings, Redactor, str]:
    """The settings, redactor and session of an exporter that the application made."""
    chosen = settings.load(arguments)
    for problem in chosen.problems:
        warn_once(problem)
    redactor = Redactor(chosen.redact)
    redactor.learn_environment()
    return chosen, redactor, chosen.session or settings.new_session_id()


def is_second_copy(span: ReadableSpan) -> bool:
    """With our capture on as well, the application's provider brings a second, poorer copy of what we record."""
    if isinstance(span, SpanData):
        return False
    # Agents and tools we know from the traffic. A call is ours, or marked as repeating one of ours, or news.
    return not senders.scope_of(span) or senders.current(span).get(attr.OPERATION) in (
        attr.INVOKE_AGENT,
        attr.EXECUTE_TOOL,
    )


def newest(spans: Sequence[ReadableSpan]) -> list[ReadableSpan]:
    """The last revision of each span, in the order in which they first came."""
    last: dict[tuple[int, int], ReadableSpan] = {}
    for span in spans:
        key = (span.context.trace_id, span.context.span_id)
        if key not in last or getattr(span, "revision", 0) > getattr(last[key], "revision", 0):
            last[key] = span
    return list(last.values())
