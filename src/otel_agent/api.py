"""`replay` and `load_messages`."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from otel_agent import bootstrap, settings
from otel_agent.tracing import state

Source = str | os.PathLike[str]


@contextlib.contextmanager
def replay(session: Source, *, db: Source | None = None, by_order: bool = False) -> Iterator[None]:
    """Answer this process's model calls from a recorded session, or from an exported file. Tools really run.

    A request that the recording lacks raises ReplayError, and is not sent. `by_order` gives the answers in their
    order, whatever is asked.
    """
    player = bootstrap.replay_of(os.fspath(session), _store(db), by_order)
    player.prepare()
    with bootstrap.replaying(player):
        yield


def load_messages(session: Source, *, db: Source | None = None) -> list[Any]:
    """A session's last conversation, as its provider takes it, to go on from. Raises ReplayError."""
    from otel_agent.analysis.files import recordings

    return recordings.messages(os.fspath(session), _store(db))


def _store(db: Source | None) -> str | None:
    if db is None and (active := state.active) and active.settings.db:
        bootstrap.flush()
        return active.settings.db
    return settings.load({"db": db}).db
