"""The GenAI histograms and a cost counter. They need a meter provider of the application's."""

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
_TOKEN_ATTRIBUTES = {
    "input": attr.USAGE + attr.INPUT_TOKENS,
    "output": attr.USAGE + attr.OUTPUT_TOKENS,
}
# The conventions advise these.
_TOKEN_BUCKETS = [4**power for power in range(14)]
_SECONDS_BUCKETS = [0.01 * 2**power for power in range(14)]


class Metrics:
    """Records the tokens, the duration and the cost of each model call."""

    def __init__(self) -> None:
        meter = metrics.get_meter(attr.SCOPE)
        self._tokens = meter.create_histogram(
            attr.TOKEN_USAGE_METRIC,
            unit="{token}",
            description="Tokens of a model call",
            explicit_bucket_boundaries_advisory=_TOKEN_BUCKETS,
        )
        self._duration = meter.create_histogram(
            attr.DURATION_METRIC,
            unit="s",
            description="Duration of a model call",
            explicit_bucket_boundaries_advisory=_SECONDS_BUCKETS,
        )
        self._cost = meter.create_counter(
            attr.COST_METRIC,
            unit="{USD}",
            description="Cost of the model calls whose cost is known",
        )

    @property
    def are_off(self) -> bool:
        """Whether the application has no meter provider yet."""
        # Until it has one, each instrument is a proxy with nothing behind it.
        return getattr(self._cost, "_real_instrument", True) is None

    def record(self, call: Mapping[str, Any], seconds: float, *, cost_only: bool) -> None:
        """Record a call, given the attributes of its span.

        `cost_only` is for a call whose tokens and duration another library records.
        """
        dimensions = {key: call[key] for key in _DIMENSIONS if key in call}
        if attr.COST in call:
            self._cost.add(call[attr.COST], dimensions)
        if cost_only:
            return
        for token_type, key in _TOKEN_ATTRIBUTES.items():
            tokens = call.get(key)
            if tokens is not None:
                self._tokens.record(tokens, dimensions | {attr.TOKEN_TYPE: token_type})
        if attr.ERROR_TYPE in call:
            dimensions = dimensions | {attr.ERROR_TYPE: call[attr.ERROR_TYPE]}
        self._duration.record(seconds, dimensions)
