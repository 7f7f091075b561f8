"""Turning what happened in one agent's conversation into spans.

The ids follow from those in the transcript, so a second import makes the same spans. A span's
revision grows with what the transcript has of it, so a file that has grown updates it.
"""

from typing import Any, NamedTuple

import msgspec
from msgspec import Raw, Struct

from otel_agent.base import attributes as attr
from otel_agent.pricing.prices import Prices
from otel_agent.protocols import lenient_json
from otel_agent.protocols.interface import Protocol
from otel_agent.protocols.lenient_json import Object
from otel_agent.protocols.reader import read_response
from otel_agent.protocols.types import Request, Response, ToolRequest
from otel_agent.receiver import billing
from otel_agent.rules import tool_results
from otel_agent.spans import CallContent, ChatContent, Content, SpanData, ToolContent, derived_id
from otel_agent.store.db.rows import INTERRUPTED
from otel_agent.store.write import content_writer


class Dialect(NamedTuple):
    """Describes a coding agent, and the wire format in which its transcripts hold messages."""

    agent: str
    protocol: Protocol
    messages_field: str


class Identity(NamedTuple):
    """Says whose lines a file holds."""

    session_id: str | None  # None if it holds nothing to import
    is_sub_agent: bool = False


class Chat(Struct, eq=False):
    """Holds a chat while its lines are read."""

    trace_id: int
    span_id: int
    agent: str
    message: str | None
    start_ns: int
    end_ns: int
    parent: "Parent | None"
    attributes: dict[str, str]
    answer: str | None = None
    error: str | None = None
    was_interrupted: bool = False
    needs_a_step: bool = False  # it is only worth a row if the model worked on it
    revision: int = 0  # the number of its steps and of what else is known


class Parent(NamedTuple):
    """Names the chat that started a sub-agent, and the tool call by which it did."""

    chat: Chat
    tool_span_id: int | None = None


class Reply(Struct):
    """Holds one response of the model, as far as it has been read."""

    key: str  # tells it from the others of its session
    start_ns: int
    end_ns: int
    document: Object = {}  # the response in the wire format
    resent_as: list[Object] = []  # the messages that stand for it in later requests
    tool_times: dict[str, int] = {}  # when it asked for each tool, by the id of the request
    has_partial_usage: bool = False
    revision: int = 0


class _OpenTool(NamedTuple):
    chat: Chat
    request: ToolRequest
    start_ns: int


class SessionSpans:
    """Collects the spans of one session, and knows the chats that may have started sub-agents."""

    def __init__(self, session_id: str, prices: Prices) -> None:
        self.id = session_id
        self.prices = prices
        self.spans: list[SpanData] = []  # the importer takes them away as it goes
        self.requests: list[Chat] = []

    def request_at(self, at_ns: int) -> Chat | None:
        """Return the request that was being worked on at a time."""
        begun = [chat for chat in self.requests if chat.start_ns <= at_ns and not chat.needs_a_step]
        return max(begun, key=lambda chat: chat.start_ns, default=None)

    def tool_span_id(self, tool_call_id: str) -> int:
        return derived_id(self.id, "tool", tool_call_id)


