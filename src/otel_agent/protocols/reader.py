"""Reading a response body as it arrives, in any protocol."""

import io
import re
from collections import deque

from otel_agent.base import json_text
from otel_agent.base.compression import decompressor, zstd
from otel_agent.protocols import excerpts, lenient_json
from otel_agent.protocols.framing import AwsEventStream, Framing, ServerSentEvents
from otel_agent.protocols.interface import Protocol
from otel_agent.protocols.types import Response

MAX_BODY_BYTES = 32 << 20
# Events are parsed in bulk, which costs less than one at a time between the program's own work.
_BULK_BYTES = 256 << 10
_MAX_READ_BYTES = 128 << 20  # of events, most of whose bytes are not text
_PIECE_BYTES = 1 << 20
_END_BYTES = 64 << 10
_LAST_EVENTS = 8
_MAX_FIELDS = 100
_NEXT_FIELD = re.compile(rb',\s*"')
_SSE_STARTS = dict.fromkeys(
    (b"d", b"e", b"i", b"r", b":"), ServerSentEvents
)  # data, event, id, retry, a comment

# For a metered reader
_MAX_VALUES = 2_000_000
_TEXT_FIELD = re.compile(
    rb'"(?:content|text|delta|thinking|reasoning|reasoning_content|refusal|transcript|arguments|partial_json)": ?(%s)'
    % json_text.STRING.pattern
)
_BYTES_A_CHARACTER = 4


class BodyReader:
    def __init__(
        self,
        protocol: Protocol,
        status: int = 200,
        content_encoding: str = "",
        *,
        eager: bool = True,
    ) -> None:
        """When `eager`, it reads each chunk at once until the first token."""
        self._eager, self._protocol = eager, protocol
        self._skipped = False  # an event that was too large to read
        self.fold = protocol.fold()
        self._status = status
        self._decompress = decompressor(content_encoding) if content_encoding else None
        self._broken: str | None = None
        self.size = self._taken = 0
        self._kept: list[bytes] = []
        self._max_kept_bytes = MAX_BODY_BYTES
        self._max_event_bytes = _MAX_READ_BYTES
        self._end = b""  # of a body that is cut
        self._last_events: deque[bytes] = deque(maxlen=_LAST_EVENTS)
        self._waiting: list[bytes] = []
        self._known_form = status >= 300  # errors are never streamed
        self._events: Framing | None = None
        self._framings = {b"\0": AwsEventStream, b"{": protocol.json_framing} | _SSE_STARTS

    @property
    def streamed(self) -> bool:
        return self._events is not None

    @property
    def cut(self) -> bool:
        """Whether the body is longer than what is kept of it."""
        return self._taken > self._max_kept_bytes

    @property
    def body(self) -> bytes:
        return b"".join(self._kept)

    def feed(self, chunk: bytes) -> None:
        if self._decompress is None:
            self._add(chunk)
            return
        pieces = self._decompress(chunk)
        while not self._broken:
            try:
                piece = next(pieces, None)
            except Exception as error:  # each library has an exception of its own
                self._broken = f"the body could not be decompressed: {error}"
                return
            if piece is None:
                return
            self._add(piece)

    def _add(self, chunk: bytes) -> None:
        self.size += len(chunk)
        self._waiting.append(chunk)
        if (self._eager and not self.fold.has_token) or self.size - self._taken > _BULK_BYTES:
            self._catch_up()

    def finish(self, *, at_end: bool = True) -> Response:
        """What was read. `at_end` says that the body ended, as opposed to our reading of it."""
        self._catch_up()
        understood = True
        if self._events:
            self._fold_events([*self._last_events, *self._events.finish()])
            if at_end:
                self.fold.end_of_body()
        else:
            understood = self.fold.whole(self._document())
        response = self.fold.result()
        if self.cut and not self._events and self._protocol.bills_output:
            response.charges = []
        if self._status >= 400 and not response.error:
            response.error = (
                self.body[:65536].decode(errors="replace").strip() or f"HTTP {self._status}"
            )
        elif (
            at_end
            and self._status < 300
            and not (response.error or self.fold.finished or self._skipped)
        ):
            reason = (
                "the stream ended before its last event" if understood else "the body is not JSON"
            )
            response.error = self._broken or reason
        return response

    def _catch_up(self) -> None:
        data = b"".join(self._waiting)
        self._waiting.clear()
        for start in range(0, len(data), _PIECE_BYTES):
            self._take(data[start : start + _PIECE_BYTES])

    def _take(self, data: bytes) -> None:
        if (room := self._max_kept_bytes - self._taken) > 0:
            self._keep(data[:room])
        self._taken += len(data)
        if self._taken > MAX_BODY_BYTES - _END_BYTES:
            self._end = (self._end + data)[-_END_BYTES:]
        # Content types are often wrong or missing; the first byte never is.
        if not self._known_form and (first := data.lstrip(b" \t\r\n\xef\xbb\xbf")[:1]):
            self._known_form = True
            if framing := self._framings.get(first):
                self._events, data = framing(), self.body
        if self._events:
            self._read_events(self._events.feed(data))
            if self._events.held > self._max_event_bytes:
                self._events, self._skipped = type(self._events)(), True

    def _keep(self, data: bytes) -> None:
        self._kept.append(data)

    def _document(self) -> bytes:
        """Return what to read of a body that is not a stream."""
        if self.cut:
            return _outer_fields(self.body[:_END_BYTES], self._end)
        return self.body

    def _read_events(self, payloads: list[bytes]) -> None:
        # Of an endless stream only the end matters, which has the usage.
        if self._taken > _MAX_READ_BYTES:
            self._last_events.extend(payloads)
        else:
            self._fold_events(payloads)

    def _fold_events(self, payloads: list[bytes]) -> None:
        self.fold.events(payloads)


