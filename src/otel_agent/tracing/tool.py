"""A tool call: measured around the function, inferred from the traffic, or run by the provider."""

from collections.abc import Callable
from typing import Any, NamedTuple

from opentelemetry.trace import SpanContext

from otel_agent.base import attributes as attr
from otel_agent.protocols import lenient_json
from otel_agent.protocols.types import ProviderTool, ToolResult
from otel_agent.rules import steps
from otel_agent.rules.actions import GENERIC, Action
from otel_agent.rules.limits import LimitExceeded
from otel_agent.rules.text_steps import Match
from otel_agent.rules.tool_results import error_in, has_failed
from otel_agent.spans import ToolContent
from otel_agent.tracing import admission, scope
from otel_agent.tracing.budgets import budget as budgets
from otel_agent.tracing.chat import Chat, is_failure, is_pause
from otel_agent.tracing.requested_tools import Requested
from otel_agent.tracing.span import Span
from otel_agent.tracing.state import Recorder
from otel_agent.tracing.values import MAX_CHARACTERS, PlainCopy, cut, label
from otel_agent.tracing.wrappers import Operation

_FAILED = "tool_error"
_MAX_ERROR_CHARACTERS = 4000  # the result has the rest


class ToolOutcome(NamedTuple):
    """What a tool's result comes to, once a framework's wrapping is off."""

    result: object
    failed: bool = False


Read = Callable[[Any], ToolOutcome]


def begin_tool(
    recorder: Recorder,
    name: str,
    arguments: object,
    source: str = "decorator",
    *,
    call_id: str | None = None,
    server: str | None = None,
    read: Read = ToolOutcome,
) -> Operation:
    """`source` names the decorator or the hook, of which several can see one execution."""
    name, copy, outer = label(name), PlainCopy(arguments), scope.current().tool
    started = outer if outer and outer.is_seen_again(name, copy.value, source) else None
    tool = started or ToolCall(recorder, name, copy, call_id, read)
    tool.sources.add(source)
    if server:
        tool.span.recorded[attr.TOOL_SERVER] = label(server)
    return _SeenAgain(tool, read) if started else tool


class ToolCall:
    def __init__(
        self, recorder: Recorder, name: str, arguments: PlainCopy, call_id: str | None, read: Read
    ) -> None:
        here = scope.current()
        chat = here.chat or recorder.implicit.awaiting(
            recorder.owner_in(here), name, arguments.value, call_id
        )
        try:
            admission.admit(recorder, chat, admission.budgets_here(recorder, chat), budgets.TOOL)
        except LimitExceeded:
            if chat:
                chat.tools.refused(name, arguments.value, call_id)
            raise
        self.sources: set[str] = set()
        self.reported_error: str | None = None
        self.name, self.arguments, self._read, self._chat = name, arguments, read, chat
        self._requested = chat.tools.started(name, arguments.value, call_id) if chat else None
        self._scope = scope.Scope(here.session, chat, self, budgets=here.budgets)
        self._yielded: list[object] | None = None
        self._yielded_size = 0
        self._ended = False
        call_id = self._requested.request.id if self._requested else call_id
        self.span = _start(recorder, chat, name, call_id, scope.parent_in(chat))

    @property
    def is_busy(self) -> bool:
        """Not one of a stopped chat, which may be the very code that tries again."""
        return not (
            self._chat and any(map(self.span.recorder.ledger.has_stopped, self._chat.budgets))
        )

    def is_seen_again(self, name: str, arguments: Any, source: str) -> bool:
        """A framework may put a prefix before an MCP tool's name, and give a function any name at all."""
        if self._ended or source in self.sources:
            return False
        own = self.arguments.value
        passed_on = (
            type(own) is dict
            and type(arguments) is dict
            and bool(own)
            and own.items() <= arguments.items()
        )
        is_the_same = (passed_on and source == "decorator") or self.name.endswith(f"_{name}")
        renamed = "decorator" not in self.sources and is_the_same
        return name == self.name or renamed

    def open(self) -> scope.Ambient:
        self.span.recorder.unfinished[self] = None
        if self._chat:
            self._chat.show()
        self.span.publish(ToolContent(self.arguments.value, size=self.arguments.size))
        return scope.Ambient.under(self.span, self._scope)

    def yielded(self, item: object) -> None:
        self._yielded = self._yielded or []
        if self._yielded_size <= MAX_CHARACTERS:
            copy = PlainCopy(item)
            self._yielded_size += copy.size
            self._yielded += (
                [copy.value, "[cut: more items]"]
                if self._yielded_size > MAX_CHARACTERS
                else [copy.value]
            )

    def finish(self, result: object = None, error: BaseException | None = None) -> None:
        if self._ended:
            return
        self._ended = True
        span = self.span
        span.recorder.unfinished.pop(self, None)
        content = ToolContent(self.arguments.value, size=self.arguments.size + self._yielded_size)
        if self._yielded is not None:
            content.result, content.has_result = self._yielded, True
        elif error is None:
            content = _content(self.name, self.arguments, self._read(result))
        if error is not None and is_pause(error):
            span.recorded[attr.PAUSED] = True
        elif error is not None and is_failure(error):
            span.fail_with(error)
        elif attr.ERROR_TYPE in span.recorded:
            content.error = None  # an exception that the framework caught says more
        elif error_text := content.error or self.reported_error:
            content.error = error_text
            span.fail(_FAILED)
        if self._chat:
            self._chat.tools.ended(self.name, self._requested, content.result)
            failure = content.error or span.error
            self._chat.note_tool(self.name, content, failure)
            span.recorder.implicit.touch(self._chat)
        span.finish(content, revision=1)

    def interrupt(self) -> None:
        self.finish(error=InterruptedError("recording stopped while it ran"))


