"""Cutting a streamed body into events, wherever its chunks happen to end."""

DONE = b"[DONE]"


class ServerSentEvents:
    def __init__(self) -> None:
        self._rest = bytearray()
        self._after_cr = False

    def feed(self, data: bytes) -> list[bytes]:
        """The data of each event that is now whole."""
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
        return [
            block[6:] if block[:7] == b"data: {" and _NEWLINE not in block else _data(block)  # the usual form, quickly
            for block in blocks
        ]

    def finish(self) -> list[bytes]:
        return self.feed(b"\n\n\n")

    @property
    def held(self) -> int:
        return len(self._rest)


_NEWLINE = ord("\n")


def _data(block: bytes) -> bytes:
    lines = block.removeprefix(b"\xef\xbb\xbf").split(b"\n")
    return b"\n".join([line[5:] for line in lines if line[:5] == b"data:"]).strip()
