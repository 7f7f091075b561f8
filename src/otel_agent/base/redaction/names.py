"""Finding the names whose value is a secret, such as `DB_PASSWORD` or `clientSecret`."""

import enum
import functools
import re
import string
from collections.abc import Iterator
from typing import NamedTuple

from otel_agent.base.redaction.matches import MARKER_OPENING

MAX_NAME_LENGTH = 80
MAX_LOOK_BACK = 200  # how many characters before a name are read for its context


class Kind(enum.Enum):
    """The kind of secret that a name stands for. It decides which values count as secrets."""

    PASSWORD = enum.auto()  # any value, even one word
    KEY = enum.auto()  # any value of some length
    AMBIGUOUS = enum.auto()  # only a value that looks generated: `token` is also a lexer's word


class Name(NamedTuple):
    """A secret's name, and its place in a text."""

    text: str
    kind: Kind
    start: int = 0
    end: int = 0

    def with_kind(self, kind: Kind) -> "Name":
        """Return the same name with another kind, as its context may call for."""
        return self._replace(kind=kind)


def word_set(words: str) -> frozenset[str]:
    """Return the set of the words in a text. It keeps long lists of words easy to read."""
    return frozenset(words.split())


_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[0-9]+")
# A noun at the end of a longer word, as in `PGPASSWORD` or `accesstoken`
_JOINED_WORD = re.compile(
    r"(?P<qualifier>.+?)(?P<noun>password|passwd|passphrase|secret|token|key)"
)

# A name is read as qualifiers and then a noun: `db_password` has the qualifier "db".
_PASSWORDS = word_set("password passwd passphrase requirepass storepass keypass sshpass masterauth")
_SHORT_PASSWORDS = word_set("pass pwd pw")
_OTHER_NOUNS = word_set("secret token key auth credential credentials")
_NOUNS = _PASSWORDS | _SHORT_PASSWORDS | _OTHER_NOUNS
# These may follow the noun without changing what is meant. Other endings do change it, as in
# `password_file` and `token_type`.
_NEUTRAL_ENDINGS = word_set("""
    base data value string str text plain plaintext raw hex b confirm confirmation prod production
    dev development staging stage test live local old new primary secondary
""")
# In a variable such as API_KEY_OPENAI, a word follows the noun. If it is one of these, the value
# only describes the secret.
_DESCRIBING_ENDINGS = word_set("""
    id ids name names file path dir url uri endpoint host arn ref type hash digest version prefix
    suffix header field pattern regex re format chars alphabet algorithm sock user username email
    provider method mode domain model expiry expires expiration ttl at date time length limit count
    fingerprint sha tenant audience issuer
""")
# With these before it, a password is the subject of a setting, a message or an action.
_ABOUT_A_PASSWORD = word_set("""
    has is use show hide ask prompt require allow enable forgot reset change update set check
    validate verify invalid wrong incorrect missing empty no without min max label error err msg
    hashed enter
""")
# After one of these, "pass" and "pw" surely mean a password.
_PASSWORD_OWNERS = word_set("""
    db database mysql pg postgres redis mongo rabbitmq smtp mail email ftp ldap proxy admin root
    user login auth ssh become vault keystore wifi default
""")
_KEY_QUALIFIERS = word_set("""
    api secret access private account signing encryption master license licence subscription auth
    shared
""")
_AMBIGUOUS_KEY_QUALIFIERS = word_set("""
    app application client consumer service admin session storage primary secondary hmac aes jwt
    crypto webhook deploy write integration preshared role openai azure anthropic stripe sendgrid
    mailgun
""")
_PUBLIC_KEY_QUALIFIERS = word_set("""
    public pub publishable site cache idempotency partition sort row range hash foreign object s
    bucket file gpg host routing project issue lookup dedup group lock kms
""")
_SECRET_QUALIFIERS = word_set("client api app jwt consumer webhook signing shared")
_TOKEN_QUALIFIERS = word_set(
    "api access refresh auth oauth bearer secret private security personal bot"
)
_HARMLESS_TOKEN_QUALIFIERS = word_set("""
    page paging pagination next nextpage prev previous continuation continue cursor scroll marker
    sync delta skip resume start starting end forward backward from to idempotency request change
    update creation progress cancel cancellation lock max min per first last stop eos bos pad unk
    sep cls mask special input output base quote buy sell key
""")

_NAME_CHARACTERS = (string.ascii_letters + string.digits + "_.-").encode()
# The rest of a name after its noun, in lower case
_ENDING = rb"(?:value|string|data|base|confirm|confirmation)?(?![a-z])[a-z0-9_-]{0,40}+"
# These find "pass", "pw", "secret", "credential", "key", "token" and "auth". One search for each
# opening literal is several times quicker than one search for all of them.
_SEARCHES = [
    re.compile(noun + _ENDING)
    for noun in (
        rb"pass(?:word|wd|phrase)?",
        rb"w(?<=pw)d?",
        rb"cre(?:t(?<=secret)|dentials?)",
        rb"k(?:ey|en(?<=token))",
        rb"uth(?<=auth)",
    )
]
# The "app.env-12-" of grep or the "-" of diff. They look like a part of the name, but are not.
_DASHED_PREFIX = re.compile(r"(?:[\w.-]*-)?[0-9]+-(?=[A-Za-z_])|(?<![^\n])-(?!-)")
# A qualifier with a space after it, as in "API key: ..."
_SPACED_QUALIFIER = re.compile(r"(?i:\b(?:api|access|secret|client|auth|license|refresh) )\Z")
_MAX_SPACED_QUALIFIER_LENGTH = 8


def words_of(name: str) -> list[str]:
    """Split snake_case, kebab-case or camelCase into lower-case words and numbers."""
    return [word.lower() for word in _WORD.findall(name)]


