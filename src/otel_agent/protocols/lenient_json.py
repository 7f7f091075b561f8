"""Reads JSON in which any field may be missing, null or of another type.

Providers that call themselves compatible differ in all these ways. The accessors here take any
value, and return an empty one or None when it has the wrong type.
"""

import codecs
import io
import re
from collections.abc import Iterable
from typing import Any, TypeVar

import msgspec

from otel_agent.base import json_text

Object = dict[str, Any]
T = TypeVar("T")

_MAX_COUNT = 1 << 40
_MAX_USD = 1e15

_ANY_JSON = msgspec.json.Decoder()
_EMPTY_OBJECT: Object = {}  # shared, so no caller may change what `obj` returns
# The start of any JSON value but null
_JSON_START = re.compile(r'\s*(?:[-\d"{[]|true|false)')
_STRING_OR_CONSTANT = re.compile(json_text.STRING.pattern + rb"|NaN|-?Infinity", re.S)
# An escaped backslash is matched too, so that the "u" after it is not taken for an escape.
_ESCAPED_LETTERS = re.compile(r"\\\\|(?P<letters>(?:\\u(?!00[0-7])[0-9a-fA-F]{4})++)")
_JSON_IN_A_TEXT = re.compile(r'\A[\s\[]*+"|\{\s*+"[^"\n]{0,200}+"\s*+:')
_CONTROL_CHARACTER = re.compile(rb"[\x00-\x1f]")
# The text up to an escaped surrogate that has no partner, such as the \ud83d in "a\ud83d b"
_UP_TO_LONE_SURROGATE = re.compile(
    rb"(?:[^\\]++"  # plain text
    rb"|\\[^u]"  # a short escape
    rb"|\\u[dD][89abAB]..\\u[dD][c-fC-F].."  # a whole pair
    rb"|\\u(?![dD][89a-fA-F]))*+"  # any other character
    rb"(\\u[dD][89a-fA-F][0-9a-fA-F]{2})"
)


def decode(data: bytes | bytearray | msgspec.Raw | str) -> Any:
    """Decode JSON. Return None if the data is not JSON."""
    # Most results of tools are plain text, and failing to parse is slow.
    if type(data) is str and not _JSON_START.match(data):
        return None
    return decode_as(_ANY_JSON, data)


def decode_as(
    decoder: "msgspec.json.Decoder[T]", data: bytes | bytearray | msgspec.Raw | str
) -> T | None:
    """Decode JSON into the decoder's type. Return None if it is not JSON of that type."""
    try:
        return decoder.decode(data)
    except (msgspec.ValidationError, RecursionError):
        return None
    except (msgspec.DecodeError, ValueError):  # before msgspec 0.21, the first is not a ValueError
        pass
    # The SDKs accept NaN and half a surrogate pair, so such a call succeeds and is billed.
    if isinstance(data, str):
        data = data.encode(errors="replace")
    try:
        return decoder.decode(repaired(bytes(data)))
    except (msgspec.DecodeError, ValueError, RecursionError):
        return None


def repaired(data: bytes, *, quote_constants: bool = False) -> bytes:
    """Turn what Python's `json` accepts into strict JSON, without decoding it.

    NaN and Infinity become null. With `quote_constants` they become strings, as in protobuf's JSON.
    """
    data = json_text.as_valid_utf8(data.removeprefix(codecs.BOM_UTF8))
    data = _without_lone_surrogates(data)
    view = memoryview(data)
    result = io.BytesIO()
    position = 0
    for token in _STRING_OR_CONSTANT.finditer(data):
        start, end = token.span()
        is_string = data.startswith(b'"', start)
        if not is_string:
            constant = b'"%s"' % token[0] if quote_constants else b"null"
            result.writelines((view[position:start], constant))
            position = end
            continue
        for control in _CONTROL_CHARACTER.finditer(data, start, end):
            escaped = b"\\u%04x" % ord(control[0])
            result.writelines((view[position : control.start()], escaped))
            position = control.end()
    if not position:
        return data
    result.write(view[position:])
    return result.getvalue()


