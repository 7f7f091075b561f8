"""Telling whether a setting that cannot be read was meant to be a limit. The program must not run without one."""

import difflib
import re

from otel_agent.rules.limits import LEAST

_PLAIN_NAMES = [
    name.replace("_", "")
    for name in (*LEAST, "max_session_cost_usd", "max_cost", "budgets", "limits")
]
_OTHER_WORDING = re.compile(
    r"(cost|spend|spending|usd|budget)(limit|cap|max)|(limit|cap|max)(daily|monthly)?(cost|spend|usd|budget|dollar)"
    r"|^(daily|monthly)(budget|limit|cap)"
)
_COMMENT = re.compile(r"#.*")
# A name that opens a line or a table, or stands before an equals sign
_NAME_IN_FILE = re.compile(r"""^[^\w\n]*+([\w-]+)|(?<![\w-])([\w-]++)["']?[ \t]*=""", re.MULTILINE)


def is_meant_as_a_limit(name: str) -> bool:
    """Whether a setting's name is that of a limit or of the budgets, perhaps mistyped."""
    plain = re.sub(r"[^a-z]", "", name.lower())
    return bool(
        _OTHER_WORDING.search(plain)
        or difflib.get_close_matches(plain, _PLAIN_NAMES, n=1, cutoff=0.78)
    )


def names_a_limit(value: object) -> bool:
    """Whether a part of the file has the name of a limit among its keys, at any depth."""
    if isinstance(value, list):
        return any(map(names_a_limit, value))
    if isinstance(value, dict):
        return any(is_meant_as_a_limit(name) or names_a_limit(part) for name, part in value.items())
    return False


def seems_to_set_a_limit(content: bytes) -> bool:
    """Whether a file that is not valid TOML names a limit outside its comments."""
    text = content.decode("ascii", errors="ignore").replace("\0", "")  # which also reads UTF-16
    names = {"".join(groups) for groups in _NAME_IN_FILE.findall(_COMMENT.sub("", text))}
    return any(map(is_meant_as_a_limit, names))
