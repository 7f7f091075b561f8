"""The data that passes from recording to storing: spans, their content and a chat's fields."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from otel_agent.base import attributes as attr
from otel_agent.protocols.types import Request, Response

MAX_INHERITED_CHARACTERS = 1000  # a longer attribute stays on its own chat

# A name such as "cache.miss", as opposed to a sentence
_PLAIN_NAME = re.compile(r"[A-Za-z][\w.:-]{0,63}", re.ASCII)
# 2**64 divided by the golden ratio. Its multiples spread evenly over the 64-bit ids.
_EVENT_ID_STEP = 0x9E3779B97F4A7C15
_NANOSECONDS_PER_MS = 1e6


class ChatField(NamedTuple):
    """A value that travels as an attribute of a chat's span, and has a column in `llm_chats`."""

    column: str
    attribute: str
    keyword: str | None = None  # the argument of `annotate` that sets it; None if we measure it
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
    ChatField("called_by", attr.CALLED_BY),
    ChatField("trial", attr.TRIAL),
    ChatField("waited_ms", attr.WAITED_MS, kind=int),
    ChatField("first_chunk_latency_ms", attr.CHAT_FIRST_CHUNK_MS, kind=int),
    ChatField("first_token_latency_ms", attr.CHAT_FIRST_TOKEN_MS, kind=int),
    *(ChatField(f"{phase}_ms", attribute, kind=int) for phase, attribute in attr.PHASE_MS.items()),
]


class Json(str):
    """A list or a mapping of the user's, written as JSON.

    Exporters see text, as an attribute requires. The store keeps the list or the mapping.
    """


class Invocation(Struct, omit_defaults=True):
    """How a decorated function was called, so that a scenario can call it again."""

    target: str | None = None  # module:function
    # The parameter that took the user's message. It is "" if the message was the only argument.
    message: str | None = None
    arguments: dict[str, Any] = {}  # the other arguments
    left_out: list[str] = []  # the names of the arguments that were not recorded
    size: int = 0
    # Whether it returned something, such as a number, that is not recorded as its answer
    returned_another_value: bool = False


class ChatContent(Struct):
    """The texts of a chat: its system prompt, the user's message and the answer."""

    system: str | None = None
    user: str | None = None
    answer: str | None = None
    invocation: Invocation | None = None

    @property
    def size(self) -> int:
        """Roughly how much memory the content takes."""
        size = len(self.system or "") + len(self.user or "") + len(self.answer or "")
        if self.invocation:
            size += self.invocation.size
        return size


class BodyChange(Struct):
    """A request body, kept as the first `shared` bytes of an earlier body and then the `rest`."""

    earlier: "BodyChange | None"
    shared: int
    rest: bytes

    def whole_body(self) -> bytes:
        """Rebuild the whole body, from its end back to its start."""
        pieces: list[bytes] = [self.rest]
        change = self.earlier
        needed = self.shared  # how many bytes at the start of the body are still missing
        while change and needed:
            if needed > change.shared:
                pieces.append(change.rest[: needed - change.shared])
                needed = change.shared
            change = change.earlier
        return b"".join(reversed(pieces))


class CallContent(Struct):
    """What a call sent to the model, and what came back."""

    request: Request
    response: Response
    body: bytes  # the response body, decompressed
    streamed: bool = False
    cut: bool = False  # whether the response body was longer than what is kept of it
    change: BodyChange | None = None  # replaces the request body while it waits in a long queue

    @property
    def size(self) -> int:
        """Roughly how much memory the content takes."""
        response_size = 2 * len(self.body)  # it is held both as bytes and parsed
        if self.change:
            return len(self.change.rest) + response_size
        return len(self.request.body) + response_size

    def whole_request(self) -> Request:
        """Return `request`, with its body rebuilt if the queue kept only a change."""
        if self.change is None:
            return self.request
        protocol = self.request.protocol
        body = self.change.whole_body()
        return protocol.read_request("", body) or Request(protocol, body)


class ToolContent(Struct):
    """The arguments and the result of a tool call."""

    arguments: Any = None  # plain data
    result: Any = None
    has_result: bool = False
    error: str | None = None  # taken from the result, so it is content too
    size: int = 0


class RetrievalContent(Struct):
    """What a retriever or a reranker was asked, and the documents that it returned or dropped."""

    query: str | None = None
    documents: list[dict[str, Any]] | None = None
    dropped: list[dict[str, Any]] | None = None
    size: int = 0

    @property
    def attributes(self) -> dict[str, Any]:
        """The parts that are known, by the names of their attributes."""
        parts = {
            attr.RETRIEVAL_QUERY: self.query,
            attr.RETRIEVAL_DOCUMENTS: self.documents,
            attr.DROPPED_DOCUMENTS: self.dropped,
        }
        return {name: part for name, part in parts.items() if part is not None}


