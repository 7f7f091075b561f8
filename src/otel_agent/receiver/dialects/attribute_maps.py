"""Renaming and filtering attributes, and reading the lists that senders flatten into them."""

from collections.abc import Mapping
from typing import Any

from otel_agent.protocols.lenient_json import Object

Attributes = Mapping[str, Any]
# The items of a flattened list, each under its index as the sender wrote it
ItemsByIndex = dict[str, Object]

_MAX_INDEX_DIGITS = 8


def renamed(attributes: Attributes, new_names: Mapping[str, str]) -> Object:
    """Return those attributes that have a new name, under that name.

    If two get the same name, the one that comes later in `new_names` wins.
    """
    return {new: attributes[old] for old, new in new_names.items() if old in attributes}


def without_none(attributes: Attributes) -> Object:
    return {key: value for key, value in attributes.items() if value is not None}


def without_prefix(attributes: Attributes, prefix: str | tuple[str, ...]) -> Object:
    """Return the attributes whose names do not start with a prefix, or with any of several."""
    return {key: value for key, value in attributes.items() if not key.startswith(prefix)}


def first_of(attributes: Attributes, *keys: str) -> Any:
    """Return the value of the first of these attributes that is not empty, or else None."""
    for key in keys:
        value = attributes.get(key)
        if value:
            return value
    return None


def flattened_items(attributes: Attributes, prefix: str, item_prefix: str = "") -> ItemsByIndex:
    """Gather the items of a list that is flattened into attributes.

    With the prefixes "calls." and "call.", `calls.0.call.id` becomes `id` of the item "0".
    """
    items: ItemsByIndex = {}
    for key, value in attributes.items():
        if key.startswith(prefix):
            index, _, field = key[len(prefix) :].partition(".")
            items.setdefault(index, {})[field.removeprefix(item_prefix)] = value
    return items


def in_order(items: ItemsByIndex) -> list[Object]:
    """Return the items of a flattened list, without any whose index is not a plausible number."""
    if not items:
        return []
    indexes = [index for index in items if index.isdecimal() and len(index) <= _MAX_INDEX_DIGITS]
    return [items[index] for index in sorted(indexes, key=int)]
