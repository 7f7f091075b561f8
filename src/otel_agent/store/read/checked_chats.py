"""Which chats have been checked for findings, and what was found. It spares reading a finished chat twice.

This is a file in the user's cache folder, so a store is never written to by its readers. It holds figures and the names
of tools, agents and models, but no message, user or session id. It is compared with the store at each use.
"""

import contextlib
import hashlib
import os
import sqlite3
import time
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import platformdirs
import sqlalchemy as sa

from otel_agent.base.errors import StoreError
from otel_agent.settings import is_url
from otel_agent.store.db.schema import llm_chats
from otel_agent.store.read.filters import in_sessions, starts_with, status_now

_chats = llm_chats.c
_DAY = sa.func.substr(_chats.ts, sa.literal_column("1"), sa.literal_column("10"))
_UNUSED_SECONDS = 30 * 86_400
_MAX_DAYS_ALONE = 10
_TABLES = """
CREATE TABLE IF NOT EXISTS checked (day TEXT, id INTEGER, ts TEXT, mark INTEGER, PRIMARY KEY (day, id)) WITHOUT ROWID;
CREATE UNIQUE INDEX IF NOT EXISTS checked_id ON checked (id);
CREATE TABLE IF NOT EXISTS found (
  chat_id INTEGER, ts TEXT, kind TEXT, cause TEXT, cost_usd REAL, ms INTEGER, unpriced_calls INTEGER,
  session INTEGER, helper TEXT, model TEXT, prompt_version TEXT, step TEXT);
CREATE INDEX IF NOT EXISTS found_chat ON found (chat_id);
"""


class ChatState(NamedTuple):
    id: int
    ts: str
    mark: int  # which changes whenever the chat does
    session_id: str | None


class Occurrence(NamedTuple):
    """A request's part in a finding."""

    chat_id: int
    ts: str
    kind: str
    cause: str
    cost_usd: float | None
    ms: int | None
    unpriced_calls: int  # of its request
    session: int  # a hash of its id
    helper: str | None
    model: str | None
    prompt_version: str | None
    step: str


@contextlib.contextmanager
def opened(store: sa.Connection, address: str, rules: str) -> Iterator["CheckedChats"]:
    """Other `rules` get another file. Raises StoreError."""
    name = hashlib.sha256(
        ascii((address if is_url(address) else os.path.realpath(address), rules, _TABLES)).encode()
    )
    path = (
        platformdirs.user_cache_path("otel-agent") / "findings" / f"{name.hexdigest()[:24]}.sqlite"
    )
    try:
        cache = _connect(str(_prepared(path)))
    except (
        OSError,
        sqlite3.DatabaseError,
    ) as error:  # as in a read-only container; then nothing is kept
        _delete_if_damaged(path, error)
        cache = _connect(":memory:")
    try:
        with contextlib.closing(cache):
            yield CheckedChats(store, cache)
    except sqlite3.DatabaseError as error:
        _delete_if_damaged(path, error)
        raise StoreError(f"the cache of findings at {path} failed ({error}); try again") from None


def _connect(place: str) -> sqlite3.Connection:
    cache = sqlite3.connect(place, timeout=10)
    cache.executescript(_TABLES)
    return cache


def _delete_if_damaged(path: Path, error: Exception) -> None:
    if type(error) is sqlite3.DatabaseError:
        path.unlink(missing_ok=True)


