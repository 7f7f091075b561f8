"""Who serves a call. The names are those of the GenAI conventions, where they have one."""

import functools
import re

from genai_prices.data_snapshot import get_snapshot

# Hosts that the price table does not tell apart, or does not know.
_HOSTS = {
    r"generativelanguage\.googleapis\.com": "gcp.gemini",
    r"(.+[.-])?aiplatform\.(.+\.)?googleapis\.com": "gcp.vertex_ai",
    r"bedrock-(runtime|mantle)[\w.-]*\.(amazonaws\.com(\.cn)?|api\.aws)": "aws.bedrock",
    r"\w+\.api\.openai\.com": "openai",
    r"api\.together\.ai": "together",
    r"ollama\.com": "ollama",
}
_PRICE_IDS = {
    "aws.bedrock": "aws",
    "azure.ai.openai": "azure",
    "azure.ai.inference": "azure",
    "gcp.gemini": "google",
    "gcp.vertex_ai": "google",
    "gcp.gen_ai": "google",
    "mistral_ai": "mistral",
    "x_ai": "x-ai",
}
_NAMES = {price_id: name for name, price_id in reversed(_PRICE_IDS.items())}

# Only its maker can serve a closed model, so behind a gateway the name still tells the price.
# An open model at an unknown host may well be running on the user's own machine.
_CLOSED_MODELS = {
    r"(gpt-(?!oss)[3-9]|chatgpt-|o[1-9]\b|codex-|text-embedding-(3|ada))": "openai",
    r"claude-": "anthropic",
    r"gemini-": "gcp.gemini",
    r"grok-[3-9]": "x_ai",
}


@functools.lru_cache(maxsize=512)
def identify(host: str, path: str, model: str | None) -> str:
    """The provider's name, or else the host's."""
    for pattern, name in _HOSTS.items():
        if re.fullmatch(pattern, host):
            return name
    for provider in get_snapshot().providers:
        if re.match(provider.api_pattern, f"https://{host}{path}"):
            return _NAMES.get(provider.id, provider.id)
    return maker(model) or host


def maker(model: str | None) -> str | None:
    return next((name for pattern, name in _CLOSED_MODELS.items() if re.match(pattern, model or "", re.I)), None)


def price_id(provider: str) -> str:
    return _PRICE_IDS.get(provider, provider)
