"""The span and the content of a tool call, whether it was measured or inferred."""

from opentelemetry.trace import SpanContext

from otel_agent.base import attributes as attr
from otel_agent.rules.tool_results import error_in
from otel_agent.spans import ToolContent
from otel_agent.tracing.sink import SpanSink
from otel_agent.tracing.span import Span
from otel_agent.tracing.values import PlainCopy, cut, label

ERROR_IN_RESULT = "tool_error"  # the type of error of a tool whose result says that it failed
ENDED_REVISION = 1  # a measured tool also has a row while it runs, which is revision 0

_MAX_ERROR_CHARACTERS = 4000  # the result has the rest


def start_tool_span(
    sink: SpanSink,
    shared: dict[str, object],
    name: str,
    *,
    call_id: object,
    parent: SpanContext,
    start_ns: int | None = None,
) -> Span:
    """Start a tool call's span. `shared` are the attributes of its chat or its session."""
    attributes = shared | {attr.OPERATION: attr.EXECUTE_TOOL, attr.TOOL_NAME: name}
    if call_id:
        attributes[attr.TOOL_CALL_ID] = label(call_id)
    return Span(sink, f"{attr.EXECUTE_TOOL} {name}", attributes, parent, start_ns=start_ns)


def content_of(name: str, arguments: PlainCopy, result: object, *, failed: bool) -> ToolContent:
    """Return the content of a tool call that has a result, with any error that the result shows."""
    copy = PlainCopy(result)
    # This looks at the result itself, because the copy may be cut before that field.
    if type(result) is dict and result.get("success") is False:
        failed = True
    error = error_in(name, arguments.value, copy.value, failed)
    if error and len(error) > _MAX_ERROR_CHARACTERS:
        error = cut(error, _MAX_ERROR_CHARACTERS)
    return ToolContent(
        arguments.value, copy.value, has_result=True, error=error, size=arguments.size + copy.size
    )
