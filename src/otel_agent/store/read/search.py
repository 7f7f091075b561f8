"""Searching the text of chats, in any script.

Every match is checked against the chat itself. An index only narrows down which chats to check, so it can lag, or be
missing. It is in a temporary file of the server's: the store stays plain, and recording pays nothing for it.
"""

import re
import sqlite3
import threading
import unicodedata
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from otel_agent.base.errors import StoreError
from otel_agent.settings import is_url
from otel_agent.store import comments
from otel_agent.store.db.schema import eval_comments, llm_chats, scores, tool_calls
from otel_agent.store.db.snapshots import snapshot
from otel_agent.store.db.statements import among, in_batches, run_for

_chats = llm_chats.c
_TEXTS = "user_message assistant_message error helper_name tools_used_json scenario_id trace_id session_id user_id"
_MAX_TOOL_CHARACTERS = 200_000
_tools = tool_calls.c
_OF_CHATS = sa.select(
    _chats.id,
    _chats.span_id,
    _chats.trace_id,
    *(_chats[name].label(None) for name in _TEXTS.split()),
)
_OF_SCORES = sa.select(scores.c.trace_id, scores.c.comment)
_OF_TOOLS = sa.select(
    _tools.parent_span_id,
    _tools.trace_id,
    *(
        sa.func.substr(_tools[name], 1, _MAX_TOOL_CHARACTERS)
        for name in ("args_json", "result_json", "error")
    ),
)

_RECENT = 1000  # chats that may still change, and are always checked
_AT_ONCE = 1000
_MAX_CANDIDATES = 5000  # with more, the newest chats soon fill a page anyway

# Up to Arabic, and in Vietnamese, spaces part the words. Further on they may not, so any two characters are a word.
_SPACED = "0-9a-z\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u05bd\u05d0-\u05ff\u0620-\u0669\u066e-\u06d3\u1e00-\u1fff"
_UNSPACED = "\u0900-\u1dff\u2600-\u2fff\u3040-\ud7ff\uf900-\U0010ffff"
_WORD, _PAIR = re.compile(f"[{_SPACED}]+"), re.compile(f"(?=([{_UNSPACED}]{{1,2}}))")


_ACCENT = re.compile(
    "(?<=[a-z\u0435])[\u0300-\u036f]+"
)  # on a Latin letter, or the dots of the Russian yo
_UPPER, _LOWER = (
    "A-Z\u00c0-\u00de\u0391-\u03a9\u0400-\u042f",
    "a-z\u00df-\u00ff\u03b1-\u03c9\u0430-\u045f",
)
_HUMP = re.compile(f"[{_UPPER}](?:(?<=[{_LOWER}0-9].)|(?<=[{_UPPER}].)(?=[{_LOWER}]))")
_TAIL = re.compile(r"[^\W_]{1,60}")
_ESCAPE = re.compile(r'\\(?:u([0-9a-fA-F]{4})|(["\\/])|[bfnrt])')
_ENCODED = re.compile("[A-Za-z0-9+/=]{300,}")


def texts(connection: sa.Connection, chat_ids: Sequence[int]) -> dict[int, str]:
    """All that is searched of each chat, folded."""
    chats = list(in_batches(connection, _OF_CHATS.where(among(_chats.id)), chat_ids))
    commented = comments.read(connection, (chat[2] for chat in chats))
    remarks: dict[str, list[str]] = {}
    for trace_id, remark in run_for(
        connection, _OF_SCORES, scores.c.trace_id, [chat[2] for chat in chats if chat[2]]
    ):
        remarks.setdefault(trace_id, []).append(remark)
    of_tools: dict[tuple[Any, ...], dict[Any, None]] = {}
    for row in run_for(
        connection, _OF_TOOLS, _tools.parent_span_id, [chat[1] for chat in chats if chat[1]]
    ):
        of_tools.setdefault((row[0], row[1]), {}).update(dict.fromkeys(row[2:]))
    found = {}
    for chat in chats:
        plain = _unescaped(_ENCODED.sub(" ", _joined(of_tools.get((chat[1], chat[2]), ()))))
        nested = (
            _unescaped(plain) if "\\" in plain else None
        )  # a backslash is part of a path, or of JSON in JSON
        text = _joined(
            [*chat[3:], commented.get(chat[2]), *remarks.get(chat[2], ()), plain, nested]
        )
        # Each hump of a camelCase name starts a word too.
        humps = {
            tail[0] for hump in _HUMP.finditer(text) if (tail := _TAIL.match(text, hump.start()))
        }
        found[chat[0]] = _folded("\n.".join([text, *humps]))
    return found


def _unescaped(text: str) -> str:
    return _ESCAPE.sub(
        lambda escape: chr(int(escape[1], 16)) if escape[1] else escape[2] or " ", text
    )


def _joined(values: Iterable[Any]) -> str:
    return "\n".join(value for value in values if type(value) is str)


def _folded(text: str) -> str:
    if text.isascii():
        return text.lower()
    apart = unicodedata.normalize("NFKD", unicodedata.normalize("NFKC", text).casefold())
    return unicodedata.normalize("NFC", _ACCENT.sub("", apart))


def _tokens(folded: str) -> set[str]:
    return {*_WORD.findall(folded), *(() if folded.isascii() else _PAIR.findall(folded))}


