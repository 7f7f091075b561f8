"""Finding what a call cost.

A cost that the provider states comes first. Then come the user's own prices, and then the price
table of genai-prices, at the date of the call.
"""

import fnmatch
import functools
import itertools
import re
import time
from collections.abc import Mapping
from datetime import UTC, datetime
from decimal import Decimal
from typing import NamedTuple

from genai_prices.data_snapshot import get_snapshot
from genai_prices.types import ModelInfo, ModelPrice, Tier, TieredPrices

from otel_agent.base import attributes as attr
from otel_agent.pricing import corrections
from otel_agent.pricing.providers import (
    Providers,
    is_listed,
    price_id,
    provider_of_model,
    spellings,
)
from otel_agent.pricing.tariff import Tariff, rates_of
from otel_agent.protocols.types import Charge, Response, Usage

# The end of "gpt-5-2025-08-07" or of "claude-sonnet-4-5@20250929"
_SNAPSHOT_DATE = re.compile(r"[-@](\d{4}-\d\d-\d\d|\d{8})$")
# Prices change by date and by time of day, always on a quarter of an hour. So one tariff holds for
# a whole slot of that length.
_SLOT_SECONDS = 900
_COST_DECIMALS = 12
# A long-lived cache write costs 2.5 times the input for these models. For Claude and for later
# GPTs it costs twice the input.
_MODELS_WITH_COSTLIER_LONG_WRITES = re.compile(r"gpt-(5\.6|6|6\.1)-")
# We take a gateway for one of these providers because of its SDK or of the requested model. The
# gateway may then serve another provider's model.
_OFTEN_GUESSED_PROVIDERS = ("openai", "anthropic", "gcp.gemini", "x_ai")


class Quote(NamedTuple):
    """What a call cost, in USD. None means unknown."""

    cost: float | None = None
    # Compared with the same call without a cache. It is negative while the cache is being filled.
    cache_saved: float | None = None
    input_price: float | None = None  # of a million tokens
    cache_read_price: float | None = None  # of a million tokens

    @property
    def attributes(self) -> dict[str, float]:
        """The known figures, as the attributes of a span."""
        figures = {
            attr.COST: self.cost,
            attr.CACHE_SAVED: self.cache_saved,
            attr.INPUT_PRICE: self.input_price,
            attr.CACHE_READ_PRICE: self.cache_read_price,
        }
        return {key: value for key, value in figures.items() if value is not None}


@functools.cache
def prepare() -> None:
    """Load the price table and compile its patterns, so that the first call need not wait."""
    Providers({}).identify("", None, "", "")
    response = Response(charges=[Charge(Usage(input=1, output=1))])
    for provider, model in (("openai", "gpt-5"), ("anthropic", "claude-haiku-4-5")):
        Prices({}).quote(provider, model, response, time.time_ns())


