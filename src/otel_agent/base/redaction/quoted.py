"""Reading a value that is written in quotes."""

import re

from otel_agent.base.redaction import values
from otel_agent.base.redaction.matches import Span
from otel_agent.base.redaction.names import Name

_OPENING = re.compile(r"""(?:[bBrRuUfN@]|SecretStr\()?(?P<quote>"{3}|'{3}|["'`])""")
_CONTENTS = {
    '"': re.compile(r'(?:[^"\\\n]++|\\.)*+'),
    "'": re.compile(r"(?:[^'\\\n]++|\\.|''(?=\w))*+"),  # YAML and SQL double a quote to escape it
    "`": re.compile(r"[^`\s]*+"),  # with a space it is a command of the shell
}
# The quote that seemed to open the value closed another string, as in input("Password: ") or "?token=" + token.
_AFTER_A_STRING = re.compile(
    r"""[\s,;:]|[)\]}](?!\w)|[+.%]\s|\+[\w.()]{1,40}(?:\+["']|\))|\.\w+\(|/?>|\\[nr]"""
)
_END_OF_A_JSON_STRING = re.compile(r'(?<!\\)"(?:[,:] ?"|[}\]])')


def opens_at(text: str, position: int) -> bool:
    return _OPENING.match(text, position) is not None


def secret_at(text: str, position: int, name: Name, *, surely_opens: bool = True) -> Span | None:
    """Return the inside of the string that opens at the position, if that is a secret."""
    opening = _OPENING.match(text, position)
    if opening is None:
        return None
    start = opening.end()
    if not surely_opens and _AFTER_A_STRING.match(text, start):
        return None
    quote = opening["quote"][0]
    contents = _CONTENTS[quote].match(text, start)
    if contents is None:
        return None
    value = contents[0]
    if not text.startswith(quote, contents.end()):
        # Output is often cut off, also in the middle of a key.
        value = value.rstrip("\r")
        if quote == "`" or not values.looks_generated(value[: values.MAX_JUDGED_LENGTH]):
            return None
    if _END_OF_A_JSON_STRING.search(value):
        return None
    if not values.is_secret(name, value):
        return None
    return start, start + len(value)
