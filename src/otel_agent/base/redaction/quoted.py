"""Reading a value that is written in quotes."""

import re

from otel_agent.base.redaction import values
from otel_agent.base.redaction.matches import Span
from otel_agent.base.redaction.names import Name

# An opening quote, with its prefix as in `b"`, `N'` or `SecretStr("`
_OPENING = re.compile(r"""(?:[bBrRuUfN@]|SecretStr\()?(?P<quote>"{3}|'{3}|["'`])""")
# The inside of a string, for each kind of quote
_CONTENTS = {
    '"': re.compile(r'(?:[^"\\\n]++|\\.)*+'),
    "'": re.compile(r"(?:[^'\\\n]++|\\.|''(?=\w))*+"),  # YAML and SQL double a quote to escape it
    "`": re.compile(r"[^`\s]*+"),  # with a space it is a command of the shell
}
# What follows a quote that seems to open the value, but really closes another string, as in
# `input("Password: ")` or `"?token=" + token`
_AFTER_A_STRING = re.compile(
    r"""[\s,;:]|[)\]}](?!\w)|[+.%]\s|\+[\w.()]{1,40}(?:\+["']|\))|\.\w+\(|/?>|\\[nr]"""
)
# The `", "` or `"}` that shows that a value has run past the JSON string which holds it
_END_OF_A_JSON_STRING = re.compile(r'(?<!\\)"(?:[,:] ?"|[}\]])')


def opens_at(text: str, position: int) -> bool:
    """Return whether a string opens at the position."""
    return _OPENING.match(text, position) is not None


def secret_at(text: str, position: int, name: Name, *, surely_opens: bool = True) -> Span | None:
    """Return the inside of the string that opens at the position, if that is a secret.

    Without `surely_opens`, the quote may also be the end of another string.
    """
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
    is_closed = text.startswith(quote, contents.end())
    if not is_closed:
        # Output is often cut off, also in the middle of a key.
        value = value.rstrip("\r")
        if quote == "`" or not values.looks_generated(value[: values.MAX_JUDGED_LENGTH]):
            return None
    if _END_OF_A_JSON_STRING.search(value):
        return None
    if not values.is_secret(name, value):
        return None
    return Span(start, start + len(value))