class Prices:
    """Prices calls, by the user's own prices and the price table."""

    def __init__(self, own: Mapping[str, Mapping[str, float]]) -> None:
        """`own` is the user's [prices] table, whose keys may hold wildcards."""
        self._own_prices = {name.lower(): _as_model_price(rates) for name, rates in own.items()}
        self._cached_tariff = functools.lru_cache(maxsize=256)(self._find_tariff)

    def quote(
        self, provider: str, request_model: str | None, response: Response, at_ns: int
    ) -> Quote:
        """Return what a call cost at the time `at_ns`.

        If any one of its charges cannot be priced, only a cost that the provider stated is known.
        """
        stated_only = Quote(cost=response.stated_cost)
        slot = _slot_of(at_ns)
        total = response.stated_fee
        saved = 0.0
        rates = None  # those of the first charge
        for charge in response.charges:
            tariff = self._tariff_for(charge, provider, request_model, response, slot)
            if tariff is None:
                return stated_only
            try:
                cost = tariff.cost(charge)
                total += cost
                if charge.usage.cache_read or charge.usage.cache_write:
                    saved += tariff.cost(_without_cache(charge)) - cost
                if rates is None:
                    rates = tariff.rates(charge.usage.input)
            except ValueError:  # the counts contradict each other
                return stated_only
        if rates is None:  # there are no charges
            return stated_only
        call_cost = response.stated_cost
        if call_cost is None:
            call_cost = round(total, _COST_DECIMALS)
        return Quote(
            cost=call_cost,
            cache_saved=round(saved, _COST_DECIMALS),
            input_price=round(rates.input * 1e6, 9),
            cache_read_price=round(rates.cache_read * 1e6, 9),
        )

    def tariff(
        self, provider: str, *, served: str | None, requested: str | None, at_ns: int
    ) -> Tariff | None:
        """Return a model's standard tariff at the time `at_ns`, or None if it has none."""
        return self._cached_tariff(provider, served, requested, (), _slot_of(at_ns))

    def has_own(self, provider: str, models: list[str]) -> bool:
        """Return whether the user has set a price for any of these models."""
        return self._own_price(provider, models) is not None

    def _tariff_for(
        self,
        charge: Charge,
        provider: str,
        request_model: str | None,
        response: Response,
        slot: int,
    ) -> Tariff | None:
        """Return the tariff for one charge of a response, or None if it cannot be priced."""
        context = response.price_context
        if charge.model:
            tariff = self._cached_tariff(provider, charge.model, None, context, slot)
        else:
            tariff = self._cached_tariff(provider, response.model, request_model, context, slot)
        if tariff is None or charge.usage.output is None:
            return None
        if not tariff.covers(charge):
            return None
        return tariff

    def _find_tariff(
        self,
        provider: str,
        served: str | None,
        requested: str | None,
        context: tuple[tuple[str, str], ...],
        slot: int,
    ) -> Tariff | None:
        """Look a model up in the user's prices, and then in the price table."""
        models = _models_to_look_up(provider, served=served, requested=requested)
        own_price = self._own_price(provider, models)
        if own_price is None and requested:
            # The user's price for a deployment name or an alias also overrides the table.
            own_price = self._own_price(provider, [requested])
        if own_price is not None:
            return Tariff(own_price, served or requested or "")
        return _listed_tariff(provider, models, context, slot)

    def _own_price(self, provider: str, models: list[str]) -> ModelPrice | None:
        """Return the user's price for one of these models. An exact name wins over a wildcard."""
        names = []
        for spelling in _all_spellings(models):
            names.append(f"{provider}/{spelling}".lower())
            names.append(spelling.lower())
        for name in names:
            if name in self._own_prices:
                return self._own_prices[name]
        for pattern, price in self._own_prices.items():
            if fnmatch.filter(names, pattern):
                return price
        return None


def _slot_of(at_ns: int) -> int:
    return at_ns // 1_000_000_000 // _SLOT_SECONDS


def _models_to_look_up(provider: str, *, served: str | None, requested: str | None) -> list[str]:
    """Return the names under which to look for a call's price, the best first."""
    models = []
    if provider == "aws.bedrock" and requested:
        # Only Bedrock's own id tells a regional price from a global one.
        models.append(requested)
    if served:
        models += [served, _SNAPSHOT_DATE.sub("", served)]
    elif requested:
        # This stands in only if the response names no model: a router may have served another.
        models.append(requested)
    return models


def _all_spellings(models: list[str]) -> list[str]:
    names = []
    for model in models:
        names += spellings(model)
    return names


def _providers_to_look_up(provider: str, models: list[str]) -> list[str]:
    """Return the provider and, if it may be a wrong guess, those that the models' names show."""
    candidates: list[str | None] = [provider]
    if _may_be_a_guess(provider):
        candidates += [provider_of_model(model) for model in models]
    return [name for name in dict.fromkeys(candidates) if name]


def _may_be_a_guess(provider: str) -> bool:
    if provider == "ollama":
        return False
    return provider in _OFTEN_GUESSED_PROVIDERS or not is_listed(provider)


