"""Identifying the provider that serves a call.

Providers have the names that the GenAI conventions give them, where there is one.
"""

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
    r"api\.\w+\.mistral\.ai": "mistral_ai",
    r"api\.together\.ai": "together",
    r"ollama\.com": "ollama",
}
# The price table's id for each provider whose id is not its name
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
# The other way round. Of the names that share an id, the first wins.
_NAMES_BY_PRICE_ID = {price_id: name for name, price_id in reversed(_PRICE_IDS.items())}
# What other libraries call the providers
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
# Some SDKs add the API to the provider's name, as in "openai.chat".
_API_SUFFIX = re.compile(r"\.(chat|messages|responses|completion|embedding|generative-ai)$")

# Only its maker can serve a closed model, so behind a gateway the name still tells the price.
# An open model at an unknown host may well be running on the user's own machine.
_CLOSED_MODELS = {
    r"gpt-([3-9]|audio|realtime|image)": "openai",
    r"chatgpt-|o[1-9]\b|codex-|text-embedding-(3|ada)|omni-moderation": "openai",
    r"claude-": "anthropic",
    r"gemini-": "gcp.gemini",
    r"grok-(?![12]\b)": "x_ai",
    # Open models have such names too, so these count only with their maker's prefix.
    r"deepseek[/:]deepseek-(chat|reasoner)$": "deepseek",
    r"mistral(ai)?[/:].*-latest$": "mistral_ai",
    r"perplexity[/:]sonar": "perplexity",
    # Bedrock's own ids, such as "us.anthropic.claude-sonnet-4-5"
    r"([a-z-]{2,6}\.)?(anthropic|amazon|meta|mistral|cohere|deepseek|qwen|openai)\.": "aws.bedrock",
}
# An open model that is named after the closed one whose answers it was trained on,
# such as "claude-distill-qwen-32b"
_IMITATION = re.compile(
    r"(gpt|o\d|claude|gemini|grok)\b.*(distill|qwen|llama|gemma|gguf|mlx|[-:]\d{2,3}b\b)", re.I
)
# As a prefix of a model's name, these say who serves it. A maker's name, as in "google/gemma",
# does not.
_HOSTING_PROVIDERS = {
    "aws.bedrock",
    "azure.ai.openai",
    "gcp.vertex_ai",
    "openrouter",
    "groq",
    "cerebras",
    "together",
    "fireworks",
    "ollama",
}
# The "openai/" of "openai/gpt-5" or the "openai:" of "openai:gpt-5", but nothing of "llama3:8b"
_PREFIX = re.compile(r"@?([a-z][\w.-]*)(?:/|:(?=[a-z]+\d?[-./]|o\d))", re.I)
_MAX_PREFIXES = 4

# Behind a gateway, the path still shows these providers.
_PATHS = {
    r"/openai/deployments/": "azure.ai.openai",
    r"/publishers/": "gcp.vertex_ai",
    r"/model/.+/(converse|invoke)[a-z-]*$": "aws.bedrock",
    r"/api/(chat|generate|embed)$": "ollama",
}
_OLLAMA_PORT = 11434
# An endpoint that keeps calls in one region, in a host that is followed by a path
_REGIONAL_URL = re.compile(
    r"""
    \w+\.api\.openai\.com/
    | api\.\w+\.mistral\.ai/
    | ([\w-]+-aiplatform | aiplatform\.\w+\.rep)\.googleapis\.com/
    | .*/locations/(?!global/)[^/]+/publishers/
    """,
    re.VERBOSE,
)


class Providers:
    """Identifies the provider of a call, by its URL and its model."""

    def __init__(self, own_hosts: Mapping[str, str]) -> None:
        """`own_hosts` is the user's [providers] table, whose keys may hold wildcards."""
        self._own_hosts = {_host_and_port(url): name for url, name in own_hosts.items()}
        self._listed_providers = get_snapshot().providers
        self.identify = functools.lru_cache(maxsize=512)(self._identify)

    def _identify(self, host: str, port: int | None, path: str, model: str | None) -> str:
        """Return the provider's name, or the host's if nothing identifies the provider."""
        name = (
            self._named_by_user(host, port)
            or self._known_by_url(host, path)
            or _known_by_path_or_port(path, port)
            or provider_of_model(model)
            or host
        )
        return _NAMES_BY_PRICE_ID.get(name, name)

    @staticmethod
    @functools.lru_cache(maxsize=512)
    def is_regional(host: str, path: str) -> bool:
        """Whether calls to this URL stay in one region, which may cost more."""
        return _REGIONAL_URL.match(host + path) is not None

    def _named_by_user(self, host: str, port: int | None) -> str | None:
        """Return the provider that the user has named for a host. An entry with the port wins."""
        for address in (f"{host}:{port}", host):
            for pattern, name in self._own_hosts.items():
                if fnmatch(address, pattern):
                    return name
        return None

    def _known_by_url(self, host: str, path: str) -> str | None:
        """Return the provider whose public API is at this URL."""
        for pattern, name in _HOSTS.items():
            if re.fullmatch(pattern, host):
                return name
        url = f"https://{host}{path}"
        for provider in self._listed_providers:
            if re.match(provider.api_pattern, url):
                return provider.id
        return None


def _host_and_port(url: str) -> str:
    """Drop the scheme and the path, if the user wrote a whole URL for a host."""
    without_scheme = url.lower().rpartition("://")[2]
    return without_scheme.partition("/")[0]


def _known_by_path_or_port(path: str, port: int | None) -> str | None:
    """Return the provider that the path or the port shows, at a host that we do not know."""
    for pattern, name in _PATHS.items():
        if re.search(pattern, path):
            return name
    if port == _OLLAMA_PORT:
        return "ollama"
    return None


@functools.lru_cache(maxsize=512)
def usual_name(given: str) -> str:
    """Return our name for a provider, given another library's name for it."""
    name = _API_SUFFIX.sub("", given.lower())
    if name in _OTHER_NAMES:
        return _OTHER_NAMES[name]
    return _NAMES_BY_PRICE_ID.get(name, name)


def spellings(model: str) -> list[str]:
    """Return a model's name, and then the name without each prefix that a gateway or SDK added.

    For "litellm_proxy/openai/gpt-5", the further names are "openai/gpt-5" and "gpt-5".
    """
    names = [model]
    for _ in range(_MAX_PREFIXES):
        prefix = _PREFIX.match(model)
        if prefix is None:
            break
        model = model[prefix.end() :]
        names.append(model)
    return names


@functools.lru_cache(maxsize=512)
def provider_of_model(model: str | None) -> str | None:
    """Return the provider that serves a model, if the model's name alone tells."""
    names = spellings(model or "")
    for longer, shorter in itertools.pairwise(names):
        prefix = longer.removesuffix(shorter)[:-1]  # without its "/" or ":"
        provider = usual_name(prefix)
        if provider in _HOSTING_PROVIDERS:
            return provider
    if _IMITATION.match(names[-1]):
        return None
    for pattern, maker in _CLOSED_MODELS.items():
        if any(re.match(pattern, name, re.I) for name in names):
            return maker
    return None


@functools.lru_cache(maxsize=512)
def is_listed(provider: str | None) -> bool:
    """Return whether the price table knows this provider."""
    if provider is None:
        return False
    return any(listed.id == price_id(provider) for listed in get_snapshot().providers)


def price_id(provider: str) -> str:
    """Return the id that the price table uses for a provider."""
    return _PRICE_IDS.get(provider, provider)
