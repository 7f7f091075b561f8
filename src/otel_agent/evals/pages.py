"""The pages of scenario runs, and the routes that draft scenarios from recorded chats."""

import re
from collections.abc import Callable

from msgspec import Struct
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from otel_agent.analysis.pages import chat_page
from otel_agent.analysis.session.chat_in_session import load_chat
from otel_agent.evals import comparison, scenario_draft, scenario_runs
from otel_agent.evals.scenario_runs import ScenarioRun
from otel_agent.store.db.snapshots import Snapshot, snapshot_or_empty
from otel_agent.store.read.filters import SCORE, Condition
from otel_agent.store.read.listing import Listing
from otel_agent.store.read.periods import ALWAYS
from otel_agent.web import inputs, rendering

_RUNS_ON_A_PAGE = 100


class _RunsQuery(Struct):
    before: inputs.RowId | None = None


class _RunQuery(Struct):
    """The query string of a run's page."""

    baseline: str | None = None  # a run's number, or "none"; by default the last whole run


class Runs(Struct):
    """The data of the page that lists runs."""

    runs: list[comparison.RunSummary]
    older: int | None  # the value of `before` for the next page, if there is one


class RunPage(Struct):
    """The data of one run's page."""

    run: comparison.Comparison
    others: list[comparison.RunSummary]  # the other runs of its dataset
    run_id: int  # that the URL names; if it is the earlier of the two, it is `run`'s baseline
    other_run_id: int | None


class EvalsPages:
    """The views of evals. `listing` gives the chats that a URL's filters select."""

    def __init__(self, path: str, listing: Callable[[Request, Snapshot], Listing]) -> None:
        self._path = path
        self._listing = listing

    def routes(self) -> list[Route]:
        return [
            *rendering.routes("/runs", self.runs, templates=__package__),
            *rendering.routes("/runs/{id:int}", self.run, templates=__package__),
            Route("/scenarios", self.scenarios),
            Route("/chats/{id:int}/scenario", self.scenario),
        ]

    def runs(self, request: Request) -> Runs:
        """List one page of runs, the latest first."""
        before = inputs.query(request, _RunsQuery).before
        limit = inputs.rows_wanted(request, _RUNS_ON_A_PAGE)
        with snapshot_or_empty(self._path) as store:
            runs = comparison.recent_runs(store, limit + 1, before=before)
        return Runs(runs[:limit], older=runs[limit - 1].run_id if len(runs) > limit else None)

    def run(self, request: Request) -> RunPage:
        """Compare two runs. The earlier one is the baseline, whichever of them the URL names."""
        baseline_name = inputs.query(request, _RunQuery).baseline or "last"
        with snapshot_or_empty(self._path) as store:
            run = comparison.find_run(store, str(request.path_params["id"]))
            recent = comparison.recent_runs(store, _RUNS_ON_A_PAGE, dataset_id=run.dataset_id)
            others = [other for other in recent if other.run_id != run.id]
            other = _other_run(store, run, baseline_name)
            if other is None:
                return RunPage(comparison.compare(store, run, None), others, run.id, None)
            if other.id not in [one.run_id for one in others]:
                others += comparison.recent_runs(store, 1, id=other.id)
            earlier, later = sorted([run, other], key=lambda one: (one.ts, one.id))
            compared = comparison.compare(store, later, comparison.as_baseline(store, earlier))
        return RunPage(compared, others, run.id, other.id)

    def scenario(self, request: Request) -> Response:
        """Draft a file of scenarios from one chat."""
        with snapshot_or_empty(self._path) as store:
            record = chat_page.find_chat(store, inputs.row_id(request))
            session, chat, _ = load_chat(store, record)
            draft = scenario_draft.of_chat(session, chat)
        return Response(draft.yaml, media_type="text/plain")

    def scenarios(self, request: Request) -> Response:
        """Draft a file of scenarios from a whole session, or from what the list's filters match."""
        filters = {name for name, value in request.query_params.items() if value} - {"tz", "sort"}
        with snapshot_or_empty(self._path) as store:
            if filters == {"session"}:
                draft = scenario_draft.of_matching(store, request.query_params["session"], ALWAYS)
            else:
                newest = self._listing(request, store).after(None, scenario_draft.MAX_REQUESTS + 1)
                draft = scenario_draft.of_chats(store, newest[::-1], where=_conditions(request))
        return Response(draft.yaml, media_type="text/plain")


def _other_run(store: Snapshot, run: ScenarioRun, name: str) -> ScenarioRun | None:
    if name == "none":
        return None
    if name == "last":
        scenario_ids = scenario_runs.attempted_scenarios(store, [run.id])[run.id]
        return comparison.last_whole_run(store, run.dataset_id, scenario_ids, before=run.id)
    return comparison.find_run(store, name, dataset_id=run.dataset_id)


def _conditions(request: Request) -> list[Condition]:
    """Return the conditions of a URL, with its filter by score if that compares a value."""
    conditions = list(inputs.period(request).where)
    score = request.query_params.get("score", "")
    if re.search("[=<>]", score):
        conditions.append(Condition.parse(SCORE + score))
    return conditions
