"""Removing secrets from text and from JSON, leaving every other byte as it was."""

import itertools
import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from otel_agent.base.redaction import environment, escapes, forms, json_strings, named, streams
from otel_agent.base.redaction.known import KnownCredentials
from otel_agent.base.redaction.matches import Match, marker_for, outside_markers, replace
from otel_agent.base.redaction.pieces import PIECE_BYTES, redact_in_pieces

_HEADER_MARKER = marker_for(forms.HEADER_RULE).encode()
# These rules go by what is around a value, so they can be wrong about a piece of a text.
_NEED_THE_WHOLE_TEXT = (named.MARKER, marker_for(forms.URL_PASSWORD_RULE))


class Redactor:
    """Knows well-known key formats, the names of secrets, the user's patterns, and this process's credentials."""

    def __init__(self, patterns: Mapping[str, re.Pattern[str]] | None = None) -> None:
        self._patterns = dict(patterns or {})
        self._known = KnownCredentials()
        self._variable_count = 0

    def learn(self, credential: str) -> None:
        """Redact this exact value from now on."""
        self._known.add(credential)

    def learn_environment(self) -> "Redactor":
        """Redact the secrets in the process's variables from now on."""
        variables = dict(os.environ)
        self._variable_count = len(variables)
        for secret in environment.secrets_in(variables):
            self._known.add(secret, lasting=True)
        return self

    def learn_new_variables(self) -> None:
        """Read the environment again if its size has changed, as it does when a program loads a `.env` file late."""
        if len(os.environ) != self._variable_count:
            self.learn_environment()

    def text(self, text: str) -> str:
        matches = self._matches(text)
        return replace(text, matches) if matches else text

    def value(self, value: Any) -> Any:
        """Redact the strings in plain data."""
        redacted = self._strings_of(value)
        if not isinstance(redacted, dict | list):
            return redacted
        written = json.dumps(redacted, default=str, skipkeys=True).encode()
        without_fields = _without_named_fields(written)
        return redacted if without_fields == written else json.loads(without_fields)

    def body(self, data: bytes) -> bytes:
        """Redact JSON, or events that hold JSON, string by string so that it stays valid."""
        if len(data) > PIECE_BYTES:
            return redact_in_pieces(data, self._whole_body)
        return self._whole_body(data)

    def _whole_body(self, data: bytes) -> bytes:
        return self._body(data, searched=data, judged=None)

    def stream(self, data: bytes, texts: Sequence[str]) -> bytes | None:
        """Redact a streamed body that spells out `texts`, where a secret can be spread over many events.

        None if the pieces of a secret cannot all be found.
        """
        texts = [text for text in texts if text]
        secrets = [
            secret for text in texts for secret in streams.secrets_of(text, self._matches(text))
        ]
        judged = streams.JudgedTexts(texts)
        if not secrets:
            return self._body(data, searched=streams.without_repeats(data), judged=judged)
        redacted = streams.without_secrets(data, list(dict.fromkeys(secrets)))
        if redacted is None:
            return None
        return self._body(redacted, searched=redacted, judged=judged)

    def _strings_of(self, value: Any) -> Any:
        if isinstance(value, str):
            return self.text(value)
        if isinstance(value, dict):
            plain = {self._strings_of(key): self._strings_of(item) for key, item in value.items()}
            return _checked(plain, itertools.chain(*value.items()))
        if isinstance(value, list | tuple):
            return _checked([self._strings_of(item) for item in value], value[:1])
        return value

    def _body(self, data: bytes, *, searched: bytes, judged: streams.JudgedTexts | None) -> bytes:
        """Redact a body, with only the rules for which a quick search of `searched` finds a reason."""
        by_form = (
            bool(self._patterns)
            or forms.may_be_in(searched)
            or bool(self._known.candidates(searched))
        )
        by_name = named.may_be_in(searched)
        if not by_form and not by_name:
            return data
        pieces = []
        position = 0
        for string in json_strings.IN_BYTES.finditer(data):
            if not string["closed"]:
                continue
            literal = self._string(string, by_form=by_form, by_name=by_name, judged=judged)
            pieces += [self._between(data[position : string.start()]), literal]
            position = string.end()
        # A field's name and its value are two strings.
        redacted = _without_headers(b"".join([*pieces, self._between(data[position:])]))
        return _without_named_fields(redacted) if by_name else redacted

    def _string(
        self,
        string: re.Match[bytes],
        *,
        by_form: bool,
        by_name: bool,
        judged: streams.JudgedTexts | None,
    ) -> bytes:
        text = json_strings.decode(string[0])
        matches = self._form_matches(text) if by_form else []
        if by_name:
            matches += named.find(text)
        if matches and judged and judged.hold(string, text):
            matches = [match for match in matches if match.marker not in _NEED_THE_WHOLE_TEXT]
        matches = outside_markers(text, matches)
        if not matches:
            return string[0]
        return json_strings.encode(replace(text, matches))

    def _between(self, data: bytes) -> bytes:
        """What stands outside strings: punctuation and numbers, unless the body is not JSON or was cut off."""
        if not data.strip(b" \r\n\t{}[]:,.0123456789"):
            return data
        return self.text(data.decode(errors="surrogateescape")).encode(errors="surrogateescape")

    def _matches(self, text: str) -> list[Match]:
        # Names come last, so that a value of a known form keeps that form's marker.
        return outside_markers(text, [*self._form_matches(text), *named.find(text)])

    def _form_matches(self, text: str, layers: int = escapes.MAX_LAYERS) -> list[Match]:
        """Find well-known forms, the user's patterns and known credentials, also under layers of escapes."""
        rules = dict.fromkeys([*forms.candidates(text), *self._patterns.items()])
        known = self._known.candidates(text)
        if not rules and not known:
            return []
        rules |= dict.fromkeys(
            ("credential", re.compile(re.escape(one))) for one in known if one in text
        )
        found = [
            Match(start, end, marker_for(name))
            for name, pattern in sorted(rules, key=lambda rule: rule[0] == forms.HEADER_RULE)
            for start, end in forms.secret_spans(name, pattern, text)
        ]
        if not layers or ("\\" not in text and "%" not in text):
            return found
        plain = escapes.unescaped(text)
        hidden = self._form_matches(plain, layers - 1) if len(plain) < len(text) else []
        if hidden:
            place = escapes.places_in(text)
            found += [Match(place(start), place(end), marker) for start, end, marker in hidden]
        return found


def _checked(plain: Any, parts: Iterable[object]) -> Any:
    """Without the values of headers, if one of its `parts` names a header."""
    if not any(
        type(part) is str and len(part) < 40 and part.lower() in forms.HEADERS for part in parts
    ):
        return plain
    redacted = _without_headers(written := json.dumps(plain, default=str, skipkeys=True).encode())
    return plain if redacted == written else json.loads(redacted)


def _without_headers(data: bytes) -> bytes:
    for pattern in forms.headers_in_json(data):
        data = pattern.sub(_without_value, data)
    return data


def _without_value(field: re.Match[bytes]) -> bytes:
    return field[0][: field.start("secret") - field.start()] + _HEADER_MARKER


def _without_named_fields(data: bytes) -> bytes:
    text = data.decode(errors="surrogateescape")
    matches = named.find_in_fields(text)
    if not matches:
        return data
    return replace(text, matches).encode(errors="surrogateescape")
