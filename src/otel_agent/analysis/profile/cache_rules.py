"""How each provider's prompt cache works, as its documentation has it."""

import enum
import functools
import re
from typing import NamedTuple

_MINUTE_US = 60_000_000
USUAL_LIFETIME_US = 5 * _MINUTE_US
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


class MarkedPart(enum.Enum):
    """Says how much of a prompt a request asks an opt-in cache to hold, and where its mark goes."""

    CONVERSATION = "the last block of the system prompt and of the last message"
    COMMON_START = "the last block that all the requests have in common"
    SYSTEM_PROMPT = "the last block of the system prompt, and nowhere later"
    TOOLS = "the last tool, and nowhere later"


class CacheRules(NamedTuple):
    """Describes the prompt cache of one model."""

    # An opt-in cache holds only the prefixes that a request has marked. Any other holds them all.
    is_opt_in: bool
    minimum_tokens: int
    step_tokens: int = 1  # it serves whole blocks of this size
    lifetime_us: int = USUAL_LIFETIME_US  # from the last use
    has_parameters: bool = False  # by which a request can make it work better, or last an hour

    def cacheable(self, tokens: int) -> int:
        """Return how much of a prefix the cache can hold."""
        if tokens < self.minimum_tokens:
            return 0
        return tokens - tokens % self.step_tokens


@functools.lru_cache(maxsize=256)
def rules_for(model: str | None) -> CacheRules:
    """Return the rules for a model. One that we do not know gets those that most providers have."""
    name = (model or "").lower()
    is_opt_in = _OPT_IN_MODELS.search(name) is not None
    has_parameters = is_opt_in or _OPENAI_MODELS.search(name) is not None
    rules = CacheRules(
        is_opt_in=is_opt_in,
        minimum_tokens=_minimum_tokens(name),
        has_parameters=has_parameters,
    )
    if not is_opt_in:
        rules = rules._replace(step_tokens=128)
    if _OPENAI_MODELS_WITH_CACHE_OPTIONS.search(name):
        rules = rules._replace(lifetime_us=30 * _MINUTE_US)
    return rules


def _minimum_tokens(model: str) -> int:
    for pattern, tokens in _MINIMUM_TOKENS:
        if pattern.search(model):
            return tokens
    return _USUAL_MINIMUM_TOKENS


def advice(
    model: str | None, protocol: str | None, marked: MarkedPart | None, *, is_long: bool
) -> str:
    """Say what to add to a request so that it uses the cache, in a sentence without its capital."""
    if marked:
        return _advice_on_marks(protocol, marked, is_long=is_long)
    if not rules_for(model).has_parameters:
        return "ask the provider why its automatic cache missed."
    if not is_long:
        return (
            "send the same prompt_cache_key with all the calls that share a prompt. "
            "That makes misses rarer, so this is the most that it can save."
        )
    if _OPENAI_MODELS_WITH_CACHE_OPTIONS.search((model or "").lower()):
        return "set the longer ttl in prompt_cache_options."
    return 'add prompt_cache_retention="24h" to each request.'


def _advice_on_marks(protocol: str | None, marked: MarkedPart, *, is_long: bool) -> str:
    ttl = ', "ttl": "1h"' if is_long else ""
    if protocol == "bedrock-converse":
        return f'put the block {{"cachePoint": {{"type": "default"{ttl}}}}} after {marked.value}.'
    mark = f'{{"type": "ephemeral"{ttl}}}'
    if protocol == "anthropic-messages" and marked is MarkedPart.CONVERSATION:
        return (
            f"add cache_control={mark} to each request, and to the last block of its system prompt."
        )
    return f'put "cache_control": {mark} on {marked.value}.'
