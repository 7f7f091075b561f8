"""Telling a running chat from one whose process was killed. While it runs, its row names its process."""

import contextlib
import functools
import hashlib
import os
import socket
import time

import sqlalchemy as sa

from otel_agent.store.db.rows import INTERRUPTED, RUNNING, epoch_ms
from otel_agent.store.db.schema import llm_calls, llm_chats, tool_calls

# A process on another machine, or in another container, cannot be asked.
SILENCE_MS = 3_600_000
_CLOCK_SLACK_MS = 60_000

_chats = llm_chats.c
CALL_IS_RUNNING = llm_calls.c.outcome == sa.literal_column(
    f"'{RUNNING}'"
)  # a parameter would not use the index


@functools.cache
def _place() -> str:
    """Where process ids mean what they mean here."""
    place = socket.gethostname()
    with contextlib.suppress(OSError):
        place += os.readlink("/proc/self/ns/pid")
    return hashlib.sha256(place.encode()).hexdigest()[:12]


def this_process() -> str:
    return f"{_place()}:{os.getpid()}"


def _is_here(process: str | None) -> bool:
    return process is not None and process.startswith(f"{_place()}:")


def _is_alive(process: str, since_ms: int) -> bool:
    import psutil  # only a store with another process's running chats needs it

    try:
        found = psutil.Process(int(process.partition(":")[2]))
        # A process that is younger than the chat has merely inherited the id.
        return (
            found.status() != psutil.STATUS_ZOMBIE
            and found.create_time() * 1000 < since_ms + _CLOCK_SLACK_MS
        )
    except psutil.AccessDenied:
        return True
    except psutil.NoSuchProcess:
        return False


def dead_processes(connection: sa.Connection) -> list[str]:
    """Those of this machine that left chats running."""
    query = sa.select(_chats.process, sa.func.max(_chats.ts)).where(_chats.process.is_not(None))
    others = connection.execute(
        query.where(_chats.process != this_process()).group_by(_chats.process)
    ).all()
    return [
        process
        for process, ts in others
        if _is_here(process) and not _is_alive(process, epoch_ms(ts))
    ]


def mark_interrupted(connection: sa.Connection, processes: list[str]) -> None:
    """For those who read the tables themselves."""
    their_chats = sa.select(_chats.span_id).where(_chats.process.in_(processes))
    waiting = llm_calls.update().where(CALL_IS_RUNNING, llm_calls.c.chat_span_id.in_(their_chats))
    connection.execute(waiting.values(outcome=INTERRUPTED))
    left = llm_chats.update().where(_chats.process.in_(processes))
    connection.execute(left.values(status="interrupted", success=0, process=None))


def interrupted_chats(connection: sa.Connection) -> set[int]:
    """The ids of the rows that say `running` but will never end."""
    dead, now = set(dead_processes(connection)), time.time() * 1000
    query = sa.select(_chats.id, _chats.process, _chats.ts, _chats.trace_id).where(
        _chats.process.is_not(None)
    )
    chats = connection.execute(query).all()
    elsewhere = (chat for chat in chats if not _is_here(chat.process))
    silent = {
        chat.id
        for chat in elsewhere
        if _is_silent(connection, chat.ts, chat.trace_id, now - SILENCE_MS)
    }
    return silent | {chat.id for chat in chats if chat.process in dead}


def _is_silent(connection: sa.Connection, ts: str, trace_id: str, since_ms: float) -> bool:
    queries = (
        sa.select(sa.func.max(t.c.ts)).where(t.c.trace_id == trace_id)
        for t in (llm_calls, tool_calls)
    )
    return epoch_ms(ts) < since_ms and all(
        epoch_ms(connection.scalar(query) or ts) < since_ms for query in queries
    )
