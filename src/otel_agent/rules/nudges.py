"""Tells a person who interrupts an agent from a program that adds words to its tools' results.

Such words, like "Continue.", are a nudge. They do not start a new task.
"""

import re
from typing import NamedTuple

from otel_agent.protocols.types import Request
from otel_agent.rules import frames
from otel_agent.rules.claude_code import typed_text
from otel_agent.rules.sent import RequestView

_MAX_INTERJECTIONS_BY_A_PERSON = 2  # in one task
_NUMBER = re.compile(r"\d+")
_MAX_MESSAGES_BACK = 200
_ATTACHMENT = re.compile(
    rb'"(?:image_url|images?|file|file_id|file_data|fileData|inline_data|inlineData|source)"'
    rb': ?[\[{"]|"type": ?"(?:blob|uri)"'
)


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


def ends_in_a_users_words(sent: RequestView) -> bool:
    """Return whether a request's last message is a user's own, and not a tool's result."""
    return bool(sent.tail) and _is_a_users_words(sent.request, len(sent.request.messages) - 1)


def is_nudge_by_history(sent: RequestView) -> bool:
    """Return whether a request's last message is a nudge, going by the request's own history.

    This is for a conversation whose earlier calls we have not followed.
    """
    request = sent.request
    last = len(request.messages) - 1
    interjections = Interjections()
    for index in range(last - 1, max(0, last - _MAX_MESSAGES_BACK), -1):
        if not _is_a_users_words(request, index):
            continue
        message = request.message(index)
        if not message.tool_results and not request.message(index - 1).tool_results:
            break  # the task began here
        interjections = interjections.after_message(message.text)
    return interjections.is_nudge(request.message(last).text)


def _is_a_users_words(request: Request, index: int) -> bool:
    message = request.message(index)
    if (
        message.role != "user"
        or not typed_text(message.text)
        or frames.is_unmistakable(message.text)
    ):
        return False
    # Few protocols let a tool's result hold an image or a file, so programs send it as the user.
    return not _ATTACHMENT.search(bytes(request.messages[index]))


def _wording(text: str) -> int:
    """Hash a message without its numbers, as a program may count its steps in it."""
    return hash(_NUMBER.sub("", text))
