"""What the price table says only in its comments, or not at all."""

import re
from collections.abc import Mapping
from datetime import UTC, datetime
from decimal import Decimal

from otel_agent.protocols.types import REGIONAL

_REGIONAL_PREMIUM = Decimal("1.1")
# For each provider, the models that cost more when a call is kept in one region
_MODELS_WITH_A_REGIONAL_PREMIUM = {
    # Claude from version 4.5 on, and Gemini from 4 on
    "gcp.vertex_ai": re.compile(r"claude-[a-z]+-(4-[5-9]|[5-9])|gemini-[4-9]"),
    # It reports a region only for the models that have the premium.
    "anthropic": re.compile(r"claude-"),
    "openai": re.compile(r"gpt-(5\.[4-9]|[6-9]|realtime-2\.[1-9])"),  # released since March 2026
    "mistral_ai": re.compile(r""),
}
_ANTHROPICS_OTHER_GEOS = (None, "global", "not_available")

# From these days on, the Gemini API serves and bills another model under the name. Vertex AI does
# not, though the table has one price for both.
_REROUTED_BY_THE_GEMINI_API = {
    "gemini-2.5-pro": datetime(2026, 12, 1, tzinfo=UTC),
    "gemini-2.5-flash": datetime(2026, 12, 1, tzinfo=UTC),
}
_FREE_ONLY_AT_THE_GEMINI_API = re.compile(r"gemma-(?!.*-maas$)")

_DEEPSEEKS_FIRST_OFF_PEAK_WEEKEND = datetime(2026, 8, 23, tzinfo=UTC)
_DEEPSEEKS_OFF_PEAK_HOUR = 12  # UTC
_SATURDAY = 5


def is_listed_for(provider: str, model_id: str) -> bool:
    """Whether the table's price for a model holds at this provider at all."""
    return provider != "gcp.vertex_ai" or not _FREE_ONLY_AT_THE_GEMINI_API.match(model_id)


def time_to_look_up(provider: str, model_id: str, at: datetime) -> datetime:
    """Return a time for which the table has the price that really holds `at` this one."""
    if provider == "gcp.vertex_ai" and model_id in _REROUTED_BY_THE_GEMINI_API:
        return min(at, _REROUTED_BY_THE_GEMINI_API[model_id] - datetime.resolution)
    # Its peak hours fall on the same day in UTC as in Beijing.
    is_weekend = at.weekday() >= _SATURDAY
    if provider == "deepseek" and is_weekend and at >= _DEEPSEEKS_FIRST_OFF_PEAK_WEEKEND:
        return at.replace(hour=_DEEPSEEKS_OFF_PEAK_HOUR)
    return at


def premium(provider: str, model_id: str, context: Mapping[str, str]) -> Decimal:
    """Return the factor on a model's rates for tokens, in a response's price context."""
    is_regional = REGIONAL in context.items()
    if provider == "anthropic":
        is_regional = context.get("inference_geo") not in _ANTHROPICS_OTHER_GEOS
    models = _MODELS_WITH_A_REGIONAL_PREMIUM.get(provider)
    if is_regional and models and models.match(model_id):
        return _REGIONAL_PREMIUM
    return Decimal(1)
