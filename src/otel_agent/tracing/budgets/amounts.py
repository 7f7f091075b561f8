"""The amounts that a model call counts for, before and after it has ended."""

from typing import NamedTuple

# The names of the limits, as in `Limits`
MODEL_CALLS = "max_llm_calls"
TOOL_CALLS = "max_tool_calls"
COST = "max_cost_usd"
TOKENS = "max_tokens"
REPEATS = "max_repeats"
SECONDS = "max_seconds"

# These limits can be kept only if each call reports its usage.
USAGE_LIMITS = frozenset({COST, TOKENS})

# Sums of costs are rounded, so that the error of floating point cannot breach a limit.
COST_DECIMALS = 12


class Amount(NamedTuple):
    """A cost and a number of tokens. The cost is None if it is unknown."""

    cost_usd: float | None
    tokens: int

    def of(self, limit: str) -> float:
        """Return the part that counts against one of the `USAGE_LIMITS`."""
        if limit == COST:
            return self.cost_usd or 0
        return self.tokens


class Estimate(NamedTuple):
    """What a call that has not ended will probably spend, and the most that it may."""

    likely: Amount
    most: Amount
    unpriced_reason: str | None = None  # why a cost limit cannot be kept with its model


class Spending(NamedTuple):
    """What a call that has ended counts for."""

    amount: Amount
    is_estimate: bool = False
    unpriced_reason: str | None = None  # why a cost limit cannot be kept after it
    is_replayed: bool = False
