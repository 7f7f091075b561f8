"""Following an agent that acts in text: its replies are kept until the request that answers them comes."""

from collections.abc import Hashable
from typing import NamedTuple

from msgspec import Struct

from otel_agent.base.indexed import Indexed
from otel_agent.protocols.types import Response
from otel_agent.rules import frames, steps
from otel_agent.rules.sent import Sent

# Of conversations that run side by side in one declared chat
_MAX_REPLIES = 20_000
_MAX_CHARACTERS = 32 << 20
_MAX_COMPARED = 16
_KEY_CHARACTERS = 200

_ANY = "any"


class TrackedReply(Struct, eq=False):
    reply: steps.Reply
    known_as: tuple[
        str | None, ...
    ]  # its response and its conversation, by which a request may continue it
    at_ns: int
    is_answered: bool = (
        False  # its step is recorded, but a retry or a refusal may bring the request again
    )


class Match(NamedTuple):
    kept: TrackedReply
    follow: steps.FollowUp


def keys_of_reply(kept: TrackedReply) -> list[Hashable]:
    """Return the keys by which the request that answers a reply can find it among many."""
    asked = hash(kept.reply.asked)
    keys: list[Hashable] = [
        ("asked", asked),
        ("said", asked, kept.reply.text.strip()[:_KEY_CHARACTERS]),
    ]
    return keys + [("response", name) for name in kept.known_as if name]


def keys_of_follow_up(sent: Sent) -> list[Hashable]:
    """Return the keys of the replies that a request may answer, the most telling first."""
    if sent.request.continues:
        return [("response", sent.request.continues)]
    asked = hash(sent.ending.before)
    return [("said", asked, sent.ending.echo.strip()[:_KEY_CHARACTERS]), ("asked", asked)]


class TextSteps:
    """Tracks the replies of one chat, to match each result that comes back as text to its action."""

    __slots__ = ("_kept", "latest", "style")

    def __init__(self) -> None:
        self._kept = Indexed[TrackedReply]()
        self.latest: TrackedReply | None = None
        self.style: steps.ActionStyle | None = None

    @property
    def characters(self) -> int:
        return self._kept.size

    def keep(self, sent: Sent, response: Response, at_ns: int) -> TrackedReply:
        asked = steps.text_of(sent.tail[-1]) if sent.tail else sent.ending.echo
        reply = steps.Reply(
            response.text, response.tool_requests, asked, len(sent.request.messages)
        )
        for answered in self._kept.newest(_ANY, _MAX_COMPARED):
            if answered.is_answered:
                self._kept.remove(answered)
        kept = self.latest = TrackedReply(reply, (response.id, sent.request.conversation), at_ns)
        self._kept.add(kept, [_ANY, *keys_of_reply(kept)], len(asked) + len(reply.text))
        self._kept.trim(_MAX_REPLIES, _MAX_CHARACTERS)
        return kept

    def _candidates(self, sent: Sent) -> list[TrackedReply]:
        """Return the replies that this request may go on from, the most likely first."""
        if len(self._kept) <= _MAX_COMPARED:
            return self._kept.newest(_ANY, _MAX_COMPARED)
        keys = [*keys_of_follow_up(sent), _ANY]
        candidates = (kept for key in keys for kept in self._kept.newest(key, _MAX_COMPARED))
        return sorted(dict.fromkeys(candidates), key=lambda kept: kept.is_answered)

    def match(self, sent: Sent, *, has_ended: bool = False) -> Match | None:
        """The reply that this request goes on from, unless it answers tool requests in the protocol's own way."""
        if sent.results and self.latest and self.latest.reply.requests:
            self.latest.is_answered = True
            return None
        chained, found = sent.request.continues, None
        for kept in self._candidates(sent):
            # Long prompts are dear to compare, and a batch job sends many that are alike.
            if (
                has_ended
                and kept.reply.length == len(sent.request.messages)
                and not (self.style or kept.reply.action)
            ):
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
            return steps.read(
                kept.reply, match.follow, sent.prompt(), self.style, is_declared=is_declared
            )
        is_news = texts[1:] and not (
            frames.is_unmistakable(texts[-1]) or steps.is_complaint(texts[-1])
        )
        return None if is_news and not is_declared else steps.Reading("")

    def note(self, match: Match, reading: steps.Reading) -> None:
        match.kept.is_answered = True
        if reading.action:
            frame = frames.opening(match.follow.texts[0]) or (
                self.style.frame if self.style else ""
            )
            self.style = steps.ActionStyle(
                reading.action.form or (self.style.form if self.style else ""), frame
            )
