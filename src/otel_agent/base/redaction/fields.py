"""Secrets whose name is itself in quotes: the fields of JSON, of Python's dicts and of their like.

Each pattern starts at the quote that closes the name, and only the inside of a string is replaced. So JSON stays valid.
"""

import re

from otel_agent.base.redaction import names, quoted
from otel_agent.base.redaction.matches import Span
from otel_agent.base.redaction.names import Kind, Name

_FIELD = re.compile(r"""["']\s*+(?::|=>)\s*+(?P<list>\[\s*+)?""")
_VALUE_FIELD = re.compile(
    r"""["'] \s*+ , \s*+
    (?: ["'](?i:type)["'] \s*+ : \s*+ ["']\w+["'] \s*+ , \s*+ )?
    ["'] (?i:(?:parameter)?value) ["'] \s*+ : \s*+
    """,
    re.VERBOSE,
)
_VALUE_FIELD_BEFORE = re.compile(
    r"""[{] \s*+ ["']value["'] \s*+ : \s*+ (?P<value> "[^"\\]*+" | '[^'\\]*+' )
    \s*+ , \s*+ ["'](?:name|key)["'] \s*+ : \s*+ ["'] \Z
    """,
    re.VERBOSE,
)
_NEXT_ITEM = re.compile(r"""["']\s*+,\s*+""")
_END_OF_ITEM = re.compile(r"""["']\s*+[,)\]]""")
_END_OF_PAIR = re.compile(r"""["']\s*+[)\]]""")
_OPENS_THE_STRING = re.compile(r"""["'](?:[\w:/@$]+ ?)?\Z""")


def secret_after(text: str, name: Name) -> Span | None:
    """Return the value that belongs to a name in quotes, if it is a secret."""
    field = _FIELD.match(text, name.end)
    if field:
        return _field(text, name, field)
    value_field = _VALUE_FIELD.match(text, name.end)
    if value_field:
        return quoted.secret_at(text, value_field.end(), name)
    next_item = _NEXT_ITEM.match(text, name.end)
    if next_item:
        found = _next_item(text, name, next_item.end())
        if found:
            return found
    earlier = _VALUE_FIELD_BEFORE.search(text, max(name.start - names.MAX_LOOK_BACK, 0), name.start)
    if earlier:
        return quoted.secret_at(text, earlier.start("value"), name)
    return None


def _field(text: str, name: Name, field: re.Match[str]) -> Span | None:
    ends_a_sentence = not _OPENS_THE_STRING.search(text, max(name.start - 40, 0), name.start)
    is_a_choice = text.endswith(('? "', "? '"), 0, name.start)  # hidden ? "password" : "text"
    if field["list"] or ends_a_sentence or is_a_choice:
        name = name._replace(kind=Kind.AMBIGUOUS)
    found = quoted.secret_at(text, field.end(), name)
    if found and _is_a_models_token(text, name, found):
        return None
    return found


def _is_a_models_token(text: str, name: Name, value: Span) -> bool:
    """Whether the field is one of a reply's log probabilities."""
    if name.text != "token":
        return False
    around = text[max(name.start - 40, 0) : value[1] + 40]
    return "logprob" in around.lower() or '"bytes"' in around


def _next_item(text: str, name: Name, position: int) -> Span | None:
    """Read `["--password", "..."]`, or a pair such as `define("DB_PASSWORD", "...")`."""
    if name.text.startswith("--"):
        if text.startswith("-", position + 1):
            return None
        found = quoted.secret_at(text, position, name)
        if found and _END_OF_ITEM.match(text, found[1]):
            return found
        return None
    opening = text[max(name.start - 3, 0) : max(name.start - 1, 0)].strip()
    if not opening.endswith(("(", "[")):
        return None
    # Most such pairs are lists of names.
    is_a_setting = opening.endswith("(") and name.text.isupper()
    if not is_a_setting:
        name = name._replace(kind=Kind.AMBIGUOUS)
    found = quoted.secret_at(text, position, name)
    if found and _END_OF_PAIR.match(text, found[1]):
        return found
    return None
