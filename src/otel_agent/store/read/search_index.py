"""An index of words, which tells a search which chats it needs to check.

It is a temporary file of the server's, so the store stays plain and recording pays nothing for it.
It may lag, because the chats that were written since it was brought up to date are always checked.
"""

import sqlite3
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from otel_agent.base.errors import StoreError
from otel_agent.store.db.schema import eval_comments, llm_chats, scores
from otel_agent.store.db.snapshots import snapshot
from otel_agent.store.read import revisions, search

_chats = llm_chats.c
_IDENTITY = sa.select(_chats.id, _chats.ts)

_MAX_UNINDEXED = 1000  # chats; checking fewer takes no time worth saving
_INDEXED_AT_ONCE = 1000
_READ_AT_ONCE = 100  # tools' results may be large
_MAX_CANDIDATES = 5000  # with more, the newest chats soon fill a page anyway

# A chat that changes gets a further entry. Its old one does no harm, since each match is checked.
_TABLES = """
CREATE VIRTUAL TABLE words USING fts5(text, content='', detail=none, columnsize=0, tokenize=ascii);
CREATE TABLE entries (id INTEGER PRIMARY KEY, chat_id INTEGER);
"""
_FIND = "SELECT chat_id FROM words(?) JOIN entries ON entries.id = words.rowid LIMIT ?"


class _Coverage(NamedTuple):
    """What an index holds: every chat as it was at this position of the store."""

    position: revisions.Position
    newest_chat: tuple[Any, ...]  # its id and start, by which we know that it is the same store


class Index:
    """The index of one store. It is built by a thread, and searches go on meanwhile."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._lock = threading.Lock()
        self._builder: threading.Thread | None = None
        self._words: sqlite3.Connection | None = None
        self._coverage: _Coverage | None = None

    def keep_up(self, connection: sa.Connection) -> None:
        """Start indexing in the background, if enough chats are missing from the index."""
        with self._lock:
            if self._builder and self._builder.is_alive():
                return
            if self._coverage and not _is_same_store(connection, self._coverage):
                self._forget()
            missing = _unindexed(connection, self._coverage).limit(_MAX_UNINDEXED).subquery()
            if connection.scalar(sa.select(sa.func.count(missing.c.id))) == _MAX_UNINDEXED:
                self._builder = threading.Thread(
                    target=self._build, name="otel-agent search", daemon=True
                )
                self._builder.start()

    def candidates(self, connection: sa.Connection, query: search.Query) -> list[int] | None:
        """Return the chats that may match, or None if every chat has to be checked."""
        # A single letter starts too many words to be worth looking up.
        tokens = [token for token in query.tokens if len(token) > 1 or not token.isascii()]
        expression = " ".join(f'"{token}"*' for token in tokens)
        with self._lock:
            coverage = self._coverage
            if self._words is None or coverage is None or not expression:
                return None
            ids = [row[0] for row in self._words.execute(_FIND, (expression, _MAX_CANDIDATES))]
        ids += connection.scalars(_unindexed(connection, coverage).limit(_MAX_CANDIDATES))
        if len(ids) >= _MAX_CANDIDATES:
            return None
        return ids

    def _forget(self) -> None:
        self._words = None
        self._coverage = None

    def _build(self) -> None:
        try:
            with snapshot(self._path) as connection:
                newest = connection.execute(_IDENTITY.order_by(_chats.id.desc()).limit(1)).first()
                coverage = _Coverage(revisions.position(connection), tuple(newest or (0,)))
                chat_ids = connection.scalars(_unindexed(connection, self._coverage)).all()
            # A snapshot that stayed open would keep SQLite's log from being emptied.
            for start in range(0, len(chat_ids), _INDEXED_AT_ONCE):
                self._add(chat_ids[start : start + _INDEXED_AT_ONCE])
        except (StoreError, sqlite3.Error):  # such as a full disk; searching is then only slower
            with self._lock:
                self._forget()
            return
        with self._lock:
            self._coverage = coverage

    def _add(self, chat_ids: Sequence[int]) -> None:
        words = {}
        with snapshot(self._path) as connection:
            for start in range(0, len(chat_ids), _READ_AT_ONCE):
                texts = search.texts(connection, chat_ids[start : start + _READ_AT_ONCE])
                for chat_id, text in texts.items():
                    words[chat_id] = " ".join(search.tokens(text))
        with self._lock:
            if self._words is None:
                self._words = sqlite3.connect("", check_same_thread=False)
                self._words.executescript(_TABLES)
            with self._words as index:
                for chat_id, text in words.items():
                    entry = index.execute("INSERT INTO entries (chat_id) VALUES (?)", (chat_id,))
                    values = (entry.lastrowid, text)
                    index.execute("INSERT INTO words (rowid, text) VALUES (?, ?)", values)


def _unindexed(connection: sa.Connection, coverage: _Coverage | None) -> sa.Select[Any]:
    """Select the ids of the chats that the index lacks, or has as they were before."""
    query = sa.select(_chats.id)
    if coverage is None:
        return query
    has_changed = revisions.rows_written_since(connection, llm_chats, coverage.position)
    if coverage.position.last_ids is not None:  # an older format does not tell when these change
        for table in (eval_comments, scores):
            has_changed |= _chats.trace_id.in_(sa.select(table.c.trace_id))
    return query.where(has_changed)


def _is_same_store(connection: sa.Connection, coverage: _Coverage) -> bool:
    """Whether the store was neither replaced nor migrated since the index was built."""
    had_revisions = coverage.position.last_ids is None
    has_revisions = revisions.position(connection).last_ids is None
    newest = connection.execute(_IDENTITY.where(_chats.id == coverage.newest_chat[0])).first()
    return had_revisions == has_revisions and newest == coverage.newest_chat
