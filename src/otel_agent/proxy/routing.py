"""Where a request goes. Only the configuration decides that."""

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

_VERSION = re.compile(r"/v\d\w*(?=/|$)")
_MODEL_IN_PATH = re.compile(r"(?<=/models/)[^/]+(?=:\w+$)")
_FIELDS = msgspec.json.Decoder(dict[str, msgspec.Raw])
_HOSTS: dict[str, Api] = {
    "api.anthropic.com": "anthropic",
    "generativelanguage.googleapis.com": "gemini",
}


class Route(Struct):
    url: httpx2.URL
    key: str | None
    body: bytes
    alias: str | None  # the name that the client asked for


def api_of(path: str, headers: Mapping[str, str]) -> Api:
    if "anthropic-version" in headers or path.startswith("/v1/messages"):
        return "anthropic"
    is_googles = "x-goog-api-key" in headers or (
        _MODEL_IN_PATH.search(path) and path.endswith("Content")
    )
    return "gemini" if is_googles or path.startswith(("/v1beta/models", "/upload/")) else "openai"


class Router:
    def __init__(
        self, upstreams: Mapping[str, values.Upstream], aliases: Mapping[str, values.Alias]
    ) -> None:
        """Raises ValueError."""
        if not upstreams:
            raise ValueError(
                f"Name a provider, as --upstream https://api.openai.com/v1, or in {settings.FILE}."
            )
        self._upstreams, self._aliases = upstreams, aliases
        self._keys = {
            name: os.environ.get(one.key_env, "").strip()
            for name, one in upstreams.items()
            if one.key_env
        }
        for name, key in self._keys.items():
            if not key or not (key.isascii() and key.isprintable()):
                given = upstreams[name].key_env or ""  # which could be the key itself, by mistake
                variable = given if re.fullmatch("[A-Z_][A-Z0-9_]*", given) else "The variable"
                host = urlsplit(upstreams[name].url).hostname
                raise ValueError(f"{variable} should hold the key for {host}, but holds none.")
        for name, alias in aliases.items():
            if alias.upstream and alias.upstream not in upstreams:
                raise ValueError(
                    f'The alias "{name}": {values.unknown_name_message("upstream", alias.upstream, upstreams)}'
                )
        self._by_api = {
            one.api or _guess(one.url): name for name, one in reversed(list(upstreams.items()))
        }
        self.holds_keys = bool(self._keys)

    def named(self, model: str) -> values.Alias:
        """What an alias, a plain name or `upstream:model` stands for."""
        upstream, _, rest = model.partition(":")
        plain = (
            values.Alias(rest, upstream)
            if rest and upstream in self._upstreams
            else values.Alias(model)
        )
        return self._aliases.get(model, plain)

    def route(self, api: Api, path: str, query: bytes, body: bytes) -> Route:
        """`path` is as it was sent, with its escapes."""
        if not path.startswith("/") or {".", ".."} & {*re.split(r"[/\\;]", unquote(path))}:
            raise HTTPException(400, "The path must start with a slash, and hold no dot segments.")
        asked = alias = None
        if self._aliases:
            in_path, fields = (
                _MODEL_IN_PATH.search(path),
                lenient_json.decode_as(_FIELDS, body) or {},
            )
            asked = (
                unquote(in_path[0])
                if in_path
                else lenient_json.name(lenient_json.decode(fields.get("model", b"null")))
            )
            if (alias := self._aliases.get(asked or "")) and in_path:
                path = path[: in_path.start()] + quote(alias.model, safe="") + path[in_path.end() :]
            elif alias:
                body = msgspec.json.encode(fields | {"model": alias.model})
        return Route(
            *self.upstream(api, alias.upstream if alias else None, path, query),
            body,
            alias and asked,
        )

    def upstream(
        self, api: Api, name: str | None, path: str, query: bytes = b""
    ) -> tuple[httpx2.URL, str | None]:
        """The URL, and the key for it."""
        name = name or self._by_api.get(api)
        name = name or (next(iter(self._upstreams)) if len(self._upstreams) == 1 else None)
        if name is None:
            raise HTTPException(404, f'No upstream has api = "{api}".')
        return _joined(self._upstreams[name].url, path, query), self._keys.get(name)


def _guess(url: str) -> Api:
    parts = urlsplit(url)
    return "openai" if "openai" in parts.path else _HOSTS.get(parts.hostname or "", "openai")


def _joined(base: str, path: str, query: bytes) -> httpx2.URL:
    """A base URL may have the version in it, as OpenAI's does, or not, as Anthropic's."""
    url = httpx2.URL(base)
    prefix = url.raw_path.decode().rstrip("/")
    if _VERSION.search(prefix) and (version := _VERSION.match(path)):
        path = path[version.end() :]
    try:
        return url.copy_with(
            raw_path=((prefix + path) or "/").encode() + b"?" * bool(query) + query
        )
    except (httpx2.InvalidURL, UnicodeError):
        raise HTTPException(400, "The path or the query is malformed.") from None
