"""Cuts a streamed body into events, wherever its chunks happen to end."""

import base64
import codecs
import struct
from abc import ABC, abstractmethod

from otel_agent.protocols import lenient_json

DONE = b"[DONE]"  # the data of the last event in OpenAI's streams

# An AWS frame is a prelude, headers, a payload and a checksum.
_AWS_PRELUDE_BYTES = 12
_AWS_CHECKSUM_BYTES = 4
# The size of a header's value, by the number of its type. None means that the size comes first.
_AWS_VALUE_BYTES = (0, 0, 1, 2, 4, 8, None, None, 8, 16)


class Framing(ABC):
    """Cuts one stream into events, and buffers the event that is not yet whole."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    @abstractmethod
    def feed(self, data: bytes) -> list[bytes]:
        """Take the next bytes, and return the JSON of each event that is now whole."""

    def finish(self) -> list[bytes]:
        """Return the last event, if the stream ended without closing it."""
        return []

    @property
    def buffered_bytes(self) -> int:
        return len(self._buffer)


class ServerSentEvents(Framing):
    """Reads `text/event-stream`, in which an empty line ends each event."""

    _ended_in_carriage_return = False

    def feed(self, data: bytes) -> list[bytes]:
        if self._ended_in_carriage_return:  # a "\r\n" may be split over two chunks
            data = data.removeprefix(b"\n")
        self._ended_in_carriage_return = data.endswith(b"\r")
        if b"\r" in data:
            data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        already_searched = max(0, len(self._buffer) - 1)
        self._buffer += data
        end = self._buffer.rfind(b"\n\n", already_searched)
        if end < 0:
            return []
        events = bytes(memoryview(self._buffer)[:end])
        del self._buffer[: end + 2]
        return _split_one_line_events(events) or [_data_of(one) for one in events.split(b"\n\n")]

    def finish(self) -> list[bytes]:
        return self.feed(b"\n\n\n")


def _split_one_line_events(events: bytes) -> list[bytes] | None:
    """Split events quickly if each is one line, `data: {...}`, as is usual. Else return None."""
    if not events.startswith(b"data: {"):
        return None
    payloads = events[len(b"data: ") :].split(b"\n\ndata: ")
    separators = len(payloads) - 1
    if events.count(b"\n") != 2 * separators:
        return None
    later_objects = separators
    if payloads[-1] == DONE:
        later_objects -= 1
    if events.count(b"\ndata: {") != later_objects:
        return None
    return payloads


def _data_of(event: bytes) -> bytes:
    """Join the `data:` lines of one server-sent event."""
    lines = event.removeprefix(codecs.BOM_UTF8).split(b"\n")
    return b"\n".join([line[5:] for line in lines if line[:5] == b"data:"]).strip()


class JsonLines(Framing):
    """Reads a stream in which each line is one event."""

    def feed(self, data: bytes) -> list[bytes]:
        self._buffer += data
        if b"\n" not in data:
            return []
        *lines, unfinished_line = bytes(self._buffer).split(b"\n")
        self._buffer[:] = unfinished_line
        return lines

    def finish(self) -> list[bytes]:
        return self.feed(b"\n")


class AwsEventStream(Framing):
    """Reads AWS's binary frames.

    An event becomes `{type: payload}`. A chunk that wraps another protocol's event is unwrapped.
    """

    _is_broken = False

    def feed(self, data: bytes) -> list[bytes]:
        if self._is_broken:
            return []
        buffer = self._buffer
        buffer += data
        events = []
        start = 0
        while len(buffer) - start >= _AWS_PRELUDE_BYTES:
            frame_bytes, header_bytes = struct.unpack_from(">II", buffer, start)
            if frame_bytes < _AWS_PRELUDE_BYTES + header_bytes + _AWS_CHECKSUM_BYTES:
                self._is_broken = True  # nothing tells where the next frame starts
                break
            end = start + frame_bytes
            if end > len(buffer):
                break
            content = bytes(buffer[start + _AWS_PRELUDE_BYTES : end - _AWS_CHECKSUM_BYTES])
            headers = _read_aws_headers(content[:header_bytes])
            events.append(_aws_event(headers, payload=content[header_bytes:]))
            start = end
        del buffer[:start]
        return events


def _read_aws_headers(data: bytes) -> dict[bytes, str]:
    """Read the headers of a frame, up to the first that is malformed.

    Each has the length of its name, the name, the type of its value, and the value.
    """
    headers = {}
    position = 0
    while position < len(data):
        name_end = position + 1 + data[position]
        if name_end >= len(data) or data[name_end] >= len(_AWS_VALUE_BYTES):
            break
        name = data[position + 1 : name_end]
        size = _AWS_VALUE_BYTES[data[name_end]]
        position = name_end + 1
        if size is None:
            size = int.from_bytes(data[position : position + 2])
            position += 2
        headers[name] = data[position : position + size].decode(errors="replace")
        position += size
    return headers


def _aws_event(headers: dict[bytes, str], payload: bytes) -> bytes:
    """Return the JSON of the event that one frame stands for."""
    failure = headers.get(b":exception-type") or headers.get(b":error-code")
    if failure:
        reason = headers.get(b":error-message") or lenient_json.error(lenient_json.decode(payload))
        event = {"type": "error", "error": f"{failure}: {reason or 'no reason given'}"}
        return lenient_json.encode(event).encode()
    event_type = headers.get(b":event-type", "")
    if event_type != "chunk":
        return b"{%s:%s}" % (lenient_json.encode(event_type).encode(), payload)
    wrapped = lenient_json.obj(lenient_json.decode(payload)).get("bytes")
    try:
        return base64.b64decode(lenient_json.text(wrapped))
    except ValueError:
        return b""