class _SeenAgain(Operation):
    """An execution that already has its span, further out. Only a failure is news: the framework may hide it."""

    def __init__(self, tool: ToolCall, read: Read) -> None:
        self._tool, self._read = tool, read

    def open(self) -> scope.Ambient:
        return scope.Ambient.here()

    def finish(self, result: object = None, error: BaseException | None = None) -> None:
        if error is None:
            self._tool.span.recover()
            self._tool.reported_error = _content(
                self._tool.name, self._tool.arguments, self._read(result)
            ).error
        elif is_failure(error):
            self._tool.span.fail_with(error)


def record_inferred(chat: Chat, requested: Requested, result: ToolResult, end_ns: int) -> None:
    """Its time is the whole gap between the response that asked for it and the request that answered."""
    request = requested.request
    span = _start(chat.recorder, chat, request.name, request.id, chat.span.context, requested.at_ns)
    outcome = ToolOutcome(result.content, result.failed)
    _end_unmeasured(chat, span, lenient_json.structure(request.arguments), outcome, end_ns)


def record_step(chat: Chat, match: Match, reading: steps.Reading, end_ns: int) -> None:
    """The step of an agent that acts in text, or that sends its tools' results back as text."""
    reply, action, is_new = match.kept.reply, reading.action, not match.kept.is_answered
    chat.text_steps.note(match, reading)
    if action is None:
        if is_new and reading.result:
            chat.note_words(reply.text, reading.result, reading.is_rejection)
    elif reply.requests:
        results = [
            ToolResult(request.id, request.name, reading.result) for request in reply.requests
        ]
        for requested, result in chat.tools.answer(results):
            record_inferred(chat, requested, result, end_ns)
    elif not _was_measured(action, chat.tools.take_unasked()):
        span = _start(
            chat.recorder, chat, label(action.name), None, chat.span.context, match.kept.at_ns
        )
        # A shell's output does not show that a command worked.
        if (
            action.name in (GENERIC, "bash")
            and has_failed(action.name, action.arguments, reading.result) is None
        ):
            span.recorded[attr.SUCCESS_UNKNOWN] = True
        _end_unmeasured(chat, span, action.arguments, ToolOutcome(reading.result), end_ns)


def _was_measured(action: Action, ran: list[str]) -> bool:
    """Python that calls a measured tool is more than that tool."""
    return any(action.name != "python" or f"{name}(" not in action.text for name in ran)


def record_provider_tool(chat: Chat, tool: ProviderTool, provider: str, call: Span) -> None:
    """It ran at some time during the call, and its fee is part of the call's cost."""
    span = _start(chat.recorder, chat, tool.name, tool.id, call.context, call.end_ns)
    span.recorded |= {attr.TOOL_TYPE: attr.PROVIDER_TOOL, attr.TOOL_SERVER: tool.server or provider}
    _end_unmeasured(
        chat, span, tool.arguments, ToolOutcome(tool.result, tool.failed), span.start_ns
    )


def _start(
    recorder: Recorder,
    chat: Chat | None,
    name: str,
    call_id: object,
    parent: SpanContext,
    start_ns: int | None = None,
) -> Span:
    attributes = scope.shared_attributes("" if chat else recorder.session_in(scope.current()), chat)
    attributes[attr.OPERATION], attributes[attr.TOOL_NAME] = attr.EXECUTE_TOOL, name
    if call_id:
        attributes[attr.TOOL_CALL_ID] = label(call_id)
    return Span(recorder, f"{attr.EXECUTE_TOOL} {name}", attributes, parent, start_ns=start_ns)


def _end_unmeasured(
    chat: Chat, span: Span, arguments: object, outcome: ToolOutcome, end_ns: int
) -> None:
    span.recorded[attr.INFERRED] = True
    content = _content(span.recorded[attr.TOOL_NAME], PlainCopy(arguments), outcome)
    if content.error:
        span.fail(_FAILED)
    span.finish(content, end_ns, revision=1)
    budgets.count(admission.budgets_here(chat.recorder, chat), budgets.TOOL)
    chat.note_tool(span.recorded[attr.TOOL_NAME], content, content.error)


def _content(name: str, arguments: PlainCopy, outcome: ToolOutcome) -> ToolContent:
    copy = PlainCopy(outcome.result)
    says_so = (
        type(outcome.result) is dict and outcome.result.get("success") is False
    )  # the copy may be cut before it
    error = error_in(name, arguments.value, copy.value, outcome.failed or says_so)
    if error and len(error) > _MAX_ERROR_CHARACTERS:
        error = cut(error, _MAX_ERROR_CHARACTERS)
    return ToolContent(arguments.value, copy.value, True, error, arguments.size + copy.size)
