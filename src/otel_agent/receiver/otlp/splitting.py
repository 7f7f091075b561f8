"""Cutting an OTLP export into its spans without parsing them.

A parsed span takes far more memory than its bytes, so we never hold more than one. Log records
are laid out as spans are, and "span" stands for both here.
"""

import itertools
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import msgspec
from msgspec import Raw

from otel_agent.base import json_text, protobuf_fields
from otel_agent.protocols import lenient_json

MAX_SPANS = 50_000
MAX_VALUES = 4_000_000
MAX_SPAN_BYTES = 16 << 20

_MAX_SPAN_FIELDS = 200_000  # in protobuf
_MIN_FIELD_BYTES = 2
_MAX_SPAN_JSON_VALUES = 600_000  # also in JSON that is held in a string
# Each span may come with a resource and a scope of its own.
_MAX_OUTER_FIELDS = 6 * MAX_SPANS
_MAX_SENDERS_AND_GROUPS = 2 * MAX_SPANS

# The numbers of protobuf's fields. A head is a sender's resource or a group's scope, and the
# items are a sender's groups or a group's spans.
_SENDERS_FIELD = 1
_HEAD_FIELD = 1
_ITEMS_FIELD = 2

Piece = memoryview | Raw  # a part of an export that is not parsed yet
Signal = Literal["traces", "logs"]


class TooLarge(Exception):
    """An export is over one of our limits."""

    def __init__(self, limit: int, unit: str) -> None:
        super().__init__(
            f"The request body is over the limit of {limit:,} {unit}. Send smaller batches."
        )


class Group(NamedTuple):
    """The spans of one library, which OTLP calls `ScopeSpans`."""

    scope: Piece | None
    spans: list[Any]


class Sender(NamedTuple):
    """The spans of one process, which OTLP calls `ResourceSpans`."""

    resource: Piece | None
    groups: list[Group]


def split_protobuf(body: bytes) -> list[Sender]:
    """Split an export in protobuf. Raise ValueError or TooLarge."""
    senders = _ProtobufSplitter().senders(memoryview(body))
    _check_span_count(senders)
    return senders


class _ProtobufSplitter:
    """Walks the outer fields of one export, and stops if it has too many."""

    def __init__(self) -> None:
        self._fields_seen = 0

    def senders(self, export: memoryview) -> list[Sender]:
        return [self._sender(message) for message in self._nested(export)[_SENDERS_FIELD]]

    def _sender(self, message: memoryview) -> Sender:
        nested = self._nested(message)
        groups = [self._group(group) for group in nested[_ITEMS_FIELD]]
        return Sender(resource=_last(nested[_HEAD_FIELD]), groups=groups)

    def _group(self, message: memoryview) -> Group:
        nested = self._nested(message)
        return Group(scope=_last(nested[_HEAD_FIELD]), spans=nested[_ITEMS_FIELD])

    def _nested(self, message: memoryview) -> dict[int, list[memoryview]]:
        """Return the messages in the first two fields of a message, by the field's number."""
        nested: dict[int, list[memoryview]] = {_HEAD_FIELD: [], _ITEMS_FIELD: []}
        for number, value in protobuf_fields.fields(message):
            if self._fields_seen > _MAX_OUTER_FIELDS:
                raise TooLarge(MAX_SPANS, "spans")
            self._fields_seen += 1
            if number in nested and isinstance(value, memoryview):
                nested[number].append(value)
        return nested


def _last(values: list[memoryview]) -> memoryview | None:
    """Return the value of a single field. If it was sent more than once, the last one counts."""
    if not values:
        return None
    return values[-1]


def _json_struct(spellings: tuple[str, ...], item_type: Any, head: str | None = None) -> Any:
    """Define a JSON object that has a list under any of some names, and perhaps a raw head."""
    fields: list[Any] = []
    if head:
        fields.append((head, Raw, Raw(b"null")))
    for name in spellings:
        fields.append((name, list[item_type] | None, None))
    return msgspec.defstruct(spellings[0], fields)


