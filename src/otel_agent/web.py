"""`evals_app` and `install_change_log`. What they need is imported when they are called."""

import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from otel_agent import settings

if TYPE_CHECKING:
    from sqlalchemy import Engine
    from starlette.types import ASGIApp


def evals_app(
    db: str | os.PathLike[str] | None = None,
    *,
    app_db: str | os.PathLike[str] | None = None,
    jaeger_url: str | None = None,
    token: str | None = None,
    guarded_elsewhere: bool = False,
) -> "ASGIApp":
    """The pages, their JSON and the OTLP receiver, for `app.mount("/evals", evals_app())`.

    Without a token it answers only on loopback, unless your application checks who is asking: `guarded_elsewhere`.
    """
    from otel_agent.base.guard import warn_once
    from otel_agent.server.app import build

    chosen = settings.load({"db": db, "app_db": app_db, "jaeger_url": jaeger_url, "token": token})
    for problem in chosen.problems:
        warn_once(problem)
    return build(chosen, guarded_elsewhere=guarded_elsewhere)


def install_change_log(engine: "Engine", tables: Iterable[str] | Mapping[str, str | None]) -> None:
    """Log every insert and update of these SQLite tables in a `logs` table. Call it again when their columns change.

    A mapping gives, for each table, the SQL that describes the row `NEW`. Raises ValueError, and then changes nothing.
    """
    from otel_agent.store.change_log import application_tables

    names = [tables] if isinstance(tables, str) else tables
    application_tables.install(engine, tables if isinstance(tables, Mapping) else dict.fromkeys(names))
