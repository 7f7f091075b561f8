"""Choosing the upstream, the URL and the key for an HTTP request.

Only the configuration names hosts. Nothing that a client sends can add one.
"""

import os
import re
from collections.abc import Mapping
from urllib.parse import quote, unquote, urlsplit

import httpx2
import msgspec
from msgspec import Struct
from starlette.exceptions import HTTPException

from otel_agent import settings
from otel_agent.protocols import lenient_json
from otel_agent.settings import values
from otel_agent.settings.values import Api

_VERSION = re.compile(r"/v\d\w*(?=/|$)")  # "/v1" or "/v1beta"
# "gemini-pro" in "/v1beta/models/gemini-pro:generateContent"
_MODEL_IN_PATH = re.compile(r"(?<=/models/)[^/]+(?=:\w+$)")
_SEGMENT_SEPARATOR = re.compile(r"[/\\;]")
_VARIABLE_NAME = re.compile("[A-Z_][A-Z0-9_]*")
_RAW_FIELDS = msgspec.json.Decoder(dict[str, msgspec.Raw])
_API_BY_HOST: dict[str, Api] = {
    "api.anthropic.com": "anthropic",
    "generativelanguage.googleapis.com": "gemini",
}


class Destination(Struct):
    """A URL at an upstream, with the key that the proxy holds for it."""

    url: httpx2.URL
    key: str | None


class Route(Struct):
    """A request body, and where it goes."""

    destination: Destination
    body: bytes
    alias: str | None = None  # the model that the client asked for, if the proxy resolved it


def api_of(path: str, headers: Mapping[str, str]) -> Api:
    """Return the API that an HTTP request is meant for."""
    if "anthropic-version" in headers or path.startswith("/v1/messages"):
        return "anthropic"
    if "x-goog-api-key" in headers or path.startswith(("/v1beta/models", "/upload/")):
        return "gemini"
    if _MODEL_IN_PATH.search(path) and path.endswith("Content"):
        return "gemini"
    return "openai"


def top_level_fields(body: bytes) -> dict[str, msgspec.Raw]:
    """Return the fields of a JSON object, without parsing their values. Other bodies have none."""
    return lenient_json.decode_as(_RAW_FIELDS, body) or {}


class Router:
    """Knows the configured upstreams, their keys and the aliases of models."""

    def __init__(
        self, upstreams: Mapping[str, values.Upstream], aliases: Mapping[str, values.Alias]
    ) -> None:
        """Read the upstreams' keys from the environment. Raise ValueError for a bad setup."""
        if not upstreams:
            raise ValueError(
                f"Name a provider, as --upstream https://api.openai.com/v1, or in {settings.FILE}."
            )
        self._upstreams = upstreams
        self._aliases = aliases
        self._keys: dict[str, str] = {}
        self._first_upstream_by_api: dict[Api, str] = {}
        for name, upstream in upstreams.items():
            if upstream.key_env:
                self._keys[name] = _read_key(upstream.key_env, upstream.url)
            self._first_upstream_by_api.setdefault(upstream.api or _guess_api(upstream.url), name)
        _check_aliases(aliases, upstreams)
        self.holds_keys = bool(self._keys)

    def resolve_model(self, model: str) -> values.Alias:
        """Return the model and the upstream that an alias, `upstream:model` or a name means."""
        if model in self._aliases:
            return self._aliases[model]
        upstream, _, upstreams_model = model.partition(":")
        if upstreams_model and upstream in self._upstreams:
            return values.Alias(upstreams_model, upstream)
        return values.Alias(model)

    def route(self, api: Api, path: str, query: bytes, body: bytes) -> Route:
        """Return where an HTTP request goes, with its model replaced if that is an alias.

        `path` is as it was sent, with its escapes.
        """
        _check_path(path)
        if not self._aliases:
            return Route(self.destination(api, None, path, query), body)

        model_in_path = _MODEL_IN_PATH.search(path)
        fields = top_level_fields(body)
        model: str | None
        if model_in_path:
            model = unquote(model_in_path[0])
        else:
            model = lenient_json.name(lenient_json.decode(fields.get("model", b"null")))
        alias = self._aliases.get(model or "")
        if alias is None:
            return Route(self.destination(api, None, path, query), body)

        if model_in_path:
            start, end = model_in_path.span()
            path = path[:start] + quote(alias.model, safe="") + path[end:]
        else:
            body = msgspec.json.encode(fields | {"model": alias.model})
        return Route(self.destination(api, alias.upstream, path, query), body, alias=model)

    def destination(
        self, api: Api, upstream: str | None, path: str, query: bytes = b""
    ) -> Destination:
        """Return the URL and the key for a path at an upstream, or else at the API's default."""
        name = upstream or self._default_upstream(api)
        url = _join_url(self._upstreams[name].url, path, query)
        return Destination(url, self._keys.get(name))

    def _default_upstream(self, api: Api) -> str:
        """Return the first upstream that speaks an API, or else the only one that there is."""
        name = self._first_upstream_by_api.get(api)
        if name:
            return name
        if len(self._upstreams) == 1:
            return next(iter(self._upstreams))
        raise HTTPException(404, f'No upstream has api = "{api}".')


def _read_key(variable: str, url: str) -> str:
    """Return the key in an environment variable. Raise ValueError if it holds none."""
    key = os.environ.get(variable, "").strip()
    if key and key.isascii() and key.isprintable():
        return key
    if not _VARIABLE_NAME.fullmatch(variable):
        variable = "The variable"  # what was given could be the key itself, by mistake
    host = urlsplit(url).hostname
    raise ValueError(f"{variable} should hold the key for {host}, but holds none.")


def _check_aliases(
    aliases: Mapping[str, values.Alias], upstreams: Mapping[str, values.Upstream]
) -> None:
    for name, alias in aliases.items():
        if alias.upstream and alias.upstream not in upstreams:
            problem = values.unknown_name_message("upstream", alias.upstream, upstreams)
            raise ValueError(f'The alias "{name}": {problem}')


def _check_path(path: str) -> None:
    """Raise HTTPException for a path that could lead out of an upstream's base URL."""
    segments = _SEGMENT_SEPARATOR.split(unquote(path))
    has_dot_segment = "." in segments or ".." in segments
    if has_dot_segment or not path.startswith("/"):
        raise HTTPException(400, "The path must start with a slash, and hold no dot segments.")


def _guess_api(url: str) -> Api:
    """Return the API that an upstream most likely speaks, going by its base URL."""
    parts = urlsplit(url)
    if "openai" in parts.path:
        return "openai"
    return _API_BY_HOST.get(parts.hostname or "", "openai")


def _join_url(base: str, path: str, query: bytes) -> httpx2.URL:
    """Append a path and a query to a base URL.

    If the base has a version, as OpenAI's does and Anthropic's does not, the path's is dropped.
    """
    url = httpx2.URL(base)
    prefix = url.raw_path.decode().rstrip("/")
    version = _VERSION.match(path)
    if version and _VERSION.search(prefix):
        path = path[version.end() :]
    try:
        raw_path = (prefix + path).encode() or b"/"
        if query:
            raw_path += b"?" + query
        return url.copy_with(raw_path=raw_path)
    except (httpx2.InvalidURL, UnicodeError):
        raise HTTPException(400, "The path or the query is malformed.") from None
