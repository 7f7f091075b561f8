"""Finding secrets whose name is itself in quotes, as in JSON and in Python's dicts.

Most patterns start at the quote that closes the name. Only the inside of a string is replaced, so
JSON stays valid.
"""

import re

from otel_agent.base.redaction import names, quoted
from otel_agent.base.redaction.matches import Span
from otel_agent.base.redaction.names import Kind, Name

# The `": ` or `" => ` after a key, with the `[` if the value is a list
_FIELD = re.compile(r"""["']\s*+(?::|=>)\s*+(?P<list>\[\s*+)?""")
# The `", "value": ` of `{"name": "DB_PASSWORD", "value": "..."}`
_VALUE_FIELD = re.compile(
    r"""["'] \s*+ , \s*+
    (?: ["'](?i:type)["'] \s*+ : \s*+ ["']\w+["'] \s*+ , \s*+ )?
    ["'] (?i:(?:parameter)?value) ["'] \s*+ : \s*+
    """,
    re.VERBOSE,
)
# The same entry in the other order, up to the name: `{"value": "...", "name": "`
_VALUE_FIELD_BEFORE = re.compile(
    r"""[{] \s*+ ["']value["'] \s*+ : \s*+ (?P<value> "[^"\\]*+" | '[^'\\]*+' )
    \s*+ , \s*+ ["'](?:name|key)["'] \s*+ : \s*+ ["'] \Z
    """,
    re.VERBOSE,
)
_NEXT_ITEM = re.compile(r"""["']\s*+,\s*+""")
_END_OF_ITEM = re.compile(r"""["']\s*+[,)\]]""")
_END_OF_PAIR = re.compile(r"""["']\s*+[)\]]""")
# The opening quote of a key, with at most one word between it and the name
_OPENS_THE_STRING = re.compile(r"""["'](?:[\w:/@$]+ ?)?\Z""")
_NEARBY_CHARACTERS = 40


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
        if name.text.startswith("--"):
            found = _argument_after_flag(text, name, next_item.end())
        else:
            found = _second_of_pair(text, name, next_item.end())
        if found:
            return found
    earlier = _VALUE_FIELD_BEFORE.search(text, max(name.start - names.MAX_LOOK_BACK, 0), name.start)
    if earlier:
        return quoted.secret_at(text, earlier.start("value"), name)
    return None


def _field(text: str, name: Name, field: re.Match[str]) -> Span | None:
    """Read the value of a field such as `"password": "..."`."""
    nearby = max(name.start - _NEARBY_CHARACTERS, 0)
    ends_a_sentence = not _OPENS_THE_STRING.search(text, nearby, name.start)
    is_a_choice = text.endswith(('? "', "? '"), 0, name.start)  # hidden ? "password" : "text"
    if field["list"] or ends_a_sentence or is_a_choice:
        name = name.with_kind(Kind.AMBIGUOUS)
    found = quoted.secret_at(text, field.end(), name)
    if found and _is_a_models_token(text, name, found):
        return None
    return found


def _is_a_models_token(text: str, name: Name, value: Span) -> bool:
    """Return whether the field is a token in the log probabilities of a model's reply."""
    if name.text != "token":
        return False
    around = text[max(name.start - _NEARBY_CHARACTERS, 0) : value.end + _NEARBY_CHARACTERS]
    return "logprob" in around.lower() or '"bytes"' in around


def _argument_after_flag(text: str, name: Name, position: int) -> Span | None:
    """Read the value in a list of arguments such as `["--password", "..."]`."""
    is_another_flag = text.startswith("-", position + 1)
    if is_another_flag:
        return None
    found = quoted.secret_at(text, position, name)
    if found and _END_OF_ITEM.match(text, found.end):
        return found
    return None


def _second_of_pair(text: str, name: Name, position: int) -> Span | None:
    """Read the value in a pair such as `define("DB_PASSWORD", "...")`."""
    # The two characters before the name's opening quote
    opening = text[max(name.start - 3, 0) : max(name.start - 1, 0)].strip()
    if not opening.endswith(("(", "[")):
        return None
    # Most such pairs are lists of names.
    is_a_setting = opening.endswith("(") and name.text.isupper()
    if not is_a_setting:
        name = name.with_kind(Kind.AMBIGUOUS)
    found = quoted.secret_at(text, position, name)
    if found and _END_OF_PAIR.match(text, found.end):
        return found
    return None
