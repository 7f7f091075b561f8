"""Each chat's revision, with what a cache needs to find the chat again."""

from collections.abc import Collection
from typing import NamedTuple

import sqlalchemy as sa

from otel_agent.store.db.schema import llm_chats
from otel_agent.store.read import ra_h, revisions
from otel_agent.store.read.filters import starts_with, status_now
from otel_agent.store.read.periods import Period

_chats = llm_chats.c


class ChatState(NamedTuple):
    id: int
    ts: str
    session_id: str
    revision: int
    is_running: bool  # a killed chat stops running without a write


class ChatStates:
    """Reads the states of chats in one snapshot."""

    def __init__(self, connection: sa.Connection) -> None:
        self._connection = connection
        is_running = sa.and_(_chats.process.is_not(None), status_now(connection) == "running")
        self._query = sa.select(
            _chats.id,
            sa.cast(_chats.ts, sa.Text),
            ra_h.session_of(llm_chats),
            revisions.of_chat(connection),
            is_running,
        )

    def of_day(self, day: str) -> list[ChatState]:
        return self._read(starts_with(_chats.ts, day), revisions.day_of(llm_chats) == day)

    def of_period(self, period: Period) -> list[ChatState]:
        """Return the chats of a period, the latest first."""
        chats = self._read(*period.chats(self._connection))
        return sorted(chats, key=lambda chat: chat.ts, reverse=True)

    def of_session(self, session_id: str) -> list[ChatState]:
        return self._read(ra_h.in_sessions(llm_chats, [session_id]))

    def of_chats(self, chat_ids: Collection[int]) -> list[ChatState]:
        return self._read(_chats.id.in_(list(chat_ids)))

    def _read(self, *conditions: sa.ColumnElement[bool]) -> list[ChatState]:
        rows = self._connection.execute(self._query.where(*conditions)).all()
        return [ChatState._make(row) for row in rows]
