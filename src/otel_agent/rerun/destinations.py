"""Where a rerun goes, and with which key.

The store only selects a row of the table here. An address always comes from that table, from a
variable or from a flag, and never from the store.
"""

import os
import re
from typing import Literal, NamedTuple
from urllib.parse import quote, urlsplit

from otel_agent.rerun.errors import CannotRerun
from otel_agent.settings import values

Api = Literal["openai", "anthropic", "gemini", "bedrock", "ollama", "cohere"]


class Service(NamedTuple):
    """A provider's address, and the variables that its SDK reads."""

    api: Api
    url: str | None  # None if every customer has their own
    url_variables: tuple[str, ...]
    key_variables: tuple[str, ...]


class Destination(NamedTuple):
    url: str
    headers: dict[str, str]
    key: str

    @property
    def host(self) -> str:
        return _host_of(self.url)


def _speaks_openai(url: str, prefix: str) -> Service:
    return Service("openai", url, (f"{prefix}_BASE_URL",), (f"{prefix}_API_KEY",))


# By the provider's name in the store. The first of each API is that API's own.
_SERVICES = {
    "openai": Service(
        "openai",
        "https://api.openai.com/v1",
        ("OPENAI_BASE_URL", "OPENAI_API_BASE"),
        ("OPENAI_API_KEY",),
    ),
    "anthropic": Service(
        "anthropic",
        "https://api.anthropic.com",
        ("ANTHROPIC_BASE_URL",),
        ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"),
    ),
    "gcp.gemini": Service(
        "gemini",
        "https://generativelanguage.googleapis.com",
        ("GOOGLE_GEMINI_BASE_URL",),
        ("GOOGLE_API_KEY", "GEMINI_API_KEY"),
    ),
    "aws.bedrock": Service(
        "bedrock", None, ("AWS_ENDPOINT_URL_BEDROCK_RUNTIME",), ("AWS_BEARER_TOKEN_BEDROCK",)
    ),
    "ollama": Service("ollama", "http://localhost:11434", ("OLLAMA_HOST",), ("OLLAMA_API_KEY",)),
    "cohere": Service("cohere", "https://api.cohere.com", ("CO_API_URL",), ("CO_API_KEY",)),
    "azure.ai.openai": Service(
        "openai", None, ("AZURE_OPENAI_ENDPOINT",), ("AZURE_OPENAI_API_KEY",)
    ),
    "cerebras": _speaks_openai("https://api.cerebras.ai/v1", "CEREBRAS"),
    "deepseek": _speaks_openai("https://api.deepseek.com/v1", "DEEPSEEK"),
    "fireworks": _speaks_openai("https://api.fireworks.ai/inference/v1", "FIREWORKS"),
    "groq": _speaks_openai("https://api.groq.com/openai/v1", "GROQ"),
    "mistral_ai": _speaks_openai("https://api.mistral.ai/v1", "MISTRAL"),
    "openrouter": _speaks_openai("https://openrouter.ai/api/v1", "OPENROUTER"),
    "together": _speaks_openai("https://api.together.xyz/v1", "TOGETHER"),
    "x_ai": _speaks_openai("https://api.x.ai/v1", "XAI"),
}
# The API and the path of each protocol. A base URL that has a version replaces the path's.
_PATHS: dict[str, tuple[Api, str]] = {
    "openai-chat": ("openai", "/chat/completions"),
    "openai-responses": ("openai", "/responses"),
    "openai-completions": ("openai", "/completions"),
    "anthropic-messages": ("anthropic", "/v1/messages"),
    "gemini": ("gemini", "/v1beta/models/{model}:generateContent"),
    "gemini-interactions": ("gemini", "/v1beta/interactions"),
    "bedrock-converse": ("bedrock", "/model/{model}/converse"),
    "ollama-chat": ("ollama", "/api/chat"),
    "cohere-chat": ("cohere", "/v2/chat"),
}
# These providers keep OpenAI's API under a path that their variable leaves out.
_OPENAI_PATHS = {"AZURE_OPENAI_ENDPOINT": "/openai/v1", "GROQ_BASE_URL": "/openai/v1"}
_VERSION = re.compile(r"/v\d\w*")
_VARIABLE_NAME = re.compile("[A-Z_][A-Z0-9_]*")
_LOCAL_HOSTS = ("localhost", "127.0.0.1", "::1")
_OLLAMA_PORT = 11434


