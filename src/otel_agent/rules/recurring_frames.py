"""Finds the frame that several results share, whatever its words or its language."""

import os
import re
from typing import NamedTuple

_EDGE_CHARACTERS = 200
_MIN_LETTERS = 2
_MIN_WORDS = 3  # of a frame that has no punctuation
_NUMBER = re.compile(r"\d+")
_LETTER = re.compile(r"[^\W\d_]")
# A start that is set off from what follows: `Ergebnis:`, `[shell]`, `=== 0 ===`, `>>> ` or a line
_SET_OFF_START = re.compile(r"[^\w\s\"'({`]{2,}\s|.+?([:：\]>】」|→]|\s[^\w\s\"'({`&]+\s|\n)")
# An end that is set off from what precedes it: a line, a bracket or a sentence
_SET_OFF_END = re.compile(r"(\n|[\[(<|【（]|(?<=[.!?])\s|(?<=[。！？])).*\S.*", re.DOTALL)


class Frame(NamedTuple):
    """The start and the end that a program puts around its results. Every number in them is 0."""

    start: str = ""
    end: str = ""
    is_set_off: bool = False  # by punctuation or a line break, and not only by its recurring
    has_data: bool = False  # its numbers change, and not as a counter does

    def __bool__(self) -> bool:
        return bool(self.start or self.end)

    def fits(self, text: str) -> bool:
        """Whether a text has the start or the end of this frame."""
        has_start = bool(self.start) and _head(text).startswith(self.start)
        has_end = bool(self.end) and _foot(text).endswith(self.end)
        return has_start or has_end

    def starts_within(self, text: str) -> bool:
        """Whether this frame starts with a word, and that start is anywhere in a text."""
        if len(_LETTER.findall(self.start)) < _MIN_LETTERS:
            return False
        return re.search(_pattern(self.start.strip()), text) is not None

    def around(self, text: str) -> str:
        """Return what is inside the frame."""
        text = text.strip()
        if self.start:
            text = re.sub(rf"\A{_pattern(self.start)}", "", text)
        if self.end:
            cut = max(0, len(text) - 2 * _EDGE_CHARACTERS)
            text = text[:cut] + re.sub(rf"{_pattern(self.end)}\Z", "", text[cut:])
        return text.strip()


def shared_by(texts: list[str]) -> Frame:
    """Return the frame of some texts, which is empty if they have none."""
    start = os.path.commonprefix([_head(text) for text in texts])
    end = os.path.commonprefix([_foot(text)[::-1] for text in texts])[::-1]
    frame = Frame(_set_off_start(start), _set_off_end(end), is_set_off=True)
    if frame.start and not all(map(frame.around, texts)):  # its end is their content
        frame = frame._replace(end="")
    if not frame:
        frame = Frame(_whole_words(start), _whole_words(end[::-1])[::-1])
    return frame._replace(has_data=_has_data(frame, texts[-2:][0], texts[-1]))


def _head(text: str) -> str:
    return _NUMBER.sub("0", text.strip()[:_EDGE_CHARACTERS])


def _foot(text: str) -> str:
    return _NUMBER.sub("0", text.strip()[-_EDGE_CHARACTERS:])


def _pattern(part: str) -> str:
    return re.escape(part).replace("0", r"\d+")


def _set_off_start(shared: str) -> str:
    found = _SET_OFF_START.match(shared)
    if found is None or found[0].startswith(("{", '"', "`")):  # data or code, and no frame
        return ""
    return found[0]


def _set_off_end(shared: str) -> str:
    found = _SET_OFF_END.search(shared)
    if found is None:
        return ""
    is_a_rule = len(found[0].strip()) > _MIN_LETTERS and not found[0].strip(" \n-=#*>$~")
    if len(_LETTER.findall(found[0])) < _MIN_LETTERS and not is_a_rule:
        return ""
    return found[0]


def _whole_words(shared: str) -> str:
    words = shared.rpartition(" ")[0]
    return words if len(words.split()) >= _MIN_WORDS else ""


def _has_data(frame: Frame, earlier: str, later: str) -> bool:
    """Whether a number in the frame has changed by more than one."""
    before, after = (_numbers_in(frame, text.strip()) for text in (earlier, later))
    return any(abs(new - old) > 1 for old, new in zip(before, after, strict=False))


def _numbers_in(frame: Frame, text: str) -> list[int]:
    start = re.match(_pattern(frame.start), text)
    end = re.search(rf"{_pattern(frame.end)}\Z", text[-2 * _EDGE_CHARACTERS :])
    edges = " ".join(found[0] for found in (start, end) if found)
    return [int(number[:18]) for number in _NUMBER.findall(edges)]
