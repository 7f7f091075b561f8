"""What a module for a wire format implements: a `Protocol` for its requests, and a `Fold` for its responses."""

import functools
from abc import ABC, abstractmethod
from typing import Any, ClassVar, Self

import msgspec
from msgspec import Raw

from otel_agent.protocols import lenient_json
from otel_agent.protocols.framing import Framing
from otel_agent.protocols.lenient_json import Object
from otel_agent.protocols.types import Message, Request, Response

_decoder: Any = functools.cache(msgspec.json.Decoder)
MAX_CHOICES = 128
_ITEMS = msgspec.json.Decoder(list[Raw] | None)


class RequestFields(msgspec.Struct):
    """The top of a request's body, with the long parts left as bytes. A protocol with other fields subclasses it."""

    model: Any = None
    stream: Any = None
    messages: list[Raw] | None = None
    system: Raw = Raw()
    tools: Raw = Raw()
    input: Raw = Raw()
    prompt: Raw = Raw()

    @classmethod
    def of(cls, body: bytes) -> Self:
        return lenient_json.decode_as(_decoder(cls), body) or cls()


class Fold(ABC):
    """Gathers one response, from a whole document or from its events. Nothing in them is trusted to have a type."""

    def __init__(self) -> None:
        self.response = Response()
        self.has_token = False  # the model has produced something
        self.finished = False  # the stream's last event has come

    def whole(self, body: bytes) -> bool:
        """Read a body that was not framed as a stream. False if it is not JSON."""
        document = lenient_json.decode(body)
        if type(document) is dict:
            self.document(document)
            self.finished = True
        elif type(document) is list:  # Google's stream without `alt=sse`
            for event in lenient_json.objects(document):
                self.event(event)
            self.end_of_body()
        return type(document) in (dict, list)

    @abstractmethod
    def document(self, document: Object) -> None: ...

    def events(self, payloads: list[bytes]) -> None:
        for payload in payloads:
            if payload and type(event := lenient_json.decode(payload)) is dict:
                self.event(event)

    def event(self, event: Object) -> None:
        self.document(event)

    def result(self) -> Response:
        return self.response

    def end_of_body(self) -> None:
        """Many streams end without a last event."""
        self.finished |= self.response.finish_reason is not None


class Protocol(ABC):
    name: ClassVar[str]
    operation: ClassVar[str] = "chat"
    fold: ClassVar[type[Fold]]
    chains: ClassVar[bool] = (
        False  # a request may continue an earlier response, in place of resending its history
    )
    keeps_instructions: ClassVar[bool] = (
        False  # and then it does not resend its system prompt and tools either
    )
    bills_output: ClassVar[bool] = False  # some fees show in the output, and not in the usage
    json_framing: ClassVar[type[Framing] | None] = None  # for a body that starts like a JSON object
    user_hint: ClassVar[bytes] = (
        b'"user"'  # in every user message but the first, which spares decoding the others
    )

    @abstractmethod
    def read_request(self, path: str, body: bytes) -> Request | None:
        """None if this is another API's request, at a path that only looks like ours. A stored body has no path."""

    @abstractmethod
    def read_message(self, message: Any) -> Message: ...

    def earlier(self, request: Object) -> tuple[str | None, str | None]:
        """If it `chains`: the response and the conversation that these fields of a request continue."""
        return None, None

    def write_answer(self, response: Response) -> list[Object]:
        """The text, as the next request would hold it."""
        return [{"role": "assistant", "content": response.text}]

    def read_system(self, system: Any) -> str:
        return lenient_json.joined_text(system, "\n\n")


def split(array: Raw) -> list[Raw]:
    """The items of a JSON array, as views of its bytes. Any other value but null is one item."""
    try:
        return _ITEMS.decode(array) or []
    except msgspec.DecodeError:
        return [array] if array else []
