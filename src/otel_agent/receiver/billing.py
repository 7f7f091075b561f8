"""The provider, the tokens and the cost of another library's call, from its span's attributes."""

from collections.abc import Mapping
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from msgspec.structs import replace

from otel_agent.base import attributes as attr
from otel_agent.pricing import providers
from otel_agent.pricing.prices import Prices, Quote
from otel_agent.protocols import BY_NAME
from otel_agent.protocols.anthropic_messages import is_free_refusal
from otel_agent.protocols.lenient_json import Object, count, money, name
from otel_agent.protocols.types import REGIONAL, Charge, Response, Usage
from otel_agent.settings import Settings
from otel_agent.spans import SpanData
from otel_agent.store.db.rows import as_int, as_text
from otel_agent.store.write.call_rows import CallBill, stated_usage

Attributes = Mapping[str, Any]

STATED_COST = "gen_ai.usage.cost"
# On a translated span: the provider's own response, if the sender has passed a copy of it on
RESPONSE_COPY = "otel_agent.copy"

_PROVIDERS_THAT_STATE_COSTS = ("openrouter", "perplexity", "x_ai")
_MAKERS_OF_COMMON_SDKS = ("openai", "anthropic")
_LONG_CACHE_WRITES = (
    "anthropic.usage.cache_creation.ephemeral_1h_input_tokens",
    f"{attr.USAGE}details.ephemeral_1h_input_tokens",
    f"{attr.USAGE}details.ttl_12h_tokens",
)
# For each option that changes a price, the attributes that may hold it. The first one counts, so
# what was asked for matters only if the response reports nothing.
_PRICE_OPTIONS = {
    "service_tier": (
        "openai.response.service_tier",
        "gen_ai.openai.response.service_tier",
        "anthropic.response.service_tier",
        "gen_ai.response.service_tier",
        "openai.request.service_tier",
        "gen_ai.openai.request.service_tier",
        "anthropic.request.service_tier",
        "gen_ai.request.service_tier",
    ),
    "speed": ("anthropic.response.speed", "anthropic.request.speed", "speed"),
    "inference_geo": ("anthropic.response.inference_geo", "anthropic.request.inference_geo"),
}


def _list_priced_units() -> dict[str, str]:
    """Map each attribute that counts a separately priced unit to its name in genai-prices."""
    units = {f"{attr.USAGE}details.web_search_requests": "web_searches"}
    for medium in ("audio", "image", "video"):
        unit_by_count = {
            attr.INPUT_TOKENS: f"input_{medium}_tokens",
            attr.OUTPUT_TOKENS: f"output_{medium}_tokens",
            attr.CACHE_READ_TOKENS: f"cache_{medium}_read_tokens",
        }
        for count_name, unit in unit_by_count.items():
            units[f"{attr.USAGE}{medium}.{count_name}"] = unit
            units[f"{attr.USAGE}details.{unit}"] = unit
    return units


_PRICED_UNITS = _list_priced_units()


class _Server(NamedTuple):
    host: str | None = None
    port: int | None = None


def read_copy(protocol: str, document: Object) -> Response | None:
    """Read a sender's copy of a provider's response. Return None unless it has the whole usage."""
    builder = BY_NAME[protocol].response_builder()
    builder.document(document)
    builder.finished = True
    response = builder.result()
    if response.usage is None or response.usage.output is None:
        return None
    return response


def attributes_of_copy(copy: Response) -> Object:
    """Return the attributes that make a call count and cost as this copy of its response says."""
    assert copy.usage
    return usage_attributes(copy.usage) | {RESPONSE_COPY: copy}


def usage_attributes(usage: Usage) -> Object:
    """Return token counts as attributes in the GenAI conventions."""
    return {
        attr.USAGE + attr.INPUT_TOKENS: usage.input,
        attr.USAGE + attr.OUTPUT_TOKENS: usage.output,
        attr.USAGE + attr.CACHE_READ_TOKENS: usage.cache_read,
        attr.USAGE + attr.CACHE_WRITE_TOKENS: usage.cache_write,
        attr.USAGE + attr.REASONING_TOKENS: usage.reasoning,
    }


