"""Removing secrets from text and from JSON, leaving every other byte as it was."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

# A key starts a word, also after an escape such as \n in JSON that is held in a string, or %20 in a URL.
_START = r"(?:(?<![A-Za-z0-9])|(?<=\\[nrt])|(?<=%[0-9A-F]{2}))"
_TOKEN = r"[A-Za-z0-9_-]"
_HAS_DIGIT = rf"(?={_TOKEN}{{0,200}}\d)"
_NOT_PROSE = rf"(?={_TOKEN}{{0,200}}[\dA-Z])"  # spares "sk-learn-is-a-machine-learning-library"

# Rule: (literals of which a match holds one, pattern). A group named `secret` narrows what is replaced.
_RULES: dict[str, tuple[tuple[str, ...], str]] = {
    "anthropic-key": (("sk-",), rf"{_START}sk-ant-{_TOKEN}{{16,}}"),
    "openai-key": (("sk-",), rf"{_START}sk-(?:(?:proj|svcacct|admin|or-v1)-|{_NOT_PROSE}){_TOKEN}{{20,}}"),
    "google-key": (("AIza", "ya29."), rf"{_START}(?:AIza{_TOKEN}{{35,}}|ya29\.[\w.-]{{20,}})"),
    "aws-key": (("AKIA", "ASIA"), rf"{_START}A[KS]IA[A-Z0-9]{{16}}(?![A-Za-z0-9])"),
    "proxy-key": (("oak_",), rf"{_START}oak_[0-9a-f]{{48}}"),
    "groq-key": (("gsk_",), rf"{_START}gsk_[A-Za-z0-9]{{20,}}"),
    "xai-key": (("xai-",), rf"{_START}xai-[A-Za-z0-9]{{40,}}"),
    "huggingface-token": (("hf_",), rf"{_START}hf_[A-Za-z0-9]{{30,}}"),
    "github-token": (
        ("ghp_", "gho_", "ghu_", "ghs_", "ghr_", "github_pat_"),
        rf"{_START}(?:gh[pousr]_[A-Za-z0-9]{{30,}}|github_pat_[A-Za-z0-9_]{{30,}})",
    ),
    "gitlab-token": (("glpat-",), rf"{_START}glpat-{_TOKEN}{{20,}}"),
    "slack-token": (
        ("xoxa-", "xoxb-", "xoxe-", "xoxp-", "xoxr-", "xoxs-"),
        rf"{_START}xox[abeprs]-[A-Za-z0-9-]{{16,}}",
    ),
    "stripe-key": (("k_live_", "k_test_"), rf"{_START}[sr]k_(?:live|test)_[A-Za-z0-9]{{16,}}"),
    "jwt": ((".eyJ",), rf"(?:(?<!{_TOKEN})|(?<=\\[nrt]))eyJ{_TOKEN}{{8,}}\.eyJ{_TOKEN}{{8,}}\.{_TOKEN}{{8,}}"),
    "private-key": (
        ("PRIVATE KEY-----",),
        r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----(?:[\w\s+/=:,]|\\[nr/]|-(?!-))*(?:-----END [A-Z ]+-----)?",
    ),
    "bearer-token": (("Bearer ", "bearer "), rf"[Bb]earer (?P<secret>{_HAS_DIGIT}[A-Za-z0-9._~+/=-]{{16,}})"),
    "basic-auth": (("Basic ",), r"(?i:authorization)\W{1,8}Basic (?P<secret>[A-Za-z0-9+/]{8,}=*)"),
    "url-password": (("://",), r"://[^\s/:@\"'\\]{0,256}:(?!\d{1,5},)(?P<secret>[^\s/@\"'\\\[]{1,256})@"),
    "url-token": (("://",), rf"://(?P<secret>{_HAS_DIGIT}{_TOKEN}{{20,256}})@"),
    "url-credential": (
        ("key=", "Key=", "token=", "Token=", "sig=", "ignature=", "secret=", "password="),
        r"(?i:[?&](?:(?:api|subscription)[_-]?key|key|(?:access_|x-amz-security-)?token|sig|(?:x-amz-)?signature"
        r"|(?:client_)?secret|password)=)(?P<secret>(?![a-z_-]{1,24}(?![\w%.~+/=-]))[A-Za-z0-9%._~+/=-]{8,})",
    ),
}
_COMPILED = [(name, hints, re.compile(pattern)) for name, (hints, pattern) in _RULES.items()]


def _scanners() -> list[tuple[bytes, re.Pattern[bytes]]]:
    """All hints in a few passes: a search is quick only from one literal character, so hints share theirs."""
    by_anchor: dict[str, set[str]] = {}
    for hint in (hint for hints, _ in _RULES.values() for hint in hints):
        anchor = next(character for character in "=_-.A/Bb" if character in hint)
        before, _, after = map(re.escape, hint.partition(anchor))
        by_anchor.setdefault(anchor, set()).add(f"(?<={before}{re.escape(anchor)}){after}")
    return [(a.encode(), re.compile(f"{re.escape(a)}(?:{'|'.join(rest)})".encode())) for a, rest in by_anchor.items()]


_SCANNERS = _scanners()

_JSON_STRING = rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"'
_STRINGS = re.compile(_JSON_STRING)
# The fields in which streams of every protocol carry their pieces of text.
_DELTAS = re.compile(
    rb'"(?:content|text|delta|thinking|reasoning|reasoning_content|arguments|partial_json)": ?(' + _JSON_STRING + b")"
)

_CREDENTIAL = "credential"
_MOST_CREDENTIALS = 64
_SECRET_VARIABLES = ("_API_KEY", "_AUTH_TOKEN", "_SECRET_ACCESS_KEY", "OTEL_AGENT_TOKEN", "OTEL_AGENT_ADMIN_TOKEN")

_Secret = tuple[int, int, str]


class Redactor:
    """Knows well-known key formats, the user's patterns, and the credentials that this process has sent."""

    def __init__(self, patterns: Mapping[str, re.Pattern[str]] | None = None) -> None:
        self._patterns = dict(patterns or {})
        self._credentials: tuple[str, ...] = ()
        self._from_environment: tuple[str, ...] = ()
        self._sent: dict[str, None] = {}  # the most recently used last

    def learn(self, credential: str) -> None:
        """Redact this exact value from now on."""
        if not _is_placeholder(credential):
            known = self._sent.pop(credential, False) is None
            self._sent[credential] = None
            if not known:
                self._sent = dict.fromkeys(list(self._sent)[-_MOST_CREDENTIALS:])
                self._credentials = (*self._from_environment, *list(self._sent))

    def learn_environment(self) -> "Redactor":
        values = (value.strip() for name, value in list(os.environ.items()) if name.endswith(_SECRET_VARIABLES))
        self._from_environment = tuple(value for value in values if not _is_placeholder(value))
        self._credentials = (*self._from_environment, *list(self._sent))
        return self

    def text(self, text: str) -> str:
        matches = self._matches(text)
        return _replace(text, matches) if matches else text

    def value(self, value: Any) -> Any:
        """Redact the strings in plain data."""
        if isinstance(value, str):
            return self.text(value)
        if isinstance(value, dict):
            return {self.value(key): self.value(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.value(item) for item in value]
        return value

    def body(self, data: bytes) -> bytes:
        """Redact JSON, or events that hold JSON, string by string so that it stays valid."""
        if not self._patterns and not self._suspect(data):
            return data
        pieces, position = [], 0
        for string in _STRINGS.finditer(data):
            pieces += [self._between(data[position : string.start()]), self._string(string[0])]
            position = string.end()
        return b"".join([*pieces, self._between(data[position:])])

    def stream(self, data: bytes, texts: Sequence[str]) -> bytes | None:
        """Redact a streamed body that spells out `texts`, where a secret can be spread over many events.

        None if the pieces of a secret cannot all be found.
        """
        secrets = {text[start:end] for text in filter(None, texts) for start, end, _ in self._matches(text)}
        if not secrets:
            return self.body(data) if self._patterns or self._suspect(_without_repeats(data)) else data
        deltas = [(found.span(1), _decode(found[1])) for found in _DELTAS.finditer(data)]
        whole = "".join(text for _, text in deltas)
        if any(secret not in whole and secret.encode() not in data for secret in secrets):
            return None
        found = [(*m.span(), self.text(secret)) for secret in secrets for m in re.finditer(re.escape(secret), whole)]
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
        if any(anchor in data and scanner.search(data) for anchor, scanner in _SCANNERS):
            return True
        return any(known.encode() in data for known in self._credentials)

    def _matches(self, text: str) -> list[_Secret]:
        rules = [(name, pattern) for name, hints, pattern in _COMPILED for hint in hints if hint in text]
        rules += self._patterns.items()
        rules += [(_CREDENTIAL, re.compile(re.escape(known))) for known in self._credentials if known in text]
        return [
            (*span, f"[REDACTED:{name}]")
            for name, pattern in dict.fromkeys(rules)
            for match in pattern.finditer(text)
            if (span := match.span(pattern.groupindex.get("secret", 0)))[0] < span[1]
        ]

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


def _is_placeholder(credential: str) -> bool:
    """Such as "ollama" or "not-needed", which must not vanish from prompts."""
    return len(credential) < (16 if credential.replace("-", "").isalpha() else 8)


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
