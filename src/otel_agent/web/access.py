"""Who may ask, and what a browser may do with the answer."""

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
from otel_agent.web.inputs import is_over_tls, public_host, read_body, wants_page

CHALLENGE = {"www-authenticate": "Bearer"}

_MAX_SIGN_IN_BYTES = 4096
_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cross-origin-resource-policy": "same-origin",
}


def route_path(scope: Scope) -> str:
    return str(scope["path"].removeprefix(scope.get("root_path", "")))


def is_loopback(host: str) -> bool | None:
    """None if it is a name that may stand for any address."""
    if host.lower().rstrip(".").rpartition(".")[2] == "localhost":
        return True
    try:
        address = ipaddress.ip_address(host.strip("[]"))
    except ValueError:
        return None
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


class AccessControl:
    def __init__(
        self,
        app: ASGIApp,
        token: str | None,
        guarded_elsewhere: bool,
        refuse: Callable[[Request, HTTPException], Response],
    ) -> None:
        """`refuse` makes the response for a client that is not let in."""
        self._refuse = refuse
        self._app, self._token, self._only_local = app, token, not token and not guarded_elsewhere
        # A cookie is shared among a host's ports, so it does not hold the token itself.
        self._cookie = hmac.new((token or "").encode(), b"signed in", "sha256").hexdigest()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_guarded(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(_HEADERS)
                headers["cache-control"] = "no-cache" if "etag" in headers else "no-store"
            await send(message)

        request = Request(scope, receive)
        try:
            refusal = await self._check(request)
        except HTTPException as error:
            refusal = self._refuse(request, error)
        await (refusal or self._app)(scope, receive, send_guarded)

    async def _check(self, request: Request) -> Response | None:
        if self._only_local and not is_local(request):
            advice = "set OTEL_AGENT_TOKEN, or give evals_app a token or guarded_elsewhere=True"
            raise HTTPException(403, f"Without a token this answers only at localhost; {advice}.")
        if request.method not in ("GET", "HEAD") and is_cross_site(request):
            raise HTTPException(403, "Another site may not write here.")
        path = route_path(request.scope)
        if not self._token or path.startswith("/static/"):
            return _to(request, "/") if path in ("/sign-in", "/sign-out") else None
        if (request.method, path) == ("POST", "/sign-in"):
            return await self._sign_in(request)
        if (request.method, path) == ("POST", "/sign-out"):
            response = _to(request, "/sign-in")
            response.delete_cookie(self._cookie_name(request), **_cookie_options(request))
            return response
        has_cookie = _same(
            request.cookies.get(self._cookie_name(request), "").encode(), self._cookie
        )
        request.state.signed_in = has_cookie
        if path in ("/sign-in", "/sign-out"):
            return (
                _to(request, "/")
                if has_cookie
                else rendering.page(request, "sign_in", target="/", wrong=False)
            )
        if has_cookie or has_bearer(request, self._token):
            return None
        if wants_page(request):
            return _sign_in_page(
                request, f"{quote(path)}?{request.url.query}".rstrip("?"), wrong=False
            )
        raise HTTPException(401, "Send the token, as `Authorization: Bearer TOKEN`.", CHALLENGE)

    async def _sign_in(self, request: Request) -> Response:
        form = parse_qs((await read_body(request, _MAX_SIGN_IN_BYTES)).decode(errors="replace"))
        target = "/" + form.get("next", [""])[0].lstrip("/\\")
        if not _same(form.get("token", [""])[0].strip().encode(), self._token or ""):
            return _sign_in_page(request, target, wrong=True)
        response = _to(request, target)
        response.set_cookie(self._cookie_name(request), self._cookie, **_cookie_options(request))
        return response

    def _cookie_name(self, request: Request) -> str:
        """Each server on a host has its own."""
        return f"otel_agent_{hmac.new(self._cookie.encode(), public_host(request).encode(), 'sha256').hexdigest()[:12]}"


def _cookie_options(request: Request) -> dict[str, Any]:
    return {
        "path": rendering.base(request) or "/",
        "httponly": True,
        "secure": is_over_tls(request),
    }


def _to(request: Request, path: str) -> Response:
    return RedirectResponse(rendering.base(request) + path, 303)


def _sign_in_page(request: Request, target: str, *, wrong: bool) -> Response:
    return rendering.page(request, "sign_in", 401, CHALLENGE, target=target, wrong=wrong)


def _same(given: bytes, expected: str) -> bool:
    return hmac.compare_digest(given, expected.encode())


def has_bearer(request: Request, token: str) -> bool:
    return is_bearer(request.headers.get("authorization", ""), token)


def is_bearer(authorization: str, token: str) -> bool:
    scheme, _, given = authorization.partition(" ")
    return scheme.lower() == "bearer" and _same(given.strip().encode("latin-1"), token)


def is_local(request: Request) -> bool:
    """A page elsewhere can point its own name at 127.0.0.1, but the browser then sends that name as the Host."""
    host, server = request.headers.get("host", ""), (request.scope.get("server") or [""])[0]
    name = host if host.endswith("]") else host.rsplit(":", 1)[0]
    on_loopback = is_loopback(
        server
    )  # None for a test client, which has a name in place of a socket
    return on_loopback is not False and bool(
        is_loopback(name) or (on_loopback is None and name == server)
    )


def is_cross_site(request: Request) -> bool:
    """Programs send neither header."""
    if site := request.headers.get("sec-fetch-site"):
        return site not in ("same-origin", "none")
    origin = request.headers.get("origin")
    return origin is not None and origin.partition("://")[2].lower() != public_host(request)
