"""The prices by which recorded calls are billed again.

The price table takes a fifth of a second to import, so that waits until a price is needed.
"""

import functools
import json
from typing import TYPE_CHECKING, NamedTuple

from otel_agent import settings
from otel_agent.pricing.rates import Rates
from otel_agent.store.read.records import CallRecord

if TYPE_CHECKING:
    from otel_agent.pricing.prices import Prices
    from otel_agent.pricing.tariff import Tariff

FREE = Rates(0.0, 0.0, 0.0, 0.0, 0.0, 0.0)
_DAY_US = 86_400_000_000


class PriceList(NamedTuple):
    """Gives the rates of a call for any size of prompt."""

    tariff: "Tariff | None"
    factor: float = 1.0  # on the tariff's rates, as for a batch or a gateway's markup
    flat: Rates = FREE  # in place of a tariff

    def rates(self, input_tokens: int) -> Rates:
        if self.tariff is None:
            return self.flat
        rates = self.tariff.rates(input_tokens)
        if self.factor == 1:
            return rates
        return rates.times(self.factor)


class PriceBook:
    """Finds the tariffs of a session's models, in the user's prices and in the price table."""

    def __init__(self) -> None:
        self._prices = _prices_with(json.dumps(settings.load().prices))

    def of_call(self, call: CallRecord) -> "Tariff | None":
        return self._prices.tariff(
            call.provider or "",
            served=call.response_model,
            requested=call.request_model,
            at_ns=_noon_ns(call),
        )

    def of_model(self, model: str, call: CallRecord) -> "Tariff | None":
        """Return another model's tariff: at the provider of a call, or else at its own."""
        from otel_agent.pricing.providers import provider_of_model

        for provider in (call.provider, provider_of_model(model)):
            if provider:
                tariff = self._prices.tariff(
                    provider, served=None, requested=model, at_ns=_noon_ns(call)
                )
                if tariff:
                    return tariff
        return None


@functools.lru_cache(maxsize=4)
def _prices_with(own_prices_json: str) -> "Prices":
    from otel_agent.pricing.prices import Prices

    return Prices(json.loads(own_prices_json))


def _noon_ns(call: CallRecord) -> int:
    """Return one time for all the calls of a day. Each call's own rates correct the tariff."""
    return (call.start_us // _DAY_US * _DAY_US + _DAY_US // 2) * 1000
