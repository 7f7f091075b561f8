"""The headers that the proxy reads, passes on, drops and adds."""

from collections.abc import Iterable, Set
from urllib.parse import unquote

from starlette.requests import Request

from otel_agent.settings.values import Api

Headers = list[tuple[bytes, bytes]]

# A client names its session and its user in these.
SESSION = "x-otel-agent-session"
USER = "x-otel-agent-user"

_MAX_NAME_CHARACTERS = 200
_READABLE_ENCODINGS = ("gzip", "deflate", "zstd")
_KEY_HEADERS = {b"authorization", b"x-api-key", b"x-goog-api-key", b"api-key"}
# These choose whose account pays, so they are dropped if the proxy uses a key of its own.
_ACCOUNT_HEADERS = _KEY_HEADERS | {b"cookie", b"openai-organization", b"openai-project"}
_NEVER_FORWARDED = {
    b"host",
    b"content-length",
    b"expect",
    b"accept-encoding",
    SESSION.encode(),
    USER.encode(),
}
_HOP_BY_HOP = {
    b"connection",
    b"keep-alive",
    b"proxy-authenticate",
    b"proxy-authorization",
    b"proxy-connection",
    b"te",
    b"trailer",
    b"transfer-encoding",
    b"upgrade",
}


def key_values(request: Request) -> list[bytes]:
    """Return the values of the headers in which SDKs send their keys."""
    return [value for name, value in request.scope["headers"] if name in _KEY_HEADERS]


def read_name(request: Request, header: str) -> str:
    """Return the session or the user that a header names, or "" if it is absent."""
    # Starlette decodes a header as Latin-1, but clients put UTF-8 there.
    raw = request.headers.get(header, "").encode("latin-1")
    return unquote(raw.decode(errors="replace"))[:_MAX_NAME_CHARACTERS]


def for_upstream(request: Request, *, holds_keys: bool, is_decompressed: bool) -> Headers:
    """Return the client's headers that go on to the upstream."""
    dropped = set(_NEVER_FORWARDED)
    if holds_keys:
        dropped |= _ACCOUNT_HEADERS
    if is_decompressed:
        dropped.add(b"content-encoding")
    headers = without(end_to_end(request.scope["headers"]), dropped)
    headers.append((b"accept-encoding", _accepted_encodings(request).encode()))
    return headers


def _accepted_encodings(request: Request) -> str:
    """Return the encodings that the client accepts and that recording can read too."""
    accepted = request.headers.get("accept-encoding", "")
    usable = [encoding for encoding in _READABLE_ENCODINGS if encoding in accepted]
    return ", ".join(usable) or "identity"


def with_key(api: Api, key: str) -> tuple[bytes, bytes]:
    """Return the header in which an API expects a key."""
    if api == "anthropic":
        return b"x-api-key", key.encode()
    if api == "gemini":
        return b"x-goog-api-key", key.encode()
    return b"authorization", f"Bearer {key}".encode()


def end_to_end(pairs: Iterable[tuple[bytes, bytes]]) -> Headers:
    """Return headers with lowercase names, without those that concern only one connection."""
    headers = [(name.lower(), value) for name, value in pairs]
    hop_by_hop = set(_HOP_BY_HOP)
    for name, value in headers:
        if name == b"connection":
            hop_by_hop.update(listed.strip().lower() for listed in value.split(b","))
    return without(headers, hop_by_hop)


def without(headers: Headers, names: Set[bytes]) -> Headers:
    return [(name, value) for name, value in headers if name not in names]
