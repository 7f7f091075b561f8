"""Reads Ollama's own chat API."""

from typing import Any

from otel_agent.protocols import lenient_json
from otel_agent.protocols.framing import JsonLines
from otel_agent.protocols.interface import Protocol, RequestFields, ResponseBuilder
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


def _read_reply(pieces: list[Object]) -> Message:
    """Join the `message` objects of a stream into one reply. A whole reply is one piece."""
    message = Message(
        "assistant",
        text="".join(text(piece.get("content")) for piece in pieces),
        reasoning="".join(text(piece.get("thinking")) for piece in pieces),
    )
    for piece in pieces:
        for call in objects(piece.get("tool_calls")):
            function = obj(call.get("function"))
            arguments = lenient_json.arguments(function.get("arguments"))
            request = ToolRequest(name(call.get("id")), text(function.get("name")), arguments)
            message.tool_requests.append(request)
    return message


class _ResponseBuilder(ResponseBuilder):
    """Builds a response from lines that all have the same form. The last has the usage."""

    def __init__(self) -> None:
        super().__init__()
        self._pieces: list[Object] = []

    def document(self, document: Object) -> None:
        response = self.response
        response.model = name(document.get("model")) or response.model
        response.error = lenient_json.error(document.get("error")) or response.error
        piece = obj(document.get("message"))
        self._pieces.append(piece)
        if piece.get("content") or piece.get("thinking") or piece.get("tool_calls"):
            self.has_token = True
        if document.get("done") is True:
            self.finished = True
            response.finish_reason = name(document.get("done_reason"))
            self._read_usage(document)

    def result(self) -> Response:
        self.response.set_message(_read_reply(self._pieces))
        return self.response

    def _read_usage(self, document: Object) -> None:
        input_tokens = count(document.get("prompt_eval_count"))
        output_tokens = count(document.get("eval_count"))
        if input_tokens is None and output_tokens is None:
            return
        # Ollama leaves out a count of zero.
        cache_read = count(document.get("prompt_eval_cached_count")) or 0
        usage = Usage(input_tokens or 0, output_tokens or 0, cache_read)
        self.response.usage = usage
        self.response.charges = [Charge(usage)]


class OllamaChat(Protocol):
    """Reads calls to `/api/chat`, which stream unless the request says otherwise."""

    name = "ollama-chat"
    response_builder = _ResponseBuilder
    json_framing = JsonLines

    def read_request(self, path: str, body: bytes) -> Request | None:
        fields = RequestFields.of(body)
        if not name(fields.model) or not fields.messages:  # many applications have an /api/chat
            return None
        return Request(
            self,
            body,
            model=fields.model,
            stream=fields.stream is not False,
            messages=fields.messages,
            tools=fields.tools,
        )

    def read_message(self, message: Any) -> Message:
        message = obj(message)
        role = message.get("role")
        content = message.get("content")
        if role == "assistant":
            return _read_reply([message])
        if role == "tool":
            tool_name = name(message.get("tool_name") or message.get("name"))
            result = ToolResult(name(message.get("tool_call_id")), tool_name, content)
            return Message("tool", tool_results=[result])
        if role == "system":
            return Message("system", text(content))
        return Message("user", text(content))
