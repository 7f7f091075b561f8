"""Tells a person who interrupts an agent from a program that adds words to its tools' results.

Such words, like "Continue.", are a nudge. They do not start a new task.
"""

import re
from typing import NamedTuple

_MAX_INTERJECTIONS_BY_A_PERSON = 2  # in one task
_NUMBER = re.compile(r"\d+")


class Interjections(NamedTuple):
    """Remembers the user messages that have followed tool results in one task."""

    wordings: tuple[int, ...] = ()  # the hashes of the first few

    def is_nudge(self, text: str) -> bool:
        """Return whether a program wrote this message, because it repeats or is one of many.

        The first message cannot be told from a person's.
        """
        if _wording(text) in self.wordings:
            return True
        return len(self.wordings) >= _MAX_INTERJECTIONS_BY_A_PERSON

    def after_message(self, text: str) -> "Interjections":
        """Return a copy that also remembers this message."""
        return Interjections((*self.wordings, _wording(text)))


def _wording(text: str) -> int:
    """Hash a message without its numbers, as a program may count its steps in it."""
    return hash(_NUMBER.sub("", text))
