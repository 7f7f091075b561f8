"""Reads a response body as it arrives, in any protocol."""

import codecs
import io
import re
from collections import deque

from otel_agent.base import attributes as attr
from otel_agent.base import json_text
from otel_agent.base.compression import decompressor, zstd
from otel_agent.protocols import BY_NAME, excerpts, lenient_json
from otel_agent.protocols.framing import Framing
from otel_agent.protocols.interface import Protocol
from otel_agent.protocols.types import RequestFormat, Response

MAX_BODY_BYTES = 32 << 20  # the most that is kept of a body

# Events are parsed in batches, which costs less than one at a time between the program's own work.
_BATCH_BYTES = 256 << 10
_MAX_STREAM_BYTES = 128 << 20  # the most that is parsed; most bytes of an event are not its text
_PIECE_BYTES = 1 << 20
_MAX_ERROR_BYTES = 64 << 10

# What is still read of a body that is too long
_EDGE_BYTES = 64 << 10  # at each end of a document
_MAX_EDGE_FIELDS = 100
_LAST_EVENTS = 8  # of a stream
_COMMA_BEFORE_A_KEY = re.compile(rb',\s*"')

_LEADING_BLANKS = b" \t\r\n" + codecs.BOM_UTF8

# For a metered reader
_MAX_JSON_VALUES = 2_000_000
_MAX_BYTES_PER_CHARACTER = 4  # in a Python string
# A field that holds the model's output in any protocol, such as "content": "Hello"
_TEXT_FIELD = re.compile(
    rb'"(?:content|text|delta|thinking|reasoning|reasoning_content|refusal|transcript|arguments'
    rb'|partial_json)": ?(%s)' % json_text.STRING.pattern
)


