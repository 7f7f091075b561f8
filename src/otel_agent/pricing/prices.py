"""What a call cost: the provider's own word, else the user's prices, else genai-prices at the call's date."""

import fnmatch
import functools
import itertools
import re
import time
from collections.abc import Mapping
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any, NamedTuple

import genai_prices
from genai_prices.data_snapshot import get_snapshot
from genai_prices.types import ModelInfo, ModelPrice, Tier, TieredPrices

from otel_agent.base import attributes as attr
from otel_agent.pricing.providers import Providers, is_listed, price_id, seller, spellings
from otel_agent.protocols.types import Charge, Response, Usage

_SNAPSHOT_DATE = re.compile(r"[-@](\d{4}-\d\d-\d\d|\d{8})$")
# Prices change by date and by time of day, always on a quarter of an hour.
_SLOT_SECONDS = 900
_DEARER_LONG_WRITES = re.compile(
    r"gpt-(5\.6|6|6\.1)-"
)  # for Claude and later GPTs it is twice the input
_CACHING = ("read", "write", "write_1h")
# We take a gateway for one of these by its SDK or by the model that was asked for, and it may serve another.
_OFTEN_GUESSED = ("openai", "anthropic", "gcp.gemini", "x_ai")
# These cost several times what text does. An image in a prompt costs the same, unless it has a price of its own.
_NOT_AS_TEXT = ("input_audio", "input_video", "output_audio", "output_image", "output_video")
# The list gives one rate for all that goes into Gemini, and one for a model that makes only one kind of output.
_ONE_RATE = {
    "input": re.compile(r"gemini|gpt-6\.3|transcribe"),
    "output": re.compile(r"-tts|-translate|gpt-image"),
}


class Quote(NamedTuple):
    """In USD. None is unknown."""

    cost: float | None = None
    cache_saved: float | None = (
        None  # against the same call with no cache; negative while the cache is being filled
    )
    input_price: float | None = None  # of a million tokens
    cache_read_price: float | None = None

    @property
    def attributes(self) -> dict[str, float]:
        keys = (attr.COST, attr.CACHE_SAVED, attr.INPUT_PRICE, attr.CACHE_READ_PRICE)
        return {key: value for key, value in zip(keys, self, strict=True) if value is not None}


@functools.cache
def prepare() -> None:
    """Load the table and compile its patterns, which the first call would otherwise wait for."""
    Providers({}).identify("", None, "", "")
    for provider, model in (("openai", "gpt-5"), ("anthropic", "claude-haiku-4-5")):
        Prices({}).quote(provider, model, Response(charges=[Charge(Usage(1, 1))]), time.time_ns())


class Prices:
    def __init__(self, own: Mapping[str, Mapping[str, float]]) -> None:
        self._own = {name.lower(): _own_price(rates) for name, rates in own.items()}
        self._tariff = functools.lru_cache(maxsize=256)(self._find_tariff)

    def quote(
        self, provider: str, request_model: str | None, response: Response, at_ns: int
    ) -> Quote:
        """The cost is unknown if any part of the charge is."""
        total, saved, prices = response.stated_fee, 0.0, None
        slot = at_ns // 1_000_000_000 // _SLOT_SECONDS
        unlisted = Quote(response.stated_cost)
        for charge in response.charges:
            models = (charge.model, None) if charge.model else (response.model, request_model)
            tariff = self._tariff(provider, *models, response.price_context, slot)
            if (
                tariff is None
                or charge.usage.output is None
                or (charge.units and not tariff.covers(charge))
            ):
                return unlisted
            try:
                total += (cost := tariff.cost(charge))
                if charge.usage.cache_read or charge.usage.cache_write:
                    saved += tariff.cost(_without_cache(charge)) - cost
                prices = prices or tariff.input_prices(charge.usage.input)
            except ValueError:  # the counts contradict each other
                return unlisted
        if prices is None:
            return unlisted
        return Quote(
            round(total, 12) if unlisted.cost is None else unlisted.cost, round(saved, 12), *prices
        )

    def has_own(self, provider: str, models: list[str]) -> bool:
        return self._own_match(provider, models) is not None

    def _find_tariff(
        self,
        provider: str,
        served: str | None,
        requested: str | None,
        context: tuple[tuple[str, str], ...],
        slot: int,
    ) -> "_Tariff | None":
        # The requested model stands in only when nothing else was named: a router may have served another.
        given = (
            [served, _SNAPSHOT_DATE.sub("", served)] if served else [requested] if requested else []
        )
        if (
            provider == "aws.bedrock" and requested
        ):  # only its own id tells a regional price from a global one
            given.insert(0, requested)
        # The user's price for a deployment name or an alias also overrides the table.
        if price := self._own_match(provider, given) or self._own_match(
            provider, [requested] if requested else []
        ):
            return _Tariff(price, served or requested or "")
        is_a_guess = provider != "ollama" and (
            provider in _OFTEN_GUESSED or not is_listed(provider)
        )
        sellers = dict.fromkeys(
            filter(None, [provider, *(map(seller, given) if is_a_guess else ())])
        )
        for one, name in itertools.product(
            sellers, [name for model in given for name in spellings(model)]
        ):
            try:
                listing, model = get_snapshot().find_provider_model(name, None, price_id(one), None)
            except LookupError:
                continue
            # Service tiers are the maker's, and do not carry over to a reseller.
            variant = dict(context) if any(model is listed for listed in listing.models) else None
            price = _in_tier(model, datetime.fromtimestamp(slot * _SLOT_SECONDS, UTC), variant)
            return _Tariff(_with_long_writes(price, model.id), model.id)
        return None

    def _own_match(self, provider: str, models: list[str]) -> ModelPrice | None:
        names = [
            name.lower()
            for model in models
            for one in spellings(model)
            for name in (f"{provider}/{one}", one)
        ]
        exact = (self._own[name] for name in names if name in self._own)
        globbed = (price for glob, price in self._own.items() if fnmatch.filter(names, glob))
        return next(exact, None) or next(globbed, None)


