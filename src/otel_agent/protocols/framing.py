"""Cutting a streamed body into events, wherever its chunks happen to end."""

from typing import Any

from otel_agent.protocols import loose

DONE: loose.Object = {"type": "[DONE]"}


class ServerSentEvents:
    def __init__(self) -> None:
        self._rest = bytearray()
        self._after_cr = False

    def feed(self, data: bytes) -> list[Any]:
        """The decoded data of each event that is now whole."""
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
        blocks = bytes(self._rest[:end]).split(b"\n\n")
        del self._rest[: end + 2]
        return [_data(block) for block in blocks]

    def finish(self) -> list[Any]:
        return self.feed(b"\n\n\n")

    @property
    def held(self) -> int:
        return len(self._rest)


def _data(block: bytes) -> Any:
    if block.startswith(b"data: {") and b"\n" not in block:
        return loose.decode(block[6:])
    lines = block.removeprefix(b"\xef\xbb\xbf").split(b"\n")
    data = b"\n".join(line[5:] for line in lines if line.startswith(b"data:")).strip()
    if data.startswith(b"[DONE]"):
        return DONE
    return loose.decode(data) if data else None
