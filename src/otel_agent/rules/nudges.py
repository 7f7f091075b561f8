"""Telling a person who cuts in from a program that adds words, such as "Continue.", to its tools' results."""

import re
from typing import NamedTuple

_MAX_OF_A_PERSON = 2  # in one task
_NUMBER = re.compile(r"\d+")


class Interjections(NamedTuple):
    """The user messages that have followed tool results in one task."""

    wordings: tuple[int, ...] = ()  # the hashes of the first few

    def is_nudge(self, text: str) -> bool:
        """Whether a program wrote this message. The first one cannot be told from a person's."""
        return _wording(text) in self.wordings or len(self.wordings) >= _MAX_OF_A_PERSON

    def after_message(self, text: str) -> "Interjections":
        return Interjections((*self.wordings, _wording(text)))


def _wording(text: str) -> int:
    """Hash a message without its numbers, as a program may count its steps in it."""
    return hash(_NUMBER.sub("", text))
