"""What each page shows. The same data is its JSON."""

import mimetypes
import re
import shlex
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta, Struct
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import BaseRoute, Mount, Route
from starlette.staticfiles import StaticFiles

from otel_agent.analysis.findings import problems
from otel_agent.analysis.pages import analytics, chat_list, chat_page, session_page, step_details
from otel_agent.analysis.reports import call_list, chat_comparison, session_list
from otel_agent.analysis.session.chat_in_session import load_chat
from otel_agent.analysis.session.tree import NotFound
from otel_agent.analysis.usage import budgets
from otel_agent.protocols.attachments import PLAIN_IMAGES
from otel_agent.settings import Settings, without_password
from otel_agent.store.db.snapshots import Snapshot, snapshot_or_empty
from otel_agent.store.read import listing, lookup
from otel_agent.store.read.budget_spending import Spending
from otel_agent.store.read.day_cache import DayCache
from otel_agent.store.read.listing import Listing, Selection
from otel_agent.store.read.records import step_key
from otel_agent.store.read.search_index import Index
from otel_agent.store.write import losses
from otel_agent.web import inputs, rendering

_ON_A_PAGE = 50
_SPANS_FOR_A_FIRST_LOOK = 600  # the page fetches the other badges afterwards


class _Paging(Struct):
    limit: Annotated[int, Meta(ge=1, le=500)] = 50
    after: inputs.RowId | None = None
    before: inputs.RowId | None = None


class _Focus(Struct):
    step: str | None = None
    view: step_details.MessageView = "new"


class _Part(Struct):
    page: inputs.RowId = 1


class _SessionOrder(Struct):
    sort: session_list.Sort = "time"
    page: Annotated[int, Meta(ge=1, le=1 << 30)] = 1


class Sessions(session_list.SessionList):
    page: int
    choices: dict[str, list[str]]


class _Pair(Struct):
    a: str
    b: str | None = None


class ComparePage(Struct):
    comparison: chat_comparison.ChatComparison | None
    alike: list[chat_list.ChatRow]  # to choose the second chat from


