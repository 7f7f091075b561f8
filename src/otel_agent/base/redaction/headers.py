"""Finding the values of HTTP headers that carry credentials, in text and in JSON."""

import functools
import re

from otel_agent.base.redaction.matches import marker_for

RULE = "credential-header"
_MARKER = marker_for(RULE).encode()

_KEY_HEADERS = (
    "api-key",
    "x-api-key",
    "x-goog-api-key",
    "ocp-apim-subscription-key",
    "private-token",
    "x-auth-token",
    "x-access-token",
    "x-amz-security-token",
)
_NAMES = ("authorization", "proxy-authorization", "cookie", "set-cookie", *_KEY_HEADERS)
_MAX_NAME_LENGTH = 40
# Each name holds one of these literals, in any of its usual spellings.
HINTS = (
    "orization",
    "ORIZATION",
    "ookie",
    "OOKIE",
    "-key",
    "-Key",
    "-KEY",
    "-token",
    "-Token",
    "-TOKEN",
)

_ANY_NAME = rf"(?i:{'|'.join(_NAMES)})"
_START_OF_NAME = r"(?<![\w-])"
_SCHEME = r"(?i:(?:bearer|basic|token|digest|apikey|key|bot|aws4-hmac-sha256) )"
# Spares what stands for a secret in code or in a manual, such as `$KEY` or `YOUR_API_KEY`
_NO_PLACEHOLDER = r"(?!\[REDACTED:|[$<{]|(?i:your[_ -]))"

# Headers as HTTP and curl write them
_LINE_PATTERNS = [
    # Authorization: Digest username="me", response="..."
    (
        rf"""{_START_OF_NAME}(?i:authorization):[ \t]*["']?{_SCHEME}{_NO_PLACEHOLDER}"""
        r"(?=[^\n]{0,200}[\d=])"
        r"""(?P<secret>[\w.~+/=;-]{8,}(?:"[^"\n]*")?(?:, ?\w+=(?:"[^"\n]*"|[\w.~+/=;-]*))*)"""
    ),
    # Authorization: with no scheme, and then a long value that has a digit
    (
        rf"{_START_OF_NAME}(?i:authorization):[ \t]*"
        r"(?P<secret>(?=[A-Za-z0-9_-]{0,200}\d)[\w.~+/=-]{16,})"
    ),
    # Cookie: theme=dark; sid=...
    (
        rf"""{_START_OF_NAME}(?i:(?:set-)?cookie):[ \t]*["']?"""
        r"""(?P<secret>[\w.-]+=[^\s;"'\\]+(?:; ?[\w.-]+=[^\s;"'\\]*)*)"""
    ),
    # X-API-Key: with a value that is not the name of a variable
    (
        rf"""{_START_OF_NAME}(?i:{"|".join(_KEY_HEADERS)}):[ \t]*["']?{_NO_PLACEHOLDER}"""
        r"(?![A-Z_]+\b|[a-z_.]{1,15}\b)"
        r"(?P<secret>[\w.~+/=-]{8,})"
    ),
]


def _field_patterns(quote: str) -> list[str]:
    """Return the patterns for a header whose name and value are strings in this kind of quote."""
    q = quote
    character = rf"(?:[^{q}\\]|\\.)"
    # "authorization" and "cookie" are also plain words: {"authorization": "approved by phone"}
    plain_word = (
        rf"authorization{q}\s*[:,]\s*{q}(?!{_SCHEME})(?:[a-z_]{{1,16}}{q}|\S+ \S+ )"
        rf"|cookie{q}\s*[:,]\s*{q}[^={q}]*{q}"
    )
    name = rf"{q}(?!(?i:{plain_word})){_ANY_NAME}{q}"
    before_secret = rf"{q}{_SCHEME}?+{_NO_PLACEHOLDER}"
    value = rf"{before_secret}(?P<secret>{character}++)"
    values = rf"{before_secret}(?P<secret>{character}++(?:{q}\s*,\s*{q}{character}++)*+)"
    not_another_name = rf"(?!{q}{_ANY_NAME}{q}|{q}[A-Za-z-]+{q})"
    return [
        # "Cookie": "..."  or  "name": "Cookie", "value": "..."
        rf"{name}\s*(?::|,\s*{q}value{q}\s*:)\s*b?{value}",
        # "Cookie": ["...", "..."]
        rf"{name}\s*:\s*\[\s*{values}",
        # ("Cookie", "...")
        rf"[\[(]\s*b?{name}\s*,\s*b?{not_another_name}{value}(?={q}\s*[\])])",
        # "value": "...", "name": "Cookie"
        rf"{q}value{q}\s*:\s*{value}(?={q}\s*,\s*{q}name{q}\s*:\s*{name})",
    ]


PATTERNS = _field_patterns('"') + _field_patterns("'") + _LINE_PATTERNS


def is_name(value: object) -> bool:
    """Return whether a value is the name of a header that carries a credential."""
    if type(value) is not str or len(value) >= _MAX_NAME_LENGTH:
        return False
    return value.lower() in _NAMES


def redact_json(data: bytes) -> bytes:
    """Replace the value of each credential header that is a field or a pair in JSON."""
    if not any(hint.encode() in data for hint in HINTS):
        return data
    for pattern in _json_patterns():
        data = pattern.sub(_with_marker_as_value, data)
    return data


@functools.cache
def _json_patterns() -> list[re.Pattern[bytes]]:
    return [re.compile(pattern.encode()) for pattern in _field_patterns('"')]


def _with_marker_as_value(field: re.Match[bytes]) -> bytes:
    """Return the matched field, with the marker in place of the secret that ends it."""
    return field.string[field.start() : field.start("secret")] + _MARKER
