"""The provider, the tokens and the cost of a call, from its span's attributes."""

from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

import msgspec

from otel_agent.base import attributes as attr
from otel_agent.pricing import providers
from otel_agent.pricing.prices import Prices, Quote
from otel_agent.protocols import BY_NAME
from otel_agent.protocols.anthropic_messages import is_free_refusal
from otel_agent.protocols.lenient_json import Object, count, money, name
from otel_agent.protocols.types import Charge, Response, Usage
from otel_agent.settings import Settings
from otel_agent.spans import SpanData
from otel_agent.store.db.rows import as_int, as_text
from otel_agent.store.write.call_rows import CallBill, stated_usage

Attributes = Mapping[str, Any]
COUNTS = (
    attr.INPUT_TOKENS,
    attr.OUTPUT_TOKENS,
    attr.CACHE_READ_TOKENS,
    attr.CACHE_WRITE_TOKENS,
    attr.REASONING_TOKENS,
)
STATED_COST = "gen_ai.usage.cost"
COPY = "otel_agent.copy"  # on a translated span: the provider's response, where the sender has passed it on

_STATE_THEIR_CHARGE = ("openrouter", "perplexity", "x_ai")
# Attribute: its name in genai-prices
_UNITS = {f"{attr.USAGE}details.web_search_requests": "web_searches"} | {
    attr.USAGE + spelling: unit
    for kind in ("audio", "image", "video")
    for ending, unit in (
        (attr.INPUT_TOKENS, f"input_{kind}_tokens"),
        (attr.OUTPUT_TOKENS, f"output_{kind}_tokens"),
        (attr.CACHE_READ_TOKENS, f"cache_{kind}_read_tokens"),
    )
    for spelling in (f"{kind}.{ending}", f"details.{unit}")
}
_LONG_WRITES = (
    "anthropic.usage.cache_creation.ephemeral_1h_input_tokens",
    f"{attr.USAGE}details.ephemeral_1h_input_tokens",
    f"{attr.USAGE}details.ttl_12h_tokens",
)
# The tier that was asked for counts only where none is reported.
_CONTEXT = {
    "service_tier": [
        f"{sender}.{side}.service_tier"
        for side in ("response", "request")
        for sender in ("openai", "gen_ai.openai", "anthropic", "gen_ai")
    ],
    "speed": ["anthropic.response.speed", "anthropic.request.speed", "speed"],
    "inference_geo": ["anthropic.response.inference_geo", "anthropic.request.inference_geo"],
}


def read_copy(protocol: str, document: Object) -> Response | None:
    """None unless it has the whole usage."""
    builder = BY_NAME[protocol].response_builder()
    builder.document(document)
    builder.finished = True
    response = builder.result()
    return response if response.usage and response.usage.output is not None else None


def usage_of(copy: Response) -> Object:
    assert copy.usage
    return dict(
        zip(
            (attr.USAGE + name for name in COUNTS), msgspec.structs.astuple(copy.usage), strict=True
        )
    ) | {COPY: copy}


def usage(span: SpanData) -> Usage | None:
    """Return the tokens of another library's call, counted as the conventions count them."""
    stated = stated_usage(span)
    if stated is None:
        return None
    cached = stated.cache_read + stated.cache_write
    total = count(span.attributes.get(f"{attr.USAGE}total_tokens")) or 0
    uncounted = total - stated.input - (stated.output or 0)
    # Anthropic and Bedrock leave the cache out of the input.
    if stated.input < cached or uncounted == cached:
        return msgspec.structs.replace(stated, input=stated.input + cached)
    if stated.output is None:
        return stated
    # Gemini leaves its thoughts out of the output.
    if uncounted == stated.reasoning or stated.output < stated.reasoning:
        return msgspec.structs.replace(stated, output=stated.output + stated.reasoning)
    return stated


