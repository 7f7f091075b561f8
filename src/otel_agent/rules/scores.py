"""Checks the parts of a score, wherever it comes from."""

import numbers
import re
from typing import Any, NamedTuple

MAX_CHARACTERS = 200  # of a name or a label
MAX_COMMENT_CHARACTERS = 20_000
_MAX_MAGNITUDE = 1e15

_COMPARISON_SIGN = re.compile("[=<>]")
_DECIMAL = re.compile(r"-?\d{1,15}(\.\d+)?", re.ASCII)
_BOOLEANS = {"true": 1.0, "false": 0.0}
_TRACE_ID = re.compile("(?!0{32})[0-9a-f]{32}")  # all zeros is OpenTelemetry's invalid id


class Rating(NamedTuple):
    """Holds the name of a score, and either its number or its label."""

    name: str
    value: float | None
    label: str | None


def rating(name: object, value: object) -> Rating:
    """Check a score's name and value, and return them as they are stored. Raises ValueError."""
    if not isinstance(name, str) or not _has_valid_length(name) or _COMPARISON_SIGN.search(name):
        raise ValueError(
            f"its name must be text of at most {MAX_CHARACTERS} characters, without =, < or >"
        )
    if getattr(value, "shape", None) == ():  # a NumPy scalar; NumPy's bool is not a Number
        value = value.item()  # type: ignore[attr-defined]
    if isinstance(value, str):  # a form sends everything as text
        value = _number_or_label(value)
    if _is_valid_number(value):
        return Rating(name.strip(), value=float(value), label=None)  # type: ignore[arg-type]
    if isinstance(value, str) and _has_valid_length(value):
        return Rating(name.strip(), value=None, label=value.strip())
    raise ValueError(
        "its value must be a bool, a number below 1e15, "
        f"or a label of 1 to {MAX_CHARACTERS} characters"
    )


def trace_id(given: object) -> str:
    """Return a trace id as the store has it, in 32 hex digits. Raises ValueError."""
    if type(given) is int:
        given = f"{given:032x}"
    text = str(given).strip().lower()
    if not _TRACE_ID.fullmatch(text):
        raise ValueError("its trace id must be 32 hex digits, as otel_agent.trace_id() returns it")
    return text


def _number_or_label(text: str) -> float | str:
    """Return the number that a text such as "0.5" or "true" stands for, or else the text."""
    normalised = text.strip().lower()
    if _DECIMAL.fullmatch(normalised):
        return float(normalised)
    return _BOOLEANS.get(normalised, text)


def _is_valid_number(value: Any) -> bool:
    """Return whether the value is a bool, or a real number that is not too large."""
    is_real = isinstance(value, numbers.Number) and not isinstance(value, complex)
    if not is_real or value != value:  # only NaN differs from itself
        return False
    return bool(abs(value) < _MAX_MAGNITUDE)


def _has_valid_length(text: str) -> bool:
    return 0 < len(text.strip()) <= MAX_CHARACTERS
