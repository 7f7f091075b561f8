"""A tool call that is measured around its function, by `traced_tool` or by a framework's hook."""

from collections.abc import Callable
from typing import Any, NamedTuple

from otel_agent.base import attributes as attr
from otel_agent.rules.limits import LimitExceeded
from otel_agent.spans import ToolContent
from otel_agent.tracing import admission, scope
from otel_agent.tracing.budgets.amounts import TOOL_CALLS
from otel_agent.tracing.chat import Chat
from otel_agent.tracing.failures import is_failure, is_pause
from otel_agent.tracing.running_tool import DECORATOR, RunningTool
from otel_agent.tracing.scope import Ambient, Scope
from otel_agent.tracing.state import Recorder
from otel_agent.tracing.tool_spans import (
    ENDED_REVISION,
    ERROR_IN_RESULT,
    content_of,
    start_tool_span,
)
from otel_agent.tracing.values import MAX_CHARACTERS, PlainCopy, label
from otel_agent.tracing.wrappers import Operation


class ToolOutcome(NamedTuple):
    """What a tool's result comes to, once a framework's wrapping is off."""

    result: object
    failed: bool = False


# Takes a framework's wrapping off what a tool returned
ReadResult = Callable[[Any], ToolOutcome]


def begin_tool(
    recorder: Recorder,
    name: str,
    arguments: object,
    source: str = DECORATOR,
    *,
    call_id: str | None = None,
    server: str | None = None,
    read: ReadResult = ToolOutcome,
) -> Operation:
    """Return the operation for a tool that is about to run. Raises LimitExceeded.

    `source` names the decorator or the hook. Several of them can see one execution, and only the
    outermost makes a span. `server` is the tool's MCP server.
    """
    name = label(name)
    copied_arguments = PlainCopy(arguments)
    outer = scope.current().tool
    operation: _ToolCall | _SeenAgain
    if outer and outer.is_seen_again(name, copied_arguments.value, source):
        operation = _SeenAgain(outer, read)
    else:
        operation = _ToolCall(recorder, name, copied_arguments, call_id, read)
    operation.tool.sources.add(source)
    if server:
        operation.tool.span.recorded[attr.TOOL_SERVER] = label(server)
    return operation


class _ToolCall:
    """The operation of a tool call: it finds the chat, checks the limits and records the span."""

    def __init__(
        self,
        recorder: Recorder,
        name: str,
        arguments: PlainCopy,
        call_id: str | None,
        read: ReadResult,
    ) -> None:
        here = scope.current()
        chat = here.chat or recorder.implicit.asking_for(
            recorder.owner_in(here), name, arguments.value, call_id
        )
        _admit(recorder, chat, name, arguments, call_id)
        self._requested = None
        if chat:
            self._requested = chat.tools.note_started(name, arguments.value, call_id)
        if self._requested:
            call_id = self._requested.request.id
        span = start_tool_span(
            recorder.sink,
            recorder.shared_attributes(chat),
            name,
            call_id=call_id,
            parent=scope.parent_in(chat),
        )
        self.tool = RunningTool(name, arguments, span)
        self._recorder = recorder
        self._chat = chat
        self._read = read
        self._scope = Scope(here.session, chat, self.tool, budgets=here.budgets)
        self._yielded: list[object] = []
        self._yielded_size = 0

    @property
    def is_busy(self) -> bool:
        """Whether it is worth waiting for. In a stopped chat it may be the code that retries."""
        return self._chat is None or not self._chat.limits.is_stopped

    def open(self) -> Ambient:
        """Store the tool call as running."""
        self._recorder.unfinished[self] = None
        if self._chat:
            self._chat.ensure_row()
        arguments = self.tool.arguments
        self.tool.span.publish(ToolContent(arguments.value, size=arguments.size))
        return Ambient.under(self.tool.span, self._scope)

    def yielded(self, item: object) -> None:
        """Collect the items of a generator, as its result."""
        if self._yielded_size > MAX_CHARACTERS:
            return
        copy = PlainCopy(item)
        self._yielded.append(copy.value)
        self._yielded_size += copy.size
        if self._yielded_size > MAX_CHARACTERS:
            self._yielded.append("[cut: more items]")

    def finish(self, result: object = None, error: BaseException | None = None) -> None:
        tool = self.tool
        if tool.has_ended:
            return
        tool.has_ended = True
        self._recorder.unfinished.pop(self, None)
        content = self._content(result, error)
        self._mark_pause_or_failure(content, error)
        if self._chat:
            self._chat.tools.note_ended(tool.name, self._requested, content.result)
            self._chat.note_tool_step(tool.name, content, content.error or tool.span.error)
            self._recorder.implicit.note_tool_ended(self._chat)
        tool.span.finish(content, revision=ENDED_REVISION)

    def interrupt(self) -> None:
        self.finish(error=InterruptedError("recording stopped while it ran"))

    def _content(self, result: object, error: BaseException | None) -> ToolContent:
        """Return the arguments, with what the tool yielded or returned."""
        arguments = self.tool.arguments
        if self._yielded:
            size = arguments.size + self._yielded_size
            return ToolContent(arguments.value, self._yielded, has_result=True, size=size)
        if error is not None:
            return ToolContent(arguments.value, size=arguments.size)
        outcome = self._read(result)
        return content_of(self.tool.name, arguments, outcome.result, failed=outcome.failed)

    def _mark_pause_or_failure(self, content: ToolContent, error: BaseException | None) -> None:
        """Say on the span, and in the content, if the tool paused or failed."""
        span = self.tool.span
        if error is not None and is_pause(error):
            span.recorded[attr.PAUSED] = True
        elif error is not None and is_failure(error):
            span.fail_with(error)
        elif attr.ERROR_TYPE in span.recorded:
            content.error = None  # an exception that the framework caught says more
        elif content.error or self.tool.inner_error:
            content.error = content.error or self.tool.inner_error
            span.fail(ERROR_IN_RESULT)


def _admit(
    recorder: Recorder, chat: Chat | None, name: str, arguments: PlainCopy, call_id: str | None
) -> None:
    """Count a tool call against its limits, or raise LimitExceeded."""
    try:
        admission.admit(recorder, chat, admission.budgets_here(recorder, chat), TOOL_CALLS)
    except LimitExceeded:
        if chat:
            chat.tools.note_refused(name, arguments.value, call_id)
        raise


class _SeenAgain(Operation):
    """The operation of an execution that already has its span, further out.

    It adds only whether the tool failed, since the framework in between may hide that.
    """

    def __init__(self, tool: RunningTool, read: ReadResult) -> None:
        self.tool = tool
        self._read = read

    def open(self) -> Ambient:
        return Ambient.here()

    def finish(self, result: object = None, error: BaseException | None = None) -> None:
        tool = self.tool
        if error is None:
            tool.span.recover()  # the framework may have tried the function several times
            outcome = self._read(result)
            content = content_of(tool.name, tool.arguments, outcome.result, failed=outcome.failed)
            tool.inner_error = content.error
        elif is_failure(error):
            tool.span.fail_with(error)
