"""Reads OpenAI's Chat Completions API, which most other providers speak too."""

from collections.abc import Callable
from typing import Any, Literal

import msgspec

from otel_agent.protocols import lenient_json, running_counts
from otel_agent.protocols.framing import DONE
from otel_agent.protocols.interface import MAX_CHOICES, Protocol, RequestFields, ResponseBuilder
from otel_agent.protocols.lenient_json import Object, count, name, obj, objects, text
from otel_agent.protocols.openai_usage import read_usage
from otel_agent.protocols.types import (
    Message,
    ProviderTool,
    Request,
    Response,
    ToolRequest,
    ToolResult,
)


class _TextDelta(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    content: str
    role: str | None = None
    refusal: None = None


class _TextChoice(msgspec.Struct, gc=False):
    delta: _TextDelta
    index: Literal[0] = 0
    finish_reason: None = None
    error: None = None


class _TextChunk(msgspec.Struct, gc=False):
    """Describes a chunk that only adds text, as nearly all do. Any other chunk fails to decode.

    Decoding into it is several times faster than decoding into a dict.
    """

    choices: tuple[_TextChoice]
    model: str | None = None
    service_tier: str | None = None
    usage: None = None
    x_groq: None = None
    error: None = None


_TEXT_CHUNK = msgspec.json.Decoder(_TextChunk)


def azure_deployment(path: str) -> str | None:
    """Return the name in Azure's `/deployments/{name}/...`, which stands for the model."""
    after_deployments = path.partition("/deployments/")[2]
    return name(after_deployments.partition("/")[0])


class _PartialToolCall(msgspec.Struct):
    """Collects one tool call, whose name and arguments may come in many deltas."""

    id: str | None = None
    name: str = ""
    argument_pieces: list[str] = []

    def add(self, call_id: str | None, tool_name: str, arguments: str) -> None:
        """Add a delta. Some hosts send the name in pieces, and others repeat it in each delta."""
        self.id = self.id or call_id
        if tool_name != self.name:
            self.name += tool_name
        if arguments:
            self.argument_pieces.append(arguments)

    def is_followed_by(self, delta: Object, tool_name: str, arguments: str) -> bool:
        """Return whether a delta with this call's index starts the next call, judged without ids.

        Some hosts give every call the same index and no id, and some give no index either.
        """
        if not self.name:
            return False
        if count(delta.get("index")) is None:
            return bool(tool_name)
        if tool_name and tool_name != self.name:
            # It is the rest of this call's name only if it is bare and no arguments have come.
            return bool(self.argument_pieces) or "type" in delta
        return not self.id and arguments.lstrip()[:1] == "{" and self._has_whole_arguments()

    def _has_whole_arguments(self) -> bool:
        if not self.argument_pieces or not self.argument_pieces[-1].rstrip().endswith("}"):
            return False
        return lenient_json.decode("".join(self.argument_pieces)) is not None


class ChatResponseBuilder(ResponseBuilder):
    """Builds a response from a completion or from its chunks.

    It reads the first choice itself, and keeps another builder for each further choice.
    """

    def __init__(self) -> None:
        super().__init__()
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._transcript: list[str] = []
        self._tool_calls: list[_PartialToolCall] = []
        self._latest_call_by_index: dict[int | None, _PartialToolCall] = {}
        self._provider_tools_by_index: dict[str, ProviderTool] = {}
        self._usage: Object = {}
        self._service_tier: str | None = None
        self._other_choices: dict[int, ChatResponseBuilder] = {}

    def document(self, document: Object) -> None:
        self._read_envelope(document)
        for index, choice in enumerate(objects(document.get("choices"))):
            self._read_choice(index, choice, is_delta=False)

    def read_events(self, payloads: list[bytes]) -> None:
        for payload in payloads:
            try:
                chunk = _TEXT_CHUNK.decode(payload)
            except (msgspec.DecodeError, ValueError, RecursionError):
                if payload.startswith(DONE):
                    self.finished = True
            else:
                only_adds_text = (
                    self.has_token
                    and chunk.model == self.response.model
                    and chunk.service_tier == self._service_tier
                )
                if only_adds_text:
                    self._text.append(chunk.choices[0].delta.content)
                    continue
            if payload[:1] == b"{":
                self.read_event(obj(lenient_json.decode(payload)))

    def read_event(self, event: Object) -> None:
        self._read_envelope(event)
        for choice in objects(event.get("choices")):
            self._read_choice(count(choice.get("index")) or 0, choice, is_delta=True)

    def result(self) -> Response:
        response = self.response
        response.text = "".join(self._text) or "".join(self._transcript)
        response.reasoning = "".join(self._reasoning)
        if self._other_choices:
            indexes = sorted(self._other_choices)
            response.other_choices = [self._other_choices[index].result() for index in indexes]
        response.tool_requests = [
            ToolRequest(call.id, call.name, "".join(call.argument_pieces))
            for call in self._tool_calls
            if call.name
        ]
        response.provider_tools = list(self._provider_tools_by_index.values())
        response.set_service_tier(self._service_tier)
        if self._usage:
            self._read_usage()
        return response

    def add_message(self, message: Object, *, is_delta: bool) -> None:
        """Add an assistant's whole message, or one delta of it, to the reply."""
        self._add_content(message.get("content"))
        reasoning = text(message.get("reasoning_content") or message.get("reasoning"))
        if reasoning:
            self._reasoning.append(reasoning)
            self.has_token = True
        audio = obj(message.get("audio"))
        if audio:
            self._transcript.append(text(audio.get("transcript")))
            self.has_token = True
        self.response.refusal += text(message.get("refusal"))
        for call in objects(message.get("tool_calls")):
            self._add_tool_call(call, is_delta=is_delta)
        for tool in objects(message.get("executed_tools")):  # Groq
            self._provider_tools_by_index[str(tool.get("index"))] = ProviderTool(
                id=None,
                name=text(tool.get("type")),
                arguments=lenient_json.structure(tool.get("arguments")),
                result=tool.get("output"),
            )
        function = obj(message.get("function_call"))  # the form before `tool_calls`
        if function:
            self._add_tool_call({"function": function}, is_delta=is_delta)

    def _add_content(self, content: Any) -> None:
        if type(content) is str:
            if content:
                self._text.append(content)
                self.has_token = True
            return
        for part in objects(content):  # Mistral
            self._text.append(text(part.get("text")))
            self._reasoning.append(lenient_json.joined_text(part.get("thinking")))
            self.has_token = True

    def _read_envelope(self, event: Object) -> None:
        """Read the fields that stand beside the choices."""
        response = self.response
        response.id = response.id or name(event.get("id"))
        response.model = name(event.get("model")) or response.model
        response.error = lenient_json.error(event.get("error")) or response.error
        usage = obj(event.get("usage")) or obj(obj(event.get("x_groq")).get("usage"))
        if usage:
            self._usage = running_counts.updated(self._usage, usage)
        self._service_tier = name(event.get("service_tier")) or self._service_tier

    def _read_choice(self, index: int, choice: Object, *, is_delta: bool) -> None:
        """Add a choice to this builder if it is the first, or else to the builder for its index."""
        if index >= MAX_CHOICES:
            return
        builder = self
        if index > 0:
            builder = self._other_choices.setdefault(index, ChatResponseBuilder())
        message = choice.get("delta" if is_delta else "message")
        builder.add_message(obj(message), is_delta=is_delta)
        response = builder.response
        response.finish_reason = name(choice.get("finish_reason")) or response.finish_reason
        response.error = response.error or lenient_json.error(choice.get("error"))

    def _add_tool_call(self, entry: Object, *, is_delta: bool) -> None:
        """Add an entry of `tool_calls` to the call that it continues, or start a new call."""
        self.has_token = True
        function = obj(entry.get("function") or entry.get("custom"))
        index = count(entry.get("index"))
        call_id = name(entry.get("id"))
        tool_name = text(function.get("name"))
        arguments = lenient_json.arguments(function.get("arguments", function.get("input")))

        call = None
        if is_delta:
            call = self._latest_call_by_index.get(index)
        # The index may be of no use. A new call then shows by its id, or else by its content.
        if call and call.id and call_id:
            if tool_name and call_id != call.id:
                call = None
        elif call and call.is_followed_by(entry, tool_name, arguments):
            tool_name = tool_name or call.name
            call = None
        if call is None:
            call = _PartialToolCall()
            self._latest_call_by_index[index] = call
            self._tool_calls.append(call)
        call.add(call_id, tool_name, arguments)

    def _read_usage(self) -> None:
        response = self.response
        read_usage(response, self._usage)
        has_ended = self.finished or response.finish_reason or response.error
        if response.usage and not has_ended:
            # Some servers send running counts with every chunk. Those of a cut stream are too low.
            response.usage = msgspec.structs.replace(response.usage, output=None)
            response.charges = []
            response.stated_cost = None


class OpenAIChat(Protocol):
    """Reads calls to `/chat/completions`."""

    name = "openai-chat"
    response_builder: Callable[[], ResponseBuilder] = ChatResponseBuilder

    def read_request(self, path: str, body: bytes) -> Request | None:
        fields = RequestFields.of(body)
        return Request(
            self,
            body,
            model=name(fields.model) or azure_deployment(path),
            stream=fields.stream is True,
            messages=fields.messages or [],
            tools=fields.tools,
        )

    def read_message(self, message: Any) -> Message:
        message = obj(message)
        role = message.get("role")
        content = message.get("content")
        if role == "assistant":
            builder = ChatResponseBuilder()
            builder.add_message(message, is_delta=False)
            return builder.result().message
        if role in ("tool", "function"):
            result = ToolResult(
                id=name(message.get("tool_call_id")),
                name=name(message.get("name")),
                content=lenient_json.text_if_plain(content),
            )
            return Message("tool", tool_results=[result])
        if role in ("system", "developer"):
            return Message("system", lenient_json.joined_text(content, "\n"))
        return Message("user", lenient_json.joined_text(content, "\n"))
