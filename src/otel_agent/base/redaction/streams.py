"""Removing secrets from a stream, which sends each text in pieces over many events."""

import bisect
import io
import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from otel_agent.base.redaction import json_strings
from otel_agent.base.redaction.matches import MARKER, Match, replace

MAX_SEARCHES = 500  # how often a whole stream may be searched, which keeps the time linear
_MIN_SEARCHED_LENGTH = 16

# The fields in which streams of every protocol carry their pieces of text.
_PIECE_FIELD = (
    rb'"(?:content|text|delta|thinking|reasoning|reasoning_content|refusal|transcript'
    rb'|arguments|partial_json)": ?'
)
_LITERAL = b"(?P<literal>" + json_strings.PATTERN + b")"
_PIECE = re.compile(_PIECE_FIELD + _LITERAL)
_BEFORE_A_PIECE = re.compile(_PIECE_FIELD + rb"\Z")
_MAX_PIECE_FIELD_BYTES = 24
_DELTA_PIECE = re.compile(rb'"delta": ?' + _LITERAL)


class Secret(NamedTuple):
    """A secret in a reply.

    A short secret comes with the text that leads up to it, since the same word may be harmless
    elsewhere in the reply.
    """

    lead: str
    value: str
    marker: str


def refusal_and_transcript(stream: bytes) -> list[str]:
    """Return the refusal and the audio transcript that a stream sends in pieces.

    Neither need be a part of the reply's text, but either can repeat a secret.
    """
    return [_joined_pieces(stream, b"refusal"), _joined_pieces(stream, b"transcript")]


def _joined_pieces(stream: bytes, kind: bytes) -> str:
    """Join the pieces of one kind of text, from the events that hold a delta.

    Chat Completions sends `"delta": {"refusal": "..."}`. The Responses API sends
    `"type": "response.refusal.delta", "delta": "..."`, and repeats the whole text in other events.
    """
    if not re.search(kind + rb'(?:": ?"|\.delta")', stream):  # most streams have none
        return ""
    own_field = re.compile(b'"' + kind + b'": ?' + _LITERAL)
    event_type = kind + b'.delta"'
    texts = []
    for event in io.BytesIO(stream):
        if b'"delta"' not in event:
            continue
        pattern = _DELTA_PIECE if event_type in event else own_field
        piece = pattern.search(event)
        if piece and piece["closed"]:
            texts.append(json_strings.decode(piece["literal"]))
    return "".join(texts)


def secrets_of(text: str, matches: Iterable[Match]) -> list[Secret]:
    """Return the secret that each match marks in a text."""
    secrets = []
    for start, end, marker in matches:
        lead = text[max(end - _MIN_SEARCHED_LENGTH, 0) : start]
        secrets.append(Secret(lead, text[start:end], marker))
    return secrets


def without_secrets(stream: bytes, secrets: Sequence[Secret]) -> bytes | None:
    """Take each secret out of the pieces that hold it.

    Return None if there are too many secrets, or if the pieces of one cannot all be found.
    """
    if len(secrets) > MAX_SEARCHES:
        return None
    pieces = [piece for piece in _PIECE.finditer(stream) if piece["closed"]]
    texts = [json_strings.decode(piece["literal"]) for piece in pieces]
    whole = "".join(texts)
    matches = []
    for secret in secrets:
        occurrences = _occurrences(whole, secret)
        if not occurrences and secret.value.encode(errors="replace") not in stream:
            return None
        matches += occurrences
    parts = []
    position = 0
    for index, piece_matches in sorted(_by_piece(texts, matches).items()):
        start, end = pieces[index].span("literal")
        redacted = replace(texts[index], piece_matches)
        parts += [stream[position:start], json_strings.encode(redacted)]
        position = end
    parts.append(stream[position:])
    return b"".join(parts)


def _occurrences(whole: str, secret: Secret) -> list[Match]:
    """Find a secret in the joined pieces: after its lead if that is there, or else anywhere."""
    lead = ""
    if secret.lead + secret.value in whole:
        lead = secret.lead
    found = re.finditer(re.escape(lead + secret.value), whole)
    return [Match(place.start() + len(lead), place.end(), secret.marker) for place in found]


def _by_piece(texts: list[str], matches: list[Match]) -> dict[int, list[Match]]:
    """Divide the matches in the joined texts among the pieces, by the index of the piece.

    The marker goes into the piece where its secret starts. The later pieces just lose their part.
    """
    starts = [0, *itertools.accumulate(map(len, texts))]
    divided = defaultdict(list)
    covered = 0  # where the matches so far end
    for match in sorted(matches, key=lambda match: match.start):
        marker = match.marker
        if match.start < covered:  # it shares the marker of the match that it overlaps
            marker = ""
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


class SearchedTexts:
    """The whole texts of a stream, which have been searched for secrets already.

    A piece of one must not be judged again by itself: `password = req` looks like a secret until
    `uest.form` follows.
    """

    def __init__(self, texts: Sequence[str]) -> None:
        self._whole = "\0".join(texts)
        self._searches_left = MAX_SEARCHES

    def has_piece(self, string: re.Match[bytes], text: str) -> bool:
        """Return whether a string of the stream, which reads as `text`, is a piece of a text."""
        field_start = max(string.start() - _MAX_PIECE_FIELD_BYTES, 0)
        if not _BEFORE_A_PIECE.search(string.string, field_start, string.start()):
            return False
        parts = MARKER.split(text)
        self._searches_left -= len(parts)
        if self._searches_left < 0:
            return False
        return all(part in self._whole for part in parts)


def without_repeats(stream: bytes) -> bytes:
    """Shorten a stream for a quick search, by keeping the opening of its events only once.

    Most of a stream is that same opening, up to the quote that starts each event's piece.
    """
    piece = _PIECE.search(stream, len(stream) // 2)
    if piece is None:
        return stream
    start = stream.rfind(b"\n", 0, piece.start())
    if start < 0:
        return stream
    # No secret reaches across the newline at its start or the quote at its end.
    opening = stream[start : piece.start("literal") + 1]
    return opening + stream.replace(opening, b'\n"')