class Billing:
    """Prices the calls that other libraries traced."""

    def __init__(self, chosen: Settings) -> None:
        self._prices = Prices(chosen.prices)
        self._providers = providers.Providers(chosen.providers)

    def bill(self, span: SpanData) -> CallBill:
        """Work out who served a call, and price it."""
        provider = self._provider(span.attributes)
        tokens = _corrected_usage(span)
        return CallBill(provider, tokens, self._quote(span, provider, tokens))

    def _provider(self, attributes: Attributes) -> str | None:
        """Return the provider that served a call.

        The span's own word is not enough. A library may name itself, or the maker of the SDK even
        when that talks to another host.
        """
        named = as_text(attributes.get(attr.PROVIDER))
        if named:
            named = providers.usual_name(named)
        models = _models(attributes)
        model = models[0] if models else None
        server = _server(attributes)
        may_be_the_sdk = named in _MAKERS_OF_COMMON_SDKS

        if server.host and (named is None or may_be_the_sdk):
            return as_text(self._providers.identify(server.host, server.port, "/", model))
        if may_be_the_sdk and _has_prefix(model or ""):  # neither has one in its own models' names
            return providers.provider_of_model(model)
        if named == "ollama" or providers.is_listed(named):
            return named
        return providers.provider_of_model(model) or named

    def _quote(self, span: SpanData, provider: str | None, tokens: Usage | None) -> Quote:
        """Price a call from the price list, or take its span's cost where that is better."""
        attributes = span.attributes
        response = attributes.get(RESPONSE_COPY)
        if type(response) is not Response:
            response = _response_to_price(attributes, tokens)
        response.model = response.model or as_text(attributes.get(attr.RESPONSE_MODEL))
        if self._providers.is_regional(_server(attributes).host or "", "/"):
            response.price_context += (REGIONAL,)
        requested_model = as_text(attributes.get(attr.REQUEST_MODEL))
        quote = self._prices.quote(provider or "", requested_model, response, span.start_time)

        senders_cost = money(attributes.get(STATED_COST))
        if senders_cost is None:
            senders_cost = money(attributes.get(attr.COST))
        if senders_cost is None or response.stated_cost is not None:
            return quote
        if provider in _PROVIDERS_THAT_STATE_COSTS:
            return quote._replace(cost=senders_cost)
        # Any other figure may be the sender's own estimate, in which 0 stands for unknown.
        if senders_cost == 0:
            return quote
        if quote.cost is not None and self._prefers_our_price(attributes, provider):
            return quote
        return quote._replace(cost=senders_cost)

    def _prefers_our_price(self, attributes: Attributes, provider: str | None) -> bool:
        """Whether the sender's cost is surely an estimate, or the user set this model's price."""
        is_stated = money(attributes.get(STATED_COST)) is not None
        if not is_stated and not self._is_through_a_gateway(attributes):
            return True
        return self._prices.has_own(provider or "", _models(attributes))

    def _is_through_a_gateway(self, attributes: Attributes) -> bool:
        """Whether a call's model has a provider's prefix, or its host is no known provider."""
        if any(_has_prefix(model.removeprefix("models/")) for model in _models(attributes)):
            return True
        server = _server(attributes)
        if not server.host:
            return False
        return self._providers.identify(server.host, server.port, "/", None) == server.host


def _corrected_usage(span: SpanData) -> Usage | None:
    """Return the tokens of a call, counted as the conventions count them."""
    stated = stated_usage(span)
    if stated is None:
        return None
    cached = stated.cache_read + stated.cache_write
    total = count(span.attributes.get(f"{attr.USAGE}total_tokens")) or 0
    uncounted = total - stated.input - (stated.output or 0)
    # Anthropic and Bedrock leave the cache out of the input.
    if stated.input < cached or uncounted == cached:
        return replace(stated, input=stated.input + cached)
    if stated.output is None:
        return stated
    # Gemini leaves its thoughts out of the output.
    if uncounted == stated.reasoning or stated.output < stated.reasoning:
        return replace(stated, output=stated.output + stated.reasoning)
    return stated


def _models(attributes: Attributes) -> list[str]:
    """Return the model that answered and then the one that was asked for, as far as known."""
    answered = as_text(attributes.get(attr.RESPONSE_MODEL))
    requested = as_text(attributes.get(attr.REQUEST_MODEL))
    return [model for model in (answered, requested) if model]


def _has_prefix(model: str) -> bool:
    """Whether a model's name has a prefix, as "openai/gpt-5" does."""
    return len(providers.spellings(model)) > 1


def _server(attributes: Attributes) -> _Server:
    address = name(attributes.get(attr.SERVER_ADDRESS))
    if address is None:
        return _Server()
    url = address if "//" in address else f"//{address}"  # some senders give a whole URL
    try:
        parts = urlsplit(url)
        return _Server(parts.hostname, parts.port or as_int(attributes.get(attr.SERVER_PORT)))
    except ValueError:
        return _Server(host=address)


def _response_to_price(attributes: Attributes, tokens: Usage | None) -> Response:
    """Rebuild as much of a response as its price depends on. An empty one has no price."""
    if tokens is None:
        return Response()
    if _is_free_refusal(attributes, tokens):
        return Response(charges=[Charge(Usage(input=0, output=0))])

    charges = [Charge(tokens, None, _long_cache_write(attributes), _priced_units(attributes))]
    compaction_input = count(attributes.get("anthropic.usage.compaction.input_tokens"))
    if compaction_input:
        if tokens.cache_read or tokens.cache_write:
            return Response()  # the span does not say how much of the compaction's input was cached
        compaction_output = count(attributes.get("anthropic.usage.compaction.output_tokens"))
        charges.append(Charge(Usage(compaction_input, compaction_output)))
    return Response(charges=charges, price_context=_price_context(attributes))


def _is_free_refusal(attributes: Attributes, tokens: Usage) -> bool:
    if attributes.get("anthropic.message.stop_reason") != "refusal":
        return False
    return is_free_refusal(attributes.get("anthropic.message.stop_details.category"), tokens.output)


def _long_cache_write(attributes: Attributes) -> int:
    """Return how many tokens were written to the cache for an hour or more."""
    for key in _LONG_CACHE_WRITES:
        tokens = count(attributes.get(key))
        if tokens:
            return tokens
    return 0


def _priced_units(attributes: Attributes) -> dict[str, int]:
    units = {}
    for key, unit in _PRICED_UNITS.items():
        if key not in attributes:
            continue
        number = count(attributes[key])
        if number:
            units[unit] = number
    return units


def _price_context(attributes: Attributes) -> tuple[tuple[str, str], ...]:
    """Return the options of a call that change its price, each with its value."""
    context = []
    for option, keys in _PRICE_OPTIONS.items():
        given = [attributes[key] for key in keys if attributes.get(key)]
        if given and name(given[0]):
            context.append((option, given[0]))
    return tuple(context)
