"""Working out what a charge costs at one model's prices."""

import operator
import re
from decimal import Decimal
from typing import Any, NamedTuple

import genai_prices
from genai_prices.types import ModelPrice, TieredPrices

from otel_agent.pricing.rates import Rates
from otel_agent.protocols.types import Charge

# These tokens cost several times what text does, so they need a rate of their own. An image in a
# prompt is not among them: without a rate of its own, it costs the same as text.
_NOT_BILLED_AS_TEXT = ("input_audio", "input_video", "output_audio", "output_image", "output_video")
# For these models the price table's one rate covers every kind of token in that direction: all
# that goes into Gemini, and the output of a model that makes only one kind.
_MODELS_WITH_ONE_RATE = {
    "input": re.compile(r"gemini|gpt-6\.3|transcribe"),
    "output": re.compile(r"-tts|-translate|gpt-image"),
}
# The rates for what is counted in place of tokens, each with the unit that it is for
_OTHER_UNITS = {
    "input_mchars": "input_characters",
    "audio_hours": "input_audio_seconds",
    "input_audio_hours": "input_audio_seconds",
    "input_document_kpages": "input_document_pages",
    "rerank_searches_kcount": "rerank_searches",
}
_FEE_PER_CALL = "requests_kcount"


class _Tokens(NamedTuple):
    """The counts that a cost depends on."""

    uncached_input: int
    cache_read: int
    cache_write: int
    long_cache_write: int  # a part of `cache_write`
    output: int
    reasoning: int  # a part of `output`

    @property
    def all_input(self) -> int:
        return self.uncached_input + self.cache_read + self.cache_write


class _Tier(NamedTuple):
    """The prices, in USD, for one range of prompt sizes."""

    fee: float  # for the call itself
    per_token: list[float]  # in the order of the fields of `_Tokens`
    rates: Rates


class Tariff:
    """One model's prices at one time.

    genai-prices takes 100 microseconds to work out a cost. Within a long-context tier, the cost is
    linear in the token counts. So we ask it once what one more token of each kind costs, and from
    then on we multiply.
    """

    def __init__(self, price: ModelPrice, model: str) -> None:
        self._price = price
        self._unpriced_units = _unpriced_units(price, model)
        rates = {name for name, rate in rates_of(price).items() if rate}
        self._is_flat = rates <= {_FEE_PER_CALL}  # or free
        self._has_fee_per_call = _FEE_PER_CALL in rates
        self._has_token_rates = any(name.endswith("_mtok") for name in rates)
        self._other_units = {_OTHER_UNITS[name] for name in rates if name in _OTHER_UNITS}
        self._thresholds = _tier_thresholds(price)
        self._tiers: dict[int, _Tier] = {}  # by threshold, measured at first use

    def covers(self, charge: Charge) -> bool:
        """Return whether the charge counts what the price is for, and has no unpriced tokens."""
        if self._is_flat or not self._other_units.isdisjoint(charge.units):
            return True
        if not charge.has_tokens:
            return self._has_fee_per_call
        if not self._has_token_rates:
            return False
        return not any(charge.units.get(unit) for unit in self._unpriced_units)

    def cost(self, charge: Charge) -> float:
        """Return the cost in USD. Raise ValueError if the counts contradict each other."""
        usage = charge.usage
        output = usage.output or 0
        tokens = _Tokens(
            uncached_input=usage.uncached_input,
            cache_read=usage.cache_read,
            cache_write=usage.cache_write,
            long_cache_write=min(charge.long_cache_write, usage.cache_write),
            output=output,
            reasoning=min(usage.reasoning, output),
        )
        if charge.units:
            return float(self._exact_cost(tokens, **charge.units))
        tier = self._tier_for(tokens.all_input)
        token_costs: float = sum(map(operator.mul, tier.per_token, tokens))
        return tier.fee + token_costs

    def rates(self, all_input: int) -> Rates:
        """Return the rates that apply to a call whose prompt has this many tokens."""
        return self._tier_for(all_input).rates

    def _tier_for(self, all_input: int) -> _Tier:
        """Return the tier that a prompt of this many tokens falls in."""
        threshold = 0
        for start in self._thresholds:
            if all_input > start:
                threshold = start
        if threshold not in self._tiers:
            self._tiers[threshold] = self._measure_tier(threshold)
        return self._tiers[threshold]

    def _measure_tier(self, threshold: int) -> _Tier:
        """Find a tier's rates, by adding one token of each kind to a call that is just in it."""
        # The call has a cache write and an output token, so that a part of each can be added.
        base = _Tokens(
            uncached_input=threshold + 1,
            cache_read=0,
            cache_write=1,
            long_cache_write=0,
            output=1,
            reasoning=0,
        )
        base_cost = self._exact_cost(base)
        rates = []
        for kind, count in base._asdict().items():
            one_more = base._replace(**{kind: count + 1})
            rates.append(self._exact_cost(one_more) - base_cost)
        fee = base_cost - sum(rate * count for rate, count in zip(rates, base, strict=True))
        per_token = [float(rate) for rate in rates]
        return _Tier(fee=float(fee), per_token=per_token, rates=_whole_rates(per_token))

    def _exact_cost(self, tokens: _Tokens, /, **units: int) -> Decimal:
        """Ask genai-prices for a cost."""
        usage = genai_prices.Usage(
            input_tokens=tokens.all_input,
            cache_read_tokens=tokens.cache_read,
            cache_write_tokens=tokens.cache_write,
            cache_write_5m_tokens=tokens.cache_write - tokens.long_cache_write,
            cache_write_1h_tokens=tokens.long_cache_write,
            output_tokens=tokens.output,
            output_reasoning_tokens=tokens.reasoning,
            **units,
        )
        return self._price.calc_price(usage)["total_price"]


def _whole_rates(per_token: list[float]) -> Rates:
    """Return the rates of a tier. It has those of long writes and of reasoning as surcharges."""
    uncached, cache_read, cache_write, for_long_write, output, for_reasoning = per_token
    return Rates(
        input=uncached,
        cache_read=cache_read,
        cache_write=cache_write,
        long_cache_write=cache_write + for_long_write,
        output=output,
        reasoning=output + for_reasoning,
    )


def rates_of(price: ModelPrice) -> dict[str, Any]:
    """Return the rates that a price has, by names such as `input_mtok`."""
    return {
        name: rate
        for name, rate in vars(price).items()
        if rate is not None and not name.startswith("_")
    }


def _unpriced_units(price: ModelPrice, model: str) -> list[str]:
    """Return the kinds of token, such as `input_audio_tokens`, whose cost is unknown."""
    rates = rates_of(price)
    unpriced = []
    for kind in _NOT_BILLED_AS_TEXT:
        direction = kind.partition("_")[0]
        if f"{kind}_mtok" not in rates and not _MODELS_WITH_ONE_RATE[direction].search(model):
            unpriced.append(f"{kind}_tokens")
    return unpriced


def _tier_thresholds(price: ModelPrice) -> list[int]:
    """Return the prompt sizes above which some rate changes, the smallest first."""
    thresholds: set[int] = set()
    for rate in vars(price).values():
        if isinstance(rate, TieredPrices):
            thresholds.update(tier.start for tier in rate.tiers)
    return sorted(thresholds)
