"""Gives the rules about steps the parts of a request that they need."""

import re

from otel_agent.protocols import attachments, lenient_json
from otel_agent.protocols.types import Message, Request
from otel_agent.rules import steps

_MAX_OPENING_MESSAGES = 4  # in which the first user message is looked for
# A stop sequence in a request body, such as "stop": ["\nObservation"]
_STOP_SEQUENCE = re.compile(rb'"stop(?:_sequences|Sequences)?": ?\[? ?"')


class RequestView:
    """Wraps a request, and decodes each part of it only when it is first needed.

    `tail` is the messages after the model's latest reply, and `results` is their tool results.
    """

    __slots__ = ("_ending", "_first_message", "request", "results", "tail")

    def __init__(self, request: Request) -> None:
        self.request = request
        self.tail = request.tail()
        self.results = [result for message in self.tail for result in message.tool_results]
        self._ending: steps.RequestEnd | None = None
        self._first_message: str | None = None

    @property
    def ends_in_user_message(self) -> bool:
        """Return whether the request ends in a user's message, and brings no tool result."""
        return not self.results and any(message.role == "user" for message in self.tail)

    @property
    def reply_start(self) -> int:
        """Return the index of the model's latest reply, which may be resent as several messages."""
        start = len(self.request.messages) - len(self.tail)
        while start > 0 and self.request.message(start - 1).role == "assistant":
            start -= 1
        return start

    @property
    def may_follow_a_reply(self) -> bool:
        """Return whether the request may bring the result of an action as text.

        It does not if it answers the protocol's own tool calls, or is a first message of one line.
        """
        if self.results and self.results[-1].id and not self.tail[-1].text:
            return False
        if self.request.continues or not self._is_first_message():
            return True
        return "\n" in self.tail[-1].text  # it may be one growing prompt

    @property
    def ending(self) -> steps.RequestEnd:
        """Return the model's latest reply, with the messages around it."""
        if self._ending is None:
            self._ending = self._read_ending()
        return self._ending

    @property
    def first_message(self) -> str:
        """Return the text of the user message that opens the conversation, or ""."""
        if self._first_message is None:
            self._first_message = self._read_first_message()
        return self._first_message

    def attachments_in_tail(self) -> list[tuple[bytes | None, str | None]]:
        """Return the data and the name of each image or file after the model's latest reply."""
        messages = self.request.messages
        return [
            (attachment.data, attachment.name)
            for message in messages[len(messages) - len(self.tail) :]
            for attachment in attachments.found_in(lenient_json.decode(message))
        ]

    def prompt(self) -> steps.Prompt:
        """Return the conversation's instructions."""
        return steps.Prompt(
            system=self.request.system_text(self.tail) or "",
            first_message=self.first_message,
            has_stop=_STOP_SEQUENCE.search(self.request.body) is not None,
        )

    def _is_first_message(self) -> bool:
        """Return whether the request has only one message, apart from system messages."""
        if len(self.tail) != len(self.request.messages):
            return False
        return len([message for message in self.tail if message.role != "system"]) == 1

    def latest_endings(self, limit: int) -> list[steps.RequestEnd]:
        """Return how this request and the last few before it ended, the oldest first."""
        endings: list[steps.RequestEnd] = []
        view = self
        while len(endings) < limit and view.ending.echo and view.tail:
            endings.append(view.ending)
            request = view.request
            view = RequestView(
                Request(request.protocol, b"", messages=request.messages[: view.reply_start])
            )
            if view.results:
                break
        return endings[::-1]

    def _read_ending(self) -> steps.RequestEnd:
        length = len(self.request.messages)
        reply_texts = []
        message = Message("user")
        # Walk back over the reply's messages, and stop at the one before them.
        for index in reversed(range(length - len(self.tail))):
            message = self.request.message(index)
            if message.role != "assistant":
                break
            reply_texts.append(message.text)
        return steps.RequestEnd(
            before=steps.text_of(message),
            echo="\n".join(reversed(reply_texts)),
            tail=self.tail,
            length=length,
        )

    def _read_first_message(self) -> str:
        for index in range(min(_MAX_OPENING_MESSAGES, len(self.request.messages))):
            message = self.request.message(index)
            if message.role == "user":
                return message.text
        return ""
