"""Two texts, marked where they differ and folded where they do not."""

import difflib
import re
from typing import Literal, NamedTuple

from msgspec import Struct

from otel_agent.protocols.lenient_json import with_plain_letters
from otel_agent.rules.steps import common_prefix_length

_CHARACTERS_AROUND = 80  # on each side of a difference
_MIN_FOLDED_CHARACTERS = 200
_MAX_MATCHED_WORDS = 2000  # matching takes quadratic time, so more words are one difference
_WORD_OR_SPACE = re.compile(r"\s+|\S+")


class Piece(Struct):
    """A stretch of a text. A folded one is the same in both texts, and far from any difference."""

    kind: Literal["same", "different", "folded"]
    text: str


class Marked(NamedTuple):
    a: list[Piece]
    b: list[Piece]


def legible(a: str, b: str) -> tuple[str, str]:
    """Return two texts without JSON's escapes for letters, unless only those differ."""
    plain_a, plain_b = with_plain_letters(a), with_plain_letters(b)
    if plain_a == plain_b and a != b:
        return a, b
    return plain_a, plain_b


def mark(a: str, b: str) -> Marked:
    """Cut two texts into pieces. The pieces of each add up to the whole text."""
    marked = Marked([], [])
    for of_a, of_b in _stretches(*legible(a, b)):
        if of_a == of_b:
            marked.a.extend(_fold(of_a))
            marked.b.extend(_fold(of_b))
            continue
        if of_a:
            marked.a.append(Piece("different", of_a))
        if of_b:
            marked.b.append(Piece("different", of_b))
    return marked


def as_folded_text(pieces: list[Piece], max_different: int) -> str:
    """Write pieces as plain text, with a count in place of all that is folded or too long."""
    texts = []
    for piece in pieces:
        if piece.kind == "folded":
            texts.append(f" [{len(piece.text):,} characters are the same] ")
        elif len(piece.text) > max_different:
            left_out = len(piece.text) - max_different
            texts.append(f"{piece.text[:max_different]} [{left_out:,} more characters] ")
        else:
            texts.append(piece.text)
    return "".join(texts).strip()


def _stretches(a: str, b: str) -> list[tuple[str, str]]:
    """Return the two texts as pairs of stretches, which are in turn equal and not."""
    start = _start_of_word(a, common_prefix_length(a, b)) if a != b else len(a)
    rest_a, rest_b = a[start:], b[start:]
    end = _start_of_word(rest_a[::-1], common_prefix_length(rest_a[::-1], rest_b[::-1]))
    middle_a, middle_b = rest_a[: len(rest_a) - end], rest_b[: len(rest_b) - end]
    ending = rest_a[len(middle_a) :]
    return [(a[:start], a[:start]), *_matched(middle_a, middle_b), (ending, ending)]


def _start_of_word(text: str, position: int) -> int:
    """Go back to the start of the word at a position, unless that is far away."""
    nearby = max(0, position - _CHARACTERS_AROUND)
    space = max(text.rfind(" ", nearby, position), text.rfind("\n", nearby, position))
    return max(space + 1, nearby)


def _matched(a: str, b: str) -> list[tuple[str, str]]:
    words_a, words_b = _WORD_OR_SPACE.findall(a), _WORD_OR_SPACE.findall(b)
    if max(len(words_a), len(words_b)) > _MAX_MATCHED_WORDS:
        words_a, words_b = a.splitlines(keepends=True), b.splitlines(keepends=True)
    if max(len(words_a), len(words_b)) > _MAX_MATCHED_WORDS:
        return [(a, b)]
    matcher = difflib.SequenceMatcher(str.isspace, words_a, words_b, autojunk=False)
    return [
        ("".join(words_a[start_a:end_a]), "".join(words_b[start_b:end_b]))
        for _, start_a, end_a, start_b, end_b in matcher.get_opcodes()
    ]


def _fold(text: str) -> list[Piece]:
    if not text:
        return []
    if len(text) < 2 * _CHARACTERS_AROUND + _MIN_FOLDED_CHARACTERS:
        return [Piece("same", text)]
    return [
        Piece("same", text[:_CHARACTERS_AROUND]),
        Piece("folded", text[_CHARACTERS_AROUND:-_CHARACTERS_AROUND]),
        Piece("same", text[-_CHARACTERS_AROUND:]),
    ]