class BodyReader:
    """Keeps a copy of one response body, and reads it into a `Response`.

    Pass each chunk to `feed`, and then call `finish`.
    """

    def __init__(
        self,
        protocol: Protocol,
        status: int = 200,
        content_encoding: str = "",
        *,
        eager: bool = True,
    ) -> None:
        """Start reading. An `eager` reader parses each chunk at once, until the first token."""
        self.builder = protocol.response_builder()
        self.size = 0  # of all that was fed, after decompression
        self.protocol = protocol
        self._status = status
        self._eager = eager

        self._decompress = None
        if content_encoding:
            self._decompress = decompressor(content_encoding)
        self._decompression_error: str | None = None

        self._pending_chunks: list[bytes] = []
        self._processed_bytes = 0
        self._kept: list[bytes] = []
        self._max_kept_bytes = MAX_BODY_BYTES
        self._last_bytes = b""  # of a body that is too long to keep

        self._framing: Framing | None = None  # None unless the body is a stream
        self._has_chosen_framing = status >= 300  # errors are never streamed
        self._max_event_bytes = _MAX_STREAM_BYTES
        self._has_skipped_an_event = False  # because it was too large
        self._last_events: deque[bytes] = deque(maxlen=_LAST_EVENTS)

    @property
    def streamed(self) -> bool:
        """Return whether the body is a stream of events."""
        return self._framing is not None

    @property
    def cut(self) -> bool:
        """Return whether the body is longer than what is kept of it."""
        return self._processed_bytes > self._max_kept_bytes

    @property
    def body(self) -> bytes:
        """Return what is kept of the body, decompressed."""
        return b"".join(self._kept)

    def feed(self, chunk: bytes) -> None:
        """Take the next chunk of the body, as it came over the wire."""
        if self._decompress is None:
            self._add(chunk)
            return
        pieces = self._decompress(chunk)
        while not self._decompression_error:
            try:
                piece = next(pieces, None)
            except Exception as error:  # each library has an exception of its own
                self._decompression_error = f"the body could not be decompressed: {error}"
                return
            if piece is None:
                return
            self._add(piece)

    def finish(self, *, at_end: bool = True) -> Response:
        """Return the response, as far as it was read.

        `at_end` is true if the body ended, and false if only the reading of it stopped.
        """
        self._process_pending()
        is_json = True
        if self._framing:
            self._fold_events([*self._last_events, *self._framing.finish()])
            if at_end:
                self.builder.end_of_body()
        else:
            is_json = self.builder.read_body(self._document())
        response = self.builder.result()
        if self._status >= 300 and response.usage is None:
            response.charges = []
        if self.cut and not self._framing and self.protocol.bills_output:
            response.charges = []  # the output that was not read may have had fees
        if not response.error:
            response.error = self._find_error(at_end=at_end, is_json=is_json)
        return response

    def _find_error(self, *, at_end: bool, is_json: bool) -> str | None:
        """Return what went wrong with a response that states no error in its protocol's way."""
        if self._status >= 400:
            page = self.body[:_MAX_ERROR_BYTES].decode(errors="replace").strip()
            return page or f"HTTP {self._status}"
        if not at_end or self._status >= 300:
            return None
        if self.builder.finished or self._has_skipped_an_event:
            return None
        if self._decompression_error:
            return self._decompression_error
        if is_json:
            return "the stream ended before its last event"
        return "the body is not JSON"

    def _add(self, chunk: bytes) -> None:
        """Queue decompressed bytes, and process the queue if that is due."""
        self.size += len(chunk)
        self._pending_chunks.append(chunk)
        awaits_first_token = self._eager and not self.builder.has_token
        if awaits_first_token or self.size - self._processed_bytes > _BATCH_BYTES:
            self._process_pending()

    def _process_pending(self) -> None:
        data = b"".join(self._pending_chunks)
        self._pending_chunks.clear()
        for start in range(0, len(data), _PIECE_BYTES):
            self._process(data[start : start + _PIECE_BYTES])

    def _process(self, data: bytes) -> None:
        """Keep the next bytes of the body, and read the events that they complete."""
        room = self._max_kept_bytes - self._processed_bytes
        if room > 0:
            self._keep(data[:room])
        self._processed_bytes += len(data)
        if self._processed_bytes > MAX_BODY_BYTES - _EDGE_BYTES:
            self._last_bytes = (self._last_bytes + data)[-_EDGE_BYTES:]
        if not self._has_chosen_framing:
            self._choose_framing(data)
            if self._framing:
                data = self.body  # the framing gets the body from its start
        if self._framing:
            self._read_events(self._framing.feed(data))
            if self._framing.buffered_bytes > self._max_event_bytes:
                self._framing = type(self._framing)()  # a new one, to drop the buffer
                self._has_skipped_an_event = True

    def _choose_framing(self, data: bytes) -> None:
        """Choose the framing, once the body has more than blanks."""
        start = data.lstrip(_LEADING_BLANKS)
        if start:
            self._has_chosen_framing = True
            self._framing = self.protocol.framing_for(start)

    def _keep(self, data: bytes) -> None:
        self._kept.append(data)

    def _document(self) -> bytes:
        """Return what to read of a body that is not a stream."""
        if self.cut:
            return _outer_fields(self.body[:_EDGE_BYTES], self._last_bytes)
        return self.body

    def _read_events(self, payloads: list[bytes]) -> None:
        # Of an endless stream only the end matters, which has the usage.
        if self._processed_bytes > _MAX_STREAM_BYTES:
            self._last_events.extend(payloads)
        else:
            self._fold_events(payloads)

    def _fold_events(self, payloads: list[bytes]) -> None:
        self.builder.read_events(payloads)


