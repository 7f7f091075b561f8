"""Following an agent that acts in text: its replies are kept until the request that answers them comes."""

from typing import NamedTuple

from msgspec import Struct

from otel_agent.protocols.types import Response
from otel_agent.rules import frames, steps
from otel_agent.rules.sent import Sent

_MOST_REPLIES = 16  # of conversations that run side by side in one declared chat


class Kept(Struct, eq=False):
    reply: steps.Reply
    known_as: tuple[str | None, ...]  # its response and its conversation, by which a request may continue it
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
        self._kept = [*unanswered, Kept(reply, (response.id, sent.request.conversation), at_ns)]
        return reply

    def match(self, sent: Sent, *, has_ended: bool = False) -> Match | None:
        """The reply that this request goes on from, unless it answers tool requests in the protocol's own way."""
        if sent.results and self._kept and self._kept[-1].reply.requests:
            self._kept[-1].is_answered = True
            return None
        chained, found = sent.request.continues, None
        for kept in reversed(self._kept):
            # Long prompts are dear to compare, and a batch job sends many that are alike.
            if has_ended and kept.reply.length == len(sent.request.messages) and not (self.habit or kept.reply.action):
                continue
            if not chained:
                follow = steps.follow_up(kept.reply, sent.ending)
            elif chained in kept.known_as and sent.tail:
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
