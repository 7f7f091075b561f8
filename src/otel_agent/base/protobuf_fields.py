"""Walking over a protobuf message without building it, since a parsed message can be a hundred times its size."""

from collections.abc import Iterator

_VARINT, _BYTES = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}


def fields(message: memoryview) -> Iterator[tuple[int, memoryview | int]]:
    """The number and the value of each field, with 0 for a value of a fixed size. Raises ValueError."""
    at, end = 0, len(message)
    while at < end:
        tag, at = _varint(message, at)
        if (kind := tag & 7) in (_VARINT, _BYTES):
            number, at = _varint(message, at)
        elif kind not in _FIXED_SIZES:
            raise ValueError("it is not protobuf")
        start, at = at, at + (number if kind == _BYTES else _FIXED_SIZES.get(kind, 0))
        if at > end:
            raise ValueError("it breaks off")
        yield tag >> 3, message[start:at] if kind == _BYTES else number if kind == _VARINT else 0


def parts(message: memoryview | bytes, number: int) -> list[memoryview]:
    """The messages or texts in the field of this number."""
    return [
        value
        for found, value in fields(memoryview(message))
        if found == number and isinstance(value, memoryview)
    ]


def _varint(data: memoryview, start: int) -> tuple[int, int]:
    value = 0
    for at in range(start, min(start + 10, len(data))):
        value |= (data[at] & 0x7F) << 7 * (at - start)
        if data[at] < 0x80:
            return value, at + 1
    raise ValueError("it breaks off")
