"""The ASGI application: the core pages, the pages of each feature, and the OTLP receiver."""

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import BaseRoute
from starlette.types import ASGIApp, Receive, Scope, Send

from otel_agent.analysis.session.tree import NotFound
from otel_agent.base.errors import StoreError
from otel_agent.change_log.pages import ChangeLogPages
from otel_agent.evals.pages import EvalsPages
from otel_agent.receiver.otlp import endpoint
from otel_agent.receiver.otlp.endpoint import Receiver
from otel_agent.settings import Settings
from otel_agent.store.db.rows import as_text
from otel_agent.store.write import pending
from otel_agent.web import inputs, rendering
from otel_agent.web.access import AccessControl
from otel_agent.web.feedback import Feedback
from otel_agent.web.views import Pages

PREFIX = "/evals"


def routes(chosen: Settings, receiver: Receiver | None = None) -> list[BaseRoute]:
    """Return the routes of the core pages, of each feature, and of the receiver."""
    if chosen.db is None:
        raise ValueError("db: the store is switched off, so there is nothing to show")
    pages = Pages(chosen, chosen.db)
    receiver = receiver or Receiver(chosen, chosen.db)
    return [
        *pages.routes(),
        *Feedback(chosen, chosen.db).routes(),
        *EvalsPages(chosen.db, pages.listing).routes(),
        *ChangeLogPages(chosen.db, chosen.app_db).routes(),
        *receiver.routes(),
    ]


def _explain(request: Request, error: Exception) -> Response:
    """Answer with an error, in the form that the client expects: a page, JSON or OTLP."""
    if isinstance(error, HTTPException):
        answer = error
    elif isinstance(error, StoreError):
        answer = HTTPException(503, f"Cannot use the database: {error}.")
    else:
        answer = HTTPException(404, str(error))
    if not inputs.wants_page(request) and request.scope["path"].endswith(endpoint.PATHS):
        return endpoint.error_response(request, answer)
    return rendering.error(request, answer.status_code, answer.detail, answer.headers)


def build(
    chosen: Settings,
    *,
    guarded_elsewhere: bool = False,
    standalone: bool = False,
    receiver: Receiver | None = None,
) -> ASGIApp:
    """Return the application, behind its access control.

    Wherever it is mounted, it answers both there and under /evals. If it is `standalone`, as
    under `otel-agent serve`, the root redirects to /evals.
    """
    site = Starlette(
        routes=routes(chosen, receiver),
        exception_handlers={HTTPException: _explain, NotFound: _explain, StoreError: _explain},
    )

    async def up_to_date_site(scope: Scope, receive: Receive, send: Send) -> None:
        """Move in the spans that programs could not store at their exit, and then answer."""
        if chosen.db and pending.waiting(pending.folder_of(chosen.db)):
            await run_in_threadpool(pending.catch_up, chosen.db, patience=0)
        await site(scope, receive, send)

    guarded_site = AccessControl(up_to_date_site, chosen.token, guarded_elsewhere, refuse=_explain)

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await site(scope, receive, send)
            return
        # An id in the path gets the form that the store holds, since PostgreSQL refuses any other.
        path = as_text(inputs.route_path(scope)) or ""
        if standalone and path == "/":
            await RedirectResponse(PREFIX)(scope, receive, send)
        else:
            await guarded_site(_rooted_scope(scope, path), receive, send)

    return app


def _rooted_scope(scope: Scope, path: str) -> Scope:
    """Return a scope for this path, in which a leading /evals counts as part of the mount point."""
    root = scope.get("root_path", "")
    if path == PREFIX or path.startswith(f"{PREFIX}/"):
        root += PREFIX
        path = path.removeprefix(PREFIX)
    return {**scope, "root_path": root, "path": root + (path or "/")}
