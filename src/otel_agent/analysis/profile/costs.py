"""Taking the recorded cost of a call apart: the rates of its input, its output, and its fees."""

import math
from typing import TYPE_CHECKING

from msgspec import Struct, structs

from otel_agent.analysis.profile.price_lists import FREE, PriceList
from otel_agent.analysis.profile.prompts import ATTACHMENT, FEE, OUTPUT, REASONING, UNSEEN, Source
from otel_agent.analysis.session import histories
from otel_agent.pricing.rates import Rates
from otel_agent.protocols.types import Charge
from otel_agent.store.db.snapshots import Snapshot
from otel_agent.store.read.records import CallRecord

if TYPE_CHECKING:
    from otel_agent.pricing.tariff import Tariff

_ROUNDING_USD = 1e-9


class CallCost(Struct):
    """Holds the parts of a call's cost, which add up to all of it."""

    # The rates that it paid, so `cache_write` is that of a long write if it made one. They are None
    # if the cost is known but no price is, and then all of it is unseen.
    rates: Rates | None
    others: dict[Source, float]  # all that is not for input tokens at those rates
    prices: PriceList | None


def take_apart(store: Snapshot, call: CallRecord, tariff: "Tariff | None") -> CallCost:
    """Split the cost of a call that has one."""
    cost = call.estimated_cost_usd or 0.0
    if not cost and not call.input_price:
        return CallCost(FREE, others={}, prices=PriceList(None))
    prices = _price_list(call, tariff)
    if prices is None or call.all_input is None or call.output_tokens is None:
        return CallCost(rates=None, others={Source(UNSEEN): cost}, prices=None)

    rates = _paid_rates(call, prices.rates(call.all_input))
    found = CallCost(rates, _output_costs(call, rates), prices)
    if abs(_unexplained(call, found)) > _ROUNDING_USD:
        found = _with_other_charges(store, call, found)
    return found


def _price_list(call: CallRecord, tariff: "Tariff | None") -> PriceList | None:
    """Return a tariff that is corrected by the price that the call's row has, or else its rates."""
    if tariff:
        listed = tariff.rates(call.all_input or 0).input * 1e6
        if call.input_price is None or math.isclose(listed, call.input_price):
            return PriceList(tariff)
        if listed:
            return PriceList(tariff, factor=call.input_price / listed)
    if call.input_price is None or call.all_input is None:
        return None
    plain = call.input_price / 1e6
    input_usd = call.all_input * plain - (call.cache_saved_usd or 0)
    output = max(0.0, (call.estimated_cost_usd or 0) - input_usd) / (call.output_tokens or math.inf)
    rates = _paid_rates(call, Rates(plain, plain, plain, plain, output, output))
    return PriceList(None, flat=rates)


def _paid_rates(call: CallRecord, listed: Rates) -> Rates:
    """Return the rates with those for the cache that the call's row shows."""
    if call.cache_read_price is None:
        return listed
    rates = listed._replace(cache_read=call.cache_read_price / 1e6)
    if not call.cache_write_tokens or call.cache_saved_usd is None:
        return rates
    saved_by_reads = (call.cache_read_tokens or 0) * (rates.input - rates.cache_read)
    surcharge = (saved_by_reads - call.cache_saved_usd) / call.cache_write_tokens
    return rates._replace(cache_write=max(0.0, rates.input + surcharge))


def output_tokens(call: CallRecord) -> dict[Source, int]:
    """Split the tokens that a call wrote into its reasoning and the rest."""
    output = call.output_tokens or 0
    reasoning = min(call.reasoning_tokens or 0, output)
    return {Source(OUTPUT): output - reasoning, Source(REASONING): reasoning}


def _output_costs(call: CallRecord, rates: Rates) -> dict[Source, float]:
    tokens = output_tokens(call)
    return {
        Source(OUTPUT): tokens[Source(OUTPUT)] * rates.output,
        Source(REASONING): tokens[Source(REASONING)] * rates.reasoning,
    }


def _unexplained(call: CallRecord, found: CallCost) -> float:
    """Return what the recorded cost has beyond the parts that were found."""
    assert found.rates
    input_usd = found.rates.input_cost(
        call.all_input or 0, read=call.cache_read_tokens or 0, written=call.cache_write_tokens or 0
    )
    return (call.estimated_cost_usd or 0) - input_usd - sum(found.others.values())


def _with_other_charges(store: Snapshot, call: CallRecord, found: CallCost) -> CallCost:
    """Explain a cost that is not that of the call's tokens alone, by reading its response."""
    assert found.prices
    response = histories.response(store, call)
    if response.stated_fee:
        found.others[Source(FEE, "gateway")] = response.stated_fee
    if found.prices.tariff:
        for charge in response.charges:
            for source, usd in _surcharges(charge, found.prices.tariff).items():
                found.others[source] = found.others.get(source, 0) + usd * found.prices.factor

    rest = _unexplained(call, found)
    has_other_rates = response.stated_cost is not None or found.prices.factor != 1
    if rest < -_ROUNDING_USD or (has_other_rates and len(response.charges) <= 1):
        return _scaled(call, found, rest)
    if rest > _ROUNDING_USD:
        # Such as an advisor's tokens, or a fee in a response that is not stored
        found.others[Source(UNSEEN)] = rest
    return found


def _surcharges(charge: Charge, tariff: "Tariff") -> dict[Source, float]:
    """Return what each kind of unit adds to a charge, such as its web searches or its audio."""
    if charge.model:
        return {}
    surcharges = {}
    for source in dict.fromkeys(map(_source_of_unit, charge.units)):
        units = {unit: n for unit, n in charge.units.items() if _source_of_unit(unit) != source}
        try:
            extra = tariff.cost(charge) - tariff.cost(structs.replace(charge, units=units))
        except ValueError:  # the counts contradict each other
            continue
        if extra > 0:
            surcharges[source] = extra
    return surcharges


def _source_of_unit(unit: str) -> Source:
    """Return the source for a unit of the price table, such as `input_audio_tokens`."""
    if not unit.endswith("_tokens"):
        return Source(FEE, unit.replace("searches", "search"))
    if unit.startswith("output_"):
        return Source(OUTPUT)
    medium = unit.split("_")[1]
    return Source(ATTACHMENT, medium)


def _scaled(call: CallRecord, found: CallCost, rest: float) -> CallCost:
    """Raise or lower all the rates alike, so that they give the recorded cost."""
    assert found.rates and found.prices
    cost = call.estimated_cost_usd or 0
    if cost == rest:
        return CallCost(rates=None, others={Source(UNSEEN): cost}, prices=None)
    factor = cost / (cost - rest)
    prices = found.prices
    return CallCost(
        rates=found.rates.times(factor),
        others={source: usd * factor for source, usd in found.others.items()},
        prices=PriceList(prices.tariff, prices.factor * factor, prices.flat.times(factor)),
    )
