"""The proxy's application: who may ask, and errors in each API's own shape."""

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

# Status: what Anthropic and OpenAI call it, and what Google does
_KINDS = {
    401: ("authentication_error", "UNAUTHENTICATED"),
    402: ("limit_exceeded", "FAILED_PRECONDITION"),
    403: ("permission_error", "PERMISSION_DENIED"),
    404: ("not_found_error", "NOT_FOUND"),
    502: ("api_error", "UNAVAILABLE"),
    503: ("api_error", "UNAVAILABLE"),
}


def build(chosen: Settings, router: Router) -> ASGIApp:
    admin = Admin(chosen.db, chosen.admin_token)
    relay = Relay(router, admin.read_latest)

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        request, path = Request(scope, receive), scope["path"]
        api = api_of(path, request.headers)
        try:
            if path == "/health":
                await rendering.json({"status": "ok"})(scope, receive, send)
            elif f"{path}/".startswith("/v1/admin/"):
                admin.admit(request)
                await admin.app(scope, receive, send)
            elif router.holds_keys:
                await relay(request, send, api, await admin.keyring.key_id(request))
            elif access.is_local(request) and not access.is_cross_site(request):
                await relay(request, send, api, None)
            else:
                rule = "a Host of localhost and no other Origin"
                raise HTTPException(
                    403, f"Without issued keys, this proxy answers only requests with {rule}."
                )
        except HTTPException as error:
            await _refusal(api, error)(scope, receive, send)

    return app


def _refusal(api: Api, error: HTTPException) -> Response:
    status, message = error.status_code, error.detail
    kind, googles = _KINDS.get(status, ("invalid_request_error", "INVALID_ARGUMENT"))
    bodies = {
        "openai": {"error": {"message": message, "type": kind, "param": None, "code": kind}},
        "anthropic": {"type": "error", "error": {"type": kind, "message": message}},
        "gemini": {"error": {"code": status, "message": message, "status": googles}},
    }
    headers = dict(error.headers or {}) | ({"x-should-retry": "false"} if status < 500 else {})
    return rendering.json(bodies[api], status, headers)
