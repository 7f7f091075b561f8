"""Defines what the module of a wire format implements: a `Protocol` and a `ResponseBuilder`."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

import msgspec
from msgspec import Raw

from otel_agent.protocols import lenient_json
from otel_agent.protocols.framing import AwsEventStream, Framing, ServerSentEvents
from otel_agent.protocols.lenient_json import Object
from otel_agent.protocols.types import Request, RequestFormat, Response

MAX_CHOICES = 128  # of one response

_SSE_FIRST_BYTES = (b"d", b"e", b"i", b"r", b":")  # data, event, id, retry, or a comment
_decoder_for: Any = functools.cache(msgspec.json.Decoder)
_ARRAY_ITEMS = msgspec.json.Decoder(list[Raw] | None)


class RequestFields(msgspec.Struct):
    """Holds the top-level fields of a request body, with the long ones left as bytes.

    A protocol that has other fields subclasses it.
    """

    model: Any = None
    stream: Any = None
    messages: list[Raw] | None = None
    system: Raw = Raw()
    tools: Raw = Raw()
    input: Raw = Raw()
    prompt: Raw = Raw()

    @classmethod
    def of(cls, body: bytes) -> Self:
        """Read the fields of a body. All are empty if the body does not have this form."""
        return lenient_json.decode_as(_decoder_for(cls), body) or cls()


class ResponseBuilder(ABC):
    """Builds one response, from a whole JSON document or from the events of a stream.

    No field of a document or an event is trusted to have the documented type.
    """

    def __init__(self) -> None:
        self.response = Response()
        self.has_token = False  # the model has produced something
        self.finished = False  # the stream's last event has come

    def read_body(self, body: bytes) -> bool:
        """Read a body that was not framed as a stream. Return False if it is not JSON."""
        document = lenient_json.decode(body)
        if type(document) is dict:
            self.document(document)
            self.finished = True
            return True
        if type(document) is list:  # Google's stream without `alt=sse`
            for event in lenient_json.objects(document):
                self.read_event(event)
            self.end_of_body()
            return True
        return False

    @abstractmethod
    def document(self, document: Object) -> None:
        """Read the decoded body of a response that was not streamed."""

    def read_events(self, payloads: list[bytes]) -> None:
        """Decode and read the next events of a stream. Skip those that are not JSON objects."""
        for payload in payloads:
            if not payload:
                continue
            event = lenient_json.decode(payload)
            if type(event) is dict:
                self.read_event(event)

    def read_event(self, event: Object) -> None:
        """Read one event of a stream. By default, an event has the form of a whole document."""
        self.document(event)

    def result(self) -> Response:
        """Return the response, as far as it has been read."""
        return self.response

    def end_of_body(self) -> None:
        """Count the stream as finished if it gave a finish reason, as many have no last event."""
        if self.response.finish_reason is not None:
            self.finished = True


class ChainLink(NamedTuple):
    """Names what a request continues, in place of resending its history."""

    previous_response_id: str | None = None
    conversation: str | None = None


class Protocol(RequestFormat):
    """Reads the requests and the responses of one wire format.

    A subclass sets `name` and `response_builder`, and implements `read_request` and `read_message`.
    """

    response_builder: Callable[[], ResponseBuilder]
    # A request may continue an earlier response, in place of resending its history.
    chains: ClassVar[bool] = False
    # Such a request does not resend its system prompt and its tools either.
    keeps_instructions: ClassVar[bool] = False
    # Some fees show only in the output, and not in the usage.
    bills_output: ClassVar[bool] = False
    # How to cut a body into events if it starts like a JSON object. None reads it as one document.
    json_framing: ClassVar[type[Framing] | None] = None

    def framing_for(self, start: bytes) -> Framing | None:
        """Return the framing of a body that starts with these bytes, or None if it is no stream.

        Content types are often wrong or missing, so they are not asked.
        """
        if start.startswith(_SSE_FIRST_BYTES):
            return ServerSentEvents()
        if start.startswith(b"\0"):
            return AwsEventStream()
        if start.startswith(b"{") and self.json_framing:
            return self.json_framing()
        return None

    def add_request_charges(self, request: Request, response: Response) -> None:
        """Add to a successful response what only its request shows of the bill."""
        return

    def earlier(self, request: Object) -> ChainLink:
        """Return what a request with these top-level fields continues, if the protocol `chains`."""
        return ChainLink()

    def write_answer(self, response: Response) -> list[Object]:
        """Return the messages by which the next request would resend this reply."""
        return [{"role": "assistant", "content": response.text}]


def split_array(array: Raw) -> list[Raw]:
    """Return the items of a JSON array, as views of its bytes.

    Null has no items, and any other value counts as one item.
    """
    if not array:
        return []
    try:
        return _ARRAY_ITEMS.decode(array) or []
    except msgspec.DecodeError:
        return [array]
