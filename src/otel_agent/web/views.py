"""The views of the core pages. Each returns the data that its page shows and its JSON holds."""

import math
import mimetypes
import re
import shlex
from pathlib import Path
from typing import Annotated

from msgspec import Meta, Struct
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import BaseRoute, Mount, Route
from starlette.staticfiles import StaticFiles

from otel_agent.analysis.findings import problems
from otel_agent.analysis.pages import (
    analytics,
    chat_list,
    chat_page,
    profiles,
    session_page,
    step_details,
)
from otel_agent.analysis.reports import call_list, chat_comparison, session_list
from otel_agent.analysis.session.chat_in_session import load_chat
from otel_agent.analysis.session.tree import NotFound, Session
from otel_agent.analysis.usage import budgets
from otel_agent.protocols.attachments import PLAIN_IMAGES, Attachment, in_result
from otel_agent.settings import Settings, without_password
from otel_agent.store.db.rows import as_text
from otel_agent.store.db.snapshots import Snapshot, snapshot_or_empty
from otel_agent.store.read import listing, lookup
from otel_agent.store.read.budget_spending import Spending
from otel_agent.store.read.day_cache import DayCache
from otel_agent.store.read.listing import Listing, Selection
from otel_agent.store.read.periods import ALWAYS, Period
from otel_agent.store.read.records import step_key
from otel_agent.store.read.search_index import Index
from otel_agent.store.write import losses
from otel_agent.web import inputs, rendering

_ON_A_PAGE = 50
_MAX_SIMILAR_CHATS = 20
_OTEL_TRACE_ID = re.compile("[0-9a-f]{32}")  # RA-H's ids have another form, and are not in Jaeger

# A page comes at once, so it checks few new chats for findings. Its refreshes do the rest.
_FIRST_LOAD_SPANS = 600
_FIRST_LOAD_SECONDS = 0.3
_REFRESH_SECONDS = 1.5
_JSON_SECONDS = 10


class _ChatListQuery(Struct):
    limit: Annotated[int, Meta(ge=1, le=500)] = 50
    after: inputs.RowId | None = None
    before: inputs.RowId | None = None


class _ChatQuery(Struct):
    step: str | None = None
    view: step_details.MessageView = "new"


class _PageQuery(Struct):
    page: inputs.RowId = 1


class _ProblemsQuery(_PageQuery):
    sort: problems.Sort = "waste"


class _SessionListQuery(Struct):
    sort: session_list.Sort = "time"
    page: Annotated[int, Meta(ge=1, le=1 << 30)] = 1


class _CompareQuery(Struct):
    a: str
    b: str | None = None


class SessionListPage(session_list.SessionList):
    """One page of sessions, and the values that its filters offer."""

    page: int
    next_page: int  # a list that has grown while it was read holds several pages
    choices: dict[str, list[str]]


class ComparePage(Struct):
    """Two chats side by side, or else the chats to choose the second one from."""

    comparison: chat_comparison.ChatComparison | None
    alike: list[chat_list.ChatRow]


