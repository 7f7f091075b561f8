"""What each page shows. The same data is its JSON."""

import contextlib
import mimetypes
import re
import shlex
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from otel_agent.analysis.findings import problems
from otel_agent.analysis.pages import analytics, chat_list, chat_page, session_page, step_details
from otel_agent.analysis.pages.finding_cache import FindingCache
from otel_agent.analysis.reports import call_list, chat_comparison, session_list
from otel_agent.analysis.session.chat_in_session import ChatInSession
from otel_agent.analysis.session.tree import NotFound
from otel_agent.analysis.usage import budgets
from otel_agent.base.errors import NoStore
from otel_agent.change_log import changes
from otel_agent.evals import comparison, scenario_draft
from otel_agent.protocols.attachments import PLAIN_IMAGES
from otel_agent.settings import Settings, without_password
from otel_agent.store.db.snapshots import Snapshot, snapshot, snapshot_or_empty
from otel_agent.store.read import listing, search, sessions
from otel_agent.store.read.budget_spending import Spending
from otel_agent.store.read.day_cache import DayCache
from otel_agent.store.read.filters import ALWAYS, SCORE, Condition
from otel_agent.store.read.listing import Listing, Selection
from otel_agent.store.read.records import step_key
from otel_agent.store.write import losses
from otel_agent.web import inputs, rendering

Id = Annotated[int, Meta(ge=1, le=1 << 62)]

_ON_A_PAGE = 50
_SPANS_FOR_A_FIRST_LOOK = 600  # the page fetches the other badges afterwards


class _Paging(Struct):
    limit: Annotated[int, Meta(ge=1, le=500)] = 50
    after: Id | None = None
    before: Id | None = None


class _Focus(Struct):
    step: str | None = None
    view: step_details.MessageView = "new"


class _Part(Struct):
    page: Id = 1


class _LogFilter(Struct):
    source: Literal["store", "app"] | None = None
    table: str | None = None
    action: changes.ChangeAction | None = None
    before: Id | None = None


class Logs(changes.Feed):
    source: str
    has_app: bool
    older: int | None  # `before` for the next page, if there is one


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


class _Baseline(Struct):
    baseline: str | None = None  # a run's number, or "none"; by default the run before


class Runs(Struct):
    runs: list[comparison.RunSummary]


class RunPage(Struct):
    run: comparison.Comparison
    others: list[comparison.RunSummary]  # of its dataset