class Query:
    """Every term must be there, at the start of a word. Quotes make several words one term."""

    def __init__(self, text: str) -> None:
        folded = re.sub("[\u201c\u201d\u201e]", '"', _folded(text))
        terms = [
            words
            for found in re.findall(r'"([^"]*)"|([^\s"]+)', folded)
            if (words := "".join(found).split())
        ]
        self.tokens = _tokens(" ".join(word for words in terms for word in words))
        self._patterns = [re.compile(_pattern(words)) for words in terms]

    def __bool__(self) -> bool:
        return bool(self._patterns)

    def matches(self, folded: str) -> bool:
        return all(pattern.search(folded) for pattern in self._patterns)


def _pattern(words: list[str]) -> str:
    first, rest = re.escape(words[0]), "".join(rf"\s+{re.escape(word)}" for word in words[1:])
    # Looking back from the word's end lets the search skip ahead to its letters.
    return f"{first}(?<![{_SPACED}]{first}){rest}" if _WORD.match(words[0]) else first + rest


class Candidates(NamedTuple):
    ids: list[int]
    and_after: int  # chats with a higher id are not in the index


class Index:
    def __init__(self, path: str) -> None:
        self._path, self._lock = path, threading.Lock()
        self._builder: threading.Thread | None = None
        self._index: sqlite3.Connection | None = None
        self._last: tuple[Any, ...] = (0,)  # the id, start and span id of the last chat in it
        self._last_score = 0  # when it was begun
        self._running: list[int] = []
        self._gaps: deque[int] = deque(maxlen=_AT_ONCE)

    def keep_up(self, connection: sa.Connection) -> None:
        """Start indexing in the background, if there is enough that is new."""
        newest = connection.scalar(sa.func.max(_chats.id)) or 0
        with self._lock:
            last = sa.select(_chats.id, _chats.ts, _chats.span_id).where(_chats.id == self._last[0])
            if (
                self._index and connection.execute(last).first() != self._last
            ):  # the store was replaced, or pruned
                self._index, self._last, self._running = None, (0,), []
            if newest - self._last[0] >= _RECENT + _AT_ONCE and not (
                self._builder and self._builder.is_alive()
            ):
                self._builder = threading.Thread(
                    target=self._build, name="otel-agent search", daemon=True
                )
                self._builder.start()

    def candidates(self, connection: sa.Connection, query: Query) -> Candidates | None:
        """None if every chat has to be checked. A comment can change at any time, so those that have one always are."""
        # A single letter starts too many words to be worth looking up.
        expression = " ".join(
            f'"{token}"*' for token in query.tokens if len(token) > 1 or not token.isascii()
        )
        with self._lock:
            if self._index is None or not expression:
                return None
            found = self._index.execute(
                "SELECT rowid FROM words(?) LIMIT ?", (expression, _MAX_CANDIDATES)
            )
            ids = [row_id for (row_id,) in found]
            known = Candidates([*ids, *self._running, *self._gaps], self._last[0])
        commented = sa.select(_chats.id).where(
            _chats.trace_id.in_(sa.select(eval_comments.c.trace_id))
        )
        rated = sa.select(scores.c.trace_id).where(
            scores.c.id > self._last_score, scores.c.comment != ""
        )
        known.ids.extend(
            connection.scalars(
                sa.union(commented, sa.select(_chats.id).where(_chats.trace_id.in_(rated)))
            )
        )
        return None if len(ids) == _MAX_CANDIDATES else known

    def _build(self) -> None:
        try:
            while self._add_some():
                pass
        except (StoreError, sqlite3.Error):  # such as a full disk; searching is then only slower
            with self._lock:
                self._index, self._last, self._running = None, (0,), []

    def _add_some(self) -> bool:
        last = self._last
        settled = sa.select(sa.func.max(_chats.id) - _RECENT).correlate(None).scalar_subquery()
        query = sa.select(_chats.id, _chats.ts, _chats.span_id, _chats.process)
        with snapshot(self._path) as connection:
            query = (
                query.where(_chats.id > last[0], _chats.id <= settled)
                .order_by(_chats.id)
                .limit(_AT_ONCE)
            )
            rows = connection.execute(query).all()
            words, last_score = [], connection.scalar(sa.func.max(scores.c.id)) or 0
            for start in range(0, len(rows), 100):  # tools' results may be large
                read = texts(connection, [row.id for row in rows[start : start + 100]])
                words += [(row_id, " ".join(_tokens(text))) for row_id, text in read.items()]
        with self._lock:
            if not rows or self._last is not last:
                return False
            if self._index is None:
                self._index, self._last_score = (
                    sqlite3.connect("", check_same_thread=False),
                    last_score,
                )
                self._index.execute(
                    "CREATE VIRTUAL TABLE words USING fts5(text, content='', detail=none, columnsize=0, tokenize=ascii)"
                )
            with self._index:
                self._index.executemany("INSERT INTO words (rowid, text) VALUES (?, ?)", words)
            self._running += [row.id for row in rows if row.process]
            if is_url(self._path):  # a writer may still commit the ids that are missing
                expected = range(last[0] + 1, rows[-1].id)[-2 * _AT_ONCE :]
                self._gaps.extend(sorted({*expected} - {row.id for row in rows}))
            self._last = tuple(rows[-1][:3])
        return True
