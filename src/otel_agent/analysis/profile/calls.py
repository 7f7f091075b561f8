"""A call as a what-if sees it: its prompt, its output, and the prices and the cache that apply."""

from typing import Literal, NamedTuple

from msgspec import Struct

from otel_agent.analysis.profile.cache_rules import CacheRules, MarkedPart
from otel_agent.analysis.profile.price_lists import PriceList
from otel_agent.analysis.profile.prompts import Link, Prompt, tools_in
from otel_agent.store.read.records import CallRecord

CacheSetting = Literal["on", "1h"]


class CacheUse(NamedTuple):
    """Counts the tokens of a prompt that were read from the cache, and that were written to it."""

    read: int = 0
    written: int = 0
    is_long: bool = False  # what was written is kept for an hour or more, at a higher price

    @property
    def end(self) -> int:
        return self.read + self.written


class Mark(NamedTuple):
    """Says where a request ends what an opt-in cache is to hold."""

    part: MarkedPart
    history_tokens: int = 0  # before a mark on the common start


class Overlap(NamedTuple):
    """Compares a prompt with the earlier one that has most of its start."""

    shared: int = 0  # tokens
    lost: int = 0  # the earlier prompt's other tokens


class Recorded(Struct):
    """Holds how a call really went. A change leaves it as it is."""

    prompt: Prompt
    rules: CacheRules
    use: CacheUse
    overlap: Overlap = Overlap()


class Call(Struct, eq=False):
    """Holds all that the cost of a call depends on."""

    record: CallRecord
    recorded: Recorded
    has_messages: bool  # otherwise all of its prompt is unseen
    prompt: Prompt
    previous: CallRecord | None  # the call that it goes on from
    output: int  # with reasoning
    reasoning: int
    model: str | None
    prices: PriceList | None
    rules: CacheRules
    cache: CacheSetting | None = None  # None means that it is used as it really was
    mark: Mark | None = None  # if `cache` is set, and it is an opt-in one
    extra_usd: float = 0.0  # what it cost beyond its tokens, such as fees

    def cost(self, use: CacheUse) -> float | None:
        """Return what the call costs with this use of the cache, or None if it has no prices."""
        if self.prices is None:
            return None
        tokens = self.prompt.tokens
        rates = self.prices.rates(tokens)
        usd = rates.input_cost(tokens, read=use.read, written=use.written)
        if use.is_long:
            usd += use.written * (rates.long_cache_write - rates.cache_write)
        usd += (self.output - self.reasoning) * rates.output + self.reasoning * rates.reasoning
        return usd + self.extra_usd


class EarlierCalls:
    """Goes through a list of calls, and finds the earlier ones that a prompt may begin like."""

    def __init__(self) -> None:
        self._by_record: dict[CallRecord | None, Call] = {}
        self._latest_by_start: dict[tuple[str | None, Link], Call] = {}

    def add(self, call: Call) -> None:
        self._by_record[call.record] = call
        head = call.prompt.head
        self._latest_by_start[call.model, tools_in(head)] = call
        self._latest_by_start[call.model, head] = call

    def previous(self, call: Call) -> Call | None:
        """Return the call that a call goes on from, if it went to the same model."""
        previous = self._by_record.get(call.previous)
        if previous and previous.model == call.model:
            return previous
        return None

    def alike(self, call: Call) -> Call | None:
        """Return the latest call with the same head, or else with the same tools."""
        head = call.prompt.head
        same_head = self._latest_by_start.get((call.model, head))
        return same_head or self._latest_by_start.get((call.model, tools_in(head)))

    def overlap(self, call: Call) -> Overlap:
        previous = self.previous(call)
        best = _overlap(call, previous)
        if previous and not best.lost:
            return best
        other = _overlap(call, self.alike(call))
        if other.shared > best.shared:
            return other
        return best


def _overlap(call: Call, earlier: Call | None) -> Overlap:
    if earlier is None:
        return Overlap()
    shared = call.prompt.shared_tokens(earlier.prompt)
    return Overlap(shared, lost=max(0, earlier.prompt.tokens - shared))