class MeteredReader(BodyReader):
    """Reads a response in the proxy or the receiver, which serve many programs at once.

    It keeps a large body compressed, decodes only excerpts of very long texts, and reports the
    memory that it holds.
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
        self._compressed: list[bytes] = []  # the part of the body that follows `_kept`
        self._kept_bytes = 0
        self._text_bytes = 0
        self._end_of_last_whole_event = 0  # the last that was read without a cut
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
        self._process_pending()
        self._meter.before_recording(self._meter.body_bytes)
        return super().finish(at_end=at_end)

    def _process(self, data: bytes) -> None:
        super()._process(data)
        held_bytes = self._kept_bytes + _MAX_BYTES_PER_CHARACTER * self._text_bytes
        if self._framing:
            held_bytes += self._framing.buffered_bytes
        self._meter.held_bytes = held_bytes
        self._meter.body_bytes = min(self._processed_bytes, self._max_kept_bytes)

    def _keep(self, data: bytes) -> None:
        if self._processed_bytes < _BATCH_BYTES:
            self._kept.append(data)
        else:
            data = zstd.compress(data, level=1)
            self._compressed.append(data)
        self._kept_bytes += len(data)

    def _document(self) -> bytes:
        # Vectors, images and audio need no excerpt, because they are never decoded.
        if self.cut or self.protocol.operation in attr.NON_CHAT_OPERATIONS:
            return super()._document()
        return self._excerpt(self.body, excerpts.MAX_TEXT_BYTES)

    def _read_events(self, payloads: list[bytes]) -> None:
        if self._has_too_much_text or self._processed_bytes > _MAX_STREAM_BYTES:
            for payload in payloads[-_LAST_EVENTS:]:
                self._last_events.append(self._excerpt(payload, _BATCH_BYTES))
            return
        if self._processed_bytes > _BATCH_BYTES:  # most streams are too short to need counting
            self._count_text(payloads)
        if self._framing and not self._has_too_much_text:
            self._end_of_last_whole_event = self._processed_bytes - self._framing.buffered_bytes
        self._fold_events(payloads)

    @property
    def _has_too_much_text(self) -> bool:
        return self._text_bytes > excerpts.MAX_TEXT_BYTES

    def _count_text(self, payloads: list[bytes]) -> None:
        """Add up the text in these events, and stop keeping the body once there is too much."""
        fields = _TEXT_FIELD.finditer(b"".join(payloads))
        new_bytes = sum(field.end(1) - field.start(1) for field in fields)
        self._text_bytes = min(self._text_bytes + new_bytes, excerpts.MAX_TEXT_BYTES + 1)
        if self._has_too_much_text:
            # A secret that is spread over events is found only in text that was read. So the rest
            # of the body cannot be stored.
            self._max_kept_bytes = min(self._max_kept_bytes, self._end_of_last_whole_event)

    def _fold_events(self, payloads: list[bytes]) -> None:
        if self._processed_bytes > excerpts.MAX_TEXT_BYTES:
            payloads = [self._excerpt(payload, excerpts.MAX_TEXT_BYTES) for payload in payloads]
        self.builder.read_events(payloads)

    def _excerpt(self, document: bytes, max_bytes: int) -> bytes:
        """Return a version of a JSON document that is small enough to decode."""
        if len(document) <= max_bytes:
            return document
        if json_text.count_values_up_to(document, _MAX_JSON_VALUES) > _MAX_JSON_VALUES:
            self._has_too_many_values = True
            return _outer_fields(document[:_EDGE_BYTES], document[-_EDGE_BYTES:])
        return bytes(excerpts.shortened(document, max_bytes))


def reader_for(
    protocol: RequestFormat, status: int, content_encoding: str, *, eager: bool
) -> BodyReader:
    """Return a reader for the response to a request. It is metered if excerpts are enabled."""
    whole_protocol = BY_NAME[protocol.name]  # a request knows only the half that reads requests
    meter = excerpts.meter.get()
    if meter is None:
        return BodyReader(whole_protocol, status, content_encoding, eager=eager)
    return MeteredReader(meter, whole_protocol, status, content_encoding, eager=eager)


def read_response(protocol: Protocol, body: bytes, status: int = 200) -> Response:
    """Read a body that is already whole, such as a stored one."""
    reader = reader_for(protocol, status, content_encoding="", eager=True)
    reader.feed(body)
    return reader.finish()


def _outer_fields(first_bytes: bytes, last_bytes: bytes) -> bytes:
    """Return a JSON object of the fields that stand whole at either end of a huge one.

    The model and the usage are among them.
    """
    fields = _leading_fields(first_bytes) | _trailing_fields(last_bytes)
    return lenient_json.encode(fields).encode()


def _leading_fields(first_bytes: bytes) -> lenient_json.Object:
    """Close the start of an object at the last comma that makes it valid JSON, and decode it."""
    commas = list(_COMMA_BEFORE_A_KEY.finditer(first_bytes))[:_MAX_EDGE_FIELDS]
    for comma in reversed(commas):
        fields = lenient_json.decode(first_bytes[: comma.start()] + b"}")
        if fields:
            return lenient_json.obj(fields)
    return {}


def _trailing_fields(last_bytes: bytes) -> lenient_json.Object:
    """Open the end of an object at the first comma that makes it valid JSON, and decode it."""
    commas = list(_COMMA_BEFORE_A_KEY.finditer(last_bytes))[-_MAX_EDGE_FIELDS:]
    for comma in commas:
        fields = lenient_json.decode(b"{" + last_bytes[comma.start() + 1 :])
        if fields:
            return lenient_json.obj(fields)
    return {}