class MeteredReader(BodyReader):
    """Reads a response in the proxy or the receiver, which serve many programs at once.

    It keeps a large body compressed, decodes only excerpts of very long texts, and reports the memory that it holds.
    """

    def __init__(
        self,
        meter: excerpts.Meter,
        protocol: Protocol,
        status: int,
        content_encoding: str,
        *,
        eager: bool,
    ) -> None:
        super().__init__(protocol, status, content_encoding, eager=eager)
        self._meter = meter
        self._max_event_bytes = MAX_BODY_BYTES
        self._compressed: list[bytes] = []  # what follows `_kept`
        self._kept_bytes = 0
        self._text_bytes = 0
        self._read_bytes = 0  # of the stream, up to the end of the last event that was read whole
        self._has_too_many_values = False

    @property
    def cut(self) -> bool:
        return super().cut or self._has_too_many_values

    @property
    def body(self) -> bytes:
        if self._compressed:
            whole = io.BytesIO()
            whole.writelines(self._kept)
            whole.writelines(map(zstd.decompress, self._compressed))
            self._kept = [whole.getvalue()[: self._max_kept_bytes]]
            self._compressed = []
        return super().body[: self._max_kept_bytes]

    def finish(self, *, at_end: bool = True) -> Response:
        self._catch_up()
        self._meter.before_recording(self._meter.body_bytes)
        return super().finish(at_end=at_end)

    def _take(self, data: bytes) -> None:
        super()._take(data)
        framing_bytes = self._events.held if self._events else 0
        self._meter.held_bytes = (
            self._kept_bytes + framing_bytes + _BYTES_A_CHARACTER * self._text_bytes
        )
        self._meter.body_bytes = min(self._taken, self._max_kept_bytes)

    def _keep(self, data: bytes) -> None:
        if self._taken < _BULK_BYTES:
            self._kept.append(data)
        else:
            data = zstd.compress(data, level=1)
            self._compressed.append(data)
        self._kept_bytes += len(data)

    def _document(self) -> bytes:
        if self.cut or self._protocol.operation == "embeddings":  # whose vectors are never decoded
            return super()._document()
        return self._excerpt(self.body, excerpts.MAX_TEXT_BYTES)

    def _read_events(self, payloads: list[bytes]) -> None:
        if self._text_bytes > excerpts.MAX_TEXT_BYTES or self._taken > _MAX_READ_BYTES:
            self._last_events.extend(
                self._excerpt(payload, _BULK_BYTES) for payload in payloads[-_LAST_EVENTS:]
            )
            return
        if self._taken > _BULK_BYTES:  # which spares most streams the counting
            self._count_text(payloads)
        if self._events and self._text_bytes <= excerpts.MAX_TEXT_BYTES:
            self._read_bytes = self._taken - self._events.held
        self._fold_events(payloads)

    def _count_text(self, payloads: list[bytes]) -> None:
        fields = _TEXT_FIELD.finditer(b"".join(payloads))
        text_bytes = self._text_bytes + sum(field.end(1) - field.start(1) for field in fields)
        self._text_bytes = min(text_bytes, excerpts.MAX_TEXT_BYTES + 1)
        if text_bytes > excerpts.MAX_TEXT_BYTES:
            # A secret that is spread over events is found only in text that was read, so the rest cannot be stored.
            self._max_kept_bytes = min(self._max_kept_bytes, self._read_bytes)

    def _fold_events(self, payloads: list[bytes]) -> None:
        if self._taken > excerpts.MAX_TEXT_BYTES:
            payloads = [self._excerpt(payload, excerpts.MAX_TEXT_BYTES) for payload in payloads]
        self.fold.events(payloads)

    def _excerpt(self, document: bytes, max_bytes: int) -> bytes:
        if len(document) <= max_bytes:
            return document
        if json_text.count_values_up_to(document, _MAX_VALUES) > _MAX_VALUES:
            self._has_too_many_values = True
            return _outer_fields(document[:_END_BYTES], document[-_END_BYTES:])
        return bytes(excerpts.shortened(document, max_bytes))


def reader_for(
    protocol: Protocol, status: int, content_encoding: str, *, eager: bool
) -> BodyReader:
    """Return a reader for a response. It is metered if this context reads excerpts."""
    meter = excerpts.meter.get()
    if meter is None:
        return BodyReader(protocol, status, content_encoding, eager=eager)
    return MeteredReader(meter, protocol, status, content_encoding, eager=eager)


def _outer_fields(head: bytes, end: bytes) -> bytes:
    """The fields of a huge JSON object that stand whole at its start or its end, as the model and the usage do."""
    firsts = (
        head[: comma.start()] + b"}"
        for comma in reversed(list(_NEXT_FIELD.finditer(head))[:_MAX_FIELDS])
    )
    lasts = (
        b"{" + end[comma.start() + 1 :] for comma in list(_NEXT_FIELD.finditer(end))[-_MAX_FIELDS:]
    )
    first, last = (
        next(filter(None, map(lenient_json.decode, parts)), None) for parts in (firsts, lasts)
    )
    return lenient_json.encode(lenient_json.obj(first) | lenient_json.obj(last)).encode()


def read_response(protocol: Protocol, body: bytes, status: int = 200) -> Response:
    reader = reader_for(protocol, status, "", eager=True)
    reader.feed(body)
    return reader.finish()
