"""Reading a response body as it arrives, in any protocol."""

from otel_agent.compression import decompressor
from otel_agent.protocols.framing import AwsEventStream, Framing, ServerSentEvents
from otel_agent.protocols.types import Protocol, Response

MOST_BODY_BYTES = 32 << 20
# Events are parsed in bulk, which costs less than one at a time between the program's own work.
_BULK_BYTES = 256 << 10
_SSE_STARTS = dict.fromkeys((b"d", b"e", b"i", b"r", b":"), ServerSentEvents)  # data, event, id, retry, a comment


class BodyReader:
    def __init__(self, protocol: Protocol, status: int = 200, content_encoding: str = "") -> None:
        self.fold = protocol.fold()
        self.cut = False  # the body is longer than what is kept of it
        self._status = status
        self._decompress = decompressor(content_encoding) if content_encoding else None
        self._broken: str | None = None
        self._kept: list[bytes] = []
        self._room = MOST_BODY_BYTES
        self._waiting: list[bytes] = []
        self._waiting_bytes = 0
        self._known_form = status >= 300  # errors are never streamed
        self._events: Framing | None = None
        self._framings = {b"\0": AwsEventStream, b"{": protocol.json_framing} | _SSE_STARTS

    @property
    def streamed(self) -> bool:
        return self._events is not None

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
        self._waiting.append(chunk)
        self._waiting_bytes += len(chunk)
        if not self.fold.has_token or self._waiting_bytes > _BULK_BYTES:
            self._catch_up()

    def finish(self, *, at_end: bool = True) -> Response:
        """What was read. `at_end` says that the body ended, as opposed to our reading of it."""
        self._catch_up()
        understood = True
        if self._events:
            self.fold.events(self._events.finish())
            if at_end:
                self.fold.end_of_body()
        else:
            understood = self.fold.whole(self.body)
        response = self.fold.result()
        if self._status >= 400 and not response.error:
            response.error = self.body[:65536].decode(errors="replace").strip() or f"HTTP {self._status}"
        elif at_end and self._status < 300 and not (response.error or self.fold.finished or self.cut):
            reason = "the stream ended before its last event" if understood else "the body is not JSON"
            response.error = self._broken or reason
        return response

    def _catch_up(self) -> None:
        data = b"".join(self._waiting)
        self._waiting.clear()
        self._waiting_bytes = 0
        if self._room:
            self._kept.append(data[: self._room])
        self.cut |= len(data) > self._room
        self._room = max(0, self._room - len(data))
        # Content types are often wrong or missing; the first byte never is.
        if not self._known_form and (first := data.lstrip(b" \t\r\n\xef\xbb\xbf")[:1]):
            self._known_form = True
            if framing := self._framings.get(first):
                self._events, data = framing(), self.body
        if self._events and data:
            self.fold.events(self._events.feed(data))
            if self._events.held > MOST_BODY_BYTES:
                self._events = type(self._events)()


def read_response(protocol: Protocol, body: bytes, status: int = 200) -> Response:
    reader = BodyReader(protocol, status)
    reader.feed(body)
    return reader.finish()
