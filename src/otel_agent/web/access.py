"""Authentication, and the headers that limit what a browser may do with a response."""

import hmac
import ipaddress
from collections.abc import Callable
from typing import Any
from urllib.parse import parse_qs, quote

from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from otel_agent.web import rendering
from otel_agent.web.inputs import is_over_tls, public_host, read_body, route_path, wants_page

CHALLENGE = {"www-authenticate": "Bearer"}

_MAX_SIGN_IN_BYTES = 4096
_SIGN_IN = "/sign-in"
_SIGN_OUT = "/sign-out"
_SECURITY_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cross-origin-resource-policy": "same-origin",
}


class AccessControl:
    """ASGI middleware that lets in only those with the token, or without one only local clients.

    A program sends the token in a header. A browser signs in once, and then sends a cookie.
    """

    def __init__(
        self,
        app: ASGIApp,
        token: str | None,
        guarded_elsewhere: bool,
        refuse: Callable[[Request, HTTPException], Response],
    ) -> None:
        """`refuse` makes the response for a client that is not let in."""
        self._app = app
        self._token = token or ""
        self._only_local = not token and not guarded_elsewhere
        self._refuse = refuse
        # A cookie is shared among a host's ports, so it does not hold the token itself.
        self._cookie_value = _keyed_hash(self._token, "signed in")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                _add_security_headers(MutableHeaders(scope=message))
            await send(message)

        request = Request(scope, receive)
        try:
            response = await self._intercept(request)
        except HTTPException as error:
            response = self._refuse(request, error)
        if response is None:
            await self._app(scope, receive, send_with_headers)
        else:
            await response(scope, receive, send_with_headers)

    async def _intercept(self, request: Request) -> Response | None:
        """Return the response to send in the application's place, or None to let the client in.

        Raises HTTPException to refuse the client.
        """
        self._check_origin(request)
        path = route_path(request.scope)
        if path.startswith("/static/"):
            return None
        if path in (_SIGN_IN, _SIGN_OUT):
            return await self._sign_in_or_out(request, path)
        if not self._token:
            return None
        request.state.signed_in = self._has_cookie(request)
        if request.state.signed_in or has_bearer(request, self._token):
            return None
        if wants_page(request):
            target = f"{quote(path)}?{request.url.query}".rstrip("?")
            return _sign_in_page(request, target, wrong=False)
        raise HTTPException(401, "Send the token, as `Authorization: Bearer TOKEN`.", CHALLENGE)

    def _check_origin(self, request: Request) -> None:
        """Refuse a remote client if there is no token, and any write from another site."""
        if self._only_local and not is_local(request):
            advice = "set OTEL_AGENT_TOKEN, or give evals_app a token or guarded_elsewhere=True"
            raise HTTPException(403, f"Without a token this answers only at localhost; {advice}.")
        if request.method not in ("GET", "HEAD") and is_cross_site(request):
            raise HTTPException(403, "Another site may not write here.")

    async def _sign_in_or_out(self, request: Request, path: str) -> Response:
        """Answer at the two paths for signing in and out. Only a POST changes anything."""
        if not self._token:
            return _redirect(request, "/")
        if request.method == "POST":
            if path == _SIGN_IN:
                return await self._sign_in(request)
            return self._sign_out(request)
        request.state.signed_in = self._has_cookie(request)
        if request.state.signed_in:
            return _redirect(request, "/")
        return rendering.page(request, "sign_in", target="/", wrong=False)

    async def _sign_in(self, request: Request) -> Response:
        """Check the form's token, set the cookie, and go on to the page that was asked for."""
        body = await read_body(request, _MAX_SIGN_IN_BYTES)
        form = parse_qs(body.decode(errors="replace"))
        # A target that started with // or /\ would lead to another site.
        target = "/" + form.get("next", [""])[0].lstrip("/\\")
        token = form.get("token", [""])[0].strip()
        if not _matches_secret(token.encode(), self._token):
            return _sign_in_page(request, target, wrong=True)
        response = _redirect(request, target)
        name = self._cookie_name(request)
        response.set_cookie(name, self._cookie_value, **_cookie_options(request))
        return response

    def _sign_out(self, request: Request) -> Response:
        response = _redirect(request, _SIGN_IN)
        response.delete_cookie(self._cookie_name(request), **_cookie_options(request))
        return response

    def _has_cookie(self, request: Request) -> bool:
        cookie = request.cookies.get(self._cookie_name(request), "")
        return _matches_secret(cookie.encode(), self._cookie_value)

    def _cookie_name(self, request: Request) -> str:
        """Return the cookie's name, which differs for each server on a host."""
        return f"otel_agent_{_keyed_hash(self._cookie_value, public_host(request))[:12]}"


