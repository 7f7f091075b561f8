"""A tool call: measured around the function, or inferred from the traffic."""

from collections.abc import Mapping

from otel_agent import attributes as attr
from otel_agent.content import ToolContent
from otel_agent.protocols import loose
from otel_agent.protocols.types import ToolResult
from otel_agent.tracing import scope
from otel_agent.tracing.chats import Chat, is_failure
from otel_agent.tracing.recorder import Recorder
from otel_agent.tracing.requested_tools import Requested
from otel_agent.tracing.span import Span
from otel_agent.tracing.values import MOST_CHARACTERS, Snapshot, label

_FAILED = "tool_error"


def _start(recorder: Recorder, chat: Chat | None, name: str, call_id: str | None, start_ns: int | None = None) -> Span:
    attributes = scope.shared_attributes(scope.current().session or recorder.session, chat)
    attributes[attr.OPERATION], attributes[attr.TOOL_NAME] = attr.EXECUTE_TOOL, name
    if call_id:
        attributes[attr.TOOL_CALL_ID] = call_id
    parent = chat.span.context if chat and start_ns else scope.parent_in(chat)
    return Span(recorder, f"{attr.EXECUTE_TOOL} {name}", attributes, parent, start_ns=start_ns)


def _reported_failure(result: object) -> str | None:
    if isinstance(result, Mapping) and result.get("success") is False:
        return label(result.get("error") or result.get("message") or "the tool reported success: false")
    return None


class ToolCall:
    def __init__(self, recorder: Recorder, name: str, arguments: Mapping[str, object]) -> None:
        here = scope.current()
        self._name, self._arguments = name, Snapshot(arguments)
        self._chat = here.chat or recorder.implicit.awaiting(
            here.session or recorder.session, name, self._arguments.value
        )
        self._requested = self._chat.tools.started(name, self._arguments.value) if self._chat else None
        self._scope = scope.Scope(here.session, self._chat)
        self._yielded: list[object] | None = None
        self._yielded_size = 0
        self._ended = False
        self.span = _start(recorder, self._chat, name, self._requested.request.id if self._requested else None)

    def open(self) -> scope.Frame:
        self.span.recorder.unfinished[self] = None
        self.span.publish(ToolContent(self._arguments.value, size=self._arguments.size))
        return scope.Frame.under(self.span.for_context(), self._scope)

    def yielded(self, item: object) -> None:
        self._yielded = self._yielded or []
        if self._yielded_size <= MOST_CHARACTERS:
            copy = Snapshot(item)
            self._yielded_size += copy.size
            self._yielded += [copy.value, "[cut: more items]"] if self._yielded_size > MOST_CHARACTERS else [copy.value]

    def finish(self, result: object = None, error: BaseException | None = None) -> None:
        if self._ended:
            return
        self._ended = True
        span = self.span
        span.recorder.unfinished.pop(self, None)
        content = ToolContent(self._arguments.value, size=self._arguments.size + self._yielded_size)
        if self._yielded is not None:
            content.result, content.has_result = self._yielded, True
        elif error is None:
            copy = Snapshot(result)
            content.result, content.has_result, content.size = copy.value, True, content.size + copy.size
        if error and is_failure(error):
            span.fail_with(error)
        elif failure := _reported_failure(content.result):
            content.error = failure
            span.fail(_FAILED)
        if self._chat:
            self._chat.tools.ended(self._name, self._requested, content.result)
            span.recorder.implicit.touch(self._chat)
        span.end(content, revision=1)

    def interrupt(self) -> None:
        self.finish(error=InterruptedError("recording stopped while it ran"))


def record_inferred(chat: Chat, requested: Requested, result: ToolResult, end_ns: int) -> None:
    """Its time is the whole gap between the response that asked for it and the request that answered."""
    request = requested.request
    span = _start(chat.recorder, chat, request.name, request.id, requested.at_ns)
    span.attributes[attr.INFERRED] = True
    arguments = loose.decode(request.arguments or "{}")
    copies = Snapshot(request.arguments if arguments is None else arguments), Snapshot(result.content)
    content = ToolContent(copies[0].value, copies[1].value, True, size=copies[0].size + copies[1].size)
    sent = content.result
    if result.failed:
        content.error = sent if type(sent) is str else loose.encode(sent)
    else:
        content.error = _reported_failure(loose.decode(sent) if type(sent) is str and '"success"' in sent else sent)
    if content.error is not None:
        span.fail(_FAILED)
    span.end(content, end_ns, revision=1)
