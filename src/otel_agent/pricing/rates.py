"""The rates of a model, apart from the price table, which is slow to import."""

from typing import NamedTuple


class Rates(NamedTuple):
    """What one token of each kind costs, in USD."""

    input: float
    cache_read: float
    cache_write: float
    long_cache_write: float
    output: float
    reasoning: float

    def times(self, factor: float) -> "Rates":
        return Rates._make(rate * factor for rate in self)

    def input_cost(self, tokens: int, *, read: int, written: int) -> float:
        """Return the cost of a prompt, of which some was read from the cache and some written."""
        plain = tokens - read - written
        return read * self.cache_read + written * self.cache_write + plain * self.input
