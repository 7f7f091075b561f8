"""The proxy's ASGI application, which checks who is asking and words errors as each API does."""

from typing import Any, NamedTuple

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from otel_agent.proxy.admin import Admin
from otel_agent.proxy.relay import Relay
from otel_agent.proxy.routing import Router, api_of
from otel_agent.settings import Settings
from otel_agent.settings.values import Api
from otel_agent.web import access, rendering


class _ErrorNames(NamedTuple):
    type: str  # as Anthropic and OpenAI call it
    google_status: str


_ERROR_NAMES = {
    401: _ErrorNames("authentication_error", "UNAUTHENTICATED"),
    402: _ErrorNames("limit_exceeded", "FAILED_PRECONDITION"),
    403: _ErrorNames("permission_error", "PERMISSION_DENIED"),
    404: _ErrorNames("not_found_error", "NOT_FOUND"),
    502: _ErrorNames("api_error", "UNAVAILABLE"),
    503: _ErrorNames("api_error", "UNAVAILABLE"),
}
_OTHER_ERROR = _ErrorNames("invalid_request_error", "INVALID_ARGUMENT")


def build(chosen: Settings, router: Router) -> ASGIApp:
    """Return the proxy as an ASGI application."""
    admin = Admin(chosen.db, chosen.admin_token)
    relay = Relay(router, admin.read_latest)

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        path = scope["path"]
        api = api_of(path, request.headers)
        try:
            if path == "/health":
                await rendering.json({"status": "ok"})(scope, receive, send)
            elif f"{path}/".startswith("/v1/admin/"):
                admin.check_token(request)
                await admin.app(scope, receive, send)
            elif router.holds_keys:
                key_id = await admin.keyring.authenticate(request)
                await relay.handle(request, send, api, key_id=key_id)
            else:
                _check_is_local(request)
                await relay.handle(request, send, api, key_id=None)
        except HTTPException as error:
            await _error_response(api, error)(scope, receive, send)

    return app


def _check_is_local(request: Request) -> None:
    """Raise HTTPException unless a program on this machine sent this, and not another site."""
    if not access.is_local(request) or access.is_cross_site(request):
        raise HTTPException(
            403,
            "Without issued keys, this proxy answers only HTTP requests "
            "with a Host of localhost and no other Origin.",
        )


def _error_response(api: Api, error: HTTPException) -> Response:
    """Return one of the proxy's own errors, in a form that the client's SDK understands."""
    headers = dict(error.headers or {})
    if error.status_code < 500:
        headers["x-should-retry"] = "false"
    body = _error_body(api, error.status_code, error.detail)
    return rendering.json(body, error.status_code, headers)


def _error_body(api: Api, status: int, message: str) -> dict[str, Any]:
    names = _ERROR_NAMES.get(status, _OTHER_ERROR)
    if api == "anthropic":
        return {"type": "error", "error": {"type": names.type, "message": message}}
    if api == "gemini":
        return {"error": {"code": status, "message": message, "status": names.google_status}}
    return {"error": {"message": message, "type": names.type, "param": None, "code": names.type}}