def may_be_in(lowered: bytes) -> bool:
    """Return whether a text in lower case has a noun that can end a secret's name."""
    return any(search.search(lowered) for search in _SEARCHES)


def find(text: str, lowered: bytes) -> Iterator[Name]:
    """Yield the names of secrets in a text, in order.

    `lowered` is the text in lower case, with one byte for each character.
    """
    ends: set[int] = set()
    for search in _SEARCHES:
        ends.update(found.end() for found in search.finditer(lowered))
    for end in sorted(ends):
        start = _start_of_name(text, lowered, end)
        kind = kind_of(text[start:end])
        if kind and not text.endswith(MARKER_OPENING, 0, start):
            yield Name(text[start:end], kind, start, end)


def _start_of_name(text: str, lowered: bytes, end: int) -> int:
    """Return where the name that ends at `end` starts."""
    window_start = max(end - MAX_NAME_LENGTH, 0)
    before_the_name = lowered[window_start:end].rstrip(_NAME_CHARACTERS)
    start = window_start + len(before_the_name)
    starts_in_an_escape = text.endswith("\\", 0, start) and text[start] in "nrt"
    if starts_in_an_escape:
        start += 1
    if "-" in text[start:end]:
        prefix = _DASHED_PREFIX.match(text, start, end)
        if prefix:
            return prefix.end()
        return start
    qualifier = _SPACED_QUALIFIER.search(text, max(start - _MAX_SPACED_QUALIFIER_LENGTH, 0), start)
    if qualifier:
        return qualifier.start()
    return start


def line_before(text: str, position: int) -> str:
    """Return what precedes a position on its line, up to a limit."""
    return text[max(position - MAX_LOOK_BACK, 0) : position].rpartition("\n")[2]


@functools.lru_cache(maxsize=1024)
def kind_of(name: str) -> Kind | None:
    """Return the kind of secret that a name stands for, or None if it stands for none."""
    words = _meaningful_words(name)
    if not words:
        return None
    is_aws_idempotency_key = words[-2:] == ["client", "token"] and "_" not in name
    if is_aws_idempotency_key:
        return None
    is_variable = name.isupper()
    if words[-1] in _NOUNS:
        return _kind_of_noun(words[-1], words[:-1], is_variable=is_variable)
    if is_variable and _begins_with_a_secret(words):
        return Kind.AMBIGUOUS
    return None


def _meaningful_words(name: str) -> list[str]:
    """Split a name into words, and drop its numbers and its neutral endings."""
    words = []
    for word in words_of(name):
        if not word.isdigit():
            words += _split_joined(word)
    while words and words[-1] in _NEUTRAL_ENDINGS:
        words.pop()
    return words


def _split_joined(word: str) -> list[str]:
    """Split a word such as "pgpassword" into its qualifier and its noun."""
    joined = _JOINED_WORD.fullmatch(word)
    if joined:
        return [joined["qualifier"], joined["noun"]]
    return [word]


def _begins_with_a_secret(words: list[str]) -> bool:
    """Return whether the words are a secret's name and one more word, as in API_KEY_OPENAI."""
    if len(words) < 2 or words[-1] in _DESCRIBING_ENDINGS:
        return False
    if words[-2] not in _NOUNS:
        return False
    return _kind_of_noun(words[-2], words[:-2], is_variable=True) is not None


def _kind_of_noun(noun: str, qualifiers: list[str], *, is_variable: bool) -> Kind | None:
    """Return the kind of secret that a noun stands for after these qualifiers.

    `is_variable` says that the name is in capitals, as an environment variable's is.
    """
    nearest = qualifiers[-1] if qualifiers else ""
    if noun in _PASSWORDS:
        if _ABOUT_A_PASSWORD.intersection(qualifiers):
            return Kind.AMBIGUOUS
        return Kind.PASSWORD
    if noun in _SHORT_PASSWORDS:
        return _kind_of_short_password(noun, nearest, is_variable=is_variable)
    if noun == "key":
        return _kind_of_key(nearest, is_variable=is_variable)
    if noun == "token":
        return _kind_of_token(nearest, is_variable=is_variable)
    if noun == "secret":
        if is_variable or nearest in _SECRET_QUALIFIERS:
            return Kind.KEY
        return Kind.AMBIGUOUS  # often the name of a secret that is kept elsewhere
    return Kind.AMBIGUOUS


def _kind_of_short_password(noun: str, qualifier: str, *, is_variable: bool) -> Kind | None:
    """Return the kind of a name that ends in "pass", "pwd" or "pw"."""
    if qualifier in _PASSWORD_OWNERS or noun == "pwd":
        return Kind.PASSWORD
    if is_variable and qualifier:
        return Kind.KEY
    if qualifier:  # as in "first_pass"
        return None
    return Kind.AMBIGUOUS


def _kind_of_key(qualifier: str, *, is_variable: bool) -> Kind | None:
    """Return the kind of a name that ends in "key"."""
    if qualifier in _KEY_QUALIFIERS:
        return Kind.KEY
    if qualifier in _AMBIGUOUS_KEY_QUALIFIERS:
        return Kind.AMBIGUOUS
    if not qualifier or qualifier in _PUBLIC_KEY_QUALIFIERS:
        return None
    if is_variable:
        return Kind.AMBIGUOUS
    return None


def _kind_of_token(qualifier: str, *, is_variable: bool) -> Kind | None:
    """Return the kind of a name that ends in "token"."""
    if qualifier in _HARMLESS_TOKEN_QUALIFIERS:
        return None
    if qualifier in _TOKEN_QUALIFIERS:
        return Kind.KEY
    if is_variable and qualifier:
        return Kind.KEY
    return Kind.AMBIGUOUS
