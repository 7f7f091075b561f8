"""The file that keeps each chat's figures, so that a period is read from its messages only once."""

import contextlib
import json
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from importlib import metadata
from typing import NamedTuple

from otel_agent import settings
from otel_agent.analysis import cache_files, profile, session
from otel_agent.store.read.chat_states import ChatState

_TABLES = """
CREATE TABLE IF NOT EXISTS figures (
  chat_id INTEGER, question TEXT, state TEXT, answer BLOB, PRIMARY KEY (chat_id, question));
"""


class Entry(NamedTuple):
    """Holds the answer to one question about a chat, such as its cost after a change."""

    chat: ChatState
    question: str
    answer: bytes


@contextlib.contextmanager
def opened(address: str) -> Iterator["CacheFile"]:
    """Open the file of a store. Other code or other prices get another one. Raises StoreError."""
    depends_on = (
        cache_files.code_version(profile, session),
        metadata.version("genai-prices"),
        settings.load().prices,
    )
    with cache_files.opened("profiles", address, tables=_TABLES, depends_on=depends_on) as file:
        yield CacheFile(file)


class CacheFile:
    """Reads and writes the file. Several processes may use it at once."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection

    def answers(self, question: str, chats: Sequence[ChatState]) -> dict[int, bytes]:
        """Return the answers for those of the chats that have not changed since, by their id."""
        states = {chat.id: _state_of(chat) for chat in chats}
        rows = self._connection.execute(
            f"SELECT chat_id, state, answer FROM figures "
            f"WHERE question = ? AND chat_id {cache_files.AMONG}",
            (question, json.dumps(list(states))),
        )
        return {chat_id: answer for chat_id, state, answer in rows if state == states[chat_id]}

    def keep(self, entries: Iterable[Entry], first_chat_id: int) -> None:
        """Store some answers, and forget the chats before the first that the store still has."""
        rows = [(one.chat.id, one.question, _state_of(one.chat), one.answer) for one in entries]
        with self._connection:
            self._connection.executemany("REPLACE INTO figures VALUES (?, ?, ?, ?)", rows)
            self._connection.execute("DELETE FROM figures WHERE chat_id < ?", (first_chat_id,))


def _state_of(chat: ChatState) -> str:
    return f"{chat.revision} {chat.ts} {bool(chat.is_running)}"
