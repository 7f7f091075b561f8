"""A request, as the rules about steps need it."""

import re

from otel_agent.protocols.types import Message, Request
from otel_agent.rules import steps

_STOP_SEQUENCE = re.compile(rb'"stop(?:_sequences|Sequences)?": ?\[? ?"')


class Sent:
    """A request, read only as far as somebody asks."""

    __slots__ = ("_ending", "_first_message", "request", "results", "tail")

    def __init__(self, request: Request) -> None:
        self._ending: steps.RequestEnd | None = None
        self._first_message: str | None = None
        self.request, self.tail = request, request.tail()
        self.results = [result for message in self.tail for result in message.tool_results]

    @property
    def asks_anew(self) -> bool:
        """Whether it ends in a user's message, and brings no result of a tool."""
        return not self.results and any(message.role == "user" for message in self.tail)

    @property
    def reply_start(self) -> int:
        """The index of the model's latest reply, which some protocols resend as several messages."""
        start = len(self.request.messages) - len(self.tail)
        while start > 0 and self.request.message(start - 1).role == "assistant":
            start -= 1
        return start

    @property
    def may_follow_a_reply(self) -> bool:
        """False for a first question of one line, and for the results of the protocol's own tool calls."""
        tail = self.tail
        if self.results and self.results[-1].id and not tail[-1].text:
            return False
        is_first = (
            len(tail) == len(self.request.messages)
            and sum(one.role != "system" for one in tail) == 1
        )
        return bool(self.request.continues) or not is_first or "\n" in tail[-1].text

    @property
    def ending(self) -> steps.RequestEnd:
        if self._ending is None:
            request, echo, before = self.request, [], Message("user")
            at = len(request.messages) - len(self.tail)
            while at > 0 and (before := request.message(at - 1)).role == "assistant":
                echo.append(before.text)
                at -= 1
            echoed = "\n".join(echo[::-1])
            self._ending = steps.RequestEnd(
                steps.text_of(before), echoed, self.tail, len(request.messages)
            )
        return self._ending

    @property
    def first_message(self) -> str:
        if self._first_message is None:
            messages = map(self.request.message, range(min(4, len(self.request.messages))))
            self._first_message = next(
                (message.text for message in messages if message.role == "user"), ""
            )
        return self._first_message

    def prompt(self) -> steps.Prompt:
        has_stop = _STOP_SEQUENCE.search(self.request.body) is not None
        return steps.Prompt(self.request.system_text(self.tail) or "", self.first_message, has_stop)
