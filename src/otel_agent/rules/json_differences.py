"""Says where two JSON values first differ, for the message about a request that replay lacks."""

import itertools
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

from otel_agent.protocols import lenient_json

_CONTEXT_CHARACTERS = 40  # shown on each side of a difference
_MISSING = object()


class _Difference(NamedTuple):
    path: str  # such as `messages[2].content`
    before: Any
    now: Any


def describe_first(before: Any, now: Any) -> str:
    """Describe the first difference, as in `model: it was "a", and now is "b"`."""
    # Values can be equal and still be encoded differently, as 0.0 and -0.0 are.
    only_in_encoding = _Difference("a number's form", before="", now="")
    difference = next(_differences("", before, now), only_in_encoding)
    position = 0
    if type(difference.before) is str and type(difference.now) is str:
        position = len(os.path.commonprefix([difference.before, difference.now]))
    was = _excerpt(difference.before, position)
    is_now = _excerpt(difference.now, position)
    return f"{difference.path}: it was {was}, and now is {is_now}"


def _differences(path: str, before: Any, now: Any) -> Iterator[_Difference]:
    """Yield each innermost place where two values differ, in order."""
    if type(before) is not type(now):
        yield _Difference(path, before, now)
    elif type(before) is dict:
        for key in before | now:
            key_path = f"{path}.{key}".lstrip(".")
            yield from _differences(key_path, before.get(key, _MISSING), now.get(key, _MISSING))
    elif type(before) is list:
        pairs = itertools.zip_longest(before, now, fillvalue=_MISSING)
        for index, (item_before, item_now) in enumerate(pairs):
            yield from _differences(f"{path}[{index}]", item_before, item_now)
    elif before != now:
        yield _Difference(path, before, now)


def _excerpt(value: Any, position: int) -> str:
    """Return the part of a value around a position, as JSON."""
    if value is _MISSING:
        return "missing"
    if type(value) is str:
        return lenient_json.encode(_text_around(value, position))
    return _text_around(lenient_json.encode(value), position)


def _text_around(text: str, position: int) -> str:
    start = max(0, position - _CONTEXT_CHARACTERS)
    end = start + 2 * _CONTEXT_CHARACTERS
    excerpt = text[start:end]
    if start > 0:
        excerpt = "..." + excerpt
    if end < len(text):
        excerpt += "..."
    return excerpt