class Pages:
    """The core views of one store, and the caches that they share."""

    def __init__(self, chosen: Settings, path: str) -> None:
        self._settings = chosen
        self._path = path
        self._index = Index(path)
        self._days = DayCache()
        self._pictures = profiles.Pictures()
        self._spending = Spending(chosen.budgets)
        self._setup = _setup_values(path, has_token=bool(chosen.token))

    def routes(self) -> list[BaseRoute]:
        return [
            *rendering.routes("/", self.chats, api_path="/chats", has_filters=True),
            *rendering.routes("/chats/{id:int}", self.chat),
            *rendering.routes("/problems", self.problems, has_filters=True),
            *rendering.routes("/compare", self.compare),
            *rendering.routes("/sessions", self.sessions, has_filters=True),
            *rendering.routes("/sessions/{id:path}", self.session),
            *rendering.routes("/session", self.session),
            *rendering.routes("/analytics", self.analytics, has_filters=True),
            Route("/chats/{id:int}/{step}/{part}", self.body),
            Route("/chats/{id:int}/{step}/attachments/{attachment}", self.attachment),
            Route("/traces/{id:path}", self.trace),
            Mount("/static", StaticFiles(directory=Path(__file__).parent / "static")),
        ]

    def chats(self, request: Request) -> chat_list.ChatList:
        """List one page of the chats that match the filters."""
        query = inputs.query(request, _ChatListQuery)
        max_spans = None
        if inputs.wants_page(request) and not _is_refresh(request):
            max_spans = _FIRST_LOAD_SPANS
        with snapshot_or_empty(self._path) as store:
            matching = self.listing(request, store)
            page = chat_list.page(
                store,
                self._path,
                matching,
                limit=inputs.rows_wanted(request, query.limit),
                after=query.after,
                before=query.before,
                max_spans=max_spans,
            )
            page.losses = losses.recent(self._path, store)
        page.unchecked_chats = matching.unchecked_chats
        request.state.setup = self._setup  # only the template gets this, and JSON does not
        return page

    def sessions(self, request: Request) -> SessionListPage:
        """List one page of the sessions that have a matching chat."""
        query = inputs.query(request, _SessionListQuery)
        next_page = query.page + math.ceil(inputs.rows_wanted(request, _ON_A_PAGE) / _ON_A_PAGE)
        rows = slice(_rows_of_page(query.page).start, _rows_of_page(next_page).start)
        seconds = _checking_seconds(request) or _JSON_SECONDS
        with snapshot_or_empty(self._path) as store:
            matching = self.listing(request, store, sort="time")
            found = session_list.sessions(store, self._path, matching, query.sort, rows, seconds)
            choices = listing.choices(store)
        return SessionListPage(found.sessions, found.has_more, query.page, next_page, choices)

    def problems(self, request: Request) -> problems.Problems:
        """List one page of a period's problems, the worst first."""
        period = _period_of_problems(request)
        query = inputs.query(request, _ProblemsQuery)
        rows = _rows_of_page(query.page)
        seconds = _checking_seconds(request)
        with snapshot_or_empty(self._path) as store:
            return problems.problems(store, self._path, period, rows, seconds, sort=query.sort)

    def compare(self, request: Request) -> ComparePage:
        """Compare the chats `a` and `b`. Without `b`, offer chats that are like `a`."""
        if not request.query_params.get("a"):
            raise HTTPException(400, "Open a chat and press Compare, or name two chats as a and b.")
        query = inputs.query(request, _CompareQuery)
        with snapshot_or_empty(self._path) as store:
            first = chat_comparison.find(store, query.a)
            if query.b:
                second = chat_comparison.find(store, query.b)
                return ComparePage(chat_comparison.compare(store, first, second), alike=[])
            ids = [first.id or 0, *lookup.similar_chats(store, first, _MAX_SIMILAR_CHATS)]
            alike = chat_list.rows(store, self._path, ids, max_spans=_FIRST_LOAD_SPANS)
            return ComparePage(comparison=None, alike=alike)

    def chat(self, request: Request) -> chat_page.ChatPage:
        """Show a chat, with the details of one of its steps."""
        query = inputs.query(request, _ChatQuery)
        chat_id = inputs.row_id(request)
        with snapshot_or_empty(self._path) as store:
            matching = self.listing(request, store)
            page = chat_page.chat_page(
                store, chat_id, query.step, query.view, matching, self._pictures
            )
        trace_id = page.chat.trace_id or ""
        if self._settings.jaeger_url and _OTEL_TRACE_ID.fullmatch(trace_id):
            page.jaeger_url = f"{self._settings.jaeger_url}/trace/{trace_id}"
        return page

    def session(self, request: Request) -> session_page.SessionPage:
        """Show a session, with one page of its requests."""
        query = inputs.query(request, _PageQuery)
        name = request.path_params.get("id") or as_text(request.query_params.get("id")) or ""
        with snapshot_or_empty(self._path) as store:
            return session_page.session_page(store, name, query.page, self._pictures)

    def analytics(self, request: Request) -> analytics.Analytics:
        """Show a period's totals and trends, and how much of each budget is used."""
        period = inputs.period(request)
        if not inputs.wants_tests(request):
            period = period.with_tests_apart()
        choices = inputs.query(request, analytics.Choices)
        with snapshot_or_empty(self._path) as store:
            seconds = _checking_seconds(request) or _JSON_SECONDS
            page = analytics.analytics(store, self._path, period, self._days, choices, seconds)
            page.losses = losses.recent(self._path, store)
            budget_use = budgets.budget_use(store, self._spending)
        page.budgets, page.more_budgets = budgets.most_used(budget_use)
        return page

    def trace(self, request: Request) -> Response:
        """Redirect to a trace's chat. Such a link stays good if the chat is imported elsewhere."""
        with snapshot_or_empty(self._path) as store:
            chat_id = lookup.first_chat(store, request.path_params["id"])
        if chat_id is None:
            raise NotFound("No chat has this trace id.")
        return RedirectResponse(f"{rendering.base(request)}/chats/{chat_id}")

    def body(self, request: Request) -> Response:
        """Send a call's request body or response body, as plain text."""
        path = request.path_params
        with snapshot_or_empty(self._path) as store:
            session = _session_of_chat(store, inputs.row_id(request))
            body = _find_body(session, path["step"], path["part"])
        if body is None:
            raise NotFound("There is no such body.")
        return Response(body, media_type="text/plain")

    def attachment(self, request: Request) -> Response:
        """Send a file that a message or a tool's result carried.

        Only a plain image is shown. Anything else could hold a script, so it is a download.
        """
        attachment_id = request.path_params["attachment"]
        with snapshot_or_empty(self._path) as store:
            session = _session_of_chat(store, inputs.row_id(request))
            attachment = _find_attachment(session, request.path_params["step"], attachment_id)
        if attachment is None:
            raise NotFound("There is no such attachment.")
        if attachment.media_type in PLAIN_IMAGES:
            return Response(attachment.data, media_type=attachment.media_type)
        extension = mimetypes.guess_extension(attachment.media_type or "") or ""
        return Response(
            attachment.data,
            headers={"content-disposition": f"attachment; filename={attachment_id}{extension}"},
            media_type="application/octet-stream",
        )

    def listing(self, request: Request, store: Snapshot, **fixed: str) -> Listing:
        """Return the chats that the URL's filters select. `fixed` values override the URL's."""
        selection = inputs.query(request, Selection, **fixed)
        problem = request.query_params.get("problem")
        # A problem's conditions may be about a sub-agent, so its requests need not meet them.
        period = ALWAYS if problem else inputs.period(request)
        try:
            matching = Listing(store, selection, period, self._index)
        except ValueError as error:
            raise inputs.BadParameter("score", str(error)) from None
        if problem:
            period = _period_of_problems(request)
            seconds = _checking_seconds(request)
            matching.keep_only(*problems.requests_with(store, self._path, period, problem, seconds))
        return matching


