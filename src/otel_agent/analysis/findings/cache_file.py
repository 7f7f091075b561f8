"""The tables in which the cache of findings is kept."""

import contextlib
import json
import sqlite3
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

from otel_agent.analysis import cache_files
from otel_agent.analysis.cache_files import AMONG
from otel_agent.analysis.findings.agent_runs import AgentRun
from otel_agent.analysis.findings.occurrences import ChatBadge, Found, Occurrence

_TABLES = """
CREATE TABLE IF NOT EXISTS checked (
  id INTEGER PRIMARY KEY, day TEXT, session INTEGER, revision INTEGER, was_running INTEGER,
  with_whole_session INTEGER);
CREATE INDEX IF NOT EXISTS checked_day ON checked (day);
CREATE INDEX IF NOT EXISTS checked_session ON checked (session);
CREATE TABLE IF NOT EXISTS complete_days (day TEXT PRIMARY KEY, revision TEXT) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS occurrences (
  chat_id INTEGER, ts TEXT, kind TEXT, cause TEXT, cost_usd REAL, ms INTEGER,
  unpriced_calls INTEGER, session INTEGER, agent TEXT, model TEXT, prompt_version TEXT, step TEXT,
  is_a_test INTEGER, failed_tool TEXT);
CREATE INDEX IF NOT EXISTS occurrences_chat ON occurrences (chat_id);
CREATE TABLE IF NOT EXISTS runs (
  chat_id INTEGER, ts TEXT, own_chat_id INTEGER, agent TEXT, outline TEXT, version TEXT,
  is_named_version INTEGER, model TEXT, cost_usd REAL, ended_well INTEGER, is_a_test INTEGER,
  session INTEGER, used_tools TEXT);
CREATE INDEX IF NOT EXISTS runs_chat ON runs (chat_id);
CREATE INDEX IF NOT EXISTS runs_time ON runs (ts, chat_id);
CREATE TABLE IF NOT EXISTS badges (chat_id INTEGER, kind TEXT, title TEXT, step TEXT);
CREATE INDEX IF NOT EXISTS badges_chat ON badges (chat_id);
"""


class CheckedChat(NamedTuple):
    """A chat as it was when it was checked."""

    id: int
    day: str
    session: int  # a hash of its name
    revision: int
    was_running: bool
    with_whole_session: bool


@contextlib.contextmanager
def opened(address: str, depends_on: object) -> Iterator["CacheFile"]:
    """Open the file of a store and the rules by which it is checked. Raises StoreError."""
    with cache_files.opened("findings", address, tables=_TABLES, depends_on=depends_on) as file:
        yield CacheFile(file)


class CacheFile:
    """Reads and writes the file. Several processes may use it at once."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection

    def checked(self, column: str, values: Collection[Any]) -> list[CheckedChat]:
        """Return the checked chats whose id, day or session is one of these."""
        rows = self._among(f"SELECT * FROM checked WHERE {column}", values)
        return [CheckedChat._make(row) for row in rows]

    def checked_days(self) -> set[str]:
        return {row[0] for row in self._connection.execute("SELECT DISTINCT day FROM checked")}

    def complete_days(self) -> dict[str, str]:
        """Return each day whose chats are all checked, with the revision that it had then."""
        return dict(self._connection.execute("SELECT day, revision FROM complete_days"))

    def mark_complete(self, day: str, revision: str, chats: Collection[CheckedChat]) -> None:
        """Note that these are all the chats of a day, unless another process has changed them."""
        with self._connection:
            self._connection.execute("REPLACE INTO complete_days VALUES (?, ?)", (day, revision))
            if set(self.checked("day", [day])) != set(chats):
                self._connection.rollback()

    def keep(self, chats: Collection[CheckedChat], found: Found) -> None:
        """Store what was found in some chats, in place of what was found before."""
        with self._connection:
            self._delete([chat.id for chat in chats])
            # Another process may have found a day complete after one of these was deleted.
            self._among("DELETE FROM complete_days WHERE day", {chat.day for chat in chats})
            self._insert("checked", CheckedChat, chats)
            self._insert("occurrences", Occurrence, found.occurrences)
            self._insert("badges", ChatBadge, found.badges)
            self._insert("runs", AgentRun, found.runs)

    def drop(self, departed: Collection[CheckedChat]) -> None:
        """Forget chats that have left their sessions, and the results that may rest on them.

        A finding may be about several requests, and a share is one of the whole session.
        """
        if not departed:
            return
        dependent = self._among(
            "SELECT id FROM checked WHERE "
            "(with_whole_session OR EXISTS (SELECT 1 FROM badges WHERE chat_id = checked.id)) "
            "AND session",
            {chat.session for chat in departed},
        )
        ids = {chat.id for chat in departed} | {row[0] for row in dependent}
        with self._connection:
            self._delete(ids)

    def occurrences_since(self, ts: str) -> list[Occurrence]:
        """Return those from a time on, and the first of each cause before it, the oldest first."""
        # Beside min(), SQLite gives the other columns of the row that has the minimum.
        columns = ", ".join(Occurrence._fields).replace(" ts,", " min(ts),")
        query = f"""SELECT * FROM occurrences WHERE ts >= :since
            UNION ALL SELECT {columns} FROM occurrences WHERE ts < :since
            GROUP BY kind, cause, is_a_test, failed_tool
            ORDER BY ts, chat_id"""
        return [Occurrence._make(row) for row in self._connection.execute(query, {"since": ts})]

    def occurrences_in(self, chat_ids: Collection[int]) -> list[Occurrence]:
        """Return those of some requests, the oldest first."""
        rows = self._among("SELECT * FROM occurrences WHERE chat_id", chat_ids)
        return sorted(map(Occurrence._make, rows), key=lambda one: (one.ts, one.chat_id))

    def runs_since(self, ts: str, earlier: int) -> list[AgentRun]:
        """Return the runs from a time on, and so many before it, the oldest first."""
        query = """SELECT * FROM runs WHERE ts >= COALESCE(
            (SELECT ts FROM runs WHERE ts < ? ORDER BY ts DESC LIMIT 1 OFFSET ?), '')
            ORDER BY ts, chat_id"""
        return list(map(AgentRun._make, self._connection.execute(query, (ts, earlier))))

    def badges_of(self, chat_ids: Collection[int]) -> list[ChatBadge]:
        """Return the badges of some chats. Those of one chat come with the worst first."""
        rows = self._among("SELECT rowid, * FROM badges WHERE chat_id", chat_ids)
        return [ChatBadge._make(row[1:]) for row in sorted(rows)]

    def _insert(self, table: str, kind: Any, rows: Iterable[Any]) -> None:
        marks = ", ".join("?" * len(kind._fields))
        self._connection.executemany(f"INSERT INTO {table} VALUES ({marks})", rows)

    def _delete(self, chat_ids: Collection[int]) -> None:
        their_days = f"SELECT day FROM checked WHERE id {AMONG}"
        ids = (json.dumps(list(chat_ids)),)
        self._connection.execute(f"DELETE FROM complete_days WHERE day IN ({their_days})", ids)
        self._among("DELETE FROM checked WHERE id", chat_ids)
        self._among("DELETE FROM occurrences WHERE chat_id", chat_ids)
        self._among("DELETE FROM badges WHERE chat_id", chat_ids)
        self._among("DELETE FROM runs WHERE chat_id", chat_ids)

    def _among(self, statement_up_to_in: str, values: Collection[Any]) -> list[Any]:
        statement = f"{statement_up_to_in} {AMONG}"
        return self._connection.execute(statement, (json.dumps(list(values)),)).fetchall()
