"""Telling a person who cuts in from a program that adds words, such as "Continue.", to its tools' results."""

import re
from typing import NamedTuple

_MAX_REMEMBERED = 16
_STEPS_IN_A_ROW = 3  # no person speaks after each of so many results
_NUMBER = re.compile(r"\d+")


class Interjections(NamedTuple):
    """The user messages that have followed tool results in one task."""

    wordings: tuple[int, ...] = ()  # their hashes
    in_a_row: int = 0  # how many of the latest results were each followed by one

    def is_nudge(self, text: str) -> bool:
        """Whether a program wrote this message. The first one cannot be told from a person's."""
        return _wording(text) in self.wordings or self.in_a_row + 1 >= _STEPS_IN_A_ROW

    def after_message(self, text: str) -> "Interjections":
        others = [one for one in self.wordings if one != _wording(text)]
        return Interjections((*others[-_MAX_REMEMBERED:], _wording(text)), self.in_a_row + 1)

    def after_bare_results(self) -> "Interjections":
        return Interjections(self.wordings, 0)


def _wording(text: str) -> int:
    """Hash a message without its numbers, as a program may count its steps in it."""
    return hash(_NUMBER.sub("", text))
