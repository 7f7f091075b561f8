"""Follows an agent that acts in text, by keeping each reply until a request answers it."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from msgspec import Struct

from otel_agent.base.indexed import Indexed
from otel_agent.protocols import lenient_json
from otel_agent.protocols.types import Response, ToolResult
from otel_agent.rules import actions, frames, recurrence, steps, tool_results
from otel_agent.rules.recurrence import Exchange
from otel_agent.rules.recurring_frames import Frame
from otel_agent.rules.sent import RequestView

# Many conversations may run side by side in one declared chat, so many replies may be waiting.
_MAX_REPLIES = 20_000
_MAX_CHARACTERS = 32 << 20
_MAX_COMPARED = 16  # replies for each key of a request
_KEY_CHARACTERS = 200
_MAX_STEPS_TO_LEARN_FROM = 6

_ALL = "any"  # the key under which every reply is filed


class TrackedReply(Struct, eq=False):
    """Holds a reply that a later request may answer."""

    reply: steps.Reply
    # The ids of its response and its conversation, by which a request may continue it
    known_as: tuple[str | None, ...]
    at_ns: int
    # Its step is recorded, but a retry or a refusal may bring the same request again.
    is_answered: bool = False


class Match(NamedTuple):
    """Pairs a reply with what a request has added after it."""

    tracked: TrackedReply
    follow: steps.FollowUp


class ToolRun(NamedTuple):
    """Describes a tool call that we know only from the messages before and after it."""

    name: str
    arguments: Any
    result: ToolResult
    call_id: str | None = None  # if the model asked for it in the protocol's own way
    is_success_unknown: bool = False


def tool_runs(match: Match, reading: steps.StepReading) -> list[ToolRun]:
    """Return the tool calls of a step. There are none if the program only had the model go on."""
    action = reading.action
    if action is None:
        return []
    runs = []
    for request in match.tracked.reply.requests:
        result = ToolResult(request.id, request.name, reading.result)
        runs.append(
            ToolRun(request.name, lenient_json.structure(request.arguments), result, request.id)
        )
    if runs:
        return runs
    run = ToolRun(action.name, action.arguments, ToolResult(None, None, reading.result))
    if action.name in (actions.GENERIC, "bash"):  # a shell's output does not show that it worked
        has_failed = tool_results.has_failed(action.name, action.arguments, reading.result)
        run = run._replace(is_success_unknown=has_failed is None)
    return [run]


def reply_to(sent: RequestView, response: Response) -> steps.Reply:
    """Return a response as the reply to its request."""
    return steps.Reply(
        text=response.text,
        requests=response.tool_requests,
        asked=_last_message(sent),
        length=len(sent.request.messages),
    )


def keys_of_reply(tracked: TrackedReply) -> list[Hashable]:
    """Return the keys by which the request that answers a reply can find it among many."""
    question = hash(tracked.reply.asked)
    reply_start = tracked.reply.text.strip()[:_KEY_CHARACTERS]
    keys: list[Hashable] = [("asked", question), ("said", question, reply_start)]
    keys += [("response", known_id) for known_id in tracked.known_as if known_id]
    return keys


def keys_of_follow_up(sent: RequestView) -> list[Hashable]:
    """Return the keys of the replies that a request may answer, the most specific first."""
    if sent.request.continues:
        return [("response", sent.request.continues)]
    question = hash(sent.ending.before)
    reply_start = sent.ending.echo.strip()[:_KEY_CHARACTERS]
    return [("said", question, reply_start), ("asked", question)]


class TextStepTracker:
    """Tracks the replies of one chat, to match each result that comes as text to its action.

    Call `keep` for each response. For each request, call `match`, `read` and `note` in turn.
    """

    __slots__ = ("_frame", "_replies", "latest", "style", "unproven")

    def __init__(self) -> None:
        self._replies = Indexed[TrackedReply]()
        self.latest: TrackedReply | None = None
        self.style: steps.ActionStyle | None = None
        # The latest exchanges of the conversation, as long as nothing has shown a program in them
        self.unproven: tuple[Exchange, ...] = ()
        self._frame: Frame | None = None  # once their recurrence has shown one

    @property
    def characters(self) -> int:
        """Return how much text is tracked."""
        return self._replies.size

    def keep(self, sent: RequestView, response: Response, at_ns: int) -> TrackedReply:
        """Start tracking a reply, and forget the recent ones that have been answered."""
        for earlier in self._replies.newest(_ALL, _MAX_COMPARED):
            if earlier.is_answered:
                self._replies.remove(earlier)
        reply = reply_to(sent, response)
        tracked = TrackedReply(
            reply, known_as=(response.id, sent.request.conversation), at_ns=at_ns
        )
        self.latest = tracked
        self._replies.add(
            tracked, [_ALL, *keys_of_reply(tracked)], len(reply.asked) + len(reply.text)
        )
        self._replies.trim(_MAX_REPLIES, _MAX_CHARACTERS)
        return tracked

    def match(self, sent: RequestView, *, has_ended: bool = False) -> Match | None:
        """Return the reply that this request goes on from, with what the request has added.

        Return None if there is none, or if the request answers the protocol's own tool calls.
        `has_ended` says that the chat has ended, so that the request would reopen it.
        """
        if sent.results and self.latest and self.latest.reply.requests:
            self.latest.is_answered = True
            return None
        fallback = None
        for tracked in self._candidates(sent):
            if has_ended and self._looks_like_a_batch_job(tracked.reply, sent):
                continue
            follow = _follow_up(tracked, sent)
            if follow is None:
                continue
            if follow.is_in_place:
                return Match(tracked, follow)
            if fallback is None:
                fallback = Match(tracked, follow)
        return fallback

    def read(
        self, match: Match, sent: RequestView, *, is_declared: bool
    ) -> steps.StepReading | None:
        """Read a match as a step. Return None if a person may have written the follow-up."""
        if not match.tracked.is_answered:
            return self._read_new(match, sent.prompt(), is_declared=is_declared)
        # The step is already recorded, so this is a retry, unless a person has added a message.
        if not is_declared and _may_end_in_a_persons_message(match.follow):
            return None
        return steps.StepReading("")

    def _read_new(
        self, match: Match, prompt: steps.Prompt, *, is_declared: bool
    ) -> steps.StepReading | None:
        """Read a message by what it shows itself, and else by what recurs."""
        reply = match.tracked.reply
        reading = steps.read(reply, match.follow, prompt, self.style, is_declared=is_declared)
        if reading and (reading.is_rejection or (reading.action and self._frame is None)):
            return reading
        if reading and not reading.result:  # the program asks for the next part of the same step
            return reading
        exchange = Exchange.of(reply, match.follow)
        if self._frame is not None:
            if recurrence.goes_on(exchange, self._frame, prompt):
                return recurrence.as_step(reply, match.follow, self._frame)
            return reading
        evidence = recurrence.evidence_in([*self.unproven, exchange], prompt)
        if evidence is None:
            return reading
        self._frame = evidence.frame
        reading = recurrence.as_step(reply, match.follow, evidence.frame)
        return reading._replace(earlier_steps=0 if is_declared else evidence.exchanges - 1)

    def read_in_hindsight(self, match: Match) -> steps.StepReading:
        """Read an earlier message, which a later one has shown to be a program's."""
        return recurrence.as_step(match.tracked.reply, match.follow, self._frame or Frame())

    def go_on_from(self, earlier: "TextStepTracker", match: Match) -> None:
        """Remember the exchange by which this chat began, in case it proves to be a step."""
        self.unproven = _with_exchange(earlier.unproven, match)

    def take_over(self, later: "TextStepTracker") -> None:
        """Go on with the replies and the frame of a chat that proves to be a part of this one."""
        self._replies = later._replies
        self._frame = later._frame
        self.latest = later.latest

    def awaits_program(self, reply: steps.Reply, prompt: Callable[[], steps.Prompt]) -> bool:
        """Return whether a program will surely answer this reply, so that the task is not over."""
        if self._frame is not None and recurrence.is_surely_a_command(reply, prompt()):
            return True
        return steps.awaits_program(reply, prompt, self.style)

    def note(self, match: Match, reading: steps.StepReading) -> None:
        """Mark the reply as answered, and learn the program's style from the step."""
        match.tracked.is_answered = True
        if reading.action is None:
            if reading.result:
                self.unproven = _with_exchange(self.unproven, match)
            return
        self.unproven = ()
        known = self.style or steps.ActionStyle(form="", frame="")
        self.style = steps.ActionStyle(
            form=reading.action.form or known.form,
            frame=frames.opening(match.follow.texts[0]) or known.frame,
        )

    def learn_style(self, sent: RequestView) -> None:
        """Learn the program's style from the last steps in a request's own history.

        This is for a conversation whose earlier calls this tracker has not seen.
        """
        for ending in sent.latest_endings(_MAX_STEPS_TO_LEARN_FROM):
            reply = steps.Reply(ending.echo, asked=ending.before)
            texts = [steps.text_of(message) for message in ending.tail]
            follow = steps.FollowUp(texts, is_in_place=True)
            match = Match(TrackedReply(reply, known_as=(), at_ns=0), follow)
            reading = self.read(match, sent, is_declared=False)
            if reading:
                self.note(match, reading)
            else:  # a new chat would have begun here
                self.unproven = _with_exchange(self.unproven, match)
                self.style = self._frame = None

    def _candidates(self, sent: RequestView) -> list[TrackedReply]:
        """Return the replies that this request may go on from, the most likely first."""
        if len(self._replies) <= _MAX_COMPARED:
            return self._replies.newest(_ALL, _MAX_COMPARED)
        candidates: list[TrackedReply] = []
        for key in [*keys_of_follow_up(sent), _ALL]:
            candidates += self._replies.newest(key, _MAX_COMPARED)
        distinct = dict.fromkeys(candidates)
        return sorted(distinct, key=lambda tracked: tracked.is_answered)

    def _looks_like_a_batch_job(self, reply: steps.Reply, sent: RequestView) -> bool:
        """Return whether the request adds no message, and nothing points to an agent.

        A batch job sends many long prompts that are alike, and comparing them is slow.
        """
        if reply.length != len(sent.request.messages):
            return False
        if self.style is not None or reply.action is not None:
            return False
        has_grown = _last_message(sent).startswith(frames.without_cue(reply.asked))
        return not has_grown


def _with_exchange(exchanges: tuple[Exchange, ...], match: Match) -> tuple[Exchange, ...]:
    exchange = Exchange.of(match.tracked.reply, match.follow)
    return (*exchanges, exchange)[1 - recurrence.MAX_EXCHANGES :]


def _last_message(sent: RequestView) -> str:
    """Return the text of a request's last message, which may be the model's own."""
    if sent.tail:
        return steps.text_of(sent.tail[-1])
    return sent.ending.echo


def _follow_up(tracked: TrackedReply, sent: RequestView) -> steps.FollowUp | None:
    """Return what the request has added after a reply, whether it resends or names that reply."""
    continued_id = sent.request.continues
    if not continued_id:
        return steps.follow_up(tracked.reply, sent.ending)
    if continued_id in tracked.known_as and sent.tail:
        return steps.FollowUp([steps.text_of(message) for message in sent.tail], is_in_place=True)
    return None


def _may_end_in_a_persons_message(follow: steps.FollowUp) -> bool:
    """Return whether the result is followed by a last message that is not clearly a program's."""
    if len(follow.texts) < 2:
        return False
    last = follow.texts[-1]
    return not frames.is_unmistakable(last) and not steps.is_complaint(last)