class Pages:
    def __init__(self, chosen: Settings, path: str) -> None:
        self._settings, self._path = chosen, path
        self._cache, self._index, self._days = FindingCache(), search.Index(path), DayCache()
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

    def chats(self, request: Request) -> chat_list.ChatList:
        paging = msgspec.structs.asdict(inputs.query(request, _Paging))
        first_look = inputs.wants_page(request) and "x-refresh" not in request.headers
        with snapshot_or_empty(self._path) as store:
            most_spans = _SPANS_FOR_A_FIRST_LOOK if first_look else None
            page = chat_list.page(
                store, self._listing(request, store), self._cache, **paging, most_spans=most_spans
            )
            page.losses = losses.recent(self._path, store)
        request.state.setup = self._setup  # for the recipes of an empty store, and not for JSON
        return page

    def sessions(self, request: Request) -> Sessions:
        order = inputs.query(request, _SessionOrder)
        with snapshot_or_empty(self._path) as store:
            among, part = self._listing(request, store, sort="time"), _part(order.page)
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
            ids = [first.id or 0, *sessions.alike(store, first, 20)]
            return ComparePage(
                None, chat_list.rows(store, ids, self._cache, _SPANS_FOR_A_FIRST_LOOK)
            )

    def chat(self, request: Request) -> chat_page.ChatPage:
        focus = inputs.query(request, _Focus)
        with snapshot_or_empty(self._path) as store:
            among = self._listing(request, store)
            found = chat_page.chat_page(
                store, inputs.row_id(request), focus.step, focus.view, self._cache, among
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

    def logs(self, request: Request) -> Logs:
        chosen, app_db = inputs.query(request, _LogFilter), self._settings.app_db
        if chosen.source == "app" and not app_db:
            raise NotFound("No application's database is set; name it with --app-db.")
        found = changes.Feed(False, [], [])
        path = str(app_db) if chosen.source == "app" else self._path
        with contextlib.suppress(NoStore), snapshot(path, is_store=False) as database:
            found = changes.feed(
                database, chosen.table, chosen.action, changes.LENGTH + 1, before=chosen.before
            )
        shown = found.entries[: changes.LENGTH]
        older = shown[-1].id if len(found.entries) > len(shown) else None
        return Logs(
            found.installed, found.tables, shown, chosen.source or "store", bool(app_db), older
        )

    def runs(self, request: Request) -> Runs:
        with snapshot_or_empty(self._path) as store:
            return Runs(comparison.recent(store))

    def run(self, request: Request) -> RunPage:
        given = inputs.query(request, _Baseline).baseline
        with snapshot_or_empty(self._path) as store:
            run = comparison.find(store, str(request.path_params["id"]))
            others = [
                one
                for one in comparison.recent(store, dataset_id=run.dataset_id)
                if one.run_id != run.id
            ]
            given = given or next(
                (str(one.run_id) for one in others if one.run_id < run.id), "none"
            )
            baseline = (
                None if given == "none" else comparison.find(store, given, run.dataset_id, run.id)
            )
            return RunPage(comparison.compare(store, run, baseline), others)

    def scenario(self, request: Request) -> Response:
        with snapshot_or_empty(self._path) as store:
            around = ChatInSession(store, chat_page.find_chat(store, inputs.row_id(request)))
            return Response(scenario_draft.of_chat(*around.load()).yaml, media_type="text/plain")

    def scenarios(self, request: Request) -> Response:
        """Of a whole session, or of what the list's filters match."""
        with snapshot_or_empty(self._path) as store:
            if {name for name, value in request.query_params.items() if value} - {"tz", "sort"} == {
                "session"
            }:
                draft = scenario_draft.of_matching(store, request.query_params["session"], ALWAYS)
            else:
                ids = self._listing(request, store).after(None, scenario_draft.MAX_REQUESTS + 1)
                score = request.query_params.get("score", "")
                scored = [Condition.parse(SCORE + score)] if re.search("[=<>]", score) else []
                is_bad = scenario_draft.asks_for_low_scores(
                    [*inputs.period(request).where, *scored]
                )
                draft = scenario_draft.of_chats(store, ids[::-1], None, is_bad)
        return Response(draft.yaml, media_type="text/plain")

    def trace(self, request: Request) -> Response:
        """A link that stays good when the chat is imported elsewhere."""
        with snapshot_or_empty(self._path) as store:
            if (chat_id := sessions.first_chat(store, request.path_params["id"])) is None:
                raise NotFound("No chat has this trace id.")
        return RedirectResponse(f"{rendering.base(request)}/chats/{chat_id}")

    def body(self, request: Request) -> Response:
        step, part = request.path_params["step"], request.path_params["part"]
        with snapshot_or_empty(self._path) as store:
            session, _ = ChatInSession(
                store, chat_page.find_chat(store, inputs.row_id(request))
            ).load()
            calls = (call for call in session.calls if step_key(call) == step)
            body = next((call_list.bodies(session, call).parts.get(part) for call in calls), None)
        if body is None:
            raise NotFound("There is no such body.")
        return Response(body, media_type="text/plain")

    def attachment(self, request: Request) -> Response:
        """Only a plain image is shown. Anything else could hold a script, so it is a download."""
        step, wanted = request.path_params["step"], request.path_params["attachment"]
        with snapshot_or_empty(self._path) as store:
            session, _ = ChatInSession(
                store, chat_page.find_chat(store, inputs.row_id(request))
            ).load()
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

    def _listing(self, request: Request, store: Snapshot, **fixed: str) -> Listing:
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
