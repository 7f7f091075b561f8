"""Tool calls that nothing measured: those that the traffic shows, and those that a provider ran.

The time of one that the traffic shows is the whole gap between the response that asked for it and
the call that brings its result.
"""

from otel_agent.base import attributes as attr
from otel_agent.protocols import lenient_json
from otel_agent.protocols.types import ProviderTool
from otel_agent.rules import steps
from otel_agent.rules.actions import Action
from otel_agent.rules.text_steps import Match, ToolRun, tool_runs
from otel_agent.tracing import admission
from otel_agent.tracing.budgets import accounting
from otel_agent.tracing.budgets.amounts import TOOL_CALLS
from otel_agent.tracing.chat import Chat
from otel_agent.tracing.requested_tools import AnsweredTool
from otel_agent.tracing.span import Span
from otel_agent.tracing.tool_spans import (
    ENDED_REVISION,
    ERROR_IN_RESULT,
    content_of,
    start_tool_span,
)
from otel_agent.tracing.values import PlainCopy, label


def record_answered(chat: Chat, tools: list[AnsweredTool], end_ns: int) -> None:
    """Record the tools that the model asked for, given the results that came back."""
    for requested, result in tools:
        request = requested.request
        span = start_tool_span(
            chat.sink,
            chat.shared,
            request.name,
            call_id=request.id,
            parent=chat.span.context,
            start_ns=requested.at_ns,
        )
        arguments = lenient_json.structure(request.arguments)
        _finish(chat, span, arguments, result.content, failed=result.failed, end_ns=end_ns)


def record_text_step(chat: Chat, match: Match, reading: steps.StepReading, end_ns: int) -> None:
    """Record a step of an agent that acts in text, or sends its tools' results back as text."""
    reply = match.tracked.reply
    is_first_answer = not match.tracked.is_answered
    chat.text_steps.note(match, reading)
    runs = tool_runs(match, reading)
    if reading.action is None:
        if is_first_answer and reading.result:
            chat.note_text_step(reply.text, reading.result, is_rejection=reading.is_rejection)
    elif reply.requests:
        record_answered(chat, chat.tools.answer([run.result for run in runs]), end_ns)
    elif not _was_measured(reading.action, chat.tools.take_unrequested()):
        _record_action(chat, runs[0], start_ns=match.tracked.at_ns, end_ns=end_ns)


def _was_measured(action: Action, measured_tools: list[str]) -> bool:
    """Whether one of the tools that were measured since the reply stands for its action."""
    if action.name != "python":
        return bool(measured_tools)
    # Python code that calls a measured tool is more than that tool.
    return any(f"{name}(" not in action.text for name in measured_tools)


def _record_action(chat: Chat, run: ToolRun, *, start_ns: int, end_ns: int) -> None:
    """Record an action that the model wrote in text as a tool call."""
    span = start_tool_span(
        chat.sink,
        chat.shared,
        label(run.name),
        call_id=None,
        parent=chat.span.context,
        start_ns=start_ns,
    )
    if run.is_success_unknown:
        span.recorded[attr.SUCCESS_UNKNOWN] = True
    _finish(chat, span, run.arguments, run.result.content, failed=False, end_ns=end_ns)


def record_provider_tool(chat: Chat, tool: ProviderTool, provider: str, call: Span) -> None:
    """Record a tool that the provider ran, as a moment at the end of its call.

    It ran at some time during the call, and its fee is part of the call's cost.
    """
    span = start_tool_span(
        chat.sink,
        chat.shared,
        tool.name,
        call_id=tool.id,
        parent=call.context,
        start_ns=call.end_ns,
    )
    span.recorded[attr.TOOL_TYPE] = attr.PROVIDER_TOOL
    span.recorded[attr.TOOL_SERVER] = tool.server or provider
    _finish(chat, span, tool.arguments, tool.result, failed=tool.failed, end_ns=span.start_ns)


def _finish(
    chat: Chat, span: Span, arguments: object, result: object, *, failed: bool, end_ns: int
) -> None:
    """End an inferred tool's span. It counts against the limits, but is too late to refuse."""
    name = span.recorded[attr.TOOL_NAME]
    span.recorded[attr.INFERRED] = True
    content = content_of(name, PlainCopy(arguments), result, failed=failed)
    if content.error:
        span.fail(ERROR_IN_RESULT)
    span.finish(content, end_ns, ENDED_REVISION)
    accounting.count(admission.budgets_in(chat), TOOL_CALLS)
    chat.note_tool_step(name, content, content.error)
