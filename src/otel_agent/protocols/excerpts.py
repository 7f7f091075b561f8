"""Reads only the start of very long texts, where one process reads the traffic of many programs.

The proxy and the receiver store bodies whole, as bytes. They decode them only to follow the
conversation, and a decoded text can take four times the memory of its bytes. Inside a program
nothing is cut here, because the program holds those texts anyway.
"""

import contextlib
import io
from collections.abc import Callable, Iterator
from contextvars import ContextVar

from msgspec import Raw, Struct

from otel_agent.base import json_text
from otel_agent.protocols import lenient_json

MAX_TEXT_BYTES = 4 << 20  # about a million tokens

_MIN_STRING_BYTES = 100  # so that ids, names and keys stay whole
_PIECE_BYTES = 1 << 20


class Meter(Struct, eq=False):
    """Tells the proxy how much memory the reader of one response takes."""

    # Called with `body_bytes`, before the body is put together for the store.
    before_recording: Callable[[int], None]
    held_bytes: int = 0  # the memory that the reader takes now
    body_bytes: int = 0  # the size of the body, once it is put together


# It is set only in a context that reads excerpts.
meter: ContextVar[Meter | None] = ContextVar("otel_agent.meter", default=None)


@contextlib.contextmanager
def enabled(before_recording: Callable[[int], None] = lambda body_bytes: None) -> Iterator[Meter]:
    """Read only excerpts of very long texts in this context, and meter its response."""
    new_meter = Meter(before_recording)
    token = meter.set(new_meter)
    try:
        yield new_meter
    finally:
        meter.reset(token)


def shortened(document: bytes | Raw, max_bytes: int = MAX_TEXT_BYTES) -> bytes | Raw:
    """Cut the longest strings of a JSON document to one length, so that together they fit.

    A mark at each cut says how many characters are missing.
    """
    if len(document) <= max_bytes:
        return document
    data = bytes(document)
    spans = (found.span() for found in json_text.STRING.finditer(data))
    strings = [(start, end) for start, end in spans if end - start > _MIN_STRING_BYTES]
    length = common_length([end - start for start, end in strings], max_bytes)
    result = io.BytesIO()
    view = memoryview(data)
    position = 0
    for start, end in strings:
        if end - start > length + _MIN_STRING_BYTES:
            cut = json_text.piece_end(data, start + 1, length)
            result.write(view[position:cut])
            result.write(b"[cut: %d more characters]" % _count_characters(data, cut, end - 1))
            position = end - 1
    result.write(view[position:])
    return result.getvalue()


def without_excess_parts(text: str) -> str:
    """Cut a text that has so many parts that it is too long, though each part was shortened."""
    if len(text) <= MAX_TEXT_BYTES + _PIECE_BYTES:  # the margin leaves room for the marks
        return text
    return f"{text[:MAX_TEXT_BYTES]}[cut: more parts]"


def common_length(lengths: list[int], total: int) -> int:
    """Return the length to which the longest items must be cut, so that all fit in `total`."""
    remaining = total
    for index, length in enumerate(sorted(lengths)):
        share = remaining // (len(lengths) - index)
        if length > share:
            return max(share, _MIN_STRING_BYTES)
        remaining -= length
    return max(lengths, default=0)


def _count_characters(data: bytes, start: int, end: int) -> int:
    """Count the characters that a part of a JSON string stands for."""
    count = 0
    while start < end:
        stop = end
        if end - start > _PIECE_BYTES:
            stop = json_text.piece_end(data, start, _PIECE_BYTES)
        piece = lenient_json.decode(b'"%s"' % data[start:stop])
        count += len(lenient_json.text(piece))
        start = stop
    return count
