"""Searching the text of chats, in any script.

Every match is checked against the chat itself. `search_index` only narrows down which to check.
"""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import sqlalchemy as sa

from otel_agent.protocols import lenient_json
from otel_agent.store import comments
from otel_agent.store.db.rows import Key
from otel_agent.store.db.schema import llm_chats, scores, tool_calls
from otel_agent.store.db.statements import among, execute_for_values, in_batches

_chats = llm_chats.c
_tools = tool_calls.c
_SEARCHED_COLUMNS = (
    *("user_message", "assistant_message", "error", "helper_name", "tools_used_json"),
    *("scenario_id", "trace_id", "session_id", "user_id"),
)
_MAX_TOOL_CHARACTERS = 200_000

_CHAT_TEXTS = sa.select(*_chats[_SEARCHED_COLUMNS], _chats.id, _chats.span_id)
_SCORE_COMMENTS = sa.select(scores.c.trace_id, scores.c.comment)
_TOOL_TEXTS = sa.select(
    _tools.trace_id,
    _tools.parent_span_id,
    sa.func.substr(_tools.args_json, 1, _MAX_TOOL_CHARACTERS),
    sa.func.substr(_tools.result_json, 1, _MAX_TOOL_CHARACTERS),
    sa.func.substr(_tools.error, 1, _MAX_TOOL_CHARACTERS),
)

# Up to Arabic, and in Vietnamese, spaces part the words. In later scripts they may not, so any two
# characters count as a word.
_SPACED = (
    "0-9a-z\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u05bd\u05d0-\u05ff"
    "\u0620-\u0669\u066e-\u06d3\u1e00-\u1fff"
)
_UNSPACED = "\u0900-\u1dff\u2600-\u2fff\u3040-\ud7ff\uf900-\U0010ffff"
_WORD = re.compile(f"[{_SPACED}]+")
_CHARACTER_PAIR = re.compile(f"(?=([{_UNSPACED}]{{1,2}}))")
# An accent on a Latin letter, or the dots of the Russian yo
_ACCENT = re.compile("(?<=[a-z\u0435])[\u0300-\u036f]+")

_UPPER = "A-Z\u00c0-\u00de\u0391-\u03a9\u0400-\u042f"
_LOWER = "a-z\u00df-\u00ff\u03b1-\u03c9\u0430-\u045f"
# The capital that starts a word inside a name, as the N in userName or the S in HTTPServer
_INNER_CAPITAL = re.compile(f"[{_UPPER}](?:(?<=[{_LOWER}0-9].)|(?<=[{_UPPER}].)(?=[{_LOWER}]))")
_REST_OF_NAME = re.compile(r"[^\W_]{1,60}")

_JSON_ESCAPE = re.compile(r'\\(?:u(?P<code>[0-9a-fA-F]{4})|(?P<character>["\\/])|[bfnrt])')
_BASE64 = re.compile("[A-Za-z0-9+/=]{300,}")
_CURLY_QUOTE = re.compile("[\u201c\u201d\u201e]")
_TERM = re.compile(r'"([^"]*)"|([^\s"]+)')


def texts(connection: sa.Connection, chat_ids: Sequence[int]) -> dict[int, str]:
    """Return all that is searched of each chat, without case and accents."""
    chats = list(in_batches(connection, _CHAT_TEXTS.where(among(_chats.id)), chat_ids))
    trace_ids = [chat.trace_id for chat in chats if chat.trace_id]
    review_comments = comments.read(connection, trace_ids)
    score_comments = _score_comments(connection, trace_ids)
    tool_texts = _tool_texts(connection, [chat.span_id for chat in chats if chat.span_id])

    found = {}
    for chat in chats:
        parts = [
            *chat[: len(_SEARCHED_COLUMNS)],
            *_readable(_with_escapes([chat.user_message, chat.assistant_message, chat.error])),
            review_comments.get(chat.trace_id),
            *score_comments.get(chat.trace_id, ()),
            *_readable(tool_texts.get((chat.trace_id, chat.span_id), ())),
        ]
        text = _joined(parts)
        found[chat.id] = _normalized("\n.".join([text, *_words_inside_names(text)]))
    return found


