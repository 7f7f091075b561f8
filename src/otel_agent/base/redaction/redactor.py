"""Removing secrets from text and from JSON, leaving every other byte as it was."""

import itertools
import json
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from otel_agent.base.redaction import (
    environment,
    escapes,
    forms,
    headers,
    json_strings,
    named,
    streams,
)
from otel_agent.base.redaction.known import KnownCredentials
from otel_agent.base.redaction.matches import Match, marker_for, outside_markers, replace
from otel_agent.base.redaction.pieces import PIECE_BYTES, redact_in_pieces

_KNOWN_CREDENTIAL_RULE = "credential"
_JSON_PUNCTUATION_AND_DIGITS = b" \r\n\t{}[]:,.0123456789"
# These rules go by what is around a value, so they can be wrong about a piece of a text.
_NEED_THE_WHOLE_TEXT = (named.MARKER, marker_for(forms.URL_PASSWORD_RULE))


class Redactor:
    """Replaces secrets with markers.

    It knows the well-known forms of keys, the names of secrets, the user's patterns, and the
    credentials of this process.
    """

    def __init__(self, patterns: Mapping[str, re.Pattern[str]] | None = None) -> None:
        self._patterns = [forms.Rule(name, pattern) for name, pattern in (patterns or {}).items()]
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
        """Read the environment again if its size has changed, as after a `.env` file is loaded."""
        if len(os.environ) != self._variable_count:
            self.learn_environment()

    def text(self, text: str) -> str:
        """Redact a text."""
        matches = self._matches(text)
        if not matches:
            return text
        return replace(text, matches)

    def value(self, value: Any) -> Any:
        """Redact plain data: its strings, and the fields that have a secret's name."""
        redacted = self._redact_strings(value)
        if not isinstance(redacted, dict | list):
            return redacted
        return _edited_as_json(redacted, _without_named_fields)

    def body(self, data: bytes) -> bytes:
        """Redact JSON, or events that hold JSON, string by string so that it stays valid."""
        if len(data) > PIECE_BYTES:
            return redact_in_pieces(data, self._whole_body)
        return self._whole_body(data)

    def stream(self, data: bytes, texts: Sequence[str]) -> bytes | None:
        """Redact a streamed body, in which a secret can be spread over many events.

        `texts` are the whole texts that the stream's pieces add up to. They need not include a
        refusal or a transcript. Return None if the pieces of a secret cannot all be found.
        """
        texts = [*texts, *streams.refusal_and_transcript(data)]
        texts = [text for text in texts if text]
        secrets = []
        for text in texts:
            secrets += streams.secrets_of(text, self._matches(text))
        searched = streams.SearchedTexts(texts)
        if not secrets:
            return self._redact_json(data, sample=streams.without_repeats(data), searched=searched)
        redacted = streams.without_secrets(data, list(dict.fromkeys(secrets)))
        if redacted is None:
            return None
        return self._redact_json(redacted, sample=redacted, searched=searched)

    def _whole_body(self, data: bytes) -> bytes:
        return self._redact_json(data, sample=data, searched=None)

    def _redact_strings(self, value: Any) -> Any:
        """Redact each string in plain data, and the values of credential headers."""
        if isinstance(value, str):
            return self.text(value)
        if isinstance(value, dict):
            redacted = {
                self._redact_strings(key): self._redact_strings(item) for key, item in value.items()
            }
            keys_and_values = itertools.chain.from_iterable(value.items())
            return _without_header_values(redacted, possible_names=keys_and_values)
        if isinstance(value, list | tuple):
            items = [self._redact_strings(item) for item in value]
            # The list may be a pair of a header's name and its value.
            return _without_header_values(items, possible_names=value[:1])
        return value

    def _redact_json(
        self, data: bytes, *, sample: bytes, searched: streams.SearchedTexts | None
    ) -> bytes:
        """Redact a body string by string.

        A rule is applied only if a quick search of `sample` finds a reason for it. `sample` is the
        body, or a shorter form of it.
        """
        by_form = self._may_have_form_matches(sample)
        by_name = named.may_be_in(sample)
        if not by_form and not by_name:
            return data
        pieces = []
        position = 0
        for string in json_strings.IN_BYTES.finditer(data):
            if not string["closed"]:
                continue
            literal = self._redact_literal(
                string, by_form=by_form, by_name=by_name, searched=searched
            )
            pieces += [self._redact_outside_strings(data[position : string.start()]), literal]
            position = string.end()
        pieces.append(self._redact_outside_strings(data[position:]))
        # A field's name and its value are two strings, so fields need passes of their own.
        redacted = headers.redact_json(b"".join(pieces))
        if by_name:
            return _without_named_fields(redacted)
        return redacted

    def _redact_literal(
        self,
        string: re.Match[bytes],
        *,
        by_form: bool,
        by_name: bool,
        searched: streams.SearchedTexts | None,
    ) -> bytes:
        """Redact one JSON string. Without a secret, it keeps its exact bytes."""
        text = json_strings.decode(string[0])
        matches = []
        if by_form:
            matches += self._form_matches(text)
        if by_name:
            matches += named.find(text)
        if matches and searched and searched.has_piece(string, text):
            matches = [match for match in matches if match.marker not in _NEED_THE_WHOLE_TEXT]
        matches = outside_markers(text, matches)
        if not matches:
            return string[0]
        return json_strings.encode(replace(text, matches))

    def _redact_outside_strings(self, data: bytes) -> bytes:
        """Redact what stands between two strings.

        That is only punctuation and numbers, unless the body is not JSON or was cut off.
        """
        if not data.strip(_JSON_PUNCTUATION_AND_DIGITS):
            return data
        return self.text(data.decode(errors="surrogateescape")).encode(errors="surrogateescape")

    def _matches(self, text: str) -> list[Match]:
        """Find every secret in a text."""
        # Names come last, so that a value of a known form keeps that form's marker.
        return outside_markers(text, self._form_matches(text) + named.find(text))

    def _may_have_form_matches(self, data: bytes) -> bool:
        """Return whether a quick search finds a reason to run `_form_matches` on the data."""
        if self._patterns or forms.may_be_in(data):
            return True
        return bool(self._known.candidates(data))

    def _form_matches(self, text: str, layers: int = escapes.MAX_LAYERS) -> list[Match]:
        """Find well-known forms, the user's patterns and known credentials.

        They are also found under as many as `layers` layers of escapes.
        """
        rules = forms.candidates(text) + self._patterns
        credentials = self._known.candidates(text)
        if not rules and not credentials:
            return []
        for credential in credentials:
            if credential in text:
                rules.append(forms.Rule(_KNOWN_CREDENTIAL_RULE, re.compile(re.escape(credential))))
        # Headers come last, so that a value of a known form keeps that form's marker.
        rules.sort(key=lambda rule: rule.name == headers.RULE)
        matches = []
        for rule in rules:
            for start, end in forms.secret_spans(rule, text):
                matches.append(Match(start, end, marker_for(rule.name)))
        if layers:
            matches += self._escaped_form_matches(text, layers)
        return matches

    def _escaped_form_matches(self, text: str, layers: int) -> list[Match]:
        """Find the form matches that show once a layer of escapes is undone."""
        if "\\" not in text and "%" not in text:
            return []
        plain = escapes.unescaped(text)
        if len(plain) == len(text):
            return []
        matches = self._form_matches(plain, layers - 1)
        if not matches:
            return []
        original = escapes.position_map(text)
        return [Match(original(start), original(end), marker) for start, end, marker in matches]


def _without_header_values(value: Any, *, possible_names: Iterable[object]) -> Any:
    """Redact the headers in a dict or a list, if any of `possible_names` is a header's name."""
    if any(map(headers.is_name, possible_names)):
        return _edited_as_json(value, headers.redact_json)
    return value


def _edited_as_json(value: Any, edit: Callable[[bytes], bytes]) -> Any:
    """Apply `edit` to plain data in the form of JSON. If nothing changes, return `value` itself."""
    written = json.dumps(value, default=str, skipkeys=True).encode()
    edited = edit(written)
    if edited == written:
        return value
    return json.loads(edited)


def _without_named_fields(data: bytes) -> bytes:
    """Redact the values in JSON whose field has a secret's name."""
    text = data.decode(errors="surrogateescape")
    matches = named.find_in_fields(text)
    if not matches:
        return data
    return replace(text, matches).encode(errors="surrogateescape")