# Content is kept out of the attributes, so that other exporters never see it by surprise.
Content = ChatContent | CallContent | ToolContent | RetrievalContent


class SpanEvent(NamedTuple):
    """Something that happened at one moment of a span."""

    name: str
    attributes: Mapping[str, Any]
    time: int


class SpanData(Struct):
    """A span in the form that the store takes.

    We may have recorded it, an exporter may have been given it, or it may have come over OTLP.
    """

    name: str
    trace_id: int
    span_id: int
    parent_id: int | None
    attributes: Mapping[str, Any]
    start_time: int
    end_time: int | None  # None while it runs
    # None unless the span failed. Then it is the status's description, which may be empty.
    error: str | None = None
    content: Content | None = None
    # A chat is published again as more becomes known, and the highest revision wins.
    revision: int = 0
    # The attributes that the program set. They never fill a column.
    given: Mapping[str, Any] | None = None
    lost_content: bool = False
    # How many calls a chat made, so that the store can tell if the row of one is lost.
    calls_made: int | None = None

    # The rest is only for spans that were received, and not recorded in this process.
    resource: Mapping[str, Any] | None = None
    library: str = ""  # the instrumentation that made it; empty for otel-agent
    events: Sequence[SpanEvent] = ()
    dropped: int = 0  # how many attributes and events the sender's limits dropped

    @property
    def is_received(self) -> bool:
        return self.resource is not None

    @property
    def operation(self) -> object:
        """The span's GenAI operation, or None if the span only repeats a call that we record."""
        if attr.REPEATS_CALL in self.attributes:
            return None
        return self.attributes.get(attr.OPERATION)

    def without_content(self) -> "SpanData":
        """Return a copy that has no content, and is marked as having lost it."""
        return replace(self, content=None, lost_content=True)

    def event_as_span(self, number: int, event: SpanEvent) -> "SpanData":
        """Return one of this span's events as a child span with no duration.

        The child's id follows from the event's number, so the event is stored once however often
        this span arrives.
        """
        attributes = {
            attr.SESSION: self.attributes.get(attr.SESSION),
            attr.CHAT: self._chat_span_id(),
            attr.EVENT: event.name,
        }
        if attr.USER in self.attributes:
            attributes[attr.USER] = self.attributes[attr.USER]
        time = event.time or self.start_time
        return SpanData(
            name=event.name,
            trace_id=self.trace_id,
            span_id=(self.span_id + (number + 1) * _EVENT_ID_STEP) % (1 << 64),
            parent_id=self.span_id,
            attributes=attributes,
            start_time=time,
            end_time=time,
            given=event.attributes,
            resource=self.resource,
            library=self.library,
        )

    def _chat_span_id(self) -> Any:
        """Return the span id, in hex, of the chat that this span is or belongs to."""
        if self.operation == attr.INVOKE_AGENT:
            return f"{self.span_id:016x}"
        return self.attributes.get(attr.CHAT)


class LogRecord(Struct):
    """A log record that came over OTLP. Its ids are those of the span it was made in, or 0."""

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
        """Return a span for the work that this record reports.

        `ids` are those of the trace, the span and its parent. A record is made when the work ends,
        so the span starts `took_ms` earlier. Without `took_ms`, the span has no end.
        """
        trace_id, span_id, parent_id = ids
        start_time = self.time
        end_time = None
        if took_ms is not None:
            start_time -= int(took_ms * _NANOSECONDS_PER_MS)
            end_time = self.time
        return SpanData(
            name=name,
            trace_id=trace_id,
            span_id=span_id,
            parent_id=parent_id,
            attributes=attributes,
            start_time=max(0, start_time),
            end_time=end_time,
            resource=self.resource,
            library=attr.LOG_SCOPE + self.library,
        )


def derived_id(*parts: object, size: int = 8) -> int:
    """Return an id of `size` bytes for a span that we make up.

    The id depends only on `parts`, so it is the same however often the span's source arrives.
    """
    digest = hashlib.blake2b(ascii(parts).encode(), digest_size=size).digest()
    return int.from_bytes(digest) or 1  # 0 is not a valid id


def plain_name(event: str) -> str:
    """Return the name to store for an event while content is off.

    Logging handlers put a whole message in the name, so such a name becomes "event".
    """
    if _PLAIN_NAME.fullmatch(event):
        return event
    return "event"


def library_name(instrumentation_scope: str | None) -> str:
    """Return the `library` of a span that has this scope. It is empty for our own spans."""
    if instrumentation_scope == attr.SCOPE:
        return ""
    return instrumentation_scope or "unnamed"
