"""The changes that a what-if can make, and how they are written on the command line."""

import difflib
import re
from collections.abc import Iterable
from typing import NamedTuple

DROP_TOOLS = "drop-tools"
CAP_RESULTS = "cap-results"
COMPACT_AT = "compact-at"
KEEP_RESULTS = "keep-results"
MODEL = "model"
CACHE = "cache"
# Changes are made in this order, whatever the order in which they were given.
ORDER = (DROP_TOOLS, CAP_RESULTS, COMPACT_AT, KEEP_RESULTS, MODEL, CACHE)
KNOWN = (
    "cache=on",
    "cache=1h",
    "drop-tools=unused",
    "cap-results=N",
    "cap-results=TOOL:N",
    "keep-results=N",
    "compact-at=N",
    "model=NAME",
)

_WORDS = {CACHE: ("on", "1h"), DROP_TOOLS: ("unused",)}
_LEAST = {CAP_RESULTS: 1, KEEP_RESULTS: 0, COMPACT_AT: 100}
_NUMBER = re.compile(r"([0-9]{1,12}|[0-9]{1,3}(?:[,_][0-9]{3}){1,3})(k?)", re.IGNORECASE)
_BETWEEN_CHANGES = re.compile(r",(?![0-9])")  # but not in "cap-results=1,000"


class Change(NamedTuple):
    """Describes one change, such as `cap-results=run_tests:500`."""

    name: str
    word: str = ""  # the model, the tool or the setting, if it has one
    number: int | None = None
    # For `drop-tools`, those that are unused. For `cap-results`, those with a cap of their own.
    tools: tuple[str, ...] = ()

    def __str__(self) -> str:
        values = [self.word, "" if self.number is None else str(self.number)]
        return f"{self.name}={':'.join(value for value in values if value)}"


Changes = tuple[Change, ...]


def parse(given: Iterable[str]) -> Changes:
    """Read changes, of which each text may hold several with commas. Raises ValueError."""
    by_subject: dict[tuple[str, str], Change] = {}
    for text in given:
        for piece in _BETWEEN_CHANGES.split(text):
            change = _parse_one(piece.strip())
            subject = (change.name, change.word if change.name == CAP_RESULTS else "")
            other = by_subject.setdefault(subject, change)
            if other != change:
                raise ValueError(f"{other} and {change} contradict each other; give one of them")
    any_tool = (CAP_RESULTS, "")
    if any_tool in by_subject:
        with_own_cap = tuple(word for name, word in by_subject if name == CAP_RESULTS and word)
        by_subject[any_tool] = by_subject[any_tool]._replace(tools=with_own_cap)
    return tuple(by_subject.values())


def _parse_one(text: str) -> Change:
    name, _, value = text.partition("=")
    name = name.strip().lower().replace("_", "-")
    value = value.strip()
    if name == MODEL and "embed" in value.lower():
        raise ValueError(f"{value} makes embeddings, and so cannot answer these calls")
    if name == MODEL and value:
        return Change(name, word=value)
    if value.lower() in _WORDS.get(name, ()):
        return Change(name, word=value.lower())
    if name in _LEAST:
        return _with_number(name, value)

    problem = f'there is no change "{text}"'
    similar = difflib.get_close_matches(text, KNOWN, n=1)
    if similar:
        problem += f' (did you mean "{similar[0]}"?)'
    raise ValueError(f"{problem}; the changes are {', '.join(KNOWN)}")


def _with_number(name: str, value: str) -> Change:
    tool = ""
    if name == CAP_RESULTS:
        tool, _, value = value.rpartition(":")
    match = _NUMBER.fullmatch(value.strip())
    if match:
        number = int(match[1].replace(",", ""))
        if match[2]:
            number *= 1000
        if number >= _LEAST[name]:
            return Change(name, word=tool.strip(), number=number)
    raise ValueError(f'{name} needs a whole number of at least {_LEAST[name]}, and not "{value}"')
