"""What a score is, wherever it comes from."""

import numbers
import re
from typing import Any, NamedTuple

MAX_CHARACTERS, MAX_COMMENT_CHARACTERS = 200, 20_000
_MAX_SIZE = 1e15


class Rating(NamedTuple):
    name: str
    value: float | None
    label: str | None


def rating(name: object, value: object) -> Rating:
    """Raises ValueError."""
    if not isinstance(name, str) or not _fits(name) or re.search("[=<>]", name):
        raise ValueError(
            f"its name must be text of at most {MAX_CHARACTERS} characters, without =, < or >"
        )
    if getattr(value, "shape", None) == ():  # NumPy's bool is no number
        value = value.item()  # type: ignore[attr-defined]
    if isinstance(value, str) and re.fullmatch(
        r"true|false|-?\d{1,15}(\.\d+)?", typed := value.strip().lower(), re.ASCII
    ):
        value = float({"true": 1, "false": 0}.get(typed, typed))  # as a form sends it
    if isinstance(value, str) and _fits(value):
        return Rating(name.strip(), None, value.strip())
    if isinstance(value, numbers.Number) and not isinstance(value, complex) and _is_small(value):
        return Rating(name.strip(), float(value), None)  # type: ignore[arg-type]
    raise ValueError(
        f"its value must be a bool, a number below 1e15, or a label of 1 to {MAX_CHARACTERS} characters"
    )


def trace_id(given: object) -> str:
    """As the store has it. Raises ValueError."""
    text = f"{given:032x}" if type(given) is int else str(given).strip().lower()
    if not re.fullmatch("(?!0{32})[0-9a-f]{32}", text):
        raise ValueError("its trace id must be 32 hex digits, as otel_agent.trace_id() returns it")
    return text


def _is_small(number: Any) -> bool:
    return bool(number == number and abs(number) < _MAX_SIZE)  # NaN differs from itself


def _fits(text: str) -> bool:
    return 0 < len(text.strip()) <= MAX_CHARACTERS
