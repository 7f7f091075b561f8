"""The GenAI histograms and a cost counter. Without a meter provider of the application's they do nothing."""

from collections.abc import Mapping
from typing import Any

from opentelemetry import metrics

from otel_agent.base import attributes as attr

_DIMENSIONS = (
    attr.OPERATION,
    attr.PROVIDER,
    attr.REQUEST_MODEL,
    attr.RESPONSE_MODEL,
    attr.SERVER_ADDRESS,
)


def _buckets(first: float, factor: int) -> dict[str, Any]:
    """Those that the conventions advise."""
    return {"explicit_bucket_boundaries_advisory": [first * factor**n for n in range(14)]}


class Metrics:
    def __init__(self) -> None:
        meter = metrics.get_meter(attr.SCOPE)
        histogram = meter.create_histogram
        self._tokens = histogram(
            attr.TOKEN_USAGE_METRIC, "{token}", "Tokens of a model call", **_buckets(1, 4)
        )
        self._duration = histogram(
            attr.DURATION_METRIC, "s", "Duration of a model call", **_buckets(0.01, 2)
        )
        self._cost = meter.create_counter(
            attr.COST_METRIC, "{USD}", "Cost of the model calls whose cost is known"
        )

    @property
    def are_off(self) -> bool:
        return (
            getattr(self._cost, "_real_instrument", True) is None
        )  # it stands in until there is a provider

    def record(self, call: Mapping[str, Any], seconds: float, *, cost_only: bool) -> None:
        """`call` is the attributes of a call's span. `cost_only` is for one that another library measures too."""
        dimensions = {key: call[key] for key in _DIMENSIONS if key in call}
        if attr.COST in call:
            self._cost.add(call[attr.COST], dimensions)
        if cost_only:
            return
        for kind, name in (("input", attr.INPUT_TOKENS), ("output", attr.OUTPUT_TOKENS)):
            if (tokens := call.get(attr.USAGE + name)) is not None:
                self._tokens.record(tokens, dimensions | {attr.TOKEN_TYPE: kind})
        if attr.ERROR_TYPE in call:
            dimensions = dimensions | {attr.ERROR_TYPE: call[attr.ERROR_TYPE]}
        self._duration.record(seconds, dimensions)
