"""Finding values that have no well-known form, but are secrets by their name or their place."""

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
# `"password": 20241231`, also with a capital P
_NUMERIC_PASSWORD = re.compile(r'assword": ?(?P<number>[0-9]{6,}+)(?=\s*[,}])')


def may_be_in(data: bytes) -> bool:
    """Return whether a quick search finds a reason to read the data.

    Escapes do not hide a name, so the data may be JSON.
    """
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
    """Find the values in JSON that are secrets because of their field's name.

    It does not look inside strings.
    """
    spans = _field_spans(json_text, _lowered(json_text))
    matches = [Match(start, end, MARKER) for start, end in spans]
    return matches + _numeric_passwords(json_text)


def _numeric_passwords(json_text: str) -> list[Match]:
    """Find passwords that are numbers of JSON. Their marker needs quotes."""
    return [
        Match(field.start("number"), field.end("number"), f'"{MARKER}"')
        for field in _NUMERIC_PASSWORD.finditer(json_text)
    ]


def _lowered(text: str) -> bytes:
    """Return the text in lower case, with one byte for each character so that positions hold."""
    return text.encode("ascii", errors="replace").lower()


def _spans(text: str, layers: int) -> list[Span]:
    """Find the secrets in a text, and under at most `layers` layers of its escapes."""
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
    """Yield the secret that `read` finds for each secret's name in the text."""
    position = 0
    for name in names.find(text, lowered):
        if name.end <= position:  # the name is a part of the last secret
            continue
        found = read(text, name)
        if found:
            position = found.end
            yield found


def _field_spans(json_text: str, lowered: bytes) -> list[Span]:
    """Find the strings of a JSON document that are secrets as a whole."""
    spans = list(_named_spans(json_text, lowered, _json_field))
    if '"Secret"' in json_text:
        spans += kubernetes.in_fields(json_text)
    return spans


def _json_field(json_text: str, name: Name) -> Span | None:
    """Read the value for a name, but only if the name ends a JSON string."""
    if not json_text.startswith('"', name.end):
        return None
    return fields.secret_after(json_text, name)


def _string_spans(json_text: str, layers: int) -> Iterator[Span]:
    """Search each string of a JSON document by itself, so that no secret runs past its end."""
    for string in json_strings.IN_TEXT.finditer(json_text):
        written = string[0][1:-1]
        spans = _spans(escapes.unescaped_json(written), layers - 1)
        if not spans:
            continue
        original = escapes.json_position_map(written)
        offset = string.start() + 1
        for start, end in spans:
            yield Span(offset + original(start), offset + original(end))


def _escaped_spans(text: str, layers: int) -> list[Span]:
    """Find the secrets that show once a layer of escapes is undone."""
    if "\\" not in text and "%" not in text:
        return []
    plain = escapes.unescaped(text)
    if len(plain) == len(text):
        return []
    spans = _spans(plain, layers - 1)
    if not spans:
        return []
    original = escapes.position_map(text)
    return [Span(original(start), original(end)) for start, end in spans]
