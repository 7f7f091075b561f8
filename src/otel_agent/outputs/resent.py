"""Keep a resent history only once while calls wait in a queue.

An agent sends its whole history with each call. Here each request body is replaced by what it adds
to the previous one of its conversation.
"""

from typing import NamedTuple

from msgspec.structs import replace

from otel_agent.protocols.types import Request
from otel_agent.spans import BodyChange, CallContent, SpanData

_MIN_BODY_BYTES = 8 << 10
_MAX_CONVERSATIONS = 64
_MAX_CHAIN_LENGTH = 200  # each change keeps those before it in memory


class _LatestBody(NamedTuple):
    body: bytes
    change: BodyChange
    chain_length: int  # how many earlier changes it builds on


class ResentHistories:
    """Remembers the latest request body of each recent conversation."""

    def __init__(self) -> None:
        # By a hash of the conversation's first two messages, the least recently used first
        self._latest: dict[int, _LatestBody] = {}

    @property
    def is_in_use(self) -> bool:
        return bool(self._latest)

    def forget(self) -> None:
        self._latest.clear()

    def shortened(self, span: SpanData) -> SpanData:
        """Return the span with a `BodyChange` in place of its request body, if that is large."""
        content = span.content
        if not isinstance(content, CallContent):
            return span
        request = content.request
        if len(request.body) < _MIN_BODY_BYTES:
            return span
        conversation = hash(b"".join(request.messages[:2]))
        latest = _following(self._latest.pop(conversation, None), request.body)
        self._latest[conversation] = latest
        if len(self._latest) > _MAX_CONVERSATIONS:
            self._forget_oldest()
        empty_request = Request(request.protocol, b"")
        return replace(span, content=replace(content, request=empty_request, change=latest.change))

    def _forget_oldest(self) -> None:
        conversations = list(self._latest.copy())  # the queue's thread may clear it at any moment
        if conversations:
            self._latest.pop(conversations[0], None)


def _following(previous: _LatestBody | None, body: bytes) -> _LatestBody:
    """Describe the body as a change to the previous one, or else start a new chain with it."""
    if previous and previous.chain_length < _MAX_CHAIN_LENGTH:
        shared = _common_prefix_length(previous.body, body)
        if shared:
            change = BodyChange(earlier=previous.change, shared=shared, rest=body[shared:])
            return _LatestBody(body, change, chain_length=previous.chain_length + 1)
    return _LatestBody(body, BodyChange(earlier=None, shared=0, rest=body), chain_length=0)


def _common_prefix_length(one: bytes, other: bytes) -> int:
    """Return how many leading bytes are equal, by a binary search that copies nothing."""
    view = memoryview(one)
    low = 0
    high = min(len(one), len(other))
    while low < high:
        middle = (low + high + 1) // 2
        if other.startswith(view[low:middle], low):
            low = middle
        else:
            high = middle - 1
    return low
