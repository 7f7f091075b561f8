"""OpenAI Chat Completions, which most other providers speak too."""

from typing import Any, ClassVar, Literal

import msgspec

from otel_agent.protocols import lenient_json
from otel_agent.protocols.framing import DONE
from otel_agent.protocols.interface import MAX_CHOICES, Fold, Protocol, RequestFields
from otel_agent.protocols.lenient_json import Object, name, obj, objects, text
from otel_agent.protocols.openai_usage import read_usage
from otel_agent.protocols.types import (
    Message,
    ProviderTool,
    Request,
    Response,
    ToolRequest,
    ToolResult,
)


class _Words(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    content: str
    role: str | None = None
    refusal: None = None


class _WordsChoice(msgspec.Struct, gc=False):
    delta: _Words
    index: Literal[0] = 0
    finish_reason: None = None
    error: None = None


class _WordsChunk(msgspec.Struct, gc=False):
    """A chunk that only adds text, as nearly all do. It decodes several times faster than a dict."""

    choices: tuple[_WordsChoice]
    model: str | None = None
    service_tier: str | None = None
    usage: None = None
    x_groq: None = None
    error: None = None


_WORDS = msgspec.json.Decoder(_WordsChunk)


def azure_deployment(path: str) -> str | None:
    return name(path.partition("/deployments/")[2].partition("/")[0])


class ChatFold(Fold):
    def __init__(self) -> None:
        super().__init__()
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._requests: list[tuple[ToolRequest, list[str]]] = []
        self._by_index: dict[int | None, tuple[ToolRequest, list[str]]] = {}
        self._usage: Object = {}
        self._tier: str | None = None
        self._executed: dict[str, ProviderTool] = {}
        self._transcript: list[str] = []
        self._others: dict[int, ChatFold] = {}  # choices, by index

    def document(self, document: Object) -> None:
        self._envelope(document)
        for index, choice in enumerate(objects(document.get("choices"))):
            self._choice(index, choice, whole=True)

    def events(self, payloads: list[bytes]) -> None:
        for payload in payloads:
            try:
                chunk = _WORDS.decode(payload)
            except (msgspec.DecodeError, ValueError, RecursionError):
                self.finished |= payload.startswith(DONE)
            else:
                if (
                    self.has_token
                    and chunk.model == self.response.model
                    and chunk.service_tier == self._tier
                ):
                    self._text.append(chunk.choices[0].delta.content)
                    continue
            if payload[:1] == b"{":
                self.event(obj(lenient_json.decode(payload)))

    def event(self, event: Object) -> None:
        self._envelope(event)
        for choice in objects(event.get("choices")):
            self._choice(lenient_json.count(choice.get("index")) or 0, choice, whole=False)

    def result(self) -> Response:
        response = self.response
        response.text, response.reasoning = (
            "".join(self._text) or "".join(self._transcript),
            "".join(self._reasoning),
        )
        if self._others:
            response.other_choices = [
                self._others[index].result() for index in sorted(self._others)
            ]
        response.tool_requests = [
            ToolRequest(r.id, r.name, "".join(pieces)) for r, pieces in self._requests if r.name
        ]
        response.provider_tools = list(self._executed.values())
        response.price_context = (("service_tier", self._tier),) if self._tier else ()
        if self._usage:
            read_usage(response, self._usage)
            # Some servers send running counts with every chunk; those of a cut stream are too low.
            if response.usage and not (self.finished or response.finish_reason or response.error):
                response.usage = msgspec.structs.replace(response.usage, output=None)
                response.charges, response.stated_cost = [], None
        return response

    def add(self, message: Object, *, whole: bool) -> None:
        content = message.get("content")
        if text(content):
            self._text.append(text(content))
            self.has_token = True
        for part in objects(content):  # Mistral
            self._text.append(text(part.get("text")))
            self._reasoning.append(lenient_json.joined_text(part.get("thinking")))
            self.has_token = True
        if reasoning := text(message.get("reasoning_content") or message.get("reasoning")):
            self._reasoning.append(reasoning)
            self.has_token = True
        if audio := obj(message.get("audio")):
            self._transcript.append(text(audio.get("transcript")))
            self.has_token = True
        self.response.refusal += text(message.get("refusal"))
        for call in objects(message.get("tool_calls")):
            self._tool_call(call, whole)
        for tool in objects(message.get("executed_tools")):  # Groq
            arguments, call_id = (
                lenient_json.structure(tool.get("arguments")),
                str(tool.get("index")),
            )
            self._executed[call_id] = ProviderTool(
                None, text(tool.get("type")), arguments, tool.get("output")
            )
        if function := obj(message.get("function_call")):
            self._tool_call({"function": function}, whole)

    def _envelope(self, event: Object) -> None:
        response = self.response
        response.id = response.id or name(event.get("id"))
        response.model = name(event.get("model")) or response.model
        response.error = lenient_json.error(event.get("error")) or response.error
        self._usage = (
            obj(event.get("usage")) or obj(obj(event.get("x_groq")).get("usage")) or self._usage
        )
        self._tier = name(event.get("service_tier")) or self._tier

    def _choice(self, index: int, choice: Object, *, whole: bool) -> None:
        if index:
            if index < MAX_CHOICES:
                self._others.setdefault(index, ChatFold())._choice(0, choice, whole=whole)
            return
        self.add(obj(choice.get("message" if whole else "delta")), whole=whole)
        self.response.finish_reason = (
            name(choice.get("finish_reason")) or self.response.finish_reason
        )
        self.response.error = self.response.error or lenient_json.error(choice.get("error"))

    def _tool_call(self, call: Object, whole: bool) -> None:
        self.has_token = True
        function = obj(call.get("function") or call.get("custom"))
        index, call_id, tool = (
            lenient_json.count(call.get("index")),
            name(call.get("id")),
            text(function.get("name")),
        )
        piece = lenient_json.arguments(function.get("arguments", function.get("input")))
        entry = None if whole else self._by_index.get(index)
        # Without a usable index, a new call shows by its id, or else by its name.
        if entry and call_id and entry[0].id:
            entry = None if tool and call_id != entry[0].id else entry
        elif (
            entry
            and entry[0].name
            and (bool(tool) if index is None else _starts_anew(entry, tool, piece, call))
        ):
            tool, entry = tool or entry[0].name, None
        if entry is None:
            entry = self._by_index[index] = (ToolRequest(call_id, ""), [])
            self._requests.append(entry)
        request, pieces = entry
        request.id = request.id or call_id
        if tool != request.name:
            request.name += tool
        if piece:
            pieces.append(piece)


def _starts_anew(entry: tuple[ToolRequest, list[str]], tool: str, piece: str, call: Object) -> bool:
    """Some hosts give every call the same index, and no id. Others send a name in pieces, or again with each piece."""
    request, pieces = entry
    if tool and tool != request.name:
        return bool(pieces) or "type" in call
    is_between_objects = (
        piece.lstrip()[:1] == "{" and bool(pieces) and pieces[-1].rstrip()[-1:] == "}"
    )
    return (
        is_between_objects and not request.id and lenient_json.decode("".join(pieces)) is not None
    )


class OpenAIChat(Protocol):
    name = "openai-chat"
    fold: ClassVar[type[Fold]] = ChatFold

    def read_request(self, path: str, body: bytes) -> Request | None:
        fields = RequestFields.of(body)
        model = name(fields.model) or azure_deployment(path)
        return Request(
            self, body, model, fields.stream is True, fields.messages or [], tools=fields.tools
        )

    def read_message(self, message: Any) -> Message:
        message = obj(message)
        role, content = message.get("role"), message.get("content")
        if role == "assistant":
            fold = ChatFold()
            fold.add(message, whole=True)
            return fold.result().message
        if role in ("tool", "function"):
            call_id, tool = name(message.get("tool_call_id")), name(message.get("name"))
            return Message(
                "tool",
                tool_results=[ToolResult(call_id, tool, lenient_json.text_if_plain(content))],
            )
        return Message(
            "system" if role in ("system", "developer") else "user",
            lenient_json.joined_text(content, "\n"),
        )
