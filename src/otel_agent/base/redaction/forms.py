"""Finding secrets by their well-known forms, such as the prefix of a provider's keys."""

import functools
import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

from otel_agent.base.redaction import headers, values
from otel_agent.base.redaction.matches import Span

# A key starts a word. That includes the place after an escape: the \n of JSON that is held in a
# string, or the %20 of a URL.
_START = r"(?:(?<![A-Za-z0-9])|(?<=\\[nrt])|(?<=%[0-9A-F]{2}))"
_TOKEN = r"[A-Za-z0-9_-]"
_HAS_DIGIT = rf"(?={_TOKEN}{{0,200}}\d)"
_NOT_PROSE = rf"(?={_TOKEN}{{0,200}}[\dA-Z])"  # spares "sk-learn-is-a-machine-learning-library"

# Parameters such as `pageToken=` or a currency's `from_token=`, which give access to nothing
_HARMLESS_PARAMETER = (
    r"(?:[\w.-]{0,40}?[_.-])?(?:page|next|nextpage|continuation|cursor|sync|from|to)[_-]?token="
)
# The name of a URL's parameter that holds a credential, such as `api_key` or `X-Goog-Signature`
_SECRET_PARAMETER = (
    rf"key|sig|(?!{_HARMLESS_PARAMETER})[\w.-]{{0,40}}?"
    r"(?:(?:api|access|private|secret|subscription)[_-]?key|token|signature|secret|password)"
)

_PRIVATE_KEY = r"""(?x)
    -----BEGIN\ [A-Z0-9 ]{0,20}PRIVATE\ KEY(?:\ BLOCK)?-----
    # Code that only names the first line has no key after it.
    (?! ["'][,;)\]] ) (?= (?:(?!-----)[\s\S]){0,400}? [A-Za-z0-9+/]{16} )
    (?:
        # Up to the last line. The key may have headers, may have what grep or diff puts before
        # each line, or may be written as joined literals.
        (?: [^"'\\-] | \\[nrt/] | -(?!----[BE]) | ["'][ +]*+\r?\n[\s+]*+["'] | (?<=\w)'(?=\w) )*+
        -----END\ [A-Z0-9 ]{1,40}-----
      | # A key that was cut off
        (?: (?:Version|Comment):[^\n"\\]{0,200} | [\w\s+/=:,] | \\[nr/] | -(?!-) )*+
    )
"""

URL_PASSWORD_RULE = "url-password"
# One character of a password in a URL. Another URL or a query ends the password.
_IN_PASSWORD = r"""(?: (?! :// | [?&]\w{1,40}= ) [^\s"'\\] )"""
_URL_PASSWORD = rf"""(?x)
    # The user, and not a drive of Windows
    :// [^\s/:"'\\\[?\#]{{0,256}}+ (?<!://[A-Z]) :
    # Not a port, or a placeholder for one
    (?! (?: [0-9]{{1,5}} | \$?\{{\w*\}} | \$\w+ | <\w+> | %[sd] | (?i:port) ) [,;/?\#] )
    (?P<secret>
        # Up to the first @ that a host surely follows, since a path may hold an @ too
        {_IN_PASSWORD}{{1,256}}?
        (?= @ (?: [\w-]++\.[\w.-]++ | localhost | [\w-]++:[0-9]++ ) (?![^\s"'\\/:?,;)]) )
      | {_IN_PASSWORD}{{1,256}} (?= @ (?!sha256:) )
    )@
"""


class Rule(NamedTuple):
    """A pattern for secrets, and the name that goes into their marker.

    If the pattern has a group named `secret`, only that group is replaced.
    """

    name: str
    pattern: re.Pattern[str]


class _Form(NamedTuple):
    """A built-in rule. Its pattern is compiled only once a text has one of its hints."""

    name: str
    hints: tuple[str, ...]  # every match holds one of these literals
    pattern: str


def _key(name: str, *, hints: tuple[str, ...], pattern: str) -> _Form:
    """Describe a key that starts a word."""
    return _Form(name, hints, _START + pattern)


