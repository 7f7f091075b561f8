"""`Limits` and `LimitExceeded`."""

import dataclasses
import math
import numbers
from typing import Any

from otel_agent.base.guard import Refusal

# Limit: the least that it may be, of the type that it has
LEAST: dict[str, float] = {
    "max_cost_usd": 0.0,
    "max_tokens": 0,
    "max_llm_calls": 0,
    "max_tool_calls": 0,
    "max_repeats": 1,
    "max_seconds": 0.0,
}
_FIGURES = {
    "max_cost_usd": "has cost ${:,.6g}",
    "max_tokens": "has used {:,} tokens",
    "max_llm_calls": "has made {:,} model calls",
    "max_tool_calls": "has made {:,} tool calls",
    "max_repeats": "has repeated a tool call {:,} times, with nothing new",
    "max_seconds": "has run for {:,.4g} seconds",
}


def amount(name: str, value: object) -> Any:
    """Raises ValueError."""
    least = LEAST[name]
    number = (
        float(value)
        if isinstance(value, numbers.Number) and hasattr(value, "__float__")
        else math.nan
    )
    if isinstance(value, bool) or not least <= number < math.inf or type(least)(number) != number:
        raise ValueError(
            f"expected a {'whole ' * (type(least) is int)}number, {least:g} or more, not {value!r}"
        )
    return type(least)(number)


def describe(name: str, value: float, maximum: float) -> str:
    figure = _FIGURES[name].format(value)
    return f"{figure.removesuffix('s') if value == 1 else figure} ({name} is {maximum:,.15g})"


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
                object.__setattr__(self, name, amount(name, value))
            except ValueError as error:
                raise ValueError(f"{name}: {error}") from None


def maxima(limits: Limits) -> dict[str, float]:
    """Those that are set."""
    return {name: value for name in LEAST if (value := getattr(limits, name)) is not None}


def checked(limits: object) -> Limits | None:
    if limits is not None and not isinstance(limits, Limits):
        raise TypeError(
            f"limits: expected Limits(max_cost_usd=..., ...), not a {type(limits).__name__}"
        )
    return limits


class CannotEnforce(Refusal, RuntimeError):
    """Raised in place of running without a limit that the user has set."""


class LimitExceeded(Refusal):
    """Raised in place of a model call or a tool call, once a limit is reached.

    `limit` is the limit's name, such as "max_cost_usd". `value` is what was used, and `maximum` is what was allowed.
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
        self.limit, self.value, self.maximum, self.trace_id = limit, value, maximum, trace_id
