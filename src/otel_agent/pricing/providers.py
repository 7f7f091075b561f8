"""Who serves a call. The names are those of the GenAI conventions, where they have one."""

import functools
import itertools
import re
from collections.abc import Mapping
from fnmatch import fnmatch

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
# What other libraries call them
_OTHER_NAMES = {
    "az.ai.openai": "azure.ai.openai",
    "az.ai.inference": "azure.ai.inference",
    "amazon-bedrock": "aws.bedrock",
    "bedrock": "aws.bedrock",
    "bedrock_converse": "aws.bedrock",
    "together_ai": "together",
    "togetherai": "together",
    "fireworks_ai": "fireworks",
    "google.vertex": "gcp.vertex_ai",
    "google-vertex": "gcp.vertex_ai",
    "google-gla": "gcp.gemini",
    "vertex.anthropic": "gcp.vertex_ai",
    "ollama_chat": "ollama",
    "gemini": "gcp.gemini",
    "google": "gcp.gemini",
    "google_genai": "gcp.gemini",
    "vertex_ai": "gcp.vertex_ai",
    "vertexai": "gcp.vertex_ai",
    "mistralai": "mistral_ai",
    "xai": "x_ai",
}

# Only its maker can serve a closed model, so behind a gateway the name still tells the price.
# An open model at an unknown host may well be running on the user's own machine.
_CLOSED_MODELS = {
    r"(gpt-([3-9]|audio|realtime|image)|chatgpt-|o[1-9]\b|codex-|text-embedding-(3|ada))": "openai",
    r"claude-": "anthropic",
    r"gemini-": "gcp.gemini",
    r"grok-(?![12]\b)": "x_ai",
    # Open models have such names too, so these count only with their maker's prefix.
    r"deepseek[/:]deepseek-(chat|reasoner)$": "deepseek",
    r"mistral(ai)?[/:].*-latest$": "mistral_ai",
    r"perplexity[/:]sonar": "perplexity",
    r"([a-z-]{2,6}\.)?(anthropic|amazon|meta|mistral|cohere|deepseek|qwen|openai)\.": "aws.bedrock",  # its own ids
}
# An open model that is named after the closed one whose answers it was trained on
_IMITATION = re.compile(
    r"(gpt|o\d|claude|gemini|grok)\b.*(distill|qwen|llama|gemma|gguf|mlx|[-:]\d{2,3}b\b)", re.I
)
# In front of a model's name, these say who serves it. A maker's name there, as in google/gemma, does not.
_RESELLERS = {
    "aws.bedrock",
    "azure.ai.openai",
    "gcp.vertex_ai",
    "openrouter",
    "groq",
    "cerebras",
    "together",
    "fireworks",
}
_PREFIX = re.compile(r"@?([a-z][\w.-]*)(?:/|:(?=[a-z]+\d?[-./]|o\d))", re.I)


# Behind a gateway, the path still shows these.
_PATHS = {
    r"/openai/deployments/": "azure.ai.openai",
    r"/publishers/": "gcp.vertex_ai",
    r"/model/.+/(converse|invoke)[a-z-]*$": "aws.bedrock",
    r"/api/chat$": "ollama",
}
_OLLAMA_PORT = 11434


class Providers:
    def __init__(self, own_hosts: Mapping[str, str]) -> None:
        self._own = {
            host.lower().rpartition("://")[2].partition("/")[0]: name
            for host, name in own_hosts.items()
        }
        self._table = get_snapshot().providers
        self.identify = functools.lru_cache(maxsize=512)(self._identify)

    def _identify(self, host: str, port: int | None, path: str, model: str | None) -> str:
        """The provider's name, or else the host's."""
        url = f"https://{host}{path}"
        names = itertools.chain(
            (
                name
                for at in (f"{host}:{port}", host)
                for own, name in self._own.items()
                if fnmatch(at, own)
            ),
            (name for pattern, name in _HOSTS.items() if re.fullmatch(pattern, host)),
            (provider.id for provider in self._table if re.match(provider.api_pattern, url)),
            (name for pattern, name in _PATHS.items() if re.search(pattern, path)),
            ["ollama"] if port == _OLLAMA_PORT else [],
        )
        name = next(names, None) or seller(model) or host
        return _NAMES.get(name, name)


@functools.lru_cache(maxsize=512)
def usual_name(given: str) -> str:
    name = re.sub(
        r"\.(chat|messages|responses|completion|embedding|generative-ai)$", "", given.lower()
    )
    return _OTHER_NAMES.get(name) or _NAMES.get(name, name)


def spellings(model: str) -> list[str]:
    """The name, and then the name without each prefix that a gateway or an SDK has put before it."""
    names = [model]
    while len(names) < 5 and (prefix := _PREFIX.match(names[-1])):
        names.append(names[-1][prefix.end() :])
    return names


@functools.lru_cache(maxsize=512)
def seller(model: str | None) -> str | None:
    """Who serves a model, where its name alone tells."""
    names = spellings(model or "")
    prefixes = [
        usual_name(longer.removesuffix(name)[:-1]) for longer, name in itertools.pairwise(names)
    ]
    named = (prefix for prefix in prefixes if prefix in _RESELLERS or prefix == "ollama")
    makers = (
        name
        for pattern, name in _CLOSED_MODELS.items()
        for one in names
        if re.match(pattern, one, re.I)
    )
    return next(named, None) or (None if _IMITATION.match(names[-1]) else next(makers, None))


@functools.lru_cache(maxsize=512)
def is_listed(provider: str | None) -> bool:
    return provider is not None and any(
        one.id == price_id(provider) for one in get_snapshot().providers
    )


def price_id(provider: str) -> str:
    return _PRICE_IDS.get(provider, provider)