class Thread:
    """Follows one conversation: that of the main agent, or that of a sub-agent."""

    def __init__(self, session: SessionSpans, dialect: Dialect, provider: str) -> None:
        self._session = session
        self._dialect = dialect
        self._open_tools: dict[str, _OpenTool] = {}
        self._failed_attempts = 0
        self.provider = provider
        self.agent = dialect.agent
        self.is_sub_agent = False
        self.parent: Parent | None = None
        self.attributes: dict[str, str] = {}
        self.model: str | None = None
        self.system_prompt: str | None = None
        self.history: list[Raw] = []
        self.chat: Chat | None = None

    def start_chat(self, key: str, message: str | None, at_ns: int) -> Chat:
        """End the chat that is open, and start the next. `key` tells it from all others."""
        self.end_chat()
        span_id = derived_id(self._session.id, "chat", key)
        trace_id = derived_id(self._session.id, "trace", key, size=16)
        if self.parent:
            trace_id = self.parent.chat.trace_id
        attributes = dict(self.attributes)
        self.chat = Chat(
            trace_id, span_id, self.agent, message, at_ns, at_ns, self.parent, attributes
        )
        if not self.is_sub_agent:
            self._session.requests.append(self.chat)
        return self.chat

    def end_chat(self) -> None:
        chat = self.chat
        self.chat = None
        self._failed_attempts = 0
        if chat is None or chat.needs_a_step:
            return
        self._session.spans.append(self._chat_span(chat))

    def interrupt(self, at_ns: int) -> None:
        """Note that the user stopped the open chat."""
        if self.chat and not self.chat.needs_a_step:
            self._extend(self.chat, at_ns)
            self.chat.was_interrupted = True

    def expect_a_call(self) -> None:
        """Note that the model has begun to work on the open chat."""
        if self.chat:
            self.chat.needs_a_step = False

    def add_input(self, message: Object) -> None:
        """Add a message to those that the next call sends."""
        self.history.append(Raw(msgspec.json.encode(message)))

    def add_reply(self, reply: Reply) -> None:
        """Add the call that got a reply, and expect the results of the tools that it asks for."""
        chat = self._chat_for(reply.key, reply.start_ns)
        body = msgspec.json.encode(reply.document)
        response = read_response(self._dialect.protocol, body)
        attributes = self._call_attributes(response, reply.start_ns)
        if reply.has_partial_usage:
            attributes[attr.PARTIAL_USAGE] = True
        content = CallContent(self._request(), response, body)
        span_id = derived_id(self._session.id, "call", reply.key)
        span = self._step(chat, span_id, attributes, (reply.start_ns, reply.end_ns), content)
        span.revision = reply.revision
        chat.revision += reply.revision

        self._failed_attempts = 0
        chat.error = None
        chat.answer = None if response.tool_requests else response.text or None
        for message in reply.resent_as:
            self.add_input(message)
        for request in response.tool_requests:
            if request.id:
                start_ns = reply.tool_times.get(request.id, reply.end_ns)
                self._open_tools.setdefault(request.id, _OpenTool(chat, request, start_ns))
        self._add_provider_tools(chat, reply, response)

    def add_failure(self, key: str, error: str, status: int | None, at_ns: int) -> None:
        """Add a call that failed. The chat fails with it, unless a later call works."""
        chat = self._chat_for(key, at_ns)
        attributes = self._call_attributes(Response(), at_ns)
        attributes |= {attr.REJECTED: True, attr.HTTP_STATUS: status}
        content = CallContent(self._request(), Response(), body=b"")
        span_id = derived_id(self._session.id, "call", key)
        span = self._step(chat, span_id, attributes, (min(chat.end_ns, at_ns), at_ns), content)
        span.error = chat.error = error
        self._failed_attempts += 1

    def add_result(self, call_id: str, result: Any, at_ns: int, *, failed: bool | None) -> None:
        """End a tool call. If `failed` is None, the result itself has to tell."""
        tool = self._open_tools.pop(call_id, None)
        if tool is None:  # its call is not in the transcript
            return
        request = tool.request
        arguments = lenient_json.structure(request.arguments)
        content = ToolContent(arguments, result, has_result=True)
        if failed is not False:
            content.error = tool_results.error_in(request.name, arguments, result, bool(failed))
        span = self._tool_span(tool, content, end_ns=max(at_ns, tool.start_ns))
        span.revision = 2
        if content.error:
            span.error = "the tool failed"  # for a store that keeps no content

    def add_compaction(self, key: str, at_ns: int, tokens_before: int | None) -> None:
        """Note that the history is replaced, and start it anew."""
        self.history = []
        chat = self.chat or self._session.request_at(at_ns)
        if chat is None:
            return
        span_id = derived_id(self._session.id, "compaction", key)
        span = self._span(chat, span_id, {attr.EVENT: "compression"}, (at_ns, at_ns), None)
        if tokens_before:
            span.given = {"tokens_before": tokens_before}
        self._session.spans.append(span)

    def finish(self) -> None:
        """End what is still open at the end of the file."""
        for tool in self._open_tools.values():
            arguments = lenient_json.structure(tool.request.arguments)
            span = self._tool_span(tool, ToolContent(arguments), end_ns=None)
            span.revision = 1
        self._open_tools = {}
        self.end_chat()

    def _chat_for(self, key: str, at_ns: int) -> Chat:
        """Return the open chat. A transcript may begin in the middle of one."""
        chat = self.chat or self.start_chat(key, None, at_ns)
        chat.needs_a_step = False
        return chat

    def _request(self) -> Request:
        fields: Object = {"model": self.model}
        system = Raw()
        if self.system_prompt:
            system = Raw(msgspec.json.encode(self.system_prompt))
            fields["instructions"] = system
        frame = content_writer.frame_around(fields, self._dialect.messages_field)
        messages = list(self.history)
        if not messages:
            frame = msgspec.json.encode(fields | {self._dialect.messages_field: []})
        return Request(self._dialect.protocol, frame, self.model, messages=messages, system=system)

    def _call_attributes(self, response: Response, at_ns: int) -> Object:
        attributes: Object = {
            attr.OPERATION: "chat",
            attr.PROVIDER: self.provider,
            attr.REQUEST_MODEL: self.model,
            attr.RESPONSE_MODEL: response.model,
            attr.RESPONSE_ID: response.id,
            attr.FINISH_REASONS: response.finish_reason,
            attr.ATTEMPT: self._failed_attempts + 1,
        }
        if response.usage:
            quote = self._session.prices.quote(self.provider, self.model, response, at_ns)
            attributes |= billing.usage_attributes(response.usage) | quote.attributes
        return attributes

    def _add_provider_tools(self, chat: Chat, reply: Reply, response: Response) -> None:
        for number, tool in enumerate(response.provider_tools):
            attributes = {
                attr.OPERATION: attr.EXECUTE_TOOL,
                attr.TOOL_NAME: tool.name,
                attr.TOOL_TYPE: attr.PROVIDER_TOOL,
                attr.INFERRED: True,
            }
            content = ToolContent(tool.arguments, tool.result, has_result=tool.result is not None)
            span_id = derived_id(self._session.id, "provider's tool", reply.key, number)
            self._step(chat, span_id, attributes, (reply.start_ns, reply.start_ns), content)

    def _tool_span(self, tool: _OpenTool, content: ToolContent, end_ns: int | None) -> SpanData:
        attributes = {
            attr.OPERATION: attr.EXECUTE_TOOL,
            attr.TOOL_NAME: tool.request.name,
            attr.TOOL_CALL_ID: tool.request.id,
            # Its time is the gap between two lines, which includes any wait for a permission.
            attr.INFERRED: True,
        }
        span_id = self._session.tool_span_id(tool.request.id or "")
        return self._step(tool.chat, span_id, attributes, (tool.start_ns, end_ns), content)

    def _step(
        self,
        chat: Chat,
        span_id: int,
        attributes: Object,
        times: tuple[int, int | None],
        content: Content,
    ) -> SpanData:
        """Add a call or a tool call to a chat."""
        span = self._span(chat, span_id, attributes, times, content)
        self._session.spans.append(span)
        if span.end_time is not None:
            self._extend(chat, span.end_time)
        return span

    def _extend(self, chat: Chat, until_ns: int) -> None:
        chat.end_ns = max(chat.end_ns, until_ns)
        chat.revision += 1

    def _span(
        self,
        chat: Chat,
        span_id: int,
        attributes: Object,
        times: tuple[int, int | None],
        content: Content | None,
    ) -> SpanData:
        shared = {
            attr.SESSION: self._session.id,
            attr.CHAT: f"{chat.span_id:016x}",
            attr.CHAT_AGENT_NAME: chat.agent,
        }
        return SpanData(
            name=str(attributes.get(attr.OPERATION, "event")),
            trace_id=chat.trace_id,
            span_id=span_id,
            parent_id=chat.span_id,
            attributes={key: value for key, value in attributes.items() if value is not None}
            | shared,
            start_time=times[0],
            end_time=times[1],
            content=content,
            library=attr.TRANSCRIPT_SCOPE + self._dialect.agent,
        )

    def _chat_span(self, chat: Chat) -> SpanData:
        attributes: Object = {attr.OPERATION: attr.INVOKE_AGENT, attr.AGENT_NAME: chat.agent}
        if chat.was_interrupted:
            attributes[attr.STATUS] = INTERRUPTED
        if chat.parent:
            attributes[attr.PARENT_CHAT] = f"{chat.parent.chat.span_id:016x}"
        content = ChatContent(self.system_prompt, user=chat.message, answer=chat.answer)
        span = self._span(chat, chat.span_id, attributes, (chat.start_ns, chat.end_ns), content)
        span.parent_id = None
        if chat.parent:
            span.parent_id = chat.parent.tool_span_id or chat.parent.chat.span_id
        span.error = None if chat.was_interrupted else chat.error
        span.given = chat.attributes
        span.revision = 1 + chat.revision
        return span
