"""Following a store while it is written, for `events --follow` and `check --watch`."""

import time
from typing import Literal

import sqlalchemy as sa

from otel_agent.store.db import liveness
from otel_agent.store.db.rows import timestamp
from otel_agent.store.db.schema import llm_calls, llm_chats, spans, tool_calls
from otel_agent.store.read import ra_h, revisions
from otel_agent.store.read.filters import status_now

_chats = llm_chats.c
_calls = llm_calls.c


class Progress:
    """What one snapshot of the store shows of its sessions, or of its traces."""

    def __init__(self, connection: sa.Connection, unit: Literal["session", "trace"]) -> None:
        self._unit = unit
        self._position = revisions.position(connection)
        self.running = self._running(connection)

    def changed_since(self, connection: sa.Connection) -> list[str]:
        """Return the sessions or traces that may differ in a later snapshot.

        What was running is among them, since time passes and a process is killed without a write.
        """
        changed = set(self.running)
        for table in (llm_chats, tool_calls, spans):
            is_written = revisions.rows_written_since(connection, table, self._position)
            changed |= self._names(connection, table, is_written)
        return sorted(changed)

    def _running(self, connection: sa.Connection) -> set[str]:
        is_running = sa.and_(_chats.process.is_not(None), status_now(connection) == "running")
        # A stream may be read after its chat has ended.
        lately = timestamp(time.time_ns() - liveness.SILENCE_MS * 10**6)
        is_streaming = sa.and_(liveness.CALL_IS_RUNNING, _calls.ts > lately)
        with_a_chat = self._names(connection, llm_chats, is_running)
        return with_a_chat | self._names(connection, llm_calls, is_streaming)

    def _names(
        self, connection: sa.Connection, table: sa.Table, condition: sa.ColumnElement[bool]
    ) -> set[str]:
        name = ra_h.session_of(table) if self._unit == "session" else table.c.trace_id
        found = connection.scalars(sa.select(name).where(condition).distinct())
        return {one for one in found if one is not None}
