"""The program's values as plain data: copied at once, bounded in size, and never consumed."""

import dataclasses
import datetime
import decimal
import enum
import math
import os
import re
import uuid
from collections.abc import Callable, Iterable, Mapping
from typing import Any

MAX_CHARACTERS = 1_000_000
_MAX_DEPTH = 32
_ITEM_CHARACTERS = 16  # what an item counts for, so that a huge list of small things is bounded too
_CUT_NOTE = re.compile(r"\[cut: ([0-9]+) more characters]\Z")
_CUT_NOTE_CHARACTERS = 50
_READ_AS_TEXT = (
    datetime.date,
    datetime.time,
    datetime.timedelta,
    decimal.Decimal,
    uuid.UUID,
    os.PathLike,
)


def clean(text: str) -> str:
    """Without halves of surrogate pairs, which no encoder accepts."""
    return text if text.isascii() else text.encode(errors="replace").decode()


def cut(text: str, length: int) -> str:
    """Keep the start of a text, and say how much is missing, with what an earlier cut has taken."""
    earlier = _CUT_NOTE.search(text, max(0, len(text) - _CUT_NOTE_CHARACTERS))
    if earlier is None:
        return f"{text[:length]}[cut: {len(text) - length} more characters]"
    length = min(length, earlier.start())
    return f"{text[:length]}[cut: {earlier.start() - length + int(earlier[1])} more characters]"


def describe(value: object, how: Callable[[object], str] = repr) -> str:
    try:
        return clean(how(value))
    except Exception:
        return f"<{type(value).__name__}>"


def label(value: object) -> str:
    """A name or an id, which users also give as a number, a UUID or an enum."""
    return describe(value.value if isinstance(value, enum.Enum) else value, str)


class PlainCopy:
    def __init__(self, value: object) -> None:
        self.size = 0
        self._within: set[int] = set()
        self.value = self._copy(value)

    def _copy(self, value: object) -> Any:
        self.size += _ITEM_CHARACTERS
        if type(value) is str:
            return self._text(value)
        if value is None or type(value) is bool:
            return value
        if id(value) in self._within or len(self._within) >= _MAX_DEPTH:
            return (
                "[cut: it contains itself]"
                if id(value) in self._within
                else "[cut: nested too deeply]"
            )
        self._within.add(id(value))
        try:
            return self._convert(value)
        except Exception:  # the value's own code failed, or another thread changed it
            return f"<{type(value).__name__}>"
        finally:
            self._within.discard(id(value))

    def _convert(self, value: object) -> Any:
        if isinstance(value, enum.Enum):
            return self._copy(value.value)
        if isinstance(value, str):
            return self._text(str.__str__(value))
        if isinstance(value, int):
            return int(value) if abs(value) < 1 << 63 else self._text(describe(value))
        if isinstance(value, float):
            return float(value) if math.isfinite(value) else str(float(value))
        if isinstance(value, bytes | bytearray | memoryview):
            return f"<{len(value)} bytes>"
        if isinstance(value, Mapping):
            return self._fields(value.items())
        if isinstance(value, list | tuple | set | frozenset):
            items: list[Any] = []
            kind: Any = next(
                kind for kind in (list, tuple, set, frozenset) if isinstance(value, kind)
            )
            for item in kind.__iter__(value):  # a subclass's own might consume it
                if self.size > MAX_CHARACTERS:
                    items.append(f"[cut: {len(value) - len(items)} more items]")
                    break
                items.append(self._copy(item))
            return items
        # A field that is kept out of the repr is often a secret.
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            return self._fields(
                (f.name, getattr(value, f.name)) for f in dataclasses.fields(value) if f.repr
            )
        if hasattr(type(value), "__pydantic_fields__"):
            return self._fields(value.__repr_args__())  # type: ignore[attr-defined]
        return self._text(describe(value, str if isinstance(value, _READ_AS_TEXT) else repr))

    def _fields(self, pairs: Iterable[tuple[object, object]]) -> dict[str, Any]:
        fields = {}
        for key, item in pairs:
            if self.size > MAX_CHARACTERS:
                fields["[cut]"] = "more fields"
                break
            name = self._text(label(key))
            fields[name] = self._copy(item)
        return fields

    def _text(self, text: str) -> str:
        room = max(MAX_CHARACTERS - self.size, 200)
        if len(text) > room:
            text = cut(text, room)
        self.size += len(text)
        return clean(text)