def _add_security_headers(headers: MutableHeaders) -> None:
    headers.update(_SECURITY_HEADERS)
    is_static_file = "etag" in headers
    headers["cache-control"] = "no-cache" if is_static_file else "no-store"


def _cookie_options(request: Request) -> dict[str, Any]:
    return {
        "path": rendering.base(request) or "/",
        "httponly": True,
        "secure": is_over_tls(request),
    }


def _redirect(request: Request, path: str) -> Response:
    return RedirectResponse(rendering.base(request) + path, status_code=303)


def _sign_in_page(request: Request, target: str, *, wrong: bool) -> Response:
    return rendering.page(
        request, "sign_in", status=401, headers=CHALLENGE, target=target, wrong=wrong
    )


def _keyed_hash(key: str, text: str) -> str:
    return hmac.new(key.encode(), text.encode(), "sha256").hexdigest()


def _matches_secret(given: bytes, secret: str) -> bool:
    """Compare in constant time, so that timing reveals nothing of the secret."""
    return hmac.compare_digest(given, secret.encode())


def has_bearer(request: Request, token: str) -> bool:
    """Whether an HTTP request carries this token in its Authorization header."""
    return is_bearer(request.headers.get("authorization", ""), token)


def is_bearer(authorization: str, token: str) -> bool:
    """Whether the value of an Authorization header is `Bearer` with this token."""
    scheme, _, given = authorization.partition(" ")
    if scheme.lower() != "bearer":
        return False
    return _matches_secret(given.strip().encode("latin-1"), token)


def is_loopback(host: str) -> bool | None:
    """Whether a host is on loopback. Return None for a name, which may stand for any address."""
    last_label = host.lower().rstrip(".").rpartition(".")[2]
    if last_label == "localhost":
        return True
    try:
        address = ipaddress.ip_address(host.strip("[]"))
    except ValueError:
        return None
    if isinstance(address, ipaddress.IPv6Address) and address.ipv4_mapped:
        return address.ipv4_mapped.is_loopback
    return address.is_loopback


def is_local(request: Request) -> bool:
    """Whether an HTTP request came in on loopback, and also names a loopback host.

    A page elsewhere can point its own name at 127.0.0.1, but the browser then sends that name as
    the Host.
    """
    host = _without_port(request.headers.get("host", ""))
    server = ""
    if request.scope.get("server"):
        server = request.scope["server"][0]
    server_is_loopback = is_loopback(server)
    if server_is_loopback is False:
        return False
    if is_loopback(host):
        return True
    # A test client has a name in place of a socket.
    return server_is_loopback is None and host == server


def _without_port(host: str) -> str:
    if host.endswith("]"):  # an IPv6 address, whose colons set off no port
        return host
    return host.rsplit(":", 1)[0]


def is_cross_site(request: Request) -> bool:
    """Whether a browser says that another site sent this. Programs send neither header."""
    site = request.headers.get("sec-fetch-site")
    if site:
        return site not in ("same-origin", "none")
    origin = request.headers.get("origin")
    if origin is None:
        return False
    return origin.partition("://")[2].lower() != public_host(request)
