"""The program's values as plain data: copied at once, bounded in size, and never consumed."""

import dataclasses
import datetime
import decimal
import enum
import math
import os
import re
import uuid
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

MAX_CHARACTERS = 1_000_000
_MAX_DEPTH = 32
_MIN_TEXT_CHARACTERS = 200  # which a text keeps even when the copy is full
_ITEM_CHARACTERS = 16  # what an item counts for, so that a huge list of small things is bounded too
_INTEGER_BOUND = 1 << 63
# The note that `cut` leaves at the end of a text, such as "[cut: 120 more characters]"
_CUT_NOTE = re.compile(r"\[cut: ([0-9]+) more characters]\Z")
_CUT_NOTE_CHARACTERS = 50
_COLLECTIONS = (list, tuple, set, frozenset)
# For these, `str` reads better than `repr`.
_READ_AS_TEXT = (
    datetime.date,
    datetime.time,
    datetime.timedelta,
    decimal.Decimal,
    uuid.UUID,
    os.PathLike,
)


def clean(text: str) -> str:
    """Replace any half of a surrogate pair, which no encoder accepts."""
    if text.isascii():
        return text
    return text.encode(errors="replace").decode()


def cut(text: str, length: int) -> str:
    """Keep the start of a text, and say how much is missing, with what an earlier cut has taken."""
    earlier_note = _CUT_NOTE.search(text, max(0, len(text) - _CUT_NOTE_CHARACTERS))
    if earlier_note is None:
        missing = len(text) - length
    else:
        length = min(length, earlier_note.start())
        missing = earlier_note.start() - length + int(earlier_note[1])
    return f"{text[:length]}[cut: {missing} more characters]"


def describe(value: object, how: Callable[[Any], str] = repr) -> str:
    """Return `how(value)` as clean text, or the name of the value's type if that fails."""
    try:
        return clean(how(value))
    except Exception:
        return f"<{type(value).__name__}>"


def label(value: object) -> str:
    """Return a name or an id as text. Users also give one as a number, a UUID or an enum."""
    if isinstance(value, enum.Enum):
        value = value.value
    return describe(value, str)


def fits_64_bits(number: int) -> bool:
    return abs(number) < _INTEGER_BOUND


class PlainCopy:
    """A copy of any value that holds only what JSON can.

    `value` is the copy, and `size` is about how many characters it has. Whatever goes beyond
    MAX_CHARACTERS is replaced by a note.
    """

    def __init__(self, value: object) -> None:
        self.size = 0
        self._ancestors: set[int] = set()  # the ids of the containers that are being copied
        self.value = self._copy(value)

    def _copy(self, value: object) -> Any:
        """Copy a value, guarding against cycles, depth and errors."""
        self.size += _ITEM_CHARACTERS
        if type(value) is str:
            return self._copy_text(value)
        if value is None or type(value) is bool:
            return value
        if id(value) in self._ancestors:
            return "[cut: it contains itself]"
        if len(self._ancestors) >= _MAX_DEPTH:
            return "[cut: nested too deeply]"
        self._ancestors.add(id(value))
        try:
            return self._copy_by_type(value)
        except Exception:  # the value's own code failed, or another thread changed it
            return f"<{type(value).__name__}>"
        finally:
            self._ancestors.discard(id(value))

    def _copy_by_type(self, value: object) -> Any:
        if isinstance(value, enum.Enum):
            return self._copy(value.value)
        if isinstance(value, str):
            return self._copy_text(str.__str__(value))
        if isinstance(value, int):
            return int(value) if fits_64_bits(value) else self._copy_text(describe(value))
        if isinstance(value, float):
            return float(value) if math.isfinite(value) else str(float(value))
        if isinstance(value, bytes | bytearray | memoryview):
            return f"<{len(value)} bytes>"
        if isinstance(value, Mapping):
            return self._copy_fields(value.items())
        for built_in in _COLLECTIONS:
            if isinstance(value, built_in):
                return self._copy_items(value, built_in)
        return self._copy_object(value)

    def _copy_object(self, value: object) -> Any:
        """Copy the fields of a dataclass or a Pydantic model, and describe anything else."""
        # A field that is kept out of the repr is often a secret.
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            names = [field.name for field in dataclasses.fields(value) if field.repr]
            return self._copy_fields((name, getattr(value, name)) for name in names)
        if hasattr(type(value), "__pydantic_fields__"):
            return self._copy_fields(value.__repr_args__())  # type: ignore[attr-defined]
        if isinstance(value, _READ_AS_TEXT):
            return self._copy_text(describe(value, str))
        return self._copy_text(describe(value))

    def _copy_items(self, collection: Collection[object], built_in: Any) -> list[Any]:
        """Copy a collection, which is of the type `built_in` or of a subclass."""
        items: list[Any] = []
        for item in built_in.__iter__(collection):  # a subclass's own `__iter__` might consume it
            if self.size > MAX_CHARACTERS:
                items.append(f"[cut: {len(collection) - len(items)} more items]")
                break
            items.append(self._copy(item))
        return items

    def _copy_fields(self, pairs: Iterable[tuple[object, object]]) -> dict[str, Any]:
        fields = {}
        for key, item in pairs:
            if self.size > MAX_CHARACTERS:
                fields["[cut]"] = "more fields"
                break
            name = self._copy_text(label(key))
            fields[name] = self._copy(item)
        return fields

    def _copy_text(self, text: str) -> str:
        room = max(MAX_CHARACTERS - self.size, _MIN_TEXT_CHARACTERS)
        if len(text) > room:
            text = cut(text, room)
        self.size += len(text)
        return clean(text)
