"""Removing secrets from text and from JSON, leaving every other byte as it was."""

import itertools
import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from otel_agent.base.redaction import escapes, forms
from otel_agent.base.redaction.known import KnownCredentials

_JSON_STRING = rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"'
_STRINGS = re.compile(_JSON_STRING)
# The fields in which streams of every protocol carry their pieces of text.
_DELTAS = re.compile(
    rb'"(?:content|text|delta|thinking|reasoning|reasoning_content|arguments|partial_json)": ?(' + _JSON_STRING + b")"
)

_MOST_LAYERS = 8  # of escapes
_HEADER_MARKER = f"[REDACTED:{forms.HEADER_RULE}]".encode()
_SECRET_VARIABLES = ("_API_KEY", "_AUTH_TOKEN", "_SECRET_ACCESS_KEY", "OTEL_AGENT_TOKEN", "OTEL_AGENT_ADMIN_TOKEN")

_Secret = tuple[int, int, str]


class Redactor:
    """Knows well-known key formats, the user's patterns, and the credentials that this process has sent."""

    def __init__(self, patterns: Mapping[str, re.Pattern[str]] | None = None) -> None:
        self._patterns = dict(patterns or {})
        self._known = KnownCredentials()

    def learn(self, credential: str) -> None:
        """Redact this exact value from now on."""
        self._known.add(credential)

    def learn_environment(self) -> "Redactor":
        for name, value in list(os.environ.items()):
            if name.endswith(_SECRET_VARIABLES):
                self._known.add(value.strip(), lasting=True)
        return self

    def text(self, text: str) -> str:
        matches = self._matches(text)
        return _replace(text, matches) if matches else text

    def value(self, value: Any) -> Any:
        """Redact the strings in plain data."""
        if isinstance(value, str):
            return self.text(value)
        if isinstance(value, dict):
            return _checked(
                {self.value(key): self.value(item) for key, item in value.items()}, itertools.chain(*value.items())
            )
        if isinstance(value, list | tuple):
            return _checked([self.value(item) for item in value], value[:1])
        return value

    def body(self, data: bytes) -> bytes:
        """Redact JSON, or events that hold JSON, string by string so that it stays valid."""
        if not self._patterns and not self._suspect(data):
            return data
        pieces, position = [], 0
        for string in _STRINGS.finditer(data):
            pieces += [self._between(data[position : string.start()]), self._string(string[0])]
            position = string.end()
        # A header's name and its value are two strings.
        return _without_headers(b"".join([*pieces, self._between(data[position:])]))

    def stream(self, data: bytes, texts: Sequence[str]) -> bytes | None:
        """Redact a streamed body that spells out `texts`, where a secret can be spread over many events.

        None if the pieces of a secret cannot all be found.
        """
        secrets = {
            text[at:end]: marker for text in filter(None, texts) for at, end, marker in self._matches(text)[::-1]
        }
        if not secrets:
            return self.body(data) if self._patterns or self._suspect(_without_repeats(data)) else data
        deltas = [(found.span(1), _decode(found[1])) for found in _DELTAS.finditer(data)]
        whole = "".join(text for _, text in deltas)
        if any(secret not in whole and secret.encode() not in data for secret in secrets):
            return None
        found = [(*m.span(), secrets[secret]) for secret in secrets for m in re.finditer(re.escape(secret), whole)]
        pieces, position, offset = [], 0, 0
        for (start, end), text in deltas:
            within = [
                (max(first - offset, 0), last - offset, marker if first >= offset else "")
                for first, last, marker in found
                if first < offset + len(text) and last > offset
            ]
            if within:
                pieces += [data[position:start], _encode(_replace(text, within))]
                position = end
            offset += len(text)
        return self.body(b"".join([*pieces, data[position:]]))

    def _suspect(self, data: bytes) -> bool:
        return forms.may_be_in(data) or bool(self._known.candidates(data))

    def _matches(self, text: str, layers: int = _MOST_LAYERS) -> list[_Secret]:
        rules, known = dict.fromkeys([*forms.candidates(text), *self._patterns.items()]), self._known.candidates(text)
        if not rules and not known:
            return []
        rules |= dict.fromkeys(("credential", re.compile(re.escape(one))) for one in known if one in text)
        found = [
            (*span, f"[REDACTED:{name}]")
            for name, pattern in sorted(rules, key=lambda rule: rule[0] == forms.HEADER_RULE)
            for match in pattern.finditer(text)
            if (span := match.span(pattern.groupindex.get("secret", 0)))[0] < span[1]
        ]
        plain = escapes.unescaped(text) if layers and ("\\" in text or "%" in text) else text
        if len(plain) < len(text) and (hidden := self._matches(plain, layers - 1)):
            place = escapes.places_in(text)
            found += [(place(start), place(end), marker) for start, end, marker in hidden]
        return found

    def _string(self, literal: bytes) -> bytes:
        text = _decode(literal)
        redacted = self.text(text)
        return literal if redacted is text else _encode(redacted)

    def _between(self, data: bytes) -> bytes:
        """What stands outside strings: punctuation and numbers, unless the body is not JSON or was cut off."""
        if not data.strip(b" \r\n\t{}[]:,.0123456789"):
            return data
        return self.text(data.decode(errors="surrogateescape")).encode(errors="surrogateescape")


def _without_repeats(stream: bytes) -> bytes:
    """Most of a stream is the same opening of each event, which needs searching only once."""
    delta = _DELTAS.search(stream, len(stream) // 2)
    start = stream.rfind(b"\n", 0, delta.start()) if delta else -1
    if delta is None or start < 0:
        return stream
    opening = stream[start : delta.start(1) + 1]  # no secret reaches over the newline or the quote
    return opening + stream.replace(opening, b'\n"')


def _checked(plain: Any, parts: Iterable[object]) -> Any:
    """Without the values of headers, if one of its `parts` names a header."""
    if not any(type(part) is str and len(part) < 40 and part.lower() in forms.HEADERS for part in parts):
        return plain
    redacted = _without_headers(written := json.dumps(plain, default=str, skipkeys=True).encode())
    return plain if redacted == written else json.loads(redacted)


def _without_headers(data: bytes) -> bytes:
    for pattern in forms.headers_in_json(data):
        data = pattern.sub(_without_value, data)
    return data


def _without_value(field: re.Match[bytes]) -> bytes:
    return field[0][: field.start("secret") - field.start()] + _HEADER_MARKER


def _replace(text: str, matches: list[_Secret]) -> str:
    pieces, position = [], 0
    for start, end, marker in sorted(matches, key=lambda match: match[0]):
        if start >= position:
            pieces += [text[position:start], marker]
        position = max(position, end)
    return "".join([*pieces, text[position:]])


def _decode(literal: bytes) -> str:
    text = literal.decode(errors="replace")
    try:
        return str(json.loads(text, strict=False))
    except ValueError:
        return text[1:-1]


def _encode(text: str) -> bytes:
    return json.dumps(text, ensure_ascii=False).encode(errors="replace")
