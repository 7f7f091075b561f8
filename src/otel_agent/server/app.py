"""The application: its routes, and what becomes of an error."""

import functools
from pathlib import Path

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import BaseRoute, Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp, Receive, Scope, Send

from otel_agent.analysis.session.tree import NotFound
from otel_agent.base.errors import StoreError
from otel_agent.receiver.endpoint import Receiver
from otel_agent.settings import Settings
from otel_agent.store.db.rows import text
from otel_agent.store.write import pending
from otel_agent.web import rendering
from otel_agent.web.access import AccessControl, route_path
from otel_agent.web.feedback import Feedback
from otel_agent.web.views import Pages

PREFIX = "/evals"


def routes(chosen: Settings, receiver: Receiver | None = None) -> list[BaseRoute]:
    if chosen.db is None:
        raise ValueError("db: the store is switched off, so there is nothing to show")
    pages, receiver = Pages(chosen, chosen.db), receiver or Receiver(chosen, chosen.db)
    feedback = Feedback(chosen, chosen.db)
    views = [
        ("/", "/api/chats", pages.chats),
        ("/chats/{id:int}", "/api/chats/{id:int}", pages.chat),
        ("/problems", "/api/problems", pages.problems),
        ("/compare", "/api/compare", pages.compare),
        ("/sessions", "/api/sessions", pages.sessions),
        ("/sessions/{id:path}", "/api/sessions/{id:path}", pages.session),
        ("/analytics", "/api/analytics", pages.analytics),
        ("/runs", "/api/runs", pages.runs),
        ("/runs/{id:int}", "/api/runs/{id:int}", pages.run),
        ("/logs", "/api/logs", pages.logs),
    ]
    return [
        *(Route(page, functools.partial(rendering.as_page, view)) for page, _, view in views),
        *(Route(api, functools.partial(rendering.as_json, view)) for _, api, view in views),
        Route("/chats/{id:int}/comment", feedback.comment, methods=["POST"]),
        Route("/chats/{id:int}/thumb", feedback.thumb, methods=["POST"]),
        Route("/api/scores", feedback.score, methods=["POST"]),
        Route("/scenarios", pages.scenarios),
        Route("/api/chats/{id:int}/comment", feedback.comment, methods=["PUT"]),
        Route("/chats/{id:int}/{step}/{part}", pages.body),
        Route("/chats/{id:int}/{step}/attachments/{attachment}", pages.attachment),
        Route("/chats/{id:int}/scenario", pages.scenario),
        Route("/traces/{id:path}", pages.trace),
        Route("/v1/traces", receiver.post, methods=["POST"]),
        Route("/v1/logs", receiver.post, methods=["POST"]),
        Mount("/static", StaticFiles(directory=Path(rendering.__file__).parent / "static")),
    ]


def build(
    chosen: Settings,
    *,
    guarded_elsewhere: bool = False,
    standalone: bool = False,
    receiver: Receiver | None = None,
) -> ASGIApp:
    def explain(request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            return rendering.error(request, error.status_code, error.detail, error.headers)
        if isinstance(error, StoreError):
            return rendering.error(request, 503, f"Cannot use the database: {error}.")
        return rendering.error(request, 404, str(error))

    explained = (HTTPException, NotFound, StoreError)
    site = Starlette(
        routes=routes(chosen, receiver), exception_handlers=dict.fromkeys(explained, explain)
    )

    async def caught_up(scope: Scope, receive: Receive, send: Send) -> None:
        if chosen.db and pending.waiting(pending.folder_of(chosen.db)):
            await run_in_threadpool(pending.catch_up, chosen.db, 0)
        await site(scope, receive, send)

    guarded = AccessControl(caught_up, chosen.token, guarded_elsewhere)

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        """Wherever it is mounted, it answers both there and under /evals."""
        if scope["type"] != "http":
            return await site(scope, receive, send)
        path = text(route_path(scope)) or ""  # as the store holds it, which PostgreSQL insists on
        if standalone and path == "/":
            return await RedirectResponse(PREFIX)(scope, receive, send)
        root = scope.get("root_path", "")
        if f"{path}/".startswith(f"{PREFIX}/"):
            root, path = root + PREFIX, path.removeprefix(PREFIX)
        return await guarded(
            {**scope, "root_path": root, "path": root + (path or "/")}, receive, send
        )

    return app
