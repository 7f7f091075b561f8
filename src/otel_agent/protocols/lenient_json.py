"""Reading JSON in which any field may be missing, null or of another type, as it is among compatible providers."""

import json
import math
import re
from typing import Any, TypeVar

import msgspec

Object = dict[str, Any]
T = TypeVar("T")

_ANY = msgspec.json.Decoder()
_MAY_BE_JSON = re.compile(r'\s*(?:[-\d"{[]|true|false)')
_NOTHING: Object = {}


def decode(data: bytes | bytearray | msgspec.Raw | str) -> Any:
    """None if it is not JSON."""
    if type(data) is str and not _MAY_BE_JSON.match(data):  # most tools' results, and failing to parse is slow
        return None
    return decode_as(_ANY, data)


def decode_as(decoder: "msgspec.json.Decoder[T]", data: bytes | bytearray | msgspec.Raw | str) -> T | None:
    try:
        return decoder.decode(data)
    except (msgspec.ValidationError, RecursionError):
        return None
    except (msgspec.DecodeError, ValueError):  # before msgspec 0.21, the first is not a ValueError
        pass
    # The SDKs accept NaN and half a surrogate pair, so such a call succeeds and is billed.
    try:
        text = data if isinstance(data, str) else bytes(data).decode("utf-8-sig", errors="replace")
        value = json.loads(text, parse_constant=lambda _: None, strict=False)
        return decoder.decode(json.dumps(value, ensure_ascii=False).encode(errors="replace"))
    except (msgspec.DecodeError, ValueError, RecursionError):
        return None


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
    return float(value) if type(value) in (int, float) and 0 <= value < 1e15 and math.isfinite(value) else None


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
    return separator.join(part["text"] for part in objects(content) if type(part.get("text")) is str)


def text_if_plain(content: Any) -> Any:
    """A tool's result: its text if it has only text parts, else as it is."""
    parts = objects(content)
    return joined_text(parts, "\n") if parts and all(type(part.get("text")) is str for part in parts) else content


def error(value: Any) -> str | None:
    if not value:
        return None
    return name(value) or name(obj(value).get("message")) or encode(value)
