"""Hold the spans that wait in a queue, within a limit on memory.

When memory gets tight, a span's content (its prompt and its answer) is dropped before the span is.
"""

from collections import deque
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from otel_agent.outputs.resent import ResentHistories
from otel_agent.spans import CallContent, SpanData

_BYTES_PER_SPAN = 1000  # what any span is taken to need, besides the size that is given for it
_SPAN_SHARE_THAT_IS_TIGHT = 0.75
_CONTENT_SHARE_FOR_RUNNING_CALLS = 1 / 16


class Capacity(NamedTuple):
    """How much may wait in one queue."""

    spans: float
    span_bytes: int  # without their content
    content_bytes: int
    unshared_content_bytes: int  # beyond this, a resent history is kept only once


class Entry(Struct):
    """One place in a queue."""

    span: Any  # a SpanData, or for OTLP the SDK's span. None only asks for a write.
    span_bytes: int
    content_bytes: int


def has_ended(span: Any) -> bool:
    """Whether this is a finished span, and not one that is running or a request for a write."""
    return span is not None and span.end_time is not None


def spans_in(entries: list[Entry]) -> list[Any]:
    return [entry.span for entry in entries if entry.span is not None]


class WaitingSpans:
    """The entries of one queue, oldest first.

    The program's threads add entries under the queue's lock, and the sender removes them without
    it. That is why the bytes that came in and the bytes that went out are counted apart.
    """

    def __init__(self, capacity: Capacity) -> None:
        self._capacity = capacity
        self._entries: deque[Entry] = deque()
        self._histories = ResentHistories()
        self._span_bytes_in = 0
        self._span_bytes_out = 0
        self._content_bytes_in = 0
        self._content_bytes_out = 0

    def __len__(self) -> int:
        return len(self._entries)

    @property
    def total_bytes(self) -> int:
        return self._span_bytes() + self._content_bytes()

    def _span_bytes(self) -> int:
        return self._span_bytes_in - self._span_bytes_out

    def _content_bytes(self) -> int:
        return self._content_bytes_in - self._content_bytes_out

    def is_full(self) -> bool:
        if len(self._entries) >= self._capacity.spans:
            return True
        return self._span_bytes() > self._capacity.span_bytes

    def add(self, span: Any, size: int, content_size: int) -> bool:
        """Append the span. Return whether its content was lost for want of room."""
        if content_size and self._should_defer_request(span, content_size):
            span = replace(span, content=None)
            content_size = 0
        if content_size and self._should_share_histories():
            span = self._histories.shortened(span)
            content_size = span.content.size
        loses_content = self._should_drop_content(span, content_size)
        if loses_content:
            span = span.without_content()
            content_size = 0
        entry = Entry(span, size + _BYTES_PER_SPAN, content_size)
        self._span_bytes_in += entry.span_bytes
        self._content_bytes_in += entry.content_bytes
        self._entries.append(entry)
        return loses_content

    def _should_defer_request(self, span: Any, content_size: int) -> bool:
        """Whether a running call should go without its request body.

        The body comes again when the call ends, and will need the room then.
        """
        if span.end_time is not None or not isinstance(span.content, CallContent):
            return False
        room = self._capacity.content_bytes * _CONTENT_SHARE_FOR_RUNNING_CALLS
        return self._content_bytes() + content_size > room

    def _should_share_histories(self) -> bool:
        """Whether to keep only what is new in each request body. That lasts until we are empty."""
        if self._histories.is_in_use:
            return True
        return self._content_bytes() > self._capacity.unshared_content_bytes

    def _should_drop_content(self, span: Any, content_size: int) -> bool:
        if content_size <= _BYTES_PER_SPAN:  # dropping so little is not worth it
            return False
        if not isinstance(span, SpanData):
            return False
        if self._content_bytes() > self._capacity.content_bytes:
            return True
        return self._span_bytes() > self._capacity.span_bytes * _SPAN_SHARE_THAT_IS_TIGHT

    def snapshot(self) -> list[Entry]:
        """Return all entries. It is safe while another thread adds or removes some."""
        return list(self._entries.copy())

    def oldest(self, *, max_spans: int, max_bytes: int) -> list[Entry]:
        """Return the next batch, which stays here until it is removed.

        An entry that is larger than `max_bytes` makes a batch of its own.
        """
        batch: list[Entry] = []
        size = 0
        for index in range(min(len(self._entries), max_spans)):
            entry = self._entries[index]
            size += entry.span_bytes + entry.content_bytes
            if batch and size > max_bytes:
                break
            batch.append(entry)
        return batch

    def remove(self, batch: list[Entry]) -> None:
        """Remove a batch that `oldest` returned."""
        for entry in batch:
            self._entries.popleft()
            self._span_bytes_out += entry.span_bytes
            self._content_bytes_out += entry.content_bytes

    def forget_histories(self) -> None:
        """Free the request bodies that were kept to compare later ones with."""
        self._histories.forget()