def _without_cache(charge: Charge) -> Charge:
    usage, units = (
        charge.usage,
        {name: n for name, n in charge.units.items() if not name.startswith("cache_")},
    )
    all_input = usage.uncached_input + usage.cache_read + usage.cache_write
    return Charge(Usage(all_input, usage.output, reasoning=usage.reasoning), units=units)


def _in_tier(model: ModelInfo, at: datetime, variant: dict[str, str] | None) -> ModelPrice:
    """The list has a tier only from the day on which it was looked up. It held before, if the standard price did."""
    price, now = model.get_prices(at, variant), datetime.now(UTC)
    is_standard = variant and _rates(price) == _rates(model.get_prices(at)) == _rates(
        model.get_prices(now)
    )
    return model.get_prices(now, variant) if is_standard and at < now else price


def _with_long_writes(price: ModelPrice, model: str) -> ModelPrice:
    """The list often leaves out the price of a long-lived cache write, which is a multiple of the input's."""
    rates = _rates(price)
    if "cache_write_1h_mtok" in rates or not rates.keys() >= {"cache_write_mtok", "input_mtok"}:
        return price
    factor = Decimal("2.5") if _DEARER_LONG_WRITES.search(model) else 2
    if isinstance(rate := rates["input_mtok"], TieredPrices):
        tiers = [Tier(tier.start, factor * tier.price) for tier in rate.tiers]
        return ModelPrice(**rates, cache_write_1h_mtok=TieredPrices(factor * rate.base, tiers))
    return ModelPrice(**rates, cache_write_1h_mtok=factor * rate)


def _rates(price: ModelPrice) -> dict[str, Any]:
    return {
        name: rate
        for name, rate in vars(price).items()
        if rate is not None and not name.startswith("_")
    }


def _own_price(rates: Mapping[str, float]) -> ModelPrice:
    if "cache_write_1h" in rates:  # genai-prices wants the general rate beside the special one
        rates = {"cache_write": rates["input"], **rates}
    if "input_audio" in rates:  # and one for what is both audio and cached
        rates = {
            **rates,
            **{
                f"cache_audio_{way}": rates["input_audio"]
                for way in _CACHING
                if f"cache_{way}" in rates
            },
        }
    return ModelPrice(**{f"{name}_mtok": Decimal(str(rate)) for name, rate in rates.items()})


class _Tariff:
    """One model's prices at one time.

    genai-prices takes 100 us for a sum. Within a long-context tier the sum is linear in the token
    counts, so we ask it once for what one more token of each kind costs, and multiply.
    """

    def __init__(self, price: ModelPrice, model: str) -> None:
        self._price, rates = price, _rates(price)
        unlisted = [
            kind for kind in _NOT_AS_TEXT if f"{kind}_mtok" not in rates and any(rates.values())
        ]
        self._unpriced = [
            f"{kind}_tokens"
            for kind in unlisted
            if not _ONE_RATE[kind.partition("_")[0]].search(model)
        ]
        tiered = [value for value in vars(price).values() if isinstance(value, TieredPrices)]
        self._thresholds = sorted(
            {tier.start for value in tiered for tier in value.tiers}, reverse=True
        )
        self._rates: dict[int, list[float]] = {}

    def covers(self, charge: Charge) -> bool:
        return not any(map(charge.units.get, self._unpriced))

    def cost(self, charge: Charge) -> float:
        usage = charge.usage
        output = usage.output or 0
        write_1h, reasoning = (
            min(charge.long_cache_write, usage.cache_write),
            min(usage.reasoning, output),
        )
        counts = (
            usage.uncached_input,
            usage.cache_read,
            usage.cache_write,
            write_1h,
            output,
            reasoning,
        )
        if charge.units:
            return float(self._ask(*counts, **charge.units))
        fee, *rates = self._tier(sum(counts[:3]))
        return fee + sum(map(float.__mul__, rates, counts))

    def input_prices(self, all_input: int) -> tuple[float, float]:
        """Of a million tokens: uncached, and read from the cache."""
        rates = self._tier(all_input)
        return round(rates[1] * 1e6, 9), round(rates[2] * 1e6, 9)

    def _tier(self, all_input: int) -> list[float]:
        threshold = next((start for start in self._thresholds if all_input > start), 0)
        return self._rates.get(threshold) or self._measure(threshold)

    def _measure(self, threshold: int) -> list[float]:
        base = (threshold + 1, 0, 1, 0, 1, 0)
        cost = self._ask(*base)
        rates = [
            self._ask(*(n + (i == kind) for i, n in enumerate(base))) - cost
            for kind in range(len(base))
        ]
        fee = cost - sum(rate * n for rate, n in zip(rates, base, strict=True))
        self._rates[threshold] = [float(value) for value in (fee, *rates)]
        return self._rates[threshold]

    def _ask(self, *counts: int, **units: int) -> Decimal:
        uncached, read, write, write_1h, output, reasoning = counts
        usage = genai_prices.Usage(
            input_tokens=uncached + read + write,
            cache_read_tokens=read,
            cache_write_tokens=write,
            cache_write_5m_tokens=write - write_1h,
            cache_write_1h_tokens=write_1h,
            output_tokens=output,
            output_reasoning_tokens=reasoning,
            **units,
        )
        return self._price.calc_price(usage)["total_price"]
