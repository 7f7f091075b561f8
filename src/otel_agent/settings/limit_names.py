"""Telling whether a setting that cannot be read was meant to be a limit.

A program must not run without a limit that its user tried to set.
"""

import difflib
import re

from otel_agent.rules.limits import MIN_VALUES

_LIMIT_NAMES = (*MIN_VALUES, "max_session_cost_usd", "max_cost", "budgets", "limits")
_LIMIT_NAMES_AS_LETTERS = [name.replace("_", "") for name in _LIMIT_NAMES]
_MIN_SIMILARITY = 0.78
# Other ways to name a limit, in letters only: "spendlimit", "maxdailycost" or "monthlybudget"
_OTHER_WORDING = re.compile(
    r"(cost|spend|spending|usd|budget)(limit|cap|max)"
    r"|(limit|cap|max)(daily|monthly)?(cost|spend|usd|budget|dollar)"
    r"|^(daily|monthly)(budget|limit|cap)"
)
_COMMENT = re.compile(r"#.*")
# A name that opens a line or a table, or stands before an equals sign
_NAME_IN_FILE = re.compile(r"""^[^\w\n]*+([\w-]+)|(?<![\w-])([\w-]++)["']?[ \t]*=""", re.MULTILINE)


def is_meant_as_a_limit(name: str) -> bool:
    """Return whether a name is that of a limit or of the budgets, perhaps mistyped."""
    letters = re.sub(r"[^a-z]", "", name.lower())
    if _OTHER_WORDING.search(letters):
        return True
    close = difflib.get_close_matches(letters, _LIMIT_NAMES_AS_LETTERS, n=1, cutoff=_MIN_SIMILARITY)
    return bool(close)


def names_a_limit(value: object) -> bool:
    """Return whether a part of the file has a limit's name among its keys, at any depth."""
    if isinstance(value, list):
        return any(map(names_a_limit, value))
    if isinstance(value, dict):
        return any(is_meant_as_a_limit(name) or names_a_limit(part) for name, part in value.items())
    return False


def seems_to_set_a_limit(content: bytes) -> bool:
    """Return whether a file that is not valid TOML names a limit outside its comments."""
    # Dropping the zero bytes makes UTF-16 readable too.
    text = content.decode("ascii", errors="ignore").replace("\0", "")
    without_comments = _COMMENT.sub("", text)
    names = {found[1] or found[2] for found in _NAME_IN_FILE.finditer(without_comments)}
    return any(is_meant_as_a_limit(name) for name in names)
