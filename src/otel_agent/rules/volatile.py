"""Removes what is new every time from a result or a prompt: ids, times and durations."""

import re
from typing import Any

from otel_agent.protocols import lenient_json

_MAX_CHARACTERS = 20_000  # of a text that is searched whole
_END_CHARACTERS = 200  # of a longer one, where a program says how long it took
_MAX_DEPTH = 8

# The last word of a key such as `message_id`, `createdAt` or `X-Request-Id`
_LAST_WORD = re.compile(r"(?:[A-Z]?[a-z]+|[A-Z]+)$")
_ID_WORDS = frozenset({"id", "uuid", "guid", "sid", "etag", "nonce"})
_MOMENT_WORDS = frozenset({"time", "timestamp", "ts", "at", "created", "updated"})
_DURATION_WORDS = frozenset({"duration", "elapsed", "latency", "took", "ms", "millis", "seconds"})
_TIME_WORDS = _MOMENT_WORDS | _DURATION_WORDS
_MOVES_ON = re.compile(r"(\b|_)(next|pop|dequeue|claim|more)(?![a-z])|(Next|More)(?![a-z])")
_TIME = r"""
    \d{4}-\d\d-\d\d[T ]\d\d:\d\d(:\d\d(\.\d+)?)?   # 2026-01-31T09:05:00.123
    | \b\d\d?:\d\d:\d\d([.,]\d+)?                  # 09:05:00
    | \b\d+(\.\d+)?\ ?(ms|µs|milliseconds)\b       # 120 ms
    | \b\d+\.\d+\ ?(s|secs?|seconds)\b             # 0.12s
    | \b(in|took|after)\ \d+\ ?(s|secs?|seconds)\b  # in 3 seconds
    | \b1[6-9]\d{8}(\d{3}|\.\d+)?\b                # seconds or milliseconds since 1970
"""
_ID = r"""
    \b[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}\b  # a UUID
    | \b(?=[a-f]*\d)[0-9a-f]{16,}\b                # a hash
    | \b[a-z]{2,8}[_-](?=[a-z]*\d+[a-z])[a-z0-9]{8,}\b  # req_8f3a92bc
    | (?<![a-z])id\W{1,4}[\w-]*\d[\w-]*            # request id: m-901
"""
_TIMES = re.compile(_TIME, re.VERBOSE | re.IGNORECASE)
_TIMES_AND_IDS = re.compile(f"{_TIME}|{_ID}", re.VERBOSE | re.IGNORECASE)
_DATE = r"""
    \b\d{1,4}[-./]\d\d?[-./]\d{1,4}\b              # 2026-01-31 or 1/31/2026
    | \b\d\d?:\d\d(\ ?[ap]m)?\b                   # 9:05 am
    | \b(mon|tues|wednes|thurs|fri|satur|sun)day\b
    | \b(mon|tue|wed|thu|fri|sat|sun)(?=,|\ [a-z]{3}\ +\d|\ \d)
    | \b(\d\d?(st|nd|rd|th|\.)?\ (of\ )?)?         # 31 January 2026, or Jan 31st, 2026
      (jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}\.?
      (\ +\d\d?(st|nd|rd|th)?\b,?(\ \d{4})?|,?\ \d{4})\b
"""
_NUMBERED_THING = r"""
    \b[a-z]+[-_]\d+\b | \#\d+ | \b\d{5,}\b         # customer-17, #1042 or 884213
    | \b(user|customer|account|order|ticket|session|request|tenant):?\ \d+\b
"""
_DATES_AND_IDS = re.compile(f"{_TIME}|{_ID}|{_DATE}|{_NUMBERED_THING}", re.VERBOSE | re.IGNORECASE)


def without_dates_and_ids(prompt: str) -> str:
    """Return a prompt with a mark in place of what a program fills in anew for each request."""
    return _DATES_AND_IDS.sub("\u2026", prompt)


def stable_result(tool_name: str, result: Any) -> Any:
    """Return a tool's result without its volatile parts.

    A tool such as `get_next_ticket` is called for another id or time, so it has no such parts.
    """
    if _MOVES_ON.search(tool_name):
        return result
    return stable_part(result)


def stable_part(result: Any, depth: int = 0, *, is_one_of_many: bool = False) -> Any:
    """Return a result without its volatile parts.

    The ids of the records in a list stay, since other ids there mean other records.
    """
    if depth > _MAX_DEPTH:
        return result
    if type(result) is str:
        return _stable_text(result, depth, is_one_of_many=is_one_of_many)
    if type(result) is list:
        is_one_of_many = is_one_of_many or len(result) > 1
        return [stable_part(item, depth + 1, is_one_of_many=is_one_of_many) for item in result]
    if type(result) is not dict:
        return result
    return {
        key: stable_part(value, depth + 1, is_one_of_many=is_one_of_many)
        for key, value in result.items()
        if not _is_volatile_field(key, value, is_one_of_many=is_one_of_many)
    }


def _stable_text(text: str, depth: int, *, is_one_of_many: bool) -> Any:
    if len(text) > _MAX_CHARACTERS:
        return text[:-_END_CHARACTERS] + _TIMES.sub("", text[-_END_CHARACTERS:]).strip()
    if text.lstrip().startswith(("{", "[")):
        decoded = lenient_json.decode(text)
        if decoded is not None:
            return stable_part(decoded, depth + 1, is_one_of_many=is_one_of_many)
    volatile = _TIMES if is_one_of_many else _TIMES_AND_IDS
    return volatile.sub("", text).strip()


def _is_volatile_field(key: str, value: object, *, is_one_of_many: bool) -> bool:
    last_word = _LAST_WORD.search(key[-20:])
    if last_word is None or type(value) in (dict, list, bool):
        return False
    word = last_word[0].lower()
    return word in _TIME_WORDS or (word in _ID_WORDS and not is_one_of_many)