def _period_of_problems(request: Request) -> Period:
    period = inputs.period(request)
    return period if inputs.wants_tests(request) else period.without_tests()


def _setup_values(path: str, *, has_token: bool) -> dict[str, object]:
    """Return the values for the setup examples on an empty store's page. None holds a password."""
    has_password = without_password(path) != path
    if has_password:
        db_literal = None
        db_argument = '"${OTEL_AGENT_DB:?set it to the URL of the store}"'
    else:
        db_literal = repr(path)
        db_argument = shlex.quote(path)
    return {"db_literal": db_literal, "db_argument": db_argument, "has_token": has_token}


def _session_of_chat(store: Snapshot, chat_id: int) -> Session:
    return load_chat(store, chat_page.find_chat(store, chat_id)).session


def _find_body(session: Session, step: str, part: str) -> bytes | None:
    for call in session.calls:
        if step_key(call) == step:
            return call_list.bodies(session, call).parts.get(part)
    return None


def _find_attachment(session: Session, step: str, attachment_id: str) -> Attachment | None:
    """Return an attachment of a call or of a tool's result, if its bytes are stored."""
    for tool in session.tools:
        if step_key(tool) == step:
            found = in_result(tool.result)
            return next((one for one in found if one.data and one.id == attachment_id), None)
    for call in session.histories.of:
        if step_key(call) != step:
            continue
        for attachments_of_a_message in session.histories.attachments(call):
            for attachment in attachments_of_a_message:
                if attachment.data and attachment.id == attachment_id:
                    return attachment
    return None


def _rows_of_page(page: int) -> slice:
    return slice((page - 1) * _ON_A_PAGE, page * _ON_A_PAGE)


def _is_refresh(request: Request) -> bool:
    """Whether `live.js` is fetching a page again, to bring it up to date."""
    return "x-refresh" in request.headers


def _checking_seconds(request: Request) -> float | None:
    """Return how long a page may check new chats for findings. JSON has no such limit."""
    if not inputs.wants_page(request):
        return None
    if _is_refresh(request):
        return _REFRESH_SECONDS
    return _FIRST_LOAD_SECONDS
