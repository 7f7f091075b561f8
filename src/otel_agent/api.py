"""The public functions that need a store. What they need is imported when they are called."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from otel_agent import bootstrap, settings
from otel_agent.base.guard import warn_once
from otel_agent.rules.replay import ReplayMode
from otel_agent.tracing import state

if TYPE_CHECKING:
    from sqlalchemy import Engine
    from starlette.types import ASGIApp

Source = str | os.PathLike[str]


@contextlib.contextmanager
def replay(session: Source, *, db: Source | None = None, by_order: bool = False) -> Iterator[None]:
    """Answer this process's model calls from a recorded session, or from an exported file.

    Tools really run. A call that the recording lacks raises ReplayError, and is not sent.
    `by_order` gives the answers in their order, whatever is asked.
    """
    player = bootstrap.replay_of(
        os.fspath(session), _store_to_read(db), ReplayMode(by_order=by_order)
    )
    player.prepare()
    with bootstrap.replaying(player):
        yield


def load_messages(
    session: Source, *, db: Source | None = None, allow_redacted: bool = False
) -> list[Any]:
    """Return the last conversation of a session or an exported file, as a list of messages.

    The list is in its provider's format. It raises ReplayError if there is nothing to load, or if a
    secret was redacted from a message. With `allow_redacted`, such a message comes with
    `[REDACTED:rule]` in the secret's place.
    """
    from otel_agent.analysis.files import recordings

    return recordings.messages(
        os.fspath(session), _store_to_read(db), allow_redacted=allow_redacted
    )


def evals_app(
    db: Source | None = None,
    *,
    app_db: Source | None = None,
    jaeger_url: str | None = None,
    token: str | None = None,
    guarded_elsewhere: bool = False,
) -> "ASGIApp":
    """Return the pages, their JSON and the OTLP receiver as an ASGI app.

    Mount it with `app.mount("/evals", evals_app())`. The arguments default to the settings of the
    same names. Without a token, the app answers only on loopback. Pass `guarded_elsewhere=True` if
    your own middleware checks who is asking.
    """
    from otel_agent.server.app import build

    loaded = settings.load({"db": db, "app_db": app_db, "jaeger_url": jaeger_url, "token": token})
    for problem in loaded.problems:
        warn_once(problem)
    return build(loaded, guarded_elsewhere=guarded_elsewhere)


def install_change_log(engine: "Engine", tables: Iterable[str] | Mapping[str, str | None]) -> None:
    """Log every insert and update of these SQLite tables in a `logs` table.

    Call it again when their columns change. A mapping gives, for each table, a SQL expression that
    describes the row `NEW`. A mistake raises ValueError and changes nothing.
    """
    from otel_agent.change_log import application_tables

    if isinstance(tables, str):
        tables = [tables]
    if not isinstance(tables, Mapping):
        tables = dict.fromkeys(tables)
    application_tables.install(engine, tables)


def _store_to_read(db: Source | None) -> str | None:
    """Return the store that `db` names. By default it is the one being recorded to, flushed."""
    recorder = state.active
    if db is None and recorder and recorder.settings.db:
        bootstrap.flush()
        return recorder.settings.db
    return settings.load({"db": db}).db
