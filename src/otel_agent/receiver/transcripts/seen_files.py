"""Remembering which files were imported into a store, so that they are read only if they change."""

import contextlib
import os
import sqlite3
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import sqlalchemy as sa

from otel_agent.analysis import cache_files
from otel_agent.receiver import transcripts
from otel_agent.spans import derived_id
from otel_agent.store.db.schema import llm_chats
from otel_agent.store.db.statements import execute_for_values

_TABLES = """
CREATE TABLE IF NOT EXISTS files (
  path INTEGER PRIMARY KEY, size INTEGER, modified_ns INTEGER, session INTEGER, chat TEXT);
"""
_CHATS = sa.select(llm_chats.c.span_id)


class SeenFile(NamedTuple):
    """Describes a file as it was when it was read. Its path and its session are hashes."""

    path: int
    size: int
    modified_ns: int
    session: int = 0
    chat: str | None = None  # the span id of a chat of its session, if that has any

    @staticmethod
    def of(path: Path, status: os.stat_result) -> "SeenFile":
        return SeenFile(hashed(str(path.absolute())), status.st_size, status.st_mtime_ns)

    def is_same_as(self, other: "SeenFile") -> bool:
        return self.size == other.size and self.modified_ns == other.modified_ns


def hashed(name: str) -> int:
    return derived_id(name, size=7)


@contextlib.contextmanager
def opened(address: str) -> Iterator["SeenFiles"]:
    """Open the list of a store. Other code gets another one. Raises StoreError."""
    version = cache_files.code_version(transcripts)
    with cache_files.opened("imports", address, tables=_TABLES, depends_on=version) as file:
        yield SeenFiles(file)


class SeenFiles:
    """Reads and writes the list."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection

    def still_in(self, store: sa.Connection) -> dict[int, SeenFile]:
        """Return the files by their path, but not those whose chats have left the store."""
        files = [SeenFile._make(row) for row in self._connection.execute("SELECT * FROM files")]
        chats = list({file.chat for file in files if file.chat})
        stored = {row[0] for row in execute_for_values(store, _CHATS, llm_chats.c.span_id, chats)}
        return {file.path: file for file in files if file.chat is None or file.chat in stored}

    def add(self, files: Iterable[SeenFile]) -> None:
        with self._connection:
            self._connection.executemany("REPLACE INTO files VALUES (?, ?, ?, ?, ?)", files)
