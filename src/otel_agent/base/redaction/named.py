"""The rule for values that have no well-known form, and are secrets because of their name or their place."""

import re
from collections.abc import Callable, Iterator

from otel_agent.base.redaction import (
    assignments,
    escapes,
    fields,
    json_strings,
    kubernetes,
    names,
    positional,
)
from otel_agent.base.redaction.matches import Match, Span, marker_for
from otel_agent.base.redaction.names import Name

MARKER = marker_for("named-secret")
_MIN_TEXT_LENGTH = 8
_NUMERIC_PASSWORD = re.compile(r'assword": ?(?P<number>[0-9]{6,}+)(?=\s*[,}])')


def may_be_in(data: bytes) -> bool:
    """Whether the data is worth reading. Escapes do not hide a name, so it may be JSON."""
    lowered = data.lower()
    return names.may_be_in(lowered) or positional.may_be_in(lowered)


def find(text: str) -> list[Match]:
    """Find the secrets in a text, also under layers of escapes."""
    matches = [Match(start, end, MARKER) for start, end in _spans(text, escapes.MAX_LAYERS)]
    if text.startswith(("{", "[")):
        numbers = _numeric_passwords(text)
        if numbers and json_strings.is_document(text):
            matches += numbers
    return matches


def find_in_fields(json_text: str) -> list[Match]:
    """Find the strings of JSON that are secrets because of their field's name. It does not look inside strings."""
    matches = [
        Match(start, end, MARKER) for start, end in _field_spans(json_text, _lowered(json_text))
    ]
    return matches + _numeric_passwords(json_text)


def _numeric_passwords(json_text: str) -> list[Match]:
    """Find passwords that are numbers of JSON. Their marker needs quotes."""
    return [
        Match(*field.span("number"), f'"{MARKER}"')
        for field in _NUMERIC_PASSWORD.finditer(json_text)
    ]


def _lowered(text: str) -> bytes:
    """Return the text in lower case with one byte for each character, so that positions stay the same."""
    return text.encode("ascii", errors="replace").lower()


def _spans(text: str, layers: int) -> list[Span]:
    if len(text) < _MIN_TEXT_LENGTH:
        return []
    lowered = _lowered(text)
    has_names = names.may_be_in(lowered)
    has_places = positional.may_be_in(lowered)
    if not has_names and not has_places:
        return []
    if layers and json_strings.is_document(text):
        return [*_field_spans(text, lowered), *_string_spans(text, layers)]
    spans: list[Span] = []
    if has_names:
        spans += _named_spans(text, lowered, assignments.secret_after)
        spans += kubernetes.in_fields(text)
        spans += kubernetes.in_yaml(text)
    if has_places:
        spans += positional.find(text, lowered)
    if layers:
        spans += _escaped_spans(text, layers)
    return spans


def _named_spans(
    text: str, lowered: bytes, read: Callable[[str, Name], Span | None]
) -> Iterator[Span]:
    position = 0
    for name in names.find(text, lowered):
        if name.end <= position:  # it is a part of the last secret
            continue
        found = read(text, name)
        if found:
            position = found[1]
            yield found


def _field_spans(json_text: str, lowered: bytes) -> list[Span]:
    spans = list(_named_spans(json_text, lowered, _json_field))
    if '"Secret"' in json_text:
        spans += kubernetes.in_fields(json_text)
    return spans


def _json_field(json_text: str, name: Name) -> Span | None:
    if not json_text.startswith('"', name.end):
        return None
    return fields.secret_after(json_text, name)


def _string_spans(json_text: str, layers: int) -> Iterator[Span]:
    """Search each string of a JSON document by itself, so that no secret reaches over a string's end."""
    for string in json_strings.IN_TEXT.finditer(json_text):
        written = string[0][1:-1]
        spans = _spans(escapes.unescaped_json(written), layers - 1)
        if not spans:
            continue
        place = escapes.places_in_json(written)
        offset = string.start() + 1
        for start, end in spans:
            yield offset + place(start), offset + place(end)


def _escaped_spans(text: str, layers: int) -> list[Span]:
    if "\\" not in text and "%" not in text:
        return []
    plain = escapes.unescaped(text)
    if len(plain) == len(text):
        return []
    spans = _spans(plain, layers - 1)
    if not spans:
        return []
    place = escapes.places_in(text)
    return [(place(start), place(end)) for start, end in spans]
