"""Undoing the escapes of JSON and of URLs, and mapping positions back to the escaped text."""

import bisect
import json
import re
from collections.abc import Callable
from urllib.parse import unquote

MAX_LAYERS = 8  # of escapes on top of one another, as when JSON is held in a string of JSON

# One character: `\n`, `\u00e9`, or a surrogate pair such as `\ud83d\ude00`
_JSON_ESCAPE = re.compile(
    r'\\["\\/bfnrt]|\\u(?i:d[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}|[0-9a-f]{4})'
)
# One character of one to four bytes of UTF-8: `%20` or `%C3%A9`
_NEXT_BYTE = "%[89ab][0-9a-f]"
_URL_ESCAPE = (
    r"%(?i:[0-7][0-9a-f]"
    rf"|[cd][0-9a-f]{_NEXT_BYTE}"
    rf"|e[0-9a-f](?:{_NEXT_BYTE}){{2}}"
    rf"|f[0-4](?:{_NEXT_BYTE}){{3}})"
)
_ESCAPE = re.compile(f"{_JSON_ESCAPE.pattern}|{_URL_ESCAPE}")
# Looking these up is quicker than parsing them.
_COMMON_ESCAPES = {'\\"': '"', "\\\\": "\\", "\\n": "\n", "\\t": "\t"}


def _character(escape: re.Match[str]) -> str:
    """Return the one character that an escape stands for."""
    written = escape[0]
    if written in _COMMON_ESCAPES:
        return _COMMON_ESCAPES[written]
    if written.startswith("%"):
        return unquote(written)[0]
    decoded: str = json.loads(f'"{written}"')
    return decoded[0]


def unescaped(text: str) -> str:
    """Return the text with one layer of JSON and URL escapes undone."""
    return _ESCAPE.sub(_character, text)


def unescaped_json(text: str) -> str:
    """Undo the escapes inside a JSON string, where a percent sign is no escape."""
    return _JSON_ESCAPE.sub(_character, text)


def position_map(text: str) -> Callable[[int], int]:
    """Return a function from a position in `unescaped(text)` to the same place in `text`."""
    return _position_map(text, _ESCAPE)


def json_position_map(text: str) -> Callable[[int], int]:
    """Return a function from a position in `unescaped_json(text)` to the same place in `text`."""
    return _position_map(text, _JSON_ESCAPE)


def _position_map(text: str, escapes: re.Pattern[str]) -> Callable[[int], int]:
    # For each escape: where it ends in the unescaped text, and how much longer `text` is by then
    ends = [0]
    shifts = [0]
    for escape in escapes.finditer(text):
        shift = shifts[-1] + len(escape[0]) - 1
        shifts.append(shift)
        ends.append(escape.end() - shift)

    def original_position(position: int) -> int:
        last_escape = bisect.bisect_right(ends, position) - 1
        return position + shifts[last_escape]

    return original_position
