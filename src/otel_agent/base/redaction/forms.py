"""The well-known forms of secrets."""

import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

from otel_agent.base.redaction import values
from otel_agent.base.redaction.matches import Span

# A key starts a word, also after an escape such as \n in JSON that is held in a string, or %20 in a URL.
_START = r"(?:(?<![A-Za-z0-9])|(?<=\\[nrt])|(?<=%[0-9A-F]{2}))"
_TOKEN = r"[A-Za-z0-9_-]"
_HAS_DIGIT = rf"(?={_TOKEN}{{0,200}}\d)"
_NOT_PROSE = rf"(?={_TOKEN}{{0,200}}[\dA-Z])"  # spares "sk-learn-is-a-machine-learning-library"

HEADER_RULE = "credential-header"
HEADERS = (
    *(
        "authorization",
        "proxy-authorization",
        "cookie",
        "set-cookie",
        "api-key",
        "x-api-key",
        "x-goog-api-key",
    ),
    *(
        "ocp-apim-subscription-key",
        "private-token",
        "x-auth-token",
        "x-access-token",
        "x-amz-security-token",
    ),
)
_HEADER_HINTS = (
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
_HEADER = rf"(?i:{'|'.join(HEADERS)})"
_SCHEME = r"(?i:(?:bearer|basic|token|digest|apikey|key|bot|aws4-hmac-sha256) )"
# What stands for a secret in code or in a manual
_NO_PLACEHOLDER = r"(?!\[REDACTED:|[$<{]|(?i:your[_ -]))"


def _header_fields(quote: str) -> list[str]:
    """`"name": "value"`, also as a pair, with a list of values, or as a "name" and a "value" in either order."""
    q, text = quote, rf"(?:[^{quote}\\]|\\.)"
    # "authorization" and "cookie" are also plain words, as in {"authorization": "approved by phone"}.
    plain = (
        rf"authorization{q}\s*[:,]\s*{q}(?!{_SCHEME})(?:[a-z_]{{1,16}}{q}|\S+ \S+ )"
        rf"|cookie{q}\s*[:,]\s*{q}[^={q}]*{q}"
    )
    name, value = (
        rf"{q}(?!(?i:{plain})){_HEADER}{q}",
        rf"{q}{_SCHEME}?+{_NO_PLACEHOLDER}(?P<secret>{text}++)",
    )
    return [
        rf"{name}\s*(?::|,\s*{q}value{q}\s*:)\s*b?{value}",
        rf"{name}\s*:\s*\[\s*{q}{_SCHEME}?+{_NO_PLACEHOLDER}(?P<secret>{text}++(?:{q}\s*,\s*{q}{text}++)*+)",
        rf"[\[(]\s*b?{name}\s*,\s*b?(?!{q}{_HEADER}{q}|{q}[A-Za-z-]+{q}){value}(?={q}\s*[\])])",
        rf"{q}value{q}\s*:\s*{value}(?={q}\s*,\s*{q}name{q}\s*:\s*{name})",
    ]


# As HTTP and curl write them
_HEADER_LINES = [
    rf"""(?<![\w-])(?i:authorization):[ \t]*["']?{_SCHEME}{_NO_PLACEHOLDER}(?=[^\n]{{0,200}}[\d=])"""
    r"""(?P<secret>[\w.~+/=;-]{8,}(?:"[^"\n]*")?(?:, ?\w+=(?:"[^"\n]*"|[\w.~+/=;-]*))*)""",
    rf"(?<![\w-])(?i:authorization):[ \t]*(?P<secret>{_HAS_DIGIT}[\w.~+/=-]{{16,}})",
    r"""(?<![\w-])(?i:(?:set-)?cookie):[ \t]*["']?(?P<secret>[\w.-]+=[^\s;"'\\]+(?:; ?[\w.-]+=[^\s;"'\\]*)*)""",
    rf"""(?<![\w-])(?i:{"|".join(HEADERS[4:])}):[ \t]*["']?{_NO_PLACEHOLDER}(?![A-Z_]+\b|[a-z_.]{{1,15}}\b)"""
    r"(?P<secret>[\w.~+/=-]{8,})",
]
# A token for paging, or a currency's, opens nothing.
_HARMLESS = (
    r"(?:[\w.-]{0,40}?[_.-])?(?:page|next|nextpage|continuation|cursor|sync|from|to)[_-]?token="
)
_SECRET_PARAMETER = (
    rf"key|sig|(?!{_HARMLESS})[\w.-]{{0,40}}?"
    r"(?:(?:api|access|private|secret|subscription)[_-]?key|token|signature|secret|password)"
)

_PRIVATE_KEY = r"""(?x)
    -----BEGIN\ [A-Z0-9 ]{0,20}PRIVATE\ KEY(?:\ BLOCK)?-----
    # Code that only names the first line has no key after it.
    (?! ["'][,;)\]] ) (?= (?:(?!-----)[\s\S]){0,400}? [A-Za-z0-9+/]{16} )
    (?:
        # Up to the last line: with headers, with what grep or diff puts before each line, or as joined literals
        (?: [^"'\\-] | \\[nrt/] | -(?!----[BE]) | ["'][ +]*+\r?\n[\s+]*+["'] | (?<=\w)'(?=\w) )*+
        -----END\ [A-Z0-9 ]{1,40}-----
      | # A key that was cut off
        (?: (?:Version|Comment):[^\n"\\]{0,200} | [\w\s+/=:,] | \\[nr/] | -(?!-) )*+
    )
"""

URL_PASSWORD_RULE = "url-password"
_IN_PASSWORD = r"""(?: (?! :// | [?&]\w{1,40}= ) [^\s"'\\] )"""
_URL_PASSWORD = rf"""(?x)
    :// [^\s/:"'\\\[?\#]{{0,256}}+ (?<!://[A-Z]) :                     # the user, and not a drive of Windows
    (?! (?: [0-9]{{1,5}} | \$?\{{\w*\}} | \$\w+ | <\w+> | %[sd] | (?i:port) ) [,;/?\#] )  # a port
    (?P<secret>
        # Up to the first @ that a host surely follows, since a path may hold an @ too
        {_IN_PASSWORD}{{1,256}}? (?= @ (?: [\w-]++\.[\w.-]++ | localhost | [\w-]++:[0-9]++ ) (?![^\s"'\\/:?,;)]) )
      | {_IN_PASSWORD}{{1,256}} (?= @ (?!sha256:) )
    )@
"""

# Rule: (literals of which a match holds one, pattern). A group named `secret` narrows what is replaced.
_RULES: dict[str, tuple[tuple[str, ...], str]] = {
    "anthropic-key": (("sk-",), rf"{_START}sk-ant-{_TOKEN}{{16,}}"),
    "openai-key": (
        ("sk-",),
        rf"{_START}sk-(?:(?:proj|svcacct|admin|or-v1)-|{_NOT_PROSE}){_TOKEN}{{20,}}",
    ),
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
    "jwt": (
        (".eyJ",),
        rf"(?:(?<!{_TOKEN})|(?<=\\[nrt]))eyJ{_TOKEN}{{8,}}\.eyJ{_TOKEN}{{8,}}\.{_TOKEN}{{8,}}",
    ),
    "private-key": (("PRIVATE KEY-----", "KEY BLOCK-----"), _PRIVATE_KEY),
    "bearer-token": (
        ("Bearer ", "bearer "),
        rf"[Bb]earer (?P<secret>{_HAS_DIGIT}[A-Za-z0-9._~+/=-]{{16,}})",
    ),
    "basic-auth": (("Basic ",), r"(?i:authorization)\W{1,8}Basic (?P<secret>[A-Za-z0-9+/]{8,}=*)"),
    URL_PASSWORD_RULE: (("://",), _URL_PASSWORD),
    "url-token": (("://",), rf"://(?P<secret>{_HAS_DIGIT}{_TOKEN}{{20,256}})@"),
    "url-credential": (
        (
            "key=",
            "Key=",
            "KEY=",
            "token=",
            "Token=",
            "TOKEN=",
            "sig=",
            "ignature=",
            "ecret=",
            "assword=",
            "%3D",
        ),
        rf"(?i:(?:[?&#]|&amp;)(?:{_SECRET_PARAMETER})=)"
        r"(?P<secret>(?![a-z_-]{1,24}(?![\w%.~+/=-]))[A-Za-z0-9%._~+/=-]{8,})",
    ),
}
# They come last, so that a value of a known form keeps that form's name.
_HEADER_PATTERNS = (*_header_fields('"'), *_header_fields("'"), *_HEADER_LINES)
_ALL = [(name, hints, pattern) for name, (hints, pattern) in _RULES.items()]
_ALL += [(HEADER_RULE, _HEADER_HINTS, pattern) for pattern in _HEADER_PATTERNS]
_HINTS = sorted({hint for _, hints, _ in _ALL for hint in hints})


_compiled: Callable[[Any], re.Pattern[Any]] = functools.cache(
    re.compile
)  # only those that are needed


@functools.cache
def _scanners() -> list[tuple[bytes, re.Pattern[bytes]]]:
    """All hints in a few passes: a search is quick only from one literal character, so hints share theirs."""
    by_anchor: dict[str, set[str]] = {}
    for hint in _HINTS:
        anchor = next(character for character in "=_-.%zZA/BbkK" if character in hint)
        before, _, after = map(re.escape, hint.partition(anchor))
        by_anchor.setdefault(anchor, set()).add(f"(?<={before}{re.escape(anchor)}){after}")
    return [
        (a.encode(), re.compile(f"{re.escape(a)}(?:{'|'.join(rest)})".encode()))
        for a, rest in by_anchor.items()
    ]


def may_be_in(data: bytes) -> bool:
    return any(anchor in data and scanner.search(data) for anchor, scanner in _scanners())


def headers_in_json(data: bytes) -> list[re.Pattern[bytes]]:
    """The patterns that could find a header's value in it."""
    names_one = any(hint.encode() in data for hint in _HEADER_HINTS)
    return [_compiled(pattern.encode()) for pattern in _header_fields('"')] if names_one else []


def candidates(text: str) -> list[tuple[str, re.Pattern[str]]]:
    """The rules that could match, by name."""
    if not may_be_in(text.encode(errors="replace")):
        return []
    present = {hint for hint in _HINTS if hint in text}
    return [
        (name, _compiled(pattern)) for name, hints, pattern in _ALL if not present.isdisjoint(hints)
    ]


def secret_spans(rule: str, pattern: re.Pattern[str], text: str) -> Iterator[Span]:
    """Yield what a rule replaces: its group named `secret`, or else the whole match."""
    for match in pattern.finditer(text):
        start, end = match.span(pattern.groupindex.get("secret", 0))
        if start == end:
            continue
        if rule == URL_PASSWORD_RULE and values.is_placeholder(text[start:end]):
            continue
        yield start, end


def url_passwords(text: str) -> list[Span]:
    if "://" not in text or "@" not in text:
        return []
    return list(secret_spans(URL_PASSWORD_RULE, _compiled(_URL_PASSWORD), text))
