"""Measuring and cutting JSON as bytes.

Python uses four bytes for each character of a text that holds even one emoji. So we handle large
JSON without decoding it.
"""

import codecs
import io
import re
from collections.abc import Iterator

# A JSON string, up to but not including its closing quote
STRING_BEFORE_CLOSING_QUOTE = rb'"[^"\\]*+(?:\\.[^"\\]*+)*+'
# The closing quote is optional, so that JSON which breaks off is still scanned in linear time.
STRING = re.compile(STRING_BEFORE_CLOSING_QUOTE + rb'"?', re.S)

# The longest run of bytes that does not end inside an escape
_WHOLE_ESCAPES = re.compile(
    rb"(?:[^\\]++"
    rb"|\\[^u]"
    # A surrogate pair, or a first half that surely has no second
    rb"|\\u[dD][89abAB]..(?:\\u[dD][c-fC-F]..|(?=.{6}))"
    rb"|\\u(?![dD][89abAB]).{4})*+",
    re.S,
)
# One of these comes before each value in an object or an array.
_VALUE_MARKS = (b",", b"{", b"[")
_MAX_CHARACTER_BYTES = 4
_PIECE_BYTES = 1 << 20


def count_values(data: bytes) -> int:
    """Return a quick upper bound of the number of values.

    The number matters because a value of two bytes can take a hundred once it is parsed.
    """
    return sum(map(data.count, _VALUE_MARKS))


def count_values_up_to(data: bytes, limit: int) -> int:
    """Return an upper bound of the number of values that exceeds `limit` only if they do.

    Unlike `count_values`, it is not misled by the punctuation inside strings.
    """
    count = count_values(data)
    if count <= limit:
        return count
    for number, string in enumerate(STRING.finditer(data)):
        if number > 2 * limit:  # a value has at most one key
            break
        count -= sum(data.count(mark, *string.span()) for mark in _VALUE_MARKS)
    return count


def piece_end(data: bytes, start: int, size: int) -> int:
    """Return where a piece of at most `size` bytes can end, outside any character or escape."""
    if start + size >= len(data):
        return len(data)
    whole = _WHOLE_ESCAPES.match(data, start, start + size)
    assert whole
    end = whole.end()
    for candidate in range(end, max(start, end - _MAX_CHARACTER_BYTES), -1):
        continues_a_character = data[candidate] & 0xC0 == 0x80
        if not continues_a_character:
            return candidate
    return end


def as_valid_utf8(data: bytes) -> bytes:
    """Replace the bytes that are not UTF-8 with U+FFFD, a piece at a time."""
    if data.isascii():
        return data
    if _is_utf8(data):  # checking first saves a copy
        return data
    valid = io.BytesIO()
    for text in codecs.iterdecode(_pieces(data), "utf-8", errors="replace"):
        valid.write(text.encode())
    return valid.getvalue()


def _is_utf8(data: bytes) -> bool:
    try:
        for _ in codecs.iterdecode(_pieces(data), "utf-8"):
            pass
    except UnicodeDecodeError:
        return False
    return True


def _pieces(data: bytes) -> Iterator[bytes]:
    for start in range(0, len(data), _PIECE_BYTES):
        yield data[start : start + _PIECE_BYTES]
