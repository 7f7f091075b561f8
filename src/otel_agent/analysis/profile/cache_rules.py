"""How each provider's prompt cache works, as its documentation has it."""

import functools
import re
from typing import NamedTuple

_MINUTE_US = 60_000_000
LONG_LIFETIME_US = 60 * _MINUTE_US

# The shortest prompt that is cached, where that is not 1,024 tokens. The first match counts.
_MINIMUM_TOKENS = (
    (re.compile(r"opus-5|(sonnet|haiku)-5[-.][5-9]|fable|mythos"), 512),
    (re.compile(r"haiku-4[-.]5|opus-4[-.][56]|gemini-3"), 4096),
    (re.compile(r"opus-4[-.]7|3([-.]5)?-haiku|gemini-2\.5-pro"), 2048),
)
_USUAL_MINIMUM_TOKENS = 1024
_OPT_IN_MODELS = re.compile(r"claude|amazon\.nova")
_OPENAI_MODELS = re.compile(r"(^|/)(gpt-[4-9]|o[1-9])")
_OPENAI_MODELS_WITH_CACHE_OPTIONS = re.compile(r"gpt-(5\.[6-9]|[6-9])")


class CacheRules(NamedTuple):
    """Describes the prompt cache of one model."""

    # An opt-in cache holds only the prefixes that a request has marked. Any other holds them all.
    is_opt_in: bool
    minimum_tokens: int
    step_tokens: int = 1  # it serves whole blocks of this size
    lifetime_us: int = 5 * _MINUTE_US  # from the last use
    how_to_use: str | None = None  # None if a request has no say in it
    how_to_keep_longer: str | None = None  # for at least an hour

    def cacheable(self, tokens: int) -> int:
        """Return how much of a prefix the cache can hold."""
        if tokens < self.minimum_tokens:
            return 0
        return tokens - tokens % self.step_tokens


@functools.lru_cache(maxsize=256)
def rules_for(model: str | None, protocol: str | None) -> CacheRules:
    """Return the rules for a model. One that we do not know gets those that most providers have."""
    name = (model or "").lower()
    minimum = _minimum_tokens(name)
    if _OPT_IN_MODELS.search(name):
        return _opt_in_rules(minimum, protocol)
    rules = CacheRules(is_opt_in=False, minimum_tokens=minimum, step_tokens=128)
    if not _OPENAI_MODELS.search(name):
        return rules
    rules = rules._replace(
        how_to_use=(
            "Send the same prompt_cache_key with all the calls that share a prompt. "
            "That makes misses rarer, so this is the most that it can save."
        ),
        how_to_keep_longer='Add prompt_cache_retention="24h" to each request.',
    )
    if _OPENAI_MODELS_WITH_CACHE_OPTIONS.search(name):
        return rules._replace(
            lifetime_us=30 * _MINUTE_US,
            how_to_keep_longer="Set the longer ttl in prompt_cache_options.",
        )
    return rules


def _minimum_tokens(model: str) -> int:
    for pattern, tokens in _MINIMUM_TOKENS:
        if pattern.search(model):
            return tokens
    return _USUAL_MINIMUM_TOKENS


def _opt_in_rules(minimum_tokens: int, protocol: str | None) -> CacheRules:
    if protocol == "bedrock-converse":
        mark = '{{"cachePoint": {{"type": "default"{ttl}}}}}'
        advice = f"End the system prompt and the last message with the block {mark}."
    elif protocol == "anthropic-messages":
        mark = 'cache_control={{"type": "ephemeral"{ttl}}}'
        advice = f"Add {mark} to each request, and to the last block of its system prompt."
    else:
        mark = '"cache_control": {{"type": "ephemeral"{ttl}}}'
        advice = f"Put {mark} on the last block of the system prompt and of the last message."
    return CacheRules(
        is_opt_in=True,
        minimum_tokens=minimum_tokens,
        how_to_use=advice.format(ttl=""),
        how_to_keep_longer=advice.format(ttl=', "ttl": "1h"'),
    )
