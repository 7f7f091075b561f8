"""Ollama's own chat API."""

from typing import Any

from otel_agent.protocols import lenient_json
from otel_agent.protocols.framing import JsonLines
from otel_agent.protocols.interface import Fold, Protocol, RequestFields
from otel_agent.protocols.lenient_json import Object, count, name, obj, objects, text
from otel_agent.protocols.types import (
    Charge,
    Message,
    Request,
    Response,
    ToolRequest,
    ToolResult,
    Usage,
)


def _read_pieces(pieces: list[Object]) -> Message:
    said, thought = (
        "".join(text(piece.get(key)) for piece in pieces) for key in ("content", "thinking")
    )
    message = Message("assistant", said, thought)
    for call in (call for piece in pieces for call in objects(piece.get("tool_calls"))):
        function = obj(call.get("function"))
        arguments = lenient_json.arguments(function.get("arguments"))
        message.tool_requests.append(
            ToolRequest(name(call.get("id")), text(function.get("name")), arguments)
        )
    return message


class _Fold(Fold):
    def __init__(self) -> None:
        super().__init__()
        self._pieces: list[Object] = []

    def document(self, document: Object) -> None:
        response, piece = self.response, obj(document.get("message"))
        response.model = name(document.get("model")) or response.model
        response.error = lenient_json.error(document.get("error")) or response.error
        self._pieces.append(piece)
        self.has_token |= any(piece.get(field) for field in ("content", "thinking", "tool_calls"))
        if document.get("done") is True:
            self.finished, response.finish_reason = True, name(document.get("done_reason"))
            counts = count(document.get("prompt_eval_count")), count(document.get("eval_count"))
            if counts != (None, None):  # a count of zero is left out
                response.usage = Usage(
                    counts[0] or 0,
                    counts[1] or 0,
                    count(document.get("prompt_eval_cached_count")) or 0,
                )
                response.charges = [Charge(response.usage)]

    def result(self) -> Response:
        return self.response.saying(_read_pieces(self._pieces))


class OllamaChat(Protocol):
    name = "ollama-chat"
    fold = _Fold
    json_framing = JsonLines

    def read_request(self, path: str, body: bytes) -> Request | None:
        fields = RequestFields.of(body)
        if not name(fields.model) or not fields.messages:  # many applications have an /api/chat
            return None
        return Request(
            self,
            body,
            fields.model,
            fields.stream is not False,
            fields.messages,
            tools=fields.tools,
        )

    def read_message(self, message: Any) -> Message:
        message = obj(message)
        role, content = message.get("role"), message.get("content")
        if role == "assistant":
            return _read_pieces([message])
        if role == "tool":
            tool = name(message.get("tool_name") or message.get("name"))
            return Message(
                "tool", tool_results=[ToolResult(name(message.get("tool_call_id")), tool, content)]
            )
        return Message("system" if role == "system" else "user", text(content))
