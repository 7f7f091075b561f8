"""Reading a response body as it arrives, in any protocol."""

import re
from collections import deque

from otel_agent.base.compression import decompressor
from otel_agent.protocols import lenient_json
from otel_agent.protocols.framing import AwsEventStream, Framing, ServerSentEvents
from otel_agent.protocols.interface import Protocol
from otel_agent.protocols.types import Response

MOST_BODY_BYTES = 32 << 20
# Events are parsed in bulk, which costs less than one at a time between the program's own work.
_BULK_BYTES = 256 << 10
_MOST_READ_BYTES = 128 << 20  # of events, most of whose bytes are not text
_PIECE_BYTES = 1 << 20
_END_BYTES = 64 << 10
_LAST_EVENTS = 8
_MOST_FIELDS = 100
_NEXT_FIELD = re.compile(rb',\s*"')
_SSE_STARTS = dict.fromkeys((b"d", b"e", b"i", b"r", b":"), ServerSentEvents)  # data, event, id, retry, a comment


class BodyReader:
    def __init__(
        self, protocol: Protocol, status: int = 200, content_encoding: str = "", *, eager: bool = True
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
        return self._taken > MOST_BODY_BYTES

    @property
    def body(self) -> bytes:
        return b"".join(self._kept)

    def feed(self, chunk: bytes) -> None:
        if self._decompress:
            if self._broken:
                return
            try:
                chunk = self._decompress(chunk)
            except Exception as error:  # each library has an exception of its own
                self._broken = f"the body could not be decompressed: {error}"
                return
        self.size += len(chunk)
        self._waiting.append(chunk)
        if (self._eager and not self.fold.has_token) or self.size - self._taken > _BULK_BYTES:
            self._catch_up()

    def finish(self, *, at_end: bool = True) -> Response:
        """What was read. `at_end` says that the body ended, as opposed to our reading of it."""
        self._catch_up()
        understood = True
        if self._events:
            self.fold.events([*self._last_events, *self._events.finish()])
            if at_end:
                self.fold.end_of_body()
        else:
            understood = self.fold.whole(_outer_fields(self.body[:_END_BYTES], self._end) if self.cut else self.body)
        response = self.fold.result()
        if self.cut and not self._events and self._protocol.bills_output:
            response.charges = []
        if self._status >= 400 and not response.error:
            response.error = self.body[:65536].decode(errors="replace").strip() or f"HTTP {self._status}"
        elif at_end and self._status < 300 and not (response.error or self.fold.finished or self._skipped):
            reason = "the stream ended before its last event" if understood else "the body is not JSON"
            response.error = self._broken or reason
        return response

    def _catch_up(self) -> None:
        data = b"".join(self._waiting)
        self._waiting.clear()
        for start in range(0, len(data), _PIECE_BYTES):
            self._take(data[start : start + _PIECE_BYTES])

    def _take(self, data: bytes) -> None:
        if (room := MOST_BODY_BYTES - self._taken) > 0:
            self._kept.append(data[:room])
        self._taken += len(data)
        if self._taken > MOST_BODY_BYTES - _END_BYTES:
            self._end = (self._end + data)[-_END_BYTES:]
        # Content types are often wrong or missing; the first byte never is.
        if not self._known_form and (first := data.lstrip(b" \t\r\n\xef\xbb\xbf")[:1]):
            self._known_form = True
            if framing := self._framings.get(first):
                self._events, data = framing(), self.body
        if self._events:
            # Of an endless stream only the end matters, which has the usage.
            (self._last_events.extend if self._taken > _MOST_READ_BYTES else self.fold.events)(self._events.feed(data))
            if self._events.held > _MOST_READ_BYTES:
                self._events, self._skipped = type(self._events)(), True


def _outer_fields(head: bytes, end: bytes) -> bytes:
    """The fields of a huge JSON object that stand whole at its start or its end, as the model and the usage do."""
    firsts = (head[: comma.start()] + b"}" for comma in reversed(list(_NEXT_FIELD.finditer(head))[:_MOST_FIELDS]))
    lasts = (b"{" + end[comma.start() + 1 :] for comma in list(_NEXT_FIELD.finditer(end))[-_MOST_FIELDS:])
    first, last = (next(filter(None, map(lenient_json.decode, parts)), None) for parts in (firsts, lasts))
    return lenient_json.encode(lenient_json.obj(first) | lenient_json.obj(last)).encode()


def read_response(protocol: Protocol, body: bytes, status: int = 200) -> Response:
    reader = BodyReader(protocol, status)
    reader.feed(body)
    return reader.finish()
