"""Finding passwords that only their place reveals: in some commands, in SQL and in `.pgpass`."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from otel_agent.base.redaction import names, quoted, unquoted, values
from otel_agent.base.redaction.matches import Span
from otel_agent.base.redaction.names import Kind, Name

# These values have no name, so they are judged as if they had this one.
_PASSWORD = Name("password", Kind.PASSWORD)

# Quick searches of the text in lower case, for the places that are worth reading.
_FLAG = re.compile(rb"-(?<=[ ]-)(?:-user|-proxy-user|[a-z]{1,4}u[ ]|[upaw])")
_SQL = re.compile(rb"fied(?<=identified) (?:with \w{1,40} )?by ")
_PGPASS_PORT = re.compile(rb":(?:543[0-9]|6432|6543|25060|\*):")
_SEARCHES = (_FLAG, _SQL, _PGPASS_PORT)

# curl's flag and the user's name, up to the password: `-u admin:` or `--user "admin:`
_USER_FLAG = re.compile(
    r"""(?:--user|--proxy-user|-[a-zA-Z]{0,4}?[uU])[ =]?(?P<quote>["']?)[^\s:"']{0,100}+:(?!//)""",
)
# A curl command up to the end of the searched text, with any lines that a backslash continues
_CURL = re.compile(r"\bcurl\s(?:[^|\n]|(?<=\\)\n|(?<=\\\r)\n)*\Z")
_CURL_LOOK_BACK = 4 * names.MAX_LOOK_BACK
_UP_TO_CLOSING_QUOTE = re.compile(r"""[^"'\\\n]{1,256}+(?=["'])""")
# `3306:3306` or `127.0.0.1:80:8080`
_PORT_MAPPING = re.compile(r"[0-9.]+(?::[0-9]+)+")
_SQL_STATEMENT = re.compile(r"(?i:\b(?:create|alter) user|\bgrant) ")
# The host that opens a line of .pgpass. A file's name there is the output of grep.
_PGPASS_HOST = re.compile(
    r"""(?:^|[\s:"'+→/])(?:[\w.-]++(?<!\.py)(?<!\.js)(?<!\.ts)(?<!\.log)|\*)\Z"""
)
# The `:port:database:user:` between the host and the password
_PGPASS_ENTRY = re.compile(r":[0-9*]+:(?:[A-Za-z_][\w-]{0,62}|\*):(?:[A-Za-z_][\w.@-]{0,62}|\*):")


class _PasswordFlag(NamedTuple):
    """A short flag that takes a password in certain commands."""

    command: re.Pattern[str]  # matches the line up to the flag
    flag: re.Pattern[str]  # matches from the flag up to the password


def _flag_of(programs: str, flag: str) -> _PasswordFlag:
    """Describe a flag that may stand anywhere among the arguments of these programs."""
    other_arguments = r"(?:[ ][^|;\n]*)?[ ]"
    return _PasswordFlag(re.compile(rf"\b(?:{programs}){other_arguments}\Z"), re.compile(flag))


_PASSWORD_FLAGS = [
    _flag_of(r"mysql\w*|mariadb[\w-]*", r"-p(?=\S)"),  # after a space comes the database's name
    _flag_of(r"(?:docker|podman|helm registry|az|oc|cf) login", r"-p +"),
    _flag_of(r"mongo(?:sh|dump|restore|export|import)?", r"-p +"),
    _flag_of(r"redis-cli", r"-a +"),
    _flag_of(r"sqlcmd|bcp", r"-P *"),
    _flag_of(r"ldap(?:search|add|modify)", r"-w +"),
    # Only as the first argument: a later -p belongs to the command that sshpass runs.
    _PasswordFlag(re.compile(r"\bsshpass \Z"), re.compile(r"-p *")),
]


def may_be_in(lowered: bytes) -> bool:
    """Return whether a text in lower case has a place that can hold a password."""
    return any(search.search(lowered) for search in _SEARCHES)


def find(text: str, lowered: bytes) -> Iterator[Span]:
    """Yield the passwords in a text.

    `lowered` is the text in lower case, with one byte for each character.
    """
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
                position = found.end
                yield found


def _after_flag(text: str, hint: re.Match[bytes]) -> Span | None:
    """Read the password after a flag, as in `curl -u admin:...` or `mysql -p...`."""
    start = hint.start()
    user = _USER_FLAG.match(text, start)
    if user and _CURL.search(text[max(start - _CURL_LOOK_BACK, 0) : start]):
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
    """Return `found`, unless it maps a port as in `docker run --name mysql -p3306:3306`."""
    if found and _PORT_MAPPING.fullmatch(found.of(text)):
        return None
    return found


def _after_user(text: str, user: re.Match[str]) -> Span | None:
    """Read the password of curl's `user:password`, where quotes may enclose it or the pair."""
    if not user["quote"]:
        if quoted.opens_at(text, user.end()):
            return quoted.secret_at(text, user.end(), _PASSWORD, surely_opens=False)
        return unquoted.word_at(text, user.end(), _PASSWORD)
    password = _UP_TO_CLOSING_QUOTE.match(text, user.end())
    if password and values.is_secret(_PASSWORD, password[0]):
        return Span.of_group(password)
    return None


def _after_identified_by(text: str, hint: re.Match[bytes]) -> Span | None:
    """Read the password in SQL's `CREATE USER ... IDENTIFIED BY '...'`."""
    # In prose, things are "identified by 'name'" too.
    if not _SQL_STATEMENT.search(names.line_before(text, hint.start())):
        return None
    return quoted.secret_at(text, hint.end(), _PASSWORD, surely_opens=False)


def _in_pgpass(text: str, hint: re.Match[bytes]) -> Span | None:
    """Read the password in a line `host:port:database:user:password`.

    Only PostgreSQL's usual ports tell such a line from others with colons.
    """
    entry = _PGPASS_ENTRY.match(text, hint.start())
    if entry is None or not _PGPASS_HOST.search(names.line_before(text, hint.start())):
        return None
    found = unquoted.word_at(text, entry.end(), _PASSWORD)
    if found and unquoted.ends_line(text, found.end):
        return found
    return None
