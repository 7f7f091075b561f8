"""Reads version 2 of Cohere's Chat API. Its requests have the form of Chat Completions."""

from otel_agent.protocols import lenient_json
from otel_agent.protocols.interface import ResponseBuilder
from otel_agent.protocols.lenient_json import Object, count, name, obj, objects, text
from otel_agent.protocols.openai_chat import ChatResponseBuilder, OpenAIChat
from otel_agent.protocols.types import Charge, Request, Response, Usage


def _as_list(value: object) -> list[Object]:
    """Return the objects in a field, which holds a list in a response and one in an event."""
    if type(value) is dict:
        return [value]
    return objects(value)


class _ResponseBuilder(ResponseBuilder):
    """Builds a response by passing each part of the message on, as that of a chat completion."""

    def __init__(self) -> None:
        super().__init__()
        self._reply = ChatResponseBuilder()

    def document(self, document: Object) -> None:
        self.response.id = name(document.get("id"))
        self._add_message(obj(document.get("message")), index=None)
        self._read_end(document)
        if type(document.get("message")) is str:  # the form of Cohere's errors
            self.response.error = document["message"]

    def read_event(self, event: Object) -> None:
        delta = obj(event.get("delta"))
        event_type = event.get("type")
        if event_type == "message-start":
            self.response.id = name(event.get("id"))
        elif event_type == "message-end":
            self._read_end(delta)
            self.finished = True
        else:
            self._add_message(obj(delta.get("message")), index=count(event.get("index")) or 0)

    def result(self) -> Response:
        self.response.set_message(self._reply.result().message)
        return self.response

    def _add_message(self, message: Object, index: int | None) -> None:
        """Add a whole message, or the delta of the part that has this index."""
        parts = _as_list(message.get("content"))
        thinking = "".join(text(part.get("thinking")) for part in parts)
        calls = [call | {"index": index} for call in _as_list(message.get("tool_calls"))]
        as_in_a_chat = {
            "content": lenient_json.joined_text(parts),
            "reasoning": thinking + text(message.get("tool_plan")),
            "tool_calls": calls,
        }
        self._reply.add_message(as_in_a_chat, is_delta=index is not None)
        self.has_token = self._reply.has_token

    def _read_end(self, fields: Object) -> None:
        response = self.response
        response.finish_reason = name(fields.get("finish_reason"))
        response.error = lenient_json.error(fields.get("error"))
        # `tokens` also counts Cohere's own preamble, which is not billed.
        billed = obj(lenient_json.at(fields, "usage", "billed_units"))
        input_tokens = count(billed.get("input_tokens"))
        if input_tokens is not None:
            response.usage = Usage(input_tokens, count(billed.get("output_tokens")) or 0)
            response.charges = [Charge(response.usage)]


class CohereChat(OpenAIChat):
    """Reads calls to `/v2/chat`."""

    name = "cohere-chat"
    response_builder = _ResponseBuilder

    def read_request(self, path: str, body: bytes) -> Request | None:
        request = super().read_request(path, body)
        if request is None or not request.model or not request.messages:
            return None  # it is some other chat service
        return request
