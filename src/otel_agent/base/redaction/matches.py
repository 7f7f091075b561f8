"""Where a secret is in a text, and the marker that takes its place."""

import bisect
import re
from collections.abc import Iterable
from typing import NamedTuple

MARKER_OPENING = "[REDACTED:"
MARKER = re.compile(r"\[REDACTED:[\w.-]{1,64}\]")

Span = tuple[int, int]


class Match(NamedTuple):
    start: int
    end: int
    marker: str


def marker_for(rule: str) -> str:
    return f"{MARKER_OPENING}{rule}]"


def replace(text: str, matches: Iterable[Match]) -> str:
    """Put each match's marker in its place. Matches that overlap share the marker of the first."""
    pieces = []
    position = 0
    for match in sorted(matches, key=lambda match: match.start):
        if match.start >= position:
            pieces += [text[position : match.start], match.marker]
        position = max(position, match.end)
    return "".join([*pieces, text[position:]])


def outside_markers(text: str, matches: list[Match]) -> list[Match]:
    """Cut the markers that the text already holds out of the matches, so that none is redacted again."""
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
