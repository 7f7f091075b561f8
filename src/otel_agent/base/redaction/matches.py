"""Where a secret is in a text, and the marker that takes its place."""

import bisect
import re
from collections.abc import Iterable
from typing import NamedTuple

MARKER_OPENING = "[REDACTED:"
MARKER = re.compile(r"\[REDACTED:[\w.-]{1,64}\]")


class Span(NamedTuple):
    """A range of positions in a text. It has nothing to do with the spans of a trace."""

    start: int
    end: int

    @classmethod
    def of_group(cls, match: re.Match[str], group: int | str = 0) -> "Span":
        """Return the range that a group of a regular expression matched."""
        return cls(match.start(group), match.end(group))

    def of(self, text: str) -> str:
        """Return this range of the text."""
        return text[self.start : self.end]


class Match(NamedTuple):
    """A secret's range in a text, and the marker that replaces it."""

    start: int
    end: int
    marker: str


def marker_for(rule: str) -> str:
    """Return the marker for the secrets that a rule finds."""
    return f"{MARKER_OPENING}{rule}]"


def replace(text: str, matches: Iterable[Match]) -> str:
    """Put each match's marker in its place. Matches that overlap share the marker of the first."""
    pieces = []
    position = 0
    for match in sorted(matches, key=lambda match: match.start):
        if match.start >= position:
            pieces += [text[position : match.start], match.marker]
        position = max(position, match.end)
    pieces.append(text[position:])
    return "".join(pieces)


def outside_markers(text: str, matches: list[Match]) -> list[Match]:
    """Return the parts of the matches that lie outside the markers already in the text.

    This keeps a marker from being redacted again.
    """
    if not matches or MARKER_OPENING not in text:
        return matches
    markers = list(MARKER.finditer(text))
    ends = [marker.end() for marker in markers]
    parts = []
    for match in matches:
        start = match.start
        index = bisect.bisect_right(ends, start)
        while index < len(markers) and markers[index].start() < match.end:
            parts.append(Match(start, markers[index].start(), match.marker))
            start = ends[index]
            index += 1
        parts.append(Match(start, match.end, match.marker))
    return [part for part in parts if part.start < part.end]
