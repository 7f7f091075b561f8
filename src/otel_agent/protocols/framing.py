"""Cutting a streamed body into events, wherever its chunks happen to end."""

import base64
import struct
from abc import ABC, abstractmethod

from otel_agent.protocols import lenient_json

DONE = b"[DONE]"


class Framing(ABC):
    def __init__(self) -> None:
        self._rest = bytearray()

    @abstractmethod
    def feed(self, data: bytes) -> list[bytes]:
        """The JSON of each event that is now whole."""

    def finish(self) -> list[bytes]:
        return []

    @property
    def held(self) -> int:
        return len(self._rest)


class ServerSentEvents(Framing):
    _after_cr = False

    def feed(self, data: bytes) -> list[bytes]:
        if self._after_cr:
            data = data.removeprefix(b"\n")
        self._after_cr = data.endswith(b"\r")
        if b"\r" in data:
            data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        searched = max(0, len(self._rest) - 1)
        self._rest += data
        end = self._rest.rfind(b"\n\n", searched)
        if end < 0:
            return []
        whole = bytes(memoryview(self._rest)[:end])
        del self._rest[: end + 2]
        # The usual form, quickly: each event is one line, with an object.
        if whole.startswith(b"data: {"):
            payloads = whole[6:].split(b"\n\ndata: ")
            gaps = len(payloads) - 1
            if whole.count(b"\n") == 2 * gaps and whole.count(b"\ndata: {") == gaps - (
                payloads[-1] == DONE
            ):
                return payloads
        return [_data(block) for block in whole.split(b"\n\n")]

    def finish(self) -> list[bytes]:
        return self.feed(b"\n\n\n")


def _data(block: bytes) -> bytes:
    lines = block.removeprefix(b"\xef\xbb\xbf").split(b"\n")
    return b"\n".join([line[5:] for line in lines if line[:5] == b"data:"]).strip()


class JsonLines(Framing):
    def feed(self, data: bytes) -> list[bytes]:
        self._rest += data
        if b"\n" not in data:
            return []
        *lines, rest = bytes(self._rest).split(b"\n")
        self._rest[:] = rest
        return lines

    def finish(self) -> list[bytes]:
        return self.feed(b"\n")


class AwsEventStream(Framing):
    """AWS's binary frames. An event becomes `{type: payload}`, and another protocol's chunk is unwrapped."""

    _PRELUDE, _CHECKSUM = 12, 4
    _VALUE_SIZES = (
        0,
        0,
        1,
        2,
        4,
        8,
        None,
        None,
        8,
        16,
    )  # by a header's type; None: its length comes first
    _broken = False

    def feed(self, data: bytes) -> list[bytes]:
        if self._broken:
            return []
        rest, events, start = self._rest, [], 0
        rest += data
        while len(rest) - start >= self._PRELUDE:
            total, header_bytes = struct.unpack_from(">II", rest, start)
            if total < self._PRELUDE + header_bytes + self._CHECKSUM:
                self._broken = True  # and nothing tells where the next frame starts
                break
            if len(rest) - start < total:
                break
            frame = bytes(rest[start + self._PRELUDE : start + total - self._CHECKSUM])
            events.append(self._event(self._headers(frame[:header_bytes]), frame[header_bytes:]))
            start += total
        del rest[:start]
        return events

    def _headers(self, data: bytes) -> dict[bytes, str]:
        headers, at = {}, 0
        while (
            at < len(data)
            and (kind_at := at + 1 + data[at]) < len(data)
            and data[kind_at] < len(self._VALUE_SIZES)
        ):
            key, size, at = data[at + 1 : kind_at], self._VALUE_SIZES[data[kind_at]], kind_at + 1
            if size is None:
                size, at = int.from_bytes(data[at : at + 2]), at + 2
            headers[key], at = data[at : at + size].decode(errors="replace"), at + size
        return headers

    def _event(self, headers: dict[bytes, str], payload: bytes) -> bytes:
        if failure := headers.get(b":exception-type") or headers.get(b":error-code"):
            reason = headers.get(b":error-message") or lenient_json.error(
                lenient_json.decode(payload)
            )
            return lenient_json.encode(
                {"type": "error", "error": f"{failure}: {reason or 'no reason given'}"}
            ).encode()
        kind = headers.get(b":event-type", "")
        if kind != "chunk":
            return b"{%s:%s}" % (lenient_json.encode(kind).encode(), payload)
        try:
            return base64.b64decode(
                lenient_json.text(lenient_json.obj(lenient_json.decode(payload)).get("bytes"))
            )
        except ValueError:
            return b""
