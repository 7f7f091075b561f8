"""An agent sends its whole history with each call. While calls wait in a queue, only what is new in each takes room."""

from msgspec.structs import replace

from otel_agent.protocols.types import Request
from otel_agent.spans import BodyChange, CallContent, SpanData

_MIN_BYTES = 8 << 10
_MAX_CONVERSATIONS = 64
_MAX_IN_A_ROW = 200  # each change keeps those before it in memory


class ResentHistories:
    def __init__(self) -> None:
        self._latest: dict[int, tuple[bytes, BodyChange, int]] = {}  # by how the conversation opens

    def __bool__(self) -> bool:
        return bool(self._latest)

    def forget(self) -> None:
        self._latest.clear()

    def shortened(self, span: SpanData) -> SpanData:
        content = span.content
        if not isinstance(content, CallContent) or len(body := content.request.body) < _MIN_BYTES:
            return span
        opening = hash(b"".join(content.request.messages[:2]))
        earlier, base, in_a_row = self._latest.pop(opening, (b"", None, 0))
        shared = _shared_start(earlier, body) if in_a_row < _MAX_IN_A_ROW else 0
        change = BodyChange(base if shared else None, shared, body[shared:])
        self._latest[opening] = (body, change, in_a_row + 1 if shared else 0)
        if len(self._latest) > _MAX_CONVERSATIONS:
            self._latest.pop(next(iter(self._latest.copy()), 0), None)
        return replace(
            span,
            content=replace(content, request=Request(content.request.protocol, b""), change=change),
        )


def _shared_start(one: bytes, other: bytes) -> int:
    same, most, view = 0, min(len(one), len(other)), memoryview(one)
    while same < most:
        middle = (same + most + 1) // 2
        same, most = (
            (middle, most) if other.startswith(view[same:middle], same) else (same, middle - 1)
        )
    return same