def _prepared(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    if not path.exists():
        for other in path.parent.iterdir():
            if other.stat().st_mtime < time.time() - _UNUSED_SECONDS:
                other.unlink()
    path.touch(mode=0o600)
    return path


class CheckedChats:
    def __init__(self, store: sa.Connection, cache: sqlite3.Connection) -> None:
        self._store, self._cache = store, cache
        figures = _chats[
            "llm_calls_count",
            "tool_calls_count",
            "revision",
            "latency_ms",
            "total_tokens",
            "ts_extra_us",
        ]
        is_running = sa.and_(_chats.process.is_not(None), status_now(store) == "running")
        mark: Any = sa.case((is_running, _chats.id + 1), else_=_chats.id)
        for column, weight in zip(figures, (10_007, 100_003, 1009, 7, 31, 211), strict=True):
            mark += sa.func.coalesce(sa.cast(column, sa.BigInteger), 0) % 1_000_003 * weight
        self._mark = mark
        self._states = sa.select(_chats.id, sa.cast(_chats.ts, sa.Text), mark, _chats.session_id)

    def waiting(self) -> list[ChatState]:
        """The chats that are new or have changed, the latest first. What was found in deleted ones is dropped."""
        sums = sa.select(
            _DAY, sa.func.count(), sa.func.sum(self._mark), sa.func.max(_chats.ts)
        ).group_by(_DAY)
        now = {
            (day, count, int(mark), str(ts)) for day, count, mark, ts in self._store.execute(sums)
        }
        known = self._cache.execute(
            "SELECT day, count(*), sum(mark), max(ts) FROM checked GROUP BY day"
        )
        if not (days := {row[0] for row in now ^ {*known}}):
            return []
        some = (
            sa.or_(*(starts_with(_chats.ts, day) for day in days))
            if len(days) <= _MAX_DAYS_ALONE
            else _DAY.in_(days)
        )
        states = self._store.execute(self._states.where(some)).all()
        query = "SELECT id, ts, mark FROM checked WHERE day = ?"
        checked = {row for day in days for row in self._cache.execute(query, (day,))}
        with self._cache:
            self._drop({row[0] for row in checked} - {row[0] for row in states})
        changed = [ChatState._make(row) for row in states if row[:3] not in checked]
        return sorted(changed, key=lambda chat: chat.ts, reverse=True)

    def of_sessions(self, names: Collection[str]) -> tuple[list[ChatState], list[ChatState]]:
        """All their chats, and those of them that wait. The latest come first."""
        query = self._states.where(in_sessions(llm_chats, names)).order_by(_chats.ts.desc())
        states = list(map(ChatState._make, self._store.execute(query).all()))
        checked = {
            *self._for("SELECT id, ts, mark FROM checked WHERE id", [chat.id for chat in states])
        }
        return states, [chat for chat in states if chat[:3] not in checked]

    def states(self, session_id: str, only: Collection[int] | None = None) -> list[ChatState]:
        chosen = in_sessions(llm_chats, [session_id]) if only is None else _chats.id.in_(list(only))
        return list(map(ChatState._make, self._store.execute(self._states.where(chosen)).all()))

    def keep(self, chats: Collection[ChatState], found: Iterable[Occurrence]) -> None:
        with self._cache:
            self._drop([chat.id for chat in chats])
            self._cache.executemany(
                "INSERT INTO checked VALUES (?, ?, ?, ?)", ((c.ts[:10], *c[:3]) for c in chats)
            )
            self._cache.executemany(
                "INSERT INTO found VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", found
            )

    def found_since(self, ts: str) -> list[Occurrence]:
        """Those from then on, and the first of each cause before. The oldest comes first."""
        earliest = ", ".join(
            "min(ts)" if name == "ts" else name for name in Occurrence._fields
        )  # SQLite takes its row
        query = f"SELECT * FROM found WHERE ts >= ?1 UNION ALL SELECT {earliest} FROM found WHERE ts < ?1"
        return list(
            map(
                Occurrence._make,
                self._cache.execute(f"{query} GROUP BY kind, cause ORDER BY 2, 1", (ts,)),
            )
        )

    def found_in(self, chat_ids: Collection[int]) -> list[Occurrence]:
        rows = self._for("SELECT * FROM found WHERE chat_id", chat_ids)
        return sorted(map(Occurrence._make, rows), key=lambda one: (one.ts, one.chat_id))

    def _drop(self, ids: Collection[int]) -> None:
        if ids:
            self._for("DELETE FROM checked WHERE id", ids)
            self._for("DELETE FROM found WHERE chat_id", ids)

    def _for(self, start: str, ids: Collection[int]) -> sqlite3.Cursor:
        return self._cache.execute(
            f"{start} IN (SELECT value FROM json_each(?))", (str(list(ids)),)
        )
