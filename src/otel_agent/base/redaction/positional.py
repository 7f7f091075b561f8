"""Passwords that are known by their place and have no name: in some commands, in SQL and in `.pgpass`."""

import re
from collections.abc import Iterator

from otel_agent.base.redaction import names, quoted, unquoted, values
from otel_agent.base.redaction.matches import Span
from otel_agent.base.redaction.names import Kind, Name

_PASSWORD = Name("password", Kind.PASSWORD)

# Quick searches of the text in lower case, for the places that are worth reading.
_FLAG = re.compile(rb"-(?<=[ ]-)(?:-user|-proxy-user|[a-z]{1,4}u[ ]|[upaw])")
_SQL = re.compile(rb"fied(?<=identified) (?:with \w{1,40} )?by ")
_PGPASS_PORT = re.compile(rb":(?:543[0-9]|6432|6543|25060|\*):")
_SEARCHES = (_FLAG, _SQL, _PGPASS_PORT)

_ARGUMENTS = r"(?:[ ][^|;\n]*)?[ ]"
_USER_FLAG = re.compile(
    r"""(?:--user|--proxy-user|-[a-zA-Z]{0,4}?[uU])[ =]?(?P<quote>["']?)[^\s:"']{0,100}+:(?!//)""",
)
_PASSWORD_FLAGS = [
    (re.compile(rf"\b(?:{programs}){_ARGUMENTS}\Z"), re.compile(flag))
    for programs, flag in (
        (r"mysql\w*|mariadb[\w-]*", r"-p(?=\S)"),  # after a space comes the name of the database
        (
            r"(?:docker|podman|helm registry|az|oc|cf) login|mongo(?:sh|dump|restore|export|import)?",
            r"-p +",
        ),
        (r"redis-cli", r"-a +"),
        (r"sqlcmd|bcp", r"-P *"),
        (r"ldap(?:search|add|modify)", r"-w +"),
    )
]
_PASSWORD_FLAGS.append((re.compile(r"\bsshpass \Z"), re.compile(r"-p *")))
_CURL = re.compile(r"\bcurl\s(?:[^|\n]|(?<=\\)\n|(?<=\\\r)\n)*\Z")
_IN_QUOTES = re.compile(r"""[^"'\\\n]{1,256}+(?=["'])""")
_PGPASS_HOST = re.compile(
    r"""(?:^|[\s:"'+→/])(?:[\w.-]++(?<!\.py)(?<!\.js)(?<!\.ts)(?<!\.log)|\*)\Z"""
)
_PGPASS_ENTRY = re.compile(r":[0-9*]+:(?:[A-Za-z_][\w-]{0,62}|\*):(?:[A-Za-z_][\w.@-]{0,62}|\*):")


def may_be_in(lowered: bytes) -> bool:
    return any(search.search(lowered) for search in _SEARCHES)


def find(text: str, lowered: bytes) -> Iterator[Span]:
    """Yield the passwords of a text. `lowered` is the text in lower case, one byte for each character."""
    for search, read in (
        (_FLAG, _after_flag),
        (_SQL, _after_identified_by),
        (_PGPASS_PORT, _in_pgpass),
    ):
        position = 0
        for hint in search.finditer(lowered):
            if hint.start() < position:
                continue
            found = read(text, hint)
            if found:
                position = found[1]
                yield found


def _after_flag(text: str, hint: re.Match[bytes]) -> Span | None:
    start = hint.start()
    user = _USER_FLAG.match(text, start)
    if user and _CURL.search(text[max(start - 4 * names.MAX_LOOK_BACK, 0) : start]):
        return _after_user(text, user)
    for command, flag in _PASSWORD_FLAGS:
        written = flag.match(text, start)
        if written is None or not command.search(names.line_before(text, start)):
            continue
        if quoted.opens_at(text, written.end()):
            return quoted.secret_at(text, written.end(), _PASSWORD, surely_opens=False)
        if not text.startswith("-", written.end()):
            return _unless_a_port(text, unquoted.word_at(text, written.end(), _PASSWORD))
    return None


def _unless_a_port(text: str, found: Span | None) -> Span | None:
    """Spare `docker run --name mysql -p3306:3306`."""
    if found and re.fullmatch(r"[0-9.]+(?::[0-9]+)+", text[found[0] : found[1]]):
        return None
    return found


def _after_user(text: str, user: re.Match[str]) -> Span | None:
    if not user["quote"]:
        if quoted.opens_at(text, user.end()):
            return quoted.secret_at(text, user.end(), _PASSWORD, surely_opens=False)
        return unquoted.word_at(text, user.end(), _PASSWORD)
    password = _IN_QUOTES.match(text, user.end())
    if password and values.is_secret(_PASSWORD, password[0]):
        return password.span()
    return None


def _after_identified_by(text: str, hint: re.Match[bytes]) -> Span | None:
    # In prose, things are "identified by 'name'" too.
    if not re.search(
        r"(?i:\b(?:create|alter) user|\bgrant) ", names.line_before(text, hint.start())
    ):
        return None
    return quoted.secret_at(text, hint.end(), _PASSWORD, surely_opens=False)


def _in_pgpass(text: str, hint: re.Match[bytes]) -> Span | None:
    """Read `host:port:database:user:password`. Only PostgreSQL's usual ports tell it from other lines with colons."""
    entry = _PGPASS_ENTRY.match(text, hint.start())
    if entry is None or not _PGPASS_HOST.search(names.line_before(text, hint.start())):
        return None
    found = unquoted.word_at(text, entry.end(), _PASSWORD)
    if found and unquoted.ends_line(text, found[1]):
        return found
    return None
