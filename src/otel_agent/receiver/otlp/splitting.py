"""Cutting an OTLP export into its spans without parsing them, so that we never hold more than one that is parsed."""

import itertools
import re
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import msgspec
from msgspec import Raw

from otel_agent.base import json_text
from otel_agent.base.protobuf_fields import fields
from otel_agent.protocols import lenient_json

MAX_SPANS = 50_000
MAX_VALUES = 4_000_000
MAX_SPAN_BYTES = 16 << 20
_MAX_SPAN_FIELDS = 200_000  # in protobuf
_MAX_SPAN_JSON_VALUES = 600_000  # also in JSON that is held in a string

Piece = memoryview | Raw
Signal = Literal["traces", "logs"]


class TooMuch(Exception):
    def __init__(self, limit: int, of_what: str) -> None:
        super().__init__(
            f"The request is over the limit of {limit:,} {of_what}. Send smaller batches."
        )


class Group(NamedTuple):
    """The spans of one library."""

    scope: Piece | None
    spans: list[Any]


class Sender(NamedTuple):
    resource: Piece | None
    groups: list[Group]


def of_protobuf(body: bytes) -> list[Sender]:
    """Raises ValueError or TooMuch."""
    seen = itertools.count()

    def numbered(message: memoryview) -> dict[int, list[memoryview]]:
        found: dict[int, list[memoryview]] = {1: [], 2: []}
        for number, value in fields(message):
            if (
                next(seen) > 6 * MAX_SPANS
            ):  # each span may come with a resource and a scope of its own
                raise TooMuch(MAX_SPANS, "spans")
            if number in found and isinstance(value, memoryview):
                found[number].append(value)
        return found

    def head_and_items(message: memoryview) -> tuple[memoryview | None, list[memoryview]]:
        found = numbered(message)
        return found[1][-1] if found[1] else None, found[2]

    senders = map(head_and_items, numbered(memoryview(body))[1])
    return _counted(
        [Sender(head, [Group(*head_and_items(one)) for one in groups]) for head, groups in senders]
    )


_NULL = Raw(b"null")


def _json_form(senders: str, groups: str, items: str) -> Any:
    """The type of an export. Protobuf's JSON may spell each name in two ways."""

    def struct(name: str, item: Any, head: str | None = None) -> Any:
        names = dict.fromkeys((name, re.sub("_(.)", lambda found: found[1].upper(), name)))
        fields: list[Any] = [(head, Raw, _NULL)] if head else []
        return msgspec.defstruct(name, fields + [(one, list[item] | None, None) for one in names])

    return struct(senders, struct(groups, struct(items, Raw, "scope"), "resource"))


_JSON_FORMS = {
    "traces": _json_form("resource_spans", "scope_spans", "spans"),
    "logs": _json_form("resource_logs", "scope_logs", "log_records"),
}


def _items(message: Any) -> list[Any]:
    return next((value for value in msgspec.structs.astuple(message) if type(value) is list), [])


def of_json(body: bytes, signal: Signal) -> list[Sender]:
    """Raises msgspec.DecodeError, ValueError or TooMuch."""
    if json_text.count_values_up_to(body, MAX_VALUES) > MAX_VALUES:
        raise TooMuch(MAX_VALUES, "values")
    try:
        export = msgspec.json.decode(body, type=_JSON_FORMS[signal])
    except msgspec.DecodeError as error:
        if isinstance(error, msgspec.ValidationError):
            raise
        # msgspec refuses half a surrogate pair, which JavaScript leaves when it cuts text.
        mended = lenient_json.repaired(body, quote_constants=True)
        export = msgspec.json.decode(mended, type=_JSON_FORMS[signal])
    senders = _items(export)
    if sum(1 + len(_items(sender)) for sender in senders) > 2 * MAX_SPANS:
        raise TooMuch(MAX_SPANS, "spans")
    return _counted(
        [Sender(one.resource, [Group(g.scope, _items(g)) for g in _items(one)]) for one in senders]
    )


def _counted(senders: list[Sender]) -> list[Sender]:
    if sum(len(group.spans) for sender in senders for group in sender.groups) > MAX_SPANS:
        raise TooMuch(MAX_SPANS, "spans")
    return senders


def is_light(piece: Piece, descriptor: Any = None) -> bool:
    """Whether parsing it takes little memory. `descriptor` is its type in protobuf."""
    if len(piece) <= 2 * _MAX_SPAN_FIELDS:  # since each takes two bytes or more
        return True
    if len(piece) > MAX_SPAN_BYTES or json_text.count_values(bytes(piece)) > _MAX_SPAN_JSON_VALUES:
        return False
    nested = _all_fields(memoryview(piece), descriptor) if descriptor else iter(())
    return next(itertools.islice(nested, _MAX_SPAN_FIELDS, None), None) is None


def _all_fields(message: memoryview, descriptor: Any) -> Iterator[int]:
    waiting = [(message, descriptor)]
    while waiting:
        message, descriptor = waiting.pop()
        for number, value in fields(message):
            yield number
            field = descriptor.fields_by_number.get(number)
            if field and field.message_type and isinstance(value, memoryview):
                waiting.append((value, field.message_type))
