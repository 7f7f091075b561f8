"""Walking over a protobuf message without parsing it.

A parsed message can take a hundred times the memory of its bytes.
"""

from collections.abc import Iterator

# Wire types
_VARINT = 0
_FIXED_64 = 1
_LENGTH_PREFIXED = 2
_FIXED_32 = 5

_FIXED_SIZES = {_FIXED_64: 8, _FIXED_32: 4}
_MAX_VARINT_BYTES = 10


def fields(message: memoryview) -> Iterator[tuple[int, memoryview | int]]:
    """Yield the number and the value of each field. A value of a fixed size is given as 0.

    Raise ValueError if the message is malformed.
    """
    position = 0
    end = len(message)
    value: memoryview | int
    while position < end:
        tag, position = _read_varint(message, position)
        wire_type = tag & 0b111
        if wire_type == _VARINT:
            value, position = _read_varint(message, position)
        elif wire_type == _LENGTH_PREFIXED:
            length, start = _read_varint(message, position)
            position = start + length
            value = message[start:position]
        elif wire_type in _FIXED_SIZES:
            position += _FIXED_SIZES[wire_type]
            value = 0
        else:
            raise ValueError("it is not protobuf")
        if position > end:
            raise ValueError("it breaks off")
        yield tag >> 3, value


def parts(message: memoryview | bytes, number: int) -> list[memoryview]:
    """Return the nested messages or strings in the field that has this number."""
    return [
        value
        for field_number, value in fields(memoryview(message))
        if field_number == number and isinstance(value, memoryview)
    ]


def _read_varint(data: memoryview, start: int) -> tuple[int, int]:
    """Return the integer at `start`, and the position after it.

    Each byte holds seven bits, the lowest first. Its top bit says that another byte follows.
    """
    value = 0
    for position in range(start, min(start + _MAX_VARINT_BYTES, len(data))):
        byte = data[position]
        value |= (byte & 0x7F) << (7 * (position - start))
        if byte < 0x80:
            return value, position + 1
    raise ValueError("it breaks off")
