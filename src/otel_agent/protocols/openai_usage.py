"""The `usage` object of OpenAI's APIs, with the variations of the providers that imitate them."""

from otel_agent.protocols.lenient_json import Object, count, money, obj
from otel_agent.protocols.types import Charge, Response, Usage

_XAI_TICKS_PER_USD = 1e10
_MODALITIES = [(kind, f"{kind}_tokens") for kind in ("audio", "image", "video")]


def read_usage(response: Response, usage: Object, units: dict[str, int] | None = None) -> None:
    _read_stated_cost(response, usage)
    into = obj(usage.get("prompt_tokens_details") or usage.get("input_tokens_details"))
    out = obj(usage.get("completion_tokens_details") or usage.get("output_tokens_details"))
    input_tokens = count(usage.get("prompt_tokens", usage.get("input_tokens")))
    output_tokens = count(usage.get("completion_tokens", usage.get("output_tokens")))
    if input_tokens is None:
        return
    reasoning = count(out.get("reasoning_tokens") or usage.get("reasoning_tokens")) or 0
    cache_read = count(
        into.get("cached_tokens")
        or into.get("cache_read_input_tokens")  # Perplexity
        or usage.get("prompt_cache_hit_tokens")  # DeepSeek
        or usage.get("num_cached_tokens")  # Mistral
        or usage.get("cached_tokens")  # Moonshot, Together
        or usage.get("cache_read_input_tokens")  # gateways to Anthropic
    )
    cache_write = count(
        into.get("cache_write_tokens")
        or into.get("cache_creation_input_tokens")  # Perplexity
        or into.get("cache_creation_tokens")  # LiteLLM
        or usage.get("cache_creation_input_tokens")
    )
    gap = (count(usage.get("total_tokens")) or 0) - input_tokens - (output_tokens or 0)
    if (
        gap > 0
        and gap == (cache_read or 0) + (cache_write or 0)
        and output_tokens is not None
        and gap != reasoning
    ):
        input_tokens += gap  # some gateways leave the cache out of the input, as Anthropic does
    elif gap > 0 and output_tokens is not None and reasoning in (0, gap):
        # Gemini and xAI leave thoughts out of the output count, though they bill them as output.
        output_tokens, reasoning = output_tokens + gap, gap
    elif gap >= 0 and output_tokens is None:
        output_tokens = gap
    response.usage = Usage(
        input_tokens, output_tokens, cache_read or 0, cache_write or 0, reasoning
    )
    if not input_tokens and not output_tokens and (response.text or response.tool_requests):
        return  # a server that does not count
    priced = {unit: n for unit, n in (units or {}).items() if n}
    for unit, details in (("input_{}_tokens", into), ("output_{}_tokens", out)):
        priced |= _modalities(unit, details)
    priced |= _modalities("cache_{}_read_tokens", obj(into.get("cached_tokens_details")))
    response.charges = [
        Charge(response.usage, None, _long_cache_write(into) if cache_write else 0, priced)
    ]


def _modalities(unit: str, details: Object) -> dict[str, int]:
    return {
        unit.format(kind): n
        for kind, key in _MODALITIES
        if key in details and (n := count(details[key]))
    }


def _long_cache_write(details: Object) -> int:
    openais = obj(details.get("cache_write_tokens_details")).get("ttl_12h_tokens")
    anthropics = obj(details.get("cache_creation_token_details")).get(
        "ephemeral_1h_input_tokens"
    )  # through LiteLLM
    return count(openais or anthropics) or 0


def _read_stated_cost(response: Response, usage: Object) -> None:
    stated = usage.get("cost")
    cost = money(obj(stated).get("total_cost", stated))  # an object at Perplexity
    if cost is None:
        if (ticks := money(usage.get("cost_in_usd_ticks"))) is not None:
            response.stated_cost = ticks / _XAI_TICKS_PER_USD
    elif usage.get("is_byok") is not True:
        response.stated_cost = cost
    # With the customer's own key, OpenRouter's cost is only its fee.
    elif (
        upstream := money(obj(usage.get("cost_details")).get("upstream_inference_cost"))
    ) is not None:
        response.stated_cost = cost + upstream
    else:
        response.stated_fee = cost
