"""All that crosses from recording to storing: one type of span, the content beside it, and the fields of a chat."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from otel_agent.base import attributes as attr
from otel_agent.protocols.types import Request, Response

MAX_INHERITED_CHARACTERS = 1000  # a longer attribute stays on its own chat

_PLAIN_NAME = re.compile(r"[A-Za-z][\w.:-]{0,63}", re.ASCII)


class ChatField(NamedTuple):
    """A value that travels as an attribute of a chat's span, and has a column in `llm_chats`."""

    column: str
    attribute: str
    keyword: str | None = None  # by which a program gives it to `annotate`; None if we measure it
    kind: type[str | int] = str


# A line here, with a migration for its column, is all that a new field needs.
CHAT_FIELDS = [
    ChatField("helper_name", attr.AGENT_NAME, "helper"),
    ChatField("user_id", attr.USER, "user"),
    ChatField("prompt_version", "otel_agent.prompt_version", "prompt_version"),
    ChatField("mode", "otel_agent.mode", "mode"),
    ChatField("workflow_key", attr.WORKFLOW_KEY, "workflow_key"),
    ChatField("workflow_node_id", "otel_agent.workflow_node_id", "workflow_node_id", int),
    ChatField("dataset_id", attr.DATASET_ID, "dataset_id"),
    ChatField("scenario_id", attr.SCENARIO_ID, "scenario_id"),
    ChatField("parent_chat_span_id", attr.PARENT_CHAT),
    ChatField("first_chunk_latency_ms", attr.CHAT_FIRST_CHUNK_MS, kind=int),
    ChatField("first_token_latency_ms", attr.CHAT_FIRST_TOKEN_MS, kind=int),
    *(ChatField(f"{phase}_ms", attribute, kind=int) for phase, attribute in attr.PHASE_MS.items()),
]


class Json(str):
    """A list or a mapping of the user's. To exporters it is text, as an attribute must be; the store keeps its form."""


class Invocation(Struct, omit_defaults=True):
    """How a decorated function was called, so that a scenario can call it again."""

    target: str | None = None  # module:function
    message: str | None = (
        None  # the parameter that took the user's message; "" if that was all it got
    )
    arguments: dict[str, Any] = {}  # the others
    left_out: list[str] = []
    size: int = 0


class ChatContent(Struct):
    system: str | None = None
    user: str | None = None
    answer: str | None = None
    invocation: Invocation | None = None

    @property
    def size(self) -> int:
        texts = len(self.system or "") + len(self.user or "") + len(self.answer or "")
        return texts + (self.invocation.size if self.invocation else 0)


class BodyChange(Struct):
    """A request's body, as the first `shared` bytes of an earlier one and then the `rest`."""

    earlier: "BodyChange | None"
    shared: int
    rest: bytes

    def applied(self) -> bytes:
        pieces: list[bytes] = [self.rest]
        change, needed = self.earlier, self.shared
        while change and needed:
            if needed > change.shared:
                pieces.append(change.rest[: needed - change.shared])
                needed = change.shared
            change = change.earlier
        return b"".join(reversed(pieces))


class CallContent(Struct):
    request: Request
    response: Response
    body: bytes  # the response's, decompressed
    streamed: bool = False
    cut: bool = False
    change: BodyChange | None = (
        None  # in place of the request's body, while it waits in a long queue
    )

    @property
    def size(self) -> int:
        return len(self.change.rest if self.change else self.request.body) + 2 * len(self.body)

    def whole_request(self) -> Request:
        if self.change is None:
            return self.request
        protocol, body = self.request.protocol, self.change.applied()
        return protocol.read_request("", body) or Request(protocol, body)


class ToolContent(Struct):
    arguments: Any = None  # plain data
    result: Any = None
    has_result: bool = False
    error: str | None = None  # taken from the result, so it is content too
    size: int = 0


# Content is no attribute, so that other people's exporters never see it by surprise.
Content = ChatContent | CallContent | ToolContent


class SpanEvent(NamedTuple):
    name: str
    attributes: Mapping[str, Any]
    time: int


class SpanData(Struct):
    """A span as the store takes it, whether we recorded it, an exporter was given it, or it came over OTLP."""

    name: str
    trace_id: int
    span_id: int
    parent_id: int | None
    attributes: Mapping[str, Any]
    start_time: int
    end_time: int | None  # None while it runs
    error: str | None = (
        None  # None unless it failed; then the status's description, which may be empty
    )
    content: Content | None = None
    revision: int = (
        0  # a chat is published again as more becomes known, and the highest revision wins
    )
    given: Mapping[str, Any] | None = (
        None  # attributes that the program set, which never fill a column
    )
    lost_content: bool = False
    calls_made: int | None = None  # by a chat, so that the store can tell if the row of one is lost
    # The rest is only for spans that were received, and not recorded in this process.
    resource: Mapping[str, Any] | None = None
    library: str = ""  # the instrumentation that made it; empty for otel-agent
    events: Sequence[SpanEvent] = ()
    dropped: int = 0  # attributes and events, because of the sender's limits

    @property
    def is_received(self) -> bool:
        return self.resource is not None

    @property
    def operation(self) -> object:
        """None for a span that only repeats a call of ours."""
        return None if attr.REPEATS_CALL in self.attributes else self.attributes.get(attr.OPERATION)

    def without_content(self) -> "SpanData":
        return replace(self, content=None, lost_content=True)

    def event_as_span(self, number: int, event: SpanEvent) -> "SpanData":
        """Its id follows from its number, so that it is stored once however often this span arrives."""
        chat = (
            f"{self.span_id:016x}"
            if self.operation == attr.INVOKE_AGENT
            else self.attributes.get(attr.CHAT)
        )
        attributes = {
            attr.SESSION: self.attributes.get(attr.SESSION),
            attr.CHAT: chat,
            attr.EVENT: event.name,
        }
        attributes |= (
            {attr.USER: self.attributes[attr.USER]} if attr.USER in self.attributes else {}
        )
        ids = (
            self.trace_id,
            (self.span_id + (number + 1) * 0x9E3779B97F4A7C15) % (1 << 64),
            self.span_id,
        )
        times = (event.time or self.start_time,) * 2
        span = SpanData(event.name, *ids, attributes, *times, given=event.attributes)
        return replace(span, resource=self.resource, library=self.library)


class LogRecord(Struct):
    """One that came over OTLP. The ids are those of the span in which it was made, or 0."""

    name: str
    trace_id: int
    span_id: int
    time: int
    attributes: Mapping[str, Any]
    body: Any
    resource: Mapping[str, Any]
    library: str

    def as_span(
        self,
        name: str,
        ids: tuple[int, int, int | None],
        attributes: Mapping[str, Any],
        took_ms: float | None,
    ) -> SpanData:
        """A record is made when the work ends."""
        start, end = (
            max(0, self.time - int((took_ms or 0) * 1e6)),
            None if took_ms is None else self.time,
        )
        return SpanData(
            name,
            *ids,
            attributes,
            start,
            end,
            resource=self.resource,
            library=attr.LOG_SCOPE + self.library,
        )


def derived_id(*parts: object, size: int = 8) -> int:
    """For a span that we make up. It is the same however often its source arrives."""
    return int.from_bytes(hashlib.blake2b(ascii(parts).encode(), digest_size=size).digest()) or 1


def plain_name(event: str) -> str:
    """For an event while content is off. Logging handlers put a whole message in the name."""
    return event if _PLAIN_NAME.fullmatch(event) else "event"


def library_name(instrumentation_scope: str | None) -> str:
    return "" if instrumentation_scope == attr.SCOPE else instrumentation_scope or "unnamed"