def _listed_tariff(
    provider: str, models: list[str], context: tuple[tuple[str, str], ...], slot: int
) -> Tariff | None:
    """Return the tariff of the first of these models that the price table has."""
    providers = _providers_to_look_up(provider, models)
    for provider_name, model_name in itertools.product(providers, _all_spellings(models)):
        try:
            listing, model = get_snapshot().find_provider_model(
                model_name, None, price_id(provider_name), None
            )
        except LookupError:
            continue
        if not corrections.is_listed_for(provider_name, model.id):
            continue
        # Service tiers are the maker's, and do not carry over to a reseller.
        service_tier = None
        if any(model is listed for listed in listing.models):
            service_tier = dict(context)
        at = datetime.fromtimestamp(slot * _SLOT_SECONDS, UTC)
        at = corrections.time_to_look_up(provider_name, model.id, at)
        price = _with_long_write_rate(_price_at(model, at, service_tier), model.id)
        factor = corrections.premium(provider_name, model.id, dict(context))
        return Tariff(_with_premium(price, factor), model.id)
    return None


def _price_at(model: ModelInfo, at: datetime, service_tier: dict[str, str] | None) -> ModelPrice:
    """Return a model's price at a time, in a service tier.

    The table has a service tier's price only from the day on which its authors looked it up. If
    the standard price has not changed since the call, today's price for the tier held then too.
    """
    price = model.get_prices(at, service_tier)
    now = datetime.now(UTC)
    if not service_tier or at >= now:
        return price
    standard_then = rates_of(model.get_prices(at))
    tier_was_not_listed = rates_of(price) == standard_then
    standard_is_unchanged = standard_then == rates_of(model.get_prices(now))
    if tier_was_not_listed and standard_is_unchanged:
        return model.get_prices(now, service_tier)
    return price


def _with_long_write_rate(price: ModelPrice, model: str) -> ModelPrice:
    """Add the rate for a long-lived cache write, which the table often leaves out.

    That rate is a multiple of the rate for input.
    """
    rates = rates_of(price)
    if "cache_write_1h_mtok" in rates:
        return price
    if "cache_write_mtok" not in rates or "input_mtok" not in rates:
        return price
    factor = Decimal(2)
    if _MODELS_WITH_COSTLIER_LONG_WRITES.search(model):
        factor = Decimal("2.5")
    return ModelPrice(**rates, cache_write_1h_mtok=_times(rates["input_mtok"], factor))


def _with_premium(price: ModelPrice, factor: Decimal) -> ModelPrice:
    """Multiply the rates of the model's own work. Fees, as for a search, stay as they are."""
    rates = rates_of(price)
    for name, rate in rates.items():
        if not name.endswith("_kcount"):
            rates[name] = _times(rate, factor)
    return ModelPrice(**rates)


def _times(rate: Decimal | TieredPrices, factor: Decimal) -> Decimal | TieredPrices:
    if isinstance(rate, TieredPrices):
        tiers = [Tier(tier.start, factor * tier.price) for tier in rate.tiers]
        return TieredPrices(factor * rate.base, tiers)
    return factor * rate


def _without_cache(charge: Charge) -> Charge:
    """Return the charge that the same call would have had without a prompt cache."""
    usage = charge.usage
    all_input = usage.uncached_input + usage.cache_read + usage.cache_write
    units = {name: count for name, count in charge.units.items() if not name.startswith("cache_")}
    uncached = Usage(input=all_input, output=usage.output, reasoning=usage.reasoning)
    return Charge(uncached, units=units)


def _as_model_price(own_rates: Mapping[str, float]) -> ModelPrice:
    """Convert an entry of the user's [prices], and add the rates that genai-prices requires."""
    rates = dict(own_rates)
    fees = {}
    if "per_call" in rates:
        fees["requests_kcount"] = 1000 * Decimal(str(rates.pop("per_call")))
    if "cache_write_1h" in rates:  # it requires the general rate beside the special one
        rates.setdefault("cache_write", rates["input"])
    if "input_audio" in rates:  # it requires a rate for tokens that are both audio and cached
        for use in ("read", "write", "write_1h"):
            if f"cache_{use}" in rates:
                rates[f"cache_audio_{use}"] = rates["input_audio"]
    token_rates = {f"{name}_mtok": Decimal(str(rate)) for name, rate in rates.items()}
    return ModelPrice(**token_rates, **fees)