class Billing:
    """For other libraries' spans."""

    def __init__(self, chosen: Settings) -> None:
        self._prices, self._providers = Prices(chosen.prices), providers.Providers(chosen.providers)

    def bill(self, span: SpanData) -> CallBill:
        """Work out who served a call, and price it."""
        provider = self._provider(span.attributes)
        tokens = usage(span)
        return CallBill(provider, tokens, self._quote(span, provider, tokens))

    def _provider(self, attributes: Attributes) -> str | None:
        """A library names itself, or the maker of the SDK, also when that talks to another host."""
        named, model = as_text(attributes.get(attr.PROVIDER)), next(iter(_models(attributes)), None)
        named = named and providers.usual_name(named)
        host, port = _server(attributes)
        if host and named in (None, "openai", "anthropic"):
            return as_text(self._providers.identify(host, port, "/", model))
        if named in ("openai", "anthropic") and len(providers.spellings(model or "")) > 1:
            return providers.provider_of_model(model)  # neither has a prefix in its own names
        return (
            named
            if named == "ollama" or providers.is_listed(named)
            else providers.provider_of_model(model) or named
        )

    def _quote(self, span: SpanData, provider: str | None, tokens: Usage | None) -> Quote:
        attributes = span.attributes
        copy = attributes.get(COPY)
        response = copy if type(copy) is Response else _response(attributes, tokens)
        response.model = response.model or as_text(attributes.get(attr.RESPONSE_MODEL))
        quote = self._prices.quote(
            provider or "", as_text(attributes.get(attr.REQUEST_MODEL)), response, span.start_time
        )
        stated, estimate = money(attributes.get(STATED_COST)), money(attributes.get(attr.COST))
        given = estimate if stated is None else stated
        if response.stated_cost is not None or given is None:
            return quote
        if provider in _STATE_THEIR_CHARGE:
            return quote._replace(cost=given)
        # Any other figure may be the sender's own estimate, in which 0 stands for unknown.
        is_surely_an_estimate = stated is None and not self._is_through_a_gateway(attributes)
        if quote.cost is not None and (
            is_surely_an_estimate or self._prices.has_own(provider or "", _models(attributes))
        ):
            return quote
        return quote._replace(cost=given) if given else quote

    def _is_through_a_gateway(self, attributes: Attributes) -> bool:
        host, port = _server(attributes)
        has_prefix = any(
            len(providers.spellings(model.removeprefix("models/"))) > 1
            for model in _models(attributes)
        )
        return has_prefix or bool(host and self._providers.identify(host, port, "/", None) == host)


def _models(attributes: Attributes) -> list[str]:
    return [
        model
        for key in (attr.RESPONSE_MODEL, attr.REQUEST_MODEL)
        if (model := as_text(attributes.get(key)))
    ]


def _server(attributes: Attributes) -> tuple[str | None, int | None]:
    if (address := name(attributes.get(attr.SERVER_ADDRESS))) is None:
        return None, None
    try:
        url = urlsplit(address if "//" in address else f"//{address}")  # some give a whole URL
        return url.hostname, url.port or as_int(attributes.get(attr.SERVER_PORT))
    except ValueError:
        return address, None


def _response(attributes: Attributes, tokens: Usage | None) -> Response:
    if tokens is None:
        return Response()
    is_refusal = attributes.get("anthropic.message.stop_reason") == "refusal"
    if is_refusal and is_free_refusal(
        attributes.get("anthropic.message.stop_details.category"), tokens.output
    ):
        return Response(charges=[Charge(Usage(0, 0))])
    units = {
        unit: n
        for key, unit in _UNITS.items()
        if key in attributes and (n := count(attributes[key]))
    }
    long_write = next(filter(None, (count(attributes.get(key)) for key in _LONG_WRITES)), 0)
    charges = [Charge(tokens, None, long_write, units)]
    if compacted := count(attributes.get("anthropic.usage.compaction.input_tokens")):
        if tokens.cache_read or tokens.cache_write:
            return Response()  # the span does not say how much of the compaction's input was cached
        charges.append(
            Charge(
                Usage(compacted, count(attributes.get("anthropic.usage.compaction.output_tokens")))
            )
        )
    context = {
        option: name(next(filter(None, map(attributes.get, keys)), None))
        for option, keys in _CONTEXT.items()
    }
    return Response(
        charges=charges,
        price_context=tuple((key, value) for key, value in context.items() if value),
    )
