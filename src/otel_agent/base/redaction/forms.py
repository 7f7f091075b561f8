"""The well-known forms of secrets."""

import re

# A key starts a word, also after an escape such as \n in JSON that is held in a string, or %20 in a URL.
_START = r"(?:(?<![A-Za-z0-9])|(?<=\\[nrt])|(?<=%[0-9A-F]{2}))"
_TOKEN = r"[A-Za-z0-9_-]"
_HAS_DIGIT = rf"(?={_TOKEN}{{0,200}}\d)"
_NOT_PROSE = rf"(?={_TOKEN}{{0,200}}[\dA-Z])"  # spares "sk-learn-is-a-machine-learning-library"

HEADER_RULE = "credential-header"
HEADERS = (
    *("authorization", "proxy-authorization", "cookie", "set-cookie", "api-key", "x-api-key", "x-goog-api-key"),
    *("ocp-apim-subscription-key", "private-token", "x-auth-token", "x-access-token", "x-amz-security-token"),
)
_HEADER_HINTS = ("orization", "ORIZATION", "ookie", "OOKIE", "-key", "-Key", "-KEY", "-token", "-Token", "-TOKEN")
_HEADER = rf"(?i:{'|'.join(HEADERS)})"
_SCHEME = r"(?i:(?:bearer|basic|token|digest|apikey|bot) )?+"
# "authorization" and "cookie" are also plain words, as in {"authorization": "pending"}.
_NO_PLAIN_FIELD = r"""(?!(?i:authorization["']\s*:\s*["'][a-z_]{1,16}["']|cookie["']\s*:\s*["'][^="']*["']))"""


def _header_field(quote: str) -> str:
    """`"name": "value"`, also with the value in a list, or under a key of its own."""
    between = rf"{quote}\s*(?::\s*(?:\[\s*)?|,\s*{quote}value{quote}\s*:\s*){quote}"
    value = rf"(?P<secret>(?!\[REDACTED:)(?:[^{quote}\\]|\\.)++)"
    return rf"{quote}{_NO_PLAIN_FIELD}{_HEADER}{between}{_SCHEME}{value}"


HEADER_IN_JSON = re.compile(_header_field('"').encode())
_NOT_FOR_PAGING = r"(?![\w.-]{0,40}?(?:page|next|continuation|cursor|sync))"
_SECRET_PARAMETER = (
    rf"key|sig|{_NOT_FOR_PAGING}[\w.-]{{0,40}}?"
    r"(?:(?:api|access|private|secret|subscription)[_-]?key|token|signature|secret|password)"
)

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
        ("key=", "Key=", "KEY=", "token=", "Token=", "TOKEN=", "sig=", "ignature=", "ecret=", "assword=", "%3D"),
        rf"(?i:(?:[?&#]|&amp;)(?:{_SECRET_PARAMETER})=)"
        r"(?P<secret>(?![a-z_-]{1,24}(?![\w%.~+/=-]))[A-Za-z0-9%._~+/=-]{8,})",
    ),
}
# They come last, so that a value of a known form keeps that form's name.
_HEADER_PATTERNS = (
    _header_field('"'),
    _header_field("'"),
    rf"(?<![\w-]){_HEADER}: ?{_SCHEME}(?P<secret>(?=[\w.~+/=-]{{0,200}}\d)[\w.~+/=-]{{8,}})",  # as curl takes it
)
_COMPILED = [(name, hints, re.compile(pattern)) for name, (hints, pattern) in _RULES.items()]
_COMPILED += [(HEADER_RULE, _HEADER_HINTS, re.compile(pattern)) for pattern in _HEADER_PATTERNS]


def _scanners() -> list[tuple[bytes, re.Pattern[bytes]]]:
    """All hints in a few passes: a search is quick only from one literal character, so hints share theirs."""
    by_anchor: dict[str, set[str]] = {}
    for hint in (hint for _, hints, _ in _COMPILED for hint in hints):
        anchor = next(character for character in "=_-.%zZA/BbkK" if character in hint)
        before, _, after = map(re.escape, hint.partition(anchor))
        by_anchor.setdefault(anchor, set()).add(f"(?<={before}{re.escape(anchor)}){after}")
    return [(a.encode(), re.compile(f"{re.escape(a)}(?:{'|'.join(rest)})".encode())) for a, rest in by_anchor.items()]


_SCANNERS = _scanners()


def may_be_in(data: bytes) -> bool:
    return any(anchor in data and scanner.search(data) for anchor, scanner in _SCANNERS)


def candidates(text: str) -> list[tuple[str, re.Pattern[str]]]:
    """The rules that could match, by name."""
    return [(name, pattern) for name, hints, pattern in _COMPILED for hint in hints if hint in text]
