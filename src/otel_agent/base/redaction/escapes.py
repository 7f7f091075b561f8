"""Text as a person would read it, after JSON or a URL has escaped it."""

import bisect
import json
import re
from collections.abc import Callable
from urllib.parse import unquote

MAX_LAYERS = 8

_MORE = "%[89ab][0-9a-f]"  # a further byte of UTF-8
_JSON_ESCAPE = re.compile(
    r'\\["\\/bfnrt]|\\u(?i:d[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}|[0-9a-f]{4})'
)
_ESCAPE = re.compile(
    rf"{_JSON_ESCAPE.pattern}"
    rf"|%(?i:[0-7][0-9a-f]|[cd][0-9a-f]{_MORE}|e[0-9a-f](?:{_MORE}){{2}}|f[0-4](?:{_MORE}){{3}})"
)
_COMMON = {'\\"': '"', "\\\\": "\\", "\\n": "\n", "\\t": "\t"}


def _character(escape: re.Match[str]) -> str:
    written = escape[0]
    return _COMMON.get(written) or (
        unquote(written)[0] if written[0] == "%" else json.loads(f'"{written}"')[0]
    )


def unescaped(text: str) -> str:
    """With one layer of escapes taken off."""
    return _ESCAPE.sub(_character, text)


def unescaped_json(text: str) -> str:
    """Read the inside of a JSON string, where a percent sign is no escape."""
    return _JSON_ESCAPE.sub(_character, text)


def places_in(text: str) -> Callable[[int], int]:
    """A function from a position in `unescaped(text)` to the same place in `text`."""
    return _places(text, _ESCAPE)


def places_in_json(text: str) -> Callable[[int], int]:
    """A function from a position in `unescaped_json(text)` to the same place in `text`."""
    return _places(text, _JSON_ESCAPE)


def _places(text: str, escapes: re.Pattern[str]) -> Callable[[int], int]:
    ends, shifts = [0], [0]
    for escape in escapes.finditer(text):
        shifts.append(shifts[-1] + len(escape[0]) - 1)
        ends.append(escape.end() - shifts[-1])
    return lambda position: position + shifts[bisect.bisect_right(ends, position) - 1]