_FORMS = [
    _key("anthropic-key", hints=("sk-",), pattern=rf"sk-ant-{_TOKEN}{{16,}}"),
    _key(
        "openai-key",
        hints=("sk-",),
        pattern=rf"sk-(?:(?:proj|svcacct|admin|or-v1)-|{_NOT_PROSE}){_TOKEN}{{20,}}",
    ),
    _key(
        "google-key",
        hints=("AIza", "ya29."),
        pattern=rf"(?:AIza{_TOKEN}{{35,}}|ya29\.[\w.-]{{20,}})",
    ),
    _key("aws-key", hints=("AKIA", "ASIA"), pattern=r"A[KS]IA[A-Z0-9]{16}(?![A-Za-z0-9])"),
    _key("proxy-key", hints=("oak_",), pattern=r"oak_[0-9a-f]{48}"),
    _key("groq-key", hints=("gsk_",), pattern=r"gsk_[A-Za-z0-9]{20,}"),
    _key("xai-key", hints=("xai-",), pattern=r"xai-[A-Za-z0-9]{40,}"),
    _key("huggingface-token", hints=("hf_",), pattern=r"hf_[A-Za-z0-9]{30,}"),
    _key(
        "github-token",
        hints=("ghp_", "gho_", "ghu_", "ghs_", "ghr_", "github_pat_"),
        pattern=r"(?:gh[pousr]_[A-Za-z0-9]{30,}|github_pat_[A-Za-z0-9_]{30,})",
    ),
    _key("gitlab-token", hints=("glpat-",), pattern=rf"glpat-{_TOKEN}{{20,}}"),
    _key(
        "slack-token",
        hints=("xoxa-", "xoxb-", "xoxe-", "xoxp-", "xoxr-", "xoxs-"),
        pattern=r"xox[abeprs]-[A-Za-z0-9-]{16,}",
    ),
    _key(
        "stripe-key", hints=("k_live_", "k_test_"), pattern=r"[sr]k_(?:live|test)_[A-Za-z0-9]{16,}"
    ),
    _Form(
        "jwt",
        hints=(".eyJ",),
        pattern=(
            rf"(?:(?<!{_TOKEN})|(?<=\\[nrt]))"
            rf"eyJ{_TOKEN}{{8,}}\.eyJ{_TOKEN}{{8,}}\.{_TOKEN}{{8,}}"
        ),
    ),
    _Form("private-key", hints=("PRIVATE KEY-----", "KEY BLOCK-----"), pattern=_PRIVATE_KEY),
    _Form(
        "bearer-token",
        hints=("Bearer ", "bearer "),
        pattern=rf"[Bb]earer (?P<secret>{_HAS_DIGIT}[A-Za-z0-9._~+/=-]{{16,}})",
    ),
    _Form(
        "basic-auth",
        hints=("Basic ",),
        pattern=r"(?i:authorization)\W{1,8}Basic (?P<secret>[A-Za-z0-9+/]{8,}=*)",
    ),
    _Form(URL_PASSWORD_RULE, hints=("://",), pattern=_URL_PASSWORD),
    _Form("url-token", hints=("://",), pattern=rf"://(?P<secret>{_HAS_DIGIT}{_TOKEN}{{20,256}})@"),
    _Form(
        "url-credential",
        hints=(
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
        pattern=(
            rf"(?i:(?:[?&#]|&amp;)(?:{_SECRET_PARAMETER})=)"
            # A value that is a plain word, as in `?key=customer_name`, is spared.
            r"(?P<secret>(?![a-z_-]{1,24}(?![\w%.~+/=-]))[A-Za-z0-9%._~+/=-]{8,})"
        ),
    ),
]
# Headers come last, so that a value of a known form keeps that form's name.
_FORMS += [_Form(headers.RULE, headers.HINTS, pattern) for pattern in headers.PATTERNS]

_HINTS = sorted(set(itertools.chain.from_iterable(form.hints for form in _FORMS)))
# Every hint has one of these characters. The first that it has is its anchor.
_ANCHORS = "=_-.%zZA/BbkK"


class _Scanner(NamedTuple):
    """One search for all the hints that share an anchor."""

    anchor: bytes
    pattern: re.Pattern[bytes]


@functools.cache
def _compiled(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern)


@functools.cache
def _scanners() -> list[_Scanner]:
    """Return a few searches that together find every hint.

    A search is quick only if it starts with one literal character. So each starts with an anchor,
    and looks behind and ahead for the rest of its hints.
    """
    alternatives: dict[str, set[str]] = {}
    for hint in _HINTS:
        anchor = next(character for character in _ANCHORS if character in hint)
        before, _, after = hint.partition(anchor)
        around_anchor = f"(?<={re.escape(before + anchor)}){re.escape(after)}"
        alternatives.setdefault(anchor, set()).add(around_anchor)
    scanners = []
    for anchor, of_anchor in alternatives.items():
        pattern = f"{re.escape(anchor)}(?:{'|'.join(of_anchor)})"
        scanners.append(_Scanner(anchor.encode(), re.compile(pattern.encode())))
    return scanners


def may_be_in(data: bytes) -> bool:
    """Return whether the data has a hint of any form."""
    return any(anchor in data and pattern.search(data) for anchor, pattern in _scanners())


def candidates(text: str) -> list[Rule]:
    """Return the built-in rules that could match in the text."""
    if not may_be_in(text.encode(errors="replace")):
        return []
    present = {hint for hint in _HINTS if hint in text}
    return [
        Rule(form.name, _compiled(form.pattern))
        for form in _FORMS
        if not present.isdisjoint(form.hints)
    ]


def secret_spans(rule: Rule, text: str) -> Iterator[Span]:
    """Yield the range of each secret that a rule finds in the text."""
    group = rule.pattern.groupindex.get("secret", 0)
    for match in rule.pattern.finditer(text):
        span = Span.of_group(match, group)
        if span.start == span.end:
            continue
        if rule.name == URL_PASSWORD_RULE and values.is_placeholder(span.of(text)):
            continue
        yield span


def url_passwords(text: str) -> list[Span]:
    """Return the range of each password in the text's URLs."""
    if "://" not in text or "@" not in text:
        return []
    return list(secret_spans(Rule(URL_PASSWORD_RULE, _compiled(_URL_PASSWORD)), text))
