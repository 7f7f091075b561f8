"""The answers of the MCP server, as compact JSON of a limited size."""

from collections.abc import Collection
from typing import Any, NamedTuple

import msgspec

from otel_agent.analysis.words import shortened

MAX_CHARACTERS = 20_000


class _Limits(NamedTuple):
    characters: int  # of one text
    items: int  # of one list within a row


# The first with which the answer fits is used.
_LIMITS = (_Limits(6000, 50), _Limits(1000, 20), _Limits(300, 10), _Limits(100, 3), _Limits(30, 1))


def page(fields: dict[str, Any], number: int, *, has_more: bool, omit: Collection[str] = ()) -> str:
    """Return a page without its nulls and the keys in `omit`. What is too long is shortened."""
    plain = _without(msgspec.to_builtins(fields), omit)
    for limits in _LIMITS:
        short = {name: _shortened_field(value, limits) for name, value in plain.items()}
        answer = whole(short, number, has_more=has_more)
        if len(answer) <= MAX_CHARACTERS:
            break
    return answer


def whole(fields: dict[str, Any], number: int, *, has_more: bool) -> str:
    """Return a page as it is, with `next_page` if there is more."""
    if has_more:
        fields = {**fields, "next_page": number + 1}
    return msgspec.json.encode(fields).decode()


def _without(value: Any, omit: Collection[str]) -> Any:
    if type(value) is dict:
        return {
            key: _without(item, omit)
            for key, item in value.items()
            if item is not None and key not in omit
        }
    if type(value) is list:
        return [_without(item, omit) for item in value]
    return value


def _shortened_field(value: Any, limits: _Limits) -> Any:
    """Shorten one field of an answer. A page's rows all stay, or the next page would skip some."""
    if type(value) is list and all(type(row) is dict for row in value):
        return [_shortened(row, limits) for row in value]
    return _shortened(value, limits)


def _shortened(value: Any, limits: _Limits) -> Any:
    if type(value) is dict:
        return {key: _shortened(item, limits) for key, item in value.items()}
    if type(value) is list:
        kept = [_shortened(item, limits) for item in value[: limits.items]]
        if len(value) > limits.items:
            kept.append(f"... and {len(value) - limits.items} more")
        return kept
    if type(value) is str:
        return shortened(value, limits.characters)
    return value
