"""Reading JSON in which any field may be missing, null or of another type, as it is among compatible providers."""

import codecs
import io
import math
import re
from typing import Any, TypeVar

import msgspec

from otel_agent.base import json_text

Object = dict[str, Any]
T = TypeVar("T")

_ANY = msgspec.json.Decoder()
_MAY_BE_JSON = re.compile(r'\s*(?:[-\d"{[]|true|false)')
_NOTHING: Object = {}
_STRING_OR_CONSTANT = re.compile(json_text.STRING.pattern + rb"|NaN|-?Infinity", re.S)
_CONTROL_CHARACTER = re.compile(rb"[\x00-\x1f]")
_UP_TO_HALF_A_PAIR = re.compile(
    rb"(?:[^\\]++|\\[^u]|\\u[dD][89abAB]..\\u[dD][c-fC-F]..|\\u(?![dD][89a-fA-F]))*+(\\u[dD][89a-fA-F][0-9a-fA-F]{2})"
)


def decode(data: bytes | bytearray | msgspec.Raw | str) -> Any:
    """None if it is not JSON."""
    if type(data) is str and not _MAY_BE_JSON.match(
        data
    ):  # most tools' results, and failing to parse is slow
        return None
    return decode_as(_ANY, data)


def decode_as(
    decoder: "msgspec.json.Decoder[T]", data: bytes | bytearray | msgspec.Raw | str
) -> T | None:
    try:
        return decoder.decode(data)
    except (msgspec.ValidationError, RecursionError):
        return None
    except (msgspec.DecodeError, ValueError):  # before msgspec 0.21, the first is not a ValueError
        pass
    # The SDKs accept NaN and half a surrogate pair, so such a call succeeds and is billed.
    try:
        return decoder.decode(
            mended(data.encode(errors="replace") if isinstance(data, str) else bytes(data))
        )
    except (msgspec.DecodeError, ValueError, RecursionError):
        return None


def mended(data: bytes, *, quote_constants: bool = False) -> bytes:
    """Turn what Python's `json` accepts into strict JSON, without decoding it.

    NaN and Infinity become null, or with `quote_constants` strings, as protobuf's JSON has them.
    """
    data = json_text.as_valid_utf8(data.removeprefix(codecs.BOM_UTF8))
    data = _without_half_pairs(data)
    view = memoryview(data)
    result = io.BytesIO()
    position = 0
    for token in _STRING_OR_CONSTANT.finditer(data):
        start, end = token.span()
        if not data.startswith(b'"', start):
            constant = b'"%s"' % token[0] if quote_constants else b"null"
            result.writelines((view[position:start], constant))
            position = end
            continue
        for control in _CONTROL_CHARACTER.finditer(data, start, end):
            result.writelines((view[position : control.start()], b"\\u%04x" % ord(control[0])))
            position = control.end()
    if not position:
        return data
    result.write(view[position:])
    return result.getvalue()


def _without_half_pairs(data: bytes) -> bytes:
    """Replace each escaped half of a surrogate pair with a question mark."""
    view = memoryview(data)
    result = io.BytesIO()
    position = 0
    while found := _UP_TO_HALF_A_PAIR.match(data, position):
        result.writelines((view[position : found.start(1)], b"?"))
        position = found.end()
    if not position:
        return data
    result.write(view[position:])
    return result.getvalue()


def encode(value: Any) -> str:
    return msgspec.json.encode(value).decode()


def obj(value: Any) -> Object:
    return value if type(value) is dict else _NOTHING


def objects(value: Any) -> list[Object]:
    return [item for item in value if type(item) is dict] if type(value) is list else []


def text(value: Any) -> str:
    return value if type(value) is str else ""


def name(value: Any) -> str | None:
    return value if type(value) is str and value else None


def count(value: Any) -> int | None:
    if type(value) is float and value.is_integer():
        value = int(value)
    return value if type(value) is int and 0 <= value < 1 << 40 else None


def money(value: Any) -> float | None:
    return (
        float(value)
        if type(value) in (int, float) and 0 <= value < 1e15 and math.isfinite(value)
        else None
    )


def arguments(value: Any) -> str:
    """Tool arguments, which some providers send as a string of JSON and others as an object."""
    return value if type(value) is str else "" if value is None else encode(value)


def structure(value: Any) -> Any:
    """The reverse of `arguments`. Text that is not JSON stays text."""
    decoded = decode(value or "{}") if value is None or type(value) is str else None
    return value if decoded is None else decoded


def joined_text(content: Any, separator: str = "") -> str:
    """The text of a string, or of a list of parts."""
    if type(content) is str:
        return content
    return separator.join(
        part["text"] for part in objects(content) if type(part.get("text")) is str
    )


def text_if_plain(content: Any) -> Any:
    """A tool's result: its text if it has only text parts, else as it is."""
    parts = objects(content)
    return (
        joined_text(parts, "\n")
        if parts and all(type(part.get("text")) is str for part in parts)
        else content
    )


def error(value: Any) -> str | None:
    if not value:
        return None
    return name(value) or name(obj(value).get("message")) or encode(value)