def _without_lone_surrogates(data: bytes) -> bytes:
    """Replace each escaped half of a surrogate pair with a question mark."""
    view = memoryview(data)
    result = io.BytesIO()
    position = 0
    while found := _UP_TO_LONE_SURROGATE.match(data, position):
        result.writelines((view[position : found.start(1)], b"?"))
        position = found.end()
    if not position:
        return data
    result.write(view[position:])
    return result.getvalue()


def encode(value: Any) -> str:
    """Return the value as compact JSON."""
    return msgspec.json.encode(value).decode()


def obj(value: Any) -> Object:
    """Return the value if it is an object, or else an empty object."""
    if type(value) is dict:
        return value
    return _EMPTY_OBJECT


def objects(value: Any) -> list[Object]:
    """Return the objects in a list. Any other value holds none."""
    if type(value) is not list:
        return []
    return [item for item in value if type(item) is dict]


def at(value: Any, *keys: str) -> Any:
    """Return the value at a path of keys in nested objects, or None if the path breaks off."""
    for key in keys:
        if type(value) is not dict:
            return None
        value = value.get(key)
    return value


def first_present(fields: Object, keys: Iterable[str]) -> Any:
    """Return the value of the first of these keys that the object has, or None."""
    for key in keys:
        if key in fields:
            return fields[key]
    return None


def first_filled(fields: Object, keys: Iterable[str]) -> Any:
    """Return the first value under these keys that is not empty, zero or null. Else return None."""
    for key in keys:
        if fields.get(key):
            return fields[key]
    return None


def text(value: Any) -> str:
    """Return the value if it is a string, or else an empty string."""
    if type(value) is str:
        return value
    return ""


def name(value: Any) -> str | None:
    """Return the value if it is a string that is not empty, as a name or an id must be."""
    if type(value) is str and value:
        return value
    return None


def count(value: Any) -> int | None:
    """Return the value if it is a plausible count: a whole number that is not negative."""
    if type(value) is float and value.is_integer():
        value = int(value)
    if type(value) is int and 0 <= value < _MAX_COUNT:
        return value
    return None


def money(value: Any) -> float | None:
    """Return the value if it is a plausible amount of money."""
    if type(value) in (int, float) and 0 <= value < _MAX_USD:  # false for NaN and infinity too
        return float(value)
    return None


def arguments(value: Any) -> str:
    """Return a tool's arguments as text. Some providers send a string, and others an object."""
    if type(value) is str:
        return value
    if value is None:
        return ""
    return encode(value)


def structure(value: Any) -> Any:
    """Decode a tool's arguments, which reverses `arguments`. Text that is not JSON stays text."""
    if value is not None and type(value) is not str:
        return value
    decoded = decode(value or "{}")
    if decoded is None:
        return value
    return decoded


def with_plain_letters(given: str) -> str:
    """Undo the escapes that `json.dumps` writes for letters beyond ASCII.

    The text may be JSON, or have an object in it. Escapes in other code stay.
    """
    start = _JSON_IN_A_TEXT.search(given) if "\\u" in given else None
    if start is None:
        return given
    return given[: start.start()] + _ESCAPED_LETTERS.sub(_letters_of, given[start.start() :])


def _letters_of(found: re.Match[str]) -> str:
    if found["letters"] is None:
        return found[0]
    return text(decode(f'"{found["letters"]}"')) or found[0]


def joined_text(content: Any, separator: str = "") -> str:
    """Return the text of a message's content, which is a string or a list of parts."""
    if type(content) is str:
        return content
    return separator.join(
        part["text"] for part in objects(content) if type(part.get("text")) is str
    )


def text_if_plain(content: Any) -> Any:
    """Return a tool's result as one string if it has only text parts, or else unchanged."""
    parts = objects(content)
    if parts and all(type(part.get("text")) is str for part in parts):
        return joined_text(parts, "\n")
    return content


def error(value: Any) -> str | None:
    """Return the message of an `error` field, which may be a string or an object."""
    if not value:
        return None
    return name(value) or name(obj(value).get("message")) or encode(value)
