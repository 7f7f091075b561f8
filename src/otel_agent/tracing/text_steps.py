"""Following an agent that acts in text: its replies are kept until the request that answers them comes."""

import re
from typing import NamedTuple

from msgspec import Struct

from otel_agent.protocols.types import Message, Request, Response
from otel_agent.rules import frames, steps

_MOST_REPLIES = 16  # of conversations that run side by side in one declared chat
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
    def may_follow_a_reply(self) -> bool:
        """False for a first question of one line, and for the results of the protocol's own tool calls."""
        tail = self.tail
        if self.results and self.results[-1].id and not tail[-1].text:
            return False
        is_first = len(tail) == len(self.request.messages) and sum(one.role != "system" for one in tail) == 1
        return bool(self.request.previous_response_id) or not is_first or "\n" in tail[-1].text

    @property
    def ending(self) -> steps.RequestEnd:
        if self._ending is None:
            request, echo, before = self.request, [], Message("user")
            at = len(request.messages) - len(self.tail)
            while at > 0 and (before := request.message(at - 1)).role == "assistant":
                echo.append(before.text)
                at -= 1
            echoed = "\n".join(echo[::-1])
            self._ending = steps.RequestEnd(steps.text_of(before), echoed, self.tail, len(request.messages))
        return self._ending

    @property
    def first_message(self) -> str:
        if self._first_message is None:
            messages = map(self.request.message, range(min(4, len(self.request.messages))))
            self._first_message = next((message.text for message in messages if message.role == "user"), "")
        return self._first_message

    def prompt(self) -> steps.Prompt:
        has_stop = _STOP_SEQUENCE.search(self.request.body) is not None
        return steps.Prompt(self.request.system_text(self.tail) or "", self.first_message, has_stop)


class Kept(Struct, eq=False):
    reply: steps.Reply
    response_id: str | None
    at_ns: int
    is_answered: bool = False  # its step is recorded, but a retry or a refusal may bring the request again


class Match(NamedTuple):
    kept: Kept
    follow: steps.FollowUp


class TextSteps:
    """One chat's."""

    __slots__ = ("_kept", "habit")

    def __init__(self) -> None:
        self._kept: list[Kept] = []
        self.habit: steps.Habit | None = None

    def keep(self, sent: Sent, response: Response, at_ns: int) -> steps.Reply:
        asked = steps.text_of(sent.tail[-1]) if sent.tail else sent.ending.echo
        reply = steps.Reply(response.text, response.tool_requests, asked, len(sent.request.messages))
        unanswered = [kept for kept in self._kept[1 - _MOST_REPLIES :] if not kept.is_answered]
        self._kept = [*unanswered, Kept(reply, response.id, at_ns)]
        return reply

    def match(self, sent: Sent, *, has_ended: bool = False) -> Match | None:
        """The reply that this request goes on from, unless it answers tool requests in the protocol's own way."""
        if sent.results and self._kept and self._kept[-1].reply.requests:
            self._kept[-1].is_answered = True
            return None
        chained, found = sent.request.previous_response_id, None
        for kept in reversed(self._kept):
            # Long prompts are dear to compare, and a batch job sends many that are alike.
            if has_ended and kept.reply.length == len(sent.request.messages) and not (self.habit or kept.reply.action):
                continue
            if not chained:
                follow = steps.follow_up(kept.reply, sent.ending)
            elif chained == kept.response_id and sent.tail:
                follow = steps.FollowUp(list(map(steps.text_of, sent.tail)), is_in_place=True)
            else:
                continue
            if follow and follow.is_in_place:
                return Match(kept, follow)
            found = found or (Match(kept, follow) if follow else None)
        return found

    def read(self, match: Match, sent: Sent, *, is_declared: bool) -> steps.Reading | None:
        """None if a person may have written what follows the reply."""
        kept, texts = match.kept, match.follow.texts
        if not kept.is_answered:
            return steps.read(kept.reply, match.follow, sent.prompt(), self.habit, is_declared=is_declared)
        is_news = texts[1:] and not (frames.is_unmistakable(texts[-1]) or steps.is_complaint(texts[-1]))
        return None if is_news and not is_declared else steps.Reading("")

    def note(self, match: Match, reading: steps.Reading) -> None:
        match.kept.is_answered = True
        if reading.action:
            frame = frames.opening(match.follow.texts[0]) or (self.habit.frame if self.habit else "")
            self.habit = steps.Habit(reading.action.form or (self.habit.form if self.habit else ""), frame)