def find(
    protocol: str, provider: str | None, model: str, *, url: str | None, key_env: str | None
) -> Destination:
    """Return the destination of a call. `url` and `key_env` are the flags. Raises CannotRerun."""
    api, path = _PATHS[protocol]
    service: Service | None
    if url:
        base = _checked("--url", url)
        service = _service_at(base, api)
    else:
        service = _service_of(provider, api)
        base = _configured_url(service) or service.url or ""

    key_variables = service.key_variables if service else ()
    if key_env:
        key_variables = (key_env,)
    variable = _first_set(key_variables)
    is_at_the_provider = service is not None and _is_same_server(base, service.url)
    if variable is None and (key_env or (is_at_the_provider and not _is_local(base))):
        wanted = _printable(key_variables[0])
        raise CannotRerun(f"{_host_of(base)} needs a key, and {wanted} holds none")
    key = _key_in(variable)
    path = path.format(model=quote(model.removeprefix("models/"), safe=""))
    return Destination(_join(base, path), _headers(api, variable, key), key)


def _own_service(api: Api) -> Service:
    return next(service for service in _SERVICES.values() if service.api == api)


def _service_of(provider: str | None, api: Api) -> Service:
    """Return the recorded provider's service, or else the one that the API's own variables name."""
    own = _own_service(api)
    recorded = _SERVICES.get(provider or "")
    if recorded and recorded.api == api:
        if _configured_url(recorded):
            return recorded
        if recorded.url and (_first_set(recorded.key_variables) or not _configured_url(own)):
            return recorded
    if _configured_url(own):
        return own
    variable = (recorded if recorded and recorded.api == api else own).url_variables[0]
    raise CannotRerun(
        f"it went to {provider or 'an unknown host'}, whose address is not set here; "
        f"give --url, or set {variable}"
    )


def _service_at(base: str, api: Api) -> Service | None:
    """Return the service whose key may go to an address that the user gave.

    That is the service at that address, or the API's own for a server on this machine.
    """
    for service in _SERVICES.values():
        if _is_same_server(base, service.url) or _is_same_server(base, _configured_url(service)):
            return service
    if _is_local(base):
        return _own_service(api)
    return None


def _configured_url(service: Service) -> str | None:
    variable = _first_set(service.url_variables)
    if variable is None:
        return None
    url = os.environ[variable].strip()
    if service.api == "ollama" and "://" not in url:  # its variable may be only a host
        url = f"http://{url}" if ":" in url else f"http://{url}:{_OLLAMA_PORT}"
    url = _checked(variable, url)
    if not urlsplit(url).path:
        url += _OPENAI_PATHS.get(variable, "")
    return url


def _checked(source: str, url: str) -> str:
    try:
        return values.read_web_address(url)
    except ValueError as error:
        raise CannotRerun(f"{source}: {error}") from None


def _first_set(variables: tuple[str, ...]) -> str | None:
    return next((name for name in variables if os.environ.get(name, "").strip()), None)


def _printable(variable: str) -> str:
    """Return a variable's name, unless it may be the key itself, given by mistake."""
    return variable if _VARIABLE_NAME.fullmatch(variable) else "the variable that --key-env names"


def _key_in(variable: str | None) -> str:
    key = os.environ.get(variable or "", "").strip()
    if not (key.isascii() and key.isprintable()):
        raise CannotRerun(f"{variable} holds a character that no key has")
    return key


def _host_of(url: str) -> str:
    return urlsplit(url).netloc.rpartition("@")[2].lower()


def _is_local(url: str) -> bool:
    return urlsplit(url).hostname in _LOCAL_HOSTS


def _is_same_server(url: str, other: str | None) -> bool:
    if other is None:
        return False
    return urlsplit(url).scheme == urlsplit(other).scheme and _host_of(url) == _host_of(other)


def _join(base: str, path: str) -> str:
    """Append a path to a base URL. The user may have given the whole URL, or its version."""
    if base.endswith(path):
        return base
    version = _VERSION.match(path)
    if version and _VERSION.fullmatch(base, base.rindex("/")):
        return base + path[version.end() :]
    return base + path


def _headers(api: Api, variable: str | None, key: str) -> dict[str, str]:
    headers = {"content-type": "application/json"}
    if api == "anthropic":
        headers["anthropic-version"] = "2023-06-01"
    if not key:
        return headers
    if api == "anthropic" and variable != "ANTHROPIC_AUTH_TOKEN":
        return headers | {"x-api-key": key}
    if api == "gemini":
        return headers | {"x-goog-api-key": key}
    return headers | {"authorization": f"Bearer {key}"}