def _score_comments(connection: sa.Connection, trace_ids: list[str]) -> dict[str, list[str]]:
    found = defaultdict(list)
    rows = execute_for_values(connection, _SCORE_COMMENTS, scores.c.trace_id, trace_ids)
    for trace_id, comment in rows:
        found[trace_id].append(comment)
    return found


def _tool_texts(connection: sa.Connection, chat_span_ids: list[str]) -> dict[Key, dict[Any, None]]:
    """Return the distinct arguments, results and errors of each chat's tool calls."""
    found: dict[Key, dict[Any, None]] = defaultdict(dict)
    rows = execute_for_values(connection, _TOOL_TEXTS, _tools.parent_span_id, chat_span_ids)
    for trace_id, chat_span_id, *values in rows:
        found[trace_id, chat_span_id].update(dict.fromkeys(values))
    return found


def _with_escapes(texts: list[Any]) -> list[str]:
    return [text for text in texts if type(text) is str and "\\" in text]


def _readable(json_texts: Iterable[Any]) -> list[str]:
    """Return JSON without its escapes, and without encoded files."""
    plain = _unescaped(_BASE64.sub(" ", _joined(json_texts)))
    if "\\" in plain:  # it is part of a path, or of JSON inside JSON
        return [plain, _unescaped(plain)]
    return [plain]


def _unescaped(text: str) -> str:
    def character(escape: re.Match[str]) -> str:
        if escape["code"]:
            return chr(int(escape["code"], 16))
        return escape["character"] or " "

    return _JSON_ESCAPE.sub(character, lenient_json.with_plain_letters(text))


def _words_inside_names(text: str) -> set[str]:
    """Return the ends of camelCase names, so that `name` finds userName."""
    ends = (_REST_OF_NAME.match(text, one.start()) for one in _INNER_CAPITAL.finditer(text))
    return {end[0] for end in ends if end}


def _joined(values: Iterable[Any]) -> str:
    return "\n".join(value for value in values if type(value) is str)


def _normalized(text: str) -> str:
    """Remove case and accents."""
    if text.isascii():
        return text.lower()
    decomposed = unicodedata.normalize("NFKD", unicodedata.normalize("NFKC", text).casefold())
    return unicodedata.normalize("NFC", _ACCENT.sub("", decomposed))


def tokens(normalized: str) -> set[str]:
    """Return the words by which an index finds a text."""
    found = set(_WORD.findall(normalized))
    if not normalized.isascii():
        found.update(_CHARACTER_PAIR.findall(normalized))
    return found


class Query:
    """What the user typed. Every term must be there, at the start of a word.

    Quotes make several words one term.
    """

    def __init__(self, text: str) -> None:
        self.tokens: set[str] = set()
        self._patterns: list[re.Pattern[str]] = []
        for quoted, bare in _TERM.findall(_CURLY_QUOTE.sub('"', _normalized(text))):
            words = (quoted or bare).split()
            if words:
                self.tokens |= tokens(" ".join(words))
                self._patterns.append(_pattern(words))

    def __bool__(self) -> bool:
        return bool(self._patterns)

    def matches(self, normalized: str) -> bool:
        return all(pattern.search(normalized) for pattern in self._patterns)


def _pattern(words: list[str]) -> re.Pattern[str]:
    first = re.escape(words[0])
    rest = "".join(rf"\s+{re.escape(word)}" for word in words[1:])
    if not _WORD.match(words[0]):
        return re.compile(first + rest)
    # Looking back from the word's end lets the search skip ahead to its letters.
    return re.compile(f"{first}(?<![{_SPACED}]{first}){rest}")
