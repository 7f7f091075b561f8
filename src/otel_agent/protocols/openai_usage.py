"""Reads the `usage` object of OpenAI's APIs, and its variants at compatible providers."""

from otel_agent.protocols.lenient_json import Object, at, count, money, obj
from otel_agent.protocols.types import Charge, Response, Usage

_XAI_TICKS_PER_USD = 1e10
_MODALITY_KEYS = {"audio": "audio_tokens", "image": "image_tokens", "video": "video_tokens"}


def read_usage(response: Response, usage: Object, units: dict[str, int] | None = None) -> None:
    """Set the response's usage, charges and stated cost. Its message must already be set.

    `units` counts what else has a price, such as web searches.
    """
    _read_stated_cost(response, usage)
    input_details = obj(usage.get("prompt_tokens_details") or usage.get("input_tokens_details"))
    output_details = obj(
        usage.get("completion_tokens_details") or usage.get("output_tokens_details")
    )
    tokens = _read_tokens(usage, input_details, output_details)
    if tokens is None:
        return
    response.usage = tokens
    has_output = bool(response.text or response.tool_requests)
    if has_output and not tokens.input and not tokens.output:
        return  # this server does not count, so the cost is unknown
    priced = {unit: amount for unit, amount in (units or {}).items() if amount}
    priced |= _modality_units("input_{}_tokens", input_details)
    priced |= _modality_units("output_{}_tokens", output_details)
    cache_details = obj(input_details.get("cached_tokens_details"))
    priced |= _modality_units("cache_{}_read_tokens", cache_details)
    charge = Charge(tokens, units=priced)
    if tokens.cache_write:
        charge.long_cache_write = _long_cache_write(input_details)
    response.charges = [charge]


def _read_tokens(usage: Object, input_details: Object, output_details: Object) -> Usage | None:
    """Return the token counts, corrected by the total. Return None if the input's is missing."""
    input_tokens = count(usage.get("prompt_tokens", usage.get("input_tokens")))
    if input_tokens is None:
        return None
    output_tokens = count(usage.get("completion_tokens", usage.get("output_tokens")))
    reasoning = count(output_details.get("reasoning_tokens") or usage.get("reasoning_tokens")) or 0
    cache_read = _cache_read(usage, input_details)
    cache_write = _cache_write(usage, input_details)

    total = count(usage.get("total_tokens")) or 0
    unexplained = total - input_tokens - (output_tokens or 0)
    if output_tokens is None:
        if unexplained >= 0:
            output_tokens = unexplained
    elif unexplained > 0:
        if unexplained == cache_read + cache_write and unexplained != reasoning:
            # Some gateways leave the cache out of the input count, as Anthropic does.
            input_tokens += unexplained
        elif reasoning in (0, unexplained):
            # Gemini and xAI leave reasoning out of the output count, but bill it as output.
            output_tokens += unexplained
            reasoning = unexplained
    return Usage(input_tokens, output_tokens, cache_read, cache_write, reasoning)


def _cache_read(usage: Object, input_details: Object) -> int:
    tokens = (
        input_details.get("cached_tokens")
        or input_details.get("cache_read_input_tokens")  # Perplexity
        or usage.get("prompt_cache_hit_tokens")  # DeepSeek
        or usage.get("num_cached_tokens")  # Mistral
        or usage.get("cached_tokens")  # Moonshot, Together
        or usage.get("cache_read_input_tokens")  # gateways to Anthropic
    )
    return count(tokens) or 0


def _cache_write(usage: Object, input_details: Object) -> int:
    tokens = (
        input_details.get("cache_write_tokens")
        or input_details.get("cache_creation_input_tokens")  # Perplexity
        or input_details.get("cache_creation_tokens")  # LiteLLM
        or usage.get("cache_creation_input_tokens")
    )
    return count(tokens) or 0


def _long_cache_write(input_details: Object) -> int:
    """Return the tokens that were written to the cache with the longer lifetime."""
    at_openai = at(input_details, "cache_write_tokens_details", "ttl_12h_tokens")
    through_litellm = at(input_details, "cache_creation_token_details", "ephemeral_1h_input_tokens")
    return count(at_openai or through_litellm) or 0


def _modality_units(unit_template: str, details: Object) -> dict[str, int]:
    """Return the audio, image and video tokens, under names such as `input_audio_tokens`."""
    units = {}
    for modality, key in _MODALITY_KEYS.items():
        if key not in details:
            continue
        tokens = count(details[key])
        if tokens:
            units[unit_template.format(modality)] = tokens
    return units


def _read_stated_cost(response: Response, usage: Object) -> None:
    """Set the cost or the fee that the provider states, if it states one."""
    stated = usage.get("cost")
    cost = money(obj(stated).get("total_cost", stated))  # it is an object at Perplexity
    if cost is None:
        ticks = money(usage.get("cost_in_usd_ticks"))
        if ticks is not None:
            response.stated_cost = ticks / _XAI_TICKS_PER_USD
        return
    if usage.get("is_byok") is not True:
        response.stated_cost = cost
        return
    # With the customer's own key, OpenRouter's cost is only its fee.
    upstream_cost = money(at(usage, "cost_details", "upstream_inference_cost"))
    if upstream_cost is None:
        response.stated_fee = cost
    else:
        response.stated_cost = cost + upstream_cost
