"""Defines `Limits`, how their values are checked, and the errors that they raise."""

import dataclasses
import math
import numbers
from typing import Any

from otel_agent.base.guard import Refusal

# The lowest value of each limit. Its type is the limit's type.
MIN_VALUES: dict[str, float] = {
    "max_cost_usd": 0.0,
    "max_tokens": 0,
    "max_llm_calls": 0,
    "max_tool_calls": 0,
    "max_repeats": 1,
    "max_seconds": 0.0,
}
# How a message says what has been used of each limit
_USAGE_TEMPLATES = {
    "max_cost_usd": "has cost ${:,.6g}",
    "max_tokens": "has used {:,} tokens",
    "max_llm_calls": "has made {:,} model calls",
    "max_tool_calls": "has made {:,} tool calls",
    "max_repeats": "has repeated a step {:,} times, with nothing new",
    "max_seconds": "has run for {:,.4g} seconds",
}


def checked_value(name: str, value: object) -> Any:
    """Check a value for the named limit, and return it in the limit's type. Raises ValueError."""
    minimum = MIN_VALUES[name]
    must_be_whole = type(minimum) is int
    number = _as_float(value)
    is_in_range = minimum <= number < math.inf
    if is_in_range and not must_be_whole:
        return number
    if is_in_range and number.is_integer():
        return int(number)
    expected = "a whole number" if must_be_whole else "a number"
    raise ValueError(f"expected {expected}, {minimum:g} or more, not {value!r}")


def _as_float(value: object) -> float:
    """Return a real number as a float. Return NaN for anything else, and for a bool."""
    if isinstance(value, bool):
        return math.nan
    if isinstance(value, numbers.Number) and hasattr(value, "__float__"):
        return float(value)
    return math.nan


def describe(name: str, value: float, maximum: float) -> str:
    """Say how much of a limit is used, as in `has made 3 model calls (max_llm_calls is 3)`."""
    usage = _USAGE_TEMPLATES[name].format(value)
    if value == 1:
        usage = usage.removesuffix("s")
    return f"{usage} ({name} is {maximum:,.15g})"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Limits:
    """The most that a chat or a session may use. A chat's sub-agents count towards its limits.

    With `warn_only`, reaching a limit logs a warning and stops nothing.
    """

    max_cost_usd: float | None = None
    max_tokens: int | None = None
    max_llm_calls: int | None = None
    max_tool_calls: int | None = None
    max_repeats: int | None = None
    max_seconds: float | None = None
    warn_only: bool = False

    def __post_init__(self) -> None:
        for name, value in maxima(self).items():
            try:
                object.__setattr__(self, name, checked_value(name, value))
            except ValueError as error:
                raise ValueError(f"{name}: {error}") from None


def maxima(limits: Limits) -> dict[str, float]:
    """Return the limits that are set, by name."""
    values = {name: getattr(limits, name) for name in MIN_VALUES}
    return {name: value for name, value in values.items() if value is not None}


def checked(limits: object) -> Limits | None:
    """Return a user's `limits` argument. Raises TypeError unless it is `Limits` or None."""
    if limits is not None and not isinstance(limits, Limits):
        raise TypeError(
            f"limits: expected Limits(max_cost_usd=..., ...), not a {type(limits).__name__}"
        )
    return limits


class CannotEnforce(Refusal, RuntimeError):
    """Raised in place of running without a limit that the user has set."""


class LimitExceeded(Refusal):
    """Raised in place of a model call or a tool call, once a limit is reached.

    `limit` is the limit's name, such as "max_cost_usd". `value` is what was used, and `maximum`
    is what was allowed.
    """

    def __init__(
        self,
        message: str,
        limit: str = "",
        value: float = 0,
        maximum: float = 0,
        trace_id: str | None = None,
    ) -> None:
        super().__init__(message)
        self.limit = limit
        self.value = value
        self.maximum = maximum
        self.trace_id = trace_id
