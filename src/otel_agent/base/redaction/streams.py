"""Removing secrets from a stream, which spells out its texts in pieces over many events."""

import bisect
import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from otel_agent.base.redaction import json_strings
from otel_agent.base.redaction.matches import MARKER, Match, replace

MAX_SEARCHES = 500  # of a whole stream, which keeps the time linear
_MIN_SEARCHED_LENGTH = 16

# The fields in which streams of every protocol carry their pieces of text.
_PIECE_FIELD = (
    rb'"(?:content|text|delta|thinking|reasoning|reasoning_content|arguments|partial_json)": ?'
)
_PIECE = re.compile(_PIECE_FIELD + b"(?P<literal>" + json_strings.PATTERN.encode() + b")")
_BEFORE_A_PIECE = re.compile(_PIECE_FIELD + rb"\Z")


class Secret(NamedTuple):
    """A secret of a reply. A short one comes with the text before it, since the same word may be harmless elsewhere."""

    lead: str
    value: str
    marker: str


def secrets_of(text: str, matches: Iterable[Match]) -> list[Secret]:
    secrets = []
    for start, end, marker in matches:
        lead = text[max(end - _MIN_SEARCHED_LENGTH, 0) : start]
        secrets.append(Secret(lead, text[start:end], marker))
    return secrets


def without_secrets(stream: bytes, secrets: Sequence[Secret]) -> bytes | None:
    """Take each secret out of the pieces that spell it. Return None if its pieces cannot all be found."""
    if len(secrets) > MAX_SEARCHES:
        return None
    pieces = [piece for piece in _PIECE.finditer(stream) if piece["closed"]]
    texts = [json_strings.decode(piece["literal"]) for piece in pieces]
    whole = "".join(texts)
    matches = []
    for secret in secrets:
        places = _places(whole, secret)
        if not places and secret.value.encode(errors="replace") not in stream:
            return None
        matches += places
    parts = []
    position = 0
    for index, within in sorted(_by_piece(texts, matches).items()):
        start, end = pieces[index].span("literal")
        parts += [stream[position:start], json_strings.encode(replace(texts[index], within))]
        position = end
    return b"".join([*parts, stream[position:]])


def _places(whole: str, secret: Secret) -> list[Match]:
    lead = secret.lead if secret.lead + secret.value in whole else ""
    found = re.finditer(re.escape(lead + secret.value), whole)
    return [Match(place.start() + len(lead), place.end(), secret.marker) for place in found]


def _by_piece(texts: list[str], matches: list[Match]) -> dict[int, list[Match]]:
    """Divide matches in the joined texts among the pieces. The marker goes into the piece where its secret starts."""
    starts = [0, *itertools.accumulate(map(len, texts))]
    divided = defaultdict(list)
    covered = 0
    for match in sorted(matches, key=lambda match: match.start):
        marker = match.marker if match.start >= covered else ""
        start = max(match.start, covered)
        covered = max(covered, match.end)
        index = bisect.bisect_right(starts, start) - 1
        while start < match.end:
            end = min(match.end, starts[index + 1])
            divided[index].append(Match(start - starts[index], end - starts[index], marker))
            marker = ""
            start = end
            index += 1
    return divided


class JudgedTexts:
    """The whole texts of a stream, which have been searched already.

    A piece of one must not be judged again by itself: `password = req` looks like a secret until `uest.form` follows.
    """

    def __init__(self, texts: Sequence[str]) -> None:
        self._whole = "\0".join(texts)
        self._searches_left = MAX_SEARCHES

    def hold(self, string: re.Match[bytes], text: str) -> bool:
        """Whether a string of the stream, which reads as `text`, is a piece of these texts."""
        if not _BEFORE_A_PIECE.search(string.string, max(string.start() - 24, 0), string.start()):
            return False
        parts = MARKER.split(text)
        self._searches_left -= len(parts)
        return self._searches_left >= 0 and all(part in self._whole for part in parts)


def without_repeats(stream: bytes) -> bytes:
    """Shorten a stream for a search. Most of it is the same opening of each event, which needs searching only once."""
    piece = _PIECE.search(stream, len(stream) // 2)
    if piece is None:
        return stream
    start = stream.rfind(b"\n", 0, piece.start())
    if start < 0:
        return stream
    opening = stream[
        start : piece.start("literal") + 1
    ]  # no secret reaches over the newline or the quote
    return opening + stream.replace(opening, b'\n"')