def _json_export_type(
    senders: tuple[str, ...], groups: tuple[str, ...], spans: tuple[str, ...]
) -> Any:
    """Define the type of an export, given the names of its three levels of lists."""
    group_type = _json_struct(spans, Raw, head="scope")
    sender_type = _json_struct(groups, group_type, head="resource")
    return _json_struct(senders, sender_type)


# Protobuf's JSON may spell each name in two ways.
_JSON_EXPORT_TYPES = {
    "traces": _json_export_type(
        senders=("resource_spans", "resourceSpans"),
        groups=("scope_spans", "scopeSpans"),
        spans=("spans",),
    ),
    "logs": _json_export_type(
        senders=("resource_logs", "resourceLogs"),
        groups=("scope_logs", "scopeLogs"),
        spans=("log_records", "logRecords"),
    ),
}


def split_json(body: bytes, signal: Signal) -> list[Sender]:
    """Split an export in JSON. Raise msgspec.DecodeError, ValueError or TooLarge."""
    if json_text.count_values_up_to(body, MAX_VALUES) > MAX_VALUES:
        raise TooLarge(MAX_VALUES, "values")
    decoded_senders = _items(_decode_json(body, _JSON_EXPORT_TYPES[signal]))
    group_count = sum(len(_items(sender)) for sender in decoded_senders)
    if len(decoded_senders) + group_count > _MAX_SENDERS_AND_GROUPS:
        raise TooLarge(MAX_SPANS, "spans")

    senders = []
    for sender in decoded_senders:
        groups = [Group(group.scope, _items(group)) for group in _items(sender)]
        senders.append(Sender(sender.resource, groups))
    _check_span_count(senders)
    return senders


def _decode_json(body: bytes, export_type: Any) -> Any:
    try:
        return msgspec.json.decode(body, type=export_type)
    except msgspec.ValidationError:
        raise
    except msgspec.DecodeError:
        # msgspec refuses half a surrogate pair, which JavaScript leaves when it cuts text.
        repaired = lenient_json.repaired(body, quote_constants=True)
        return msgspec.json.decode(repaired, type=export_type)


def _items(decoded: Any) -> list[Any]:
    """Return the list in an object that `_json_struct` defined, however its name was spelled."""
    for value in msgspec.structs.astuple(decoded):
        if type(value) is list:
            return value
    return []


def _check_span_count(senders: list[Sender]) -> None:
    spans = 0
    for sender in senders:
        spans += sum(len(group.spans) for group in sender.groups)
    if spans > MAX_SPANS:
        raise TooLarge(MAX_SPANS, "spans")


def is_safe_to_parse(piece: Piece, descriptor: Any = None) -> bool:
    """Whether parsing a piece takes little memory. `descriptor` is its type, if it is protobuf."""
    if len(piece) <= _MIN_FIELD_BYTES * _MAX_SPAN_FIELDS:
        return True
    if len(piece) > MAX_SPAN_BYTES:
        return False
    if json_text.count_values(bytes(piece)) > _MAX_SPAN_JSON_VALUES:
        return False
    if descriptor is None:
        return True
    fields = itertools.islice(_all_fields(memoryview(piece), descriptor), _MAX_SPAN_FIELDS + 1)
    return sum(1 for _ in fields) <= _MAX_SPAN_FIELDS


def _all_fields(message: memoryview, descriptor: Any) -> Iterator[int]:
    """Yield the number of each field in a message, at any depth."""
    waiting = [(message, descriptor)]
    while waiting:
        message, descriptor = waiting.pop()
        for number, value in protobuf_fields.fields(message):
            yield number
            field = descriptor.fields_by_number.get(number)
            if field and field.message_type and isinstance(value, memoryview):
                waiting.append((value, field.message_type))