class Pages:
    def __init__(self, chosen: Settings, path: str) -> None:
        self._settings, self._path = chosen, path
        self._index = Index(path)
        self._days = DayCache()
        self._spending = Spending(chosen.budgets)
        is_secret = without_password(path) != path
        place = (
            '"${OTEL_AGENT_DB:?set it to the URL of the store}"' if is_secret else shlex.quote(path)
        )
        self._setup = {
            "db_literal": not is_secret and repr(path),
            "db_argument": place,
            "has_token": bool(chosen.token),
        }

    def routes(self) -> list[BaseRoute]:
        return [
            *rendering.routes("/", self.chats, api_path="/chats"),
            *rendering.routes("/chats/{id:int}", self.chat),
            *rendering.routes("/problems", self.problems),
            *rendering.routes("/compare", self.compare),
            *rendering.routes("/sessions", self.sessions),
            *rendering.routes("/sessions/{id:path}", self.session),
            *rendering.routes("/analytics", self.analytics),
            Route("/chats/{id:int}/{step}/{part}", self.body),
            Route("/chats/{id:int}/{step}/attachments/{attachment}", self.attachment),
            Route("/traces/{id:path}", self.trace),
            Mount("/static", StaticFiles(directory=Path(__file__).parent / "static")),
        ]

    def chats(self, request: Request) -> chat_list.ChatList:
        paging = msgspec.structs.asdict(inputs.query(request, _Paging))
        first_look = inputs.wants_page(request) and "x-refresh" not in request.headers
        with snapshot_or_empty(self._path) as store:
            max_spans = _SPANS_FOR_A_FIRST_LOOK if first_look else None
            page = chat_list.page(
                store, self._path, self.listing(request, store), **paging, max_spans=max_spans
            )
            page.losses = losses.recent(self._path, store)
        request.state.setup = self._setup  # for the recipes of an empty store, and not for JSON
        return page

    def sessions(self, request: Request) -> Sessions:
        order = inputs.query(request, _SessionOrder)
        with snapshot_or_empty(self._path) as store:
            among, part = self.listing(request, store, sort="time"), _part(order.page)
            found = session_list.sessions(
                store, self._path, among, order.sort, part, _seconds(request) or 10
            )
            return Sessions(found.sessions, found.has_more, order.page, listing.choices(store))

    def problems(self, request: Request) -> problems.Problems:
        period, part = inputs.period(request), _part(inputs.query(request, _Part).page)
        with snapshot_or_empty(self._path) as store:
            return problems.problems(store, self._path, period, part, _seconds(request))

    def compare(self, request: Request) -> ComparePage:
        if not request.query_params.get("a"):
            raise HTTPException(400, "Open a chat and press Compare, or name two chats as a and b.")
        given = inputs.query(request, _Pair)
        with snapshot_or_empty(self._path) as store:
            first = chat_comparison.find(store, given.a)
            if given.b:
                return ComparePage(
                    chat_comparison.compare(store, first, chat_comparison.find(store, given.b)), []
                )
            ids = [first.id or 0, *lookup.similar_chats(store, first, 20)]
            return ComparePage(
                None, chat_list.rows(store, self._path, ids, _SPANS_FOR_A_FIRST_LOOK)
            )

    def chat(self, request: Request) -> chat_page.ChatPage:
        focus = inputs.query(request, _Focus)
        with snapshot_or_empty(self._path) as store:
            among = self.listing(request, store)
            found = chat_page.chat_page(
                store, inputs.row_id(request), focus.step, focus.view, among
            )
        if self._settings.jaeger_url and re.fullmatch("[0-9a-f]{32}", found.chat.trace_id or ""):
            found.jaeger_url = f"{self._settings.jaeger_url}/trace/{found.chat.trace_id}"
        return found

    def session(self, request: Request) -> session_page.SessionPage:
        with snapshot_or_empty(self._path) as store:
            return session_page.session_page(
                store, request.path_params["id"], inputs.query(request, _Part).page
            )

    def analytics(self, request: Request) -> analytics.Analytics:
        with snapshot_or_empty(self._path) as store:
            page = analytics.analytics(
                store, inputs.period(request), self._days, inputs.query(request, analytics.Choices)
            )
            page.losses = losses.recent(self._path, store)
            page.budgets, page.more_budgets = budgets.most_used(
                budgets.budget_use(store, self._spending)
            )
        return page

    def trace(self, request: Request) -> Response:
        """A link that stays good when the chat is imported elsewhere."""
        with snapshot_or_empty(self._path) as store:
            if (chat_id := lookup.first_chat(store, request.path_params["id"])) is None:
                raise NotFound("No chat has this trace id.")
        return RedirectResponse(f"{rendering.base(request)}/chats/{chat_id}")

    def body(self, request: Request) -> Response:
        step, part = request.path_params["step"], request.path_params["part"]
        with snapshot_or_empty(self._path) as store:
            session = load_chat(store, chat_page.find_chat(store, inputs.row_id(request))).session
            calls = (call for call in session.calls if step_key(call) == step)
            body = next((call_list.bodies(session, call).parts.get(part) for call in calls), None)
        if body is None:
            raise NotFound("There is no such body.")
        return Response(body, media_type="text/plain")

    def attachment(self, request: Request) -> Response:
        """Only a plain image is shown. Anything else could hold a script, so it is a download."""
        step, wanted = request.path_params["step"], request.path_params["attachment"]
        with snapshot_or_empty(self._path) as store:
            session = load_chat(store, chat_page.find_chat(store, inputs.row_id(request))).session
            calls = (call for call in session.histories.of if step_key(call) == step)
            found = (
                one
                for call in calls
                for some in session.histories.attachments(call)
                for one in some
            )
            if (one := next((one for one in found if one.data and one.id == wanted), None)) is None:
                raise NotFound("There is no such attachment.")
        if one.media_type in PLAIN_IMAGES:
            return Response(one.data, media_type=one.media_type)
        name = wanted + (mimetypes.guess_extension(one.media_type or "") or "")
        return Response(
            one.data,
            200,
            {"content-disposition": f"attachment; filename={name}"},
            "application/octet-stream",
        )

    def listing(self, request: Request, store: Snapshot, **fixed: str) -> Listing:
        try:
            return Listing(
                store,
                inputs.query(request, Selection, **fixed),
                inputs.period(request),
                self._index,
            )
        except ValueError as error:
            raise HTTPException(400, f"score: {error}.") from None


def _part(page: int) -> slice:
    return slice((page - 1) * _ON_A_PAGE, page * _ON_A_PAGE)


def _seconds(request: Request) -> float | None:
    """How long a page checks new chats. It comes at once, and its refreshes do the rest."""
    return (1.5 if "x-refresh" in request.headers else 0.3) if inputs.wants_page(request) else None
