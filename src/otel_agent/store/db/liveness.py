"""Telling a running chat from one whose process was killed.

While a chat runs, its row names its process, as `<hash of the machine>:<process id>`.
"""

import contextlib
import functools
import hashlib
import os
import socket
import time

import sqlalchemy as sa

from otel_agent.store.db.rows import INTERRUPTED, RUNNING, epoch_ms
from otel_agent.store.db.schema import llm_calls, llm_chats, tool_calls

# We cannot look up a process on another machine, or in another container. Its chat counts as
# interrupted when its trace has been silent for this long.
SILENCE_MS = 3_600_000
_CLOCK_SLACK_MS = 60_000

_chats = llm_chats.c
# The value is a literal, because with a parameter the database would not use the index.
CALL_IS_RUNNING = llm_calls.c.outcome == sa.literal_column(f"'{RUNNING}'")


def this_process() -> str:
    """Return the name of this process, as the column `process` holds it."""
    return f"{_this_machine()}:{os.getpid()}"


def dead_processes(connection: sa.Connection) -> list[str]:
    """Return the processes of this machine that have ended and left chats running."""
    latest_chats = (
        sa.select(_chats.process, sa.func.max(_chats.ts))
        .where(_chats.process.is_not(None), _chats.process != this_process())
        .group_by(_chats.process)
    )
    dead = []
    for process, ts in connection.execute(latest_chats).all():
        if _is_local(process) and not _is_alive(process, chat_start_ms=epoch_ms(ts)):
            dead.append(process)
    return dead


def mark_interrupted(connection: sa.Connection, processes: list[str]) -> None:
    """Mark the running chats and calls of dead processes as interrupted.

    Our own readers can tell without this. It is for people who query the tables themselves.
    """
    their_chats = sa.select(_chats.span_id).where(_chats.process.in_(processes))
    connection.execute(
        llm_calls.update()
        .where(CALL_IS_RUNNING, llm_calls.c.chat_span_id.in_(their_chats))
        .values(outcome=INTERRUPTED)
    )
    connection.execute(
        llm_chats.update()
        .where(_chats.process.in_(processes))
        .values(status="interrupted", success=0, process=None)
    )


def interrupted_chats(connection: sa.Connection) -> set[int]:
    """Return the row ids of the chats that say `running` but will never end."""
    dead = set(dead_processes(connection))
    cutoff_ms = time.time() * 1000 - SILENCE_MS
    running = sa.select(_chats.id, _chats.process, _chats.ts, _chats.trace_id).where(
        _chats.process.is_not(None)
    )
    interrupted = set()
    for chat in connection.execute(running).all():
        if _is_local(chat.process):
            is_interrupted = chat.process in dead
        else:
            is_interrupted = _is_silent(connection, chat.ts, chat.trace_id, since_ms=cutoff_ms)
        if is_interrupted:
            interrupted.add(chat.id)
    return interrupted


@functools.cache
def _this_machine() -> str:
    """Return a hash of the host and the PID namespace, within which a process id is unique."""
    machine = socket.gethostname()
    with contextlib.suppress(OSError):
        machine += os.readlink("/proc/self/ns/pid")
    return hashlib.sha256(machine.encode()).hexdigest()[:12]


def _is_local(process: str | None) -> bool:
    return process is not None and process.startswith(f"{_this_machine()}:")


def _is_alive(process: str, chat_start_ms: int) -> bool:
    """Whether the process of this machine that started a chat still runs."""
    import psutil  # only a store with another process's running chats needs it

    pid = int(process.partition(":")[2])
    try:
        found = psutil.Process(pid)
        if found.status() == psutil.STATUS_ZOMBIE:
            return False
        # A process that is younger than the chat has merely inherited the id.
        return found.create_time() * 1000 < chat_start_ms + _CLOCK_SLACK_MS
    except psutil.AccessDenied:
        return True
    except psutil.NoSuchProcess:
        return False


def _is_silent(connection: sa.Connection, chat_ts: str, trace_id: str, since_ms: float) -> bool:
    """Whether a chat, and every call and tool call of its trace, started before `since_ms`."""
    if epoch_ms(chat_ts) >= since_ms:
        return False
    for table in (llm_calls, tool_calls):
        query = sa.select(sa.func.max(table.c.ts)).where(table.c.trace_id == trace_id)
        latest_ts = connection.scalar(query)
        if latest_ts and epoch_ms(latest_ts) >= since_ms:
            return False
    return True
