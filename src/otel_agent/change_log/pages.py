"""The page of the change log."""

import contextlib
from pathlib import Path
from typing import Literal

from msgspec import Struct
from starlette.requests import Request
from starlette.routing import Route

from otel_agent.analysis.session.tree import NotFound
from otel_agent.base.errors import NoStore
from otel_agent.change_log import changes
from otel_agent.store.db.snapshots import snapshot
from otel_agent.web import inputs, rendering


class _LogFilter(Struct):
    """The query string of the page."""

    source: Literal["store", "app"] | None = None
    table: str | None = None
    action: changes.ChangeAction | None = None
    before: inputs.RowId | None = None


class Logs(changes.Feed):
    """The data of the page."""

    source: str
    has_app: bool
    older: int | None  # the value of `before` for the next page, if there is one


class ChangeLogPages:
    """The view of the store's change log, and of an application's if `app_db` names one."""

    def __init__(self, path: str, app_db: Path | None) -> None:
        self._path = path
        self._app_db = app_db

    def routes(self) -> list[Route]:
        return rendering.routes("/logs", self.logs, templates=__package__)

    def logs(self, request: Request) -> Logs:
        """List one page of entries, the latest first."""
        query = inputs.query(request, _LogFilter)
        path = self._path
        if query.source == "app":
            if not self._app_db:
                raise NotFound("No application's database is set; name it with --app-db.")
            path = str(self._app_db)

        rows = inputs.rows_wanted(request, changes.PAGE_SIZE)
        feed = changes.Feed(installed=False, tables=[], entries=[])
        with contextlib.suppress(NoStore), snapshot(path, is_store=False) as database:
            limit = rows + 1  # one more shows whether there is a next page
            feed = changes.read_feed(
                database, table=query.table, action=query.action, limit=limit, before=query.before
            )

        shown = feed.entries[:rows]
        older = None
        if len(feed.entries) > len(shown):
            older = shown[-1].id
        return Logs(
            installed=feed.installed,
            tables=feed.tables,
            entries=shown,
            source=query.source or "store",
            has_app=bool(self._app_db),
            older=older,
        )
