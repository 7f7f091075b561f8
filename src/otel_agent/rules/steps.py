"""Reads steps. A step is a reply of the model, with what the program sent back because of it.

`follow_up` finds what a request has added after a reply. `read` decides whether a program or a
person wrote that, by adding up points of evidence.
"""

import bisect
import functools
import re
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from msgspec import Struct

from otel_agent.protocols import lenient_json
from otel_agent.protocols.types import Message, ToolRequest
from otel_agent.rules import actions, frames, phrases
from otel_agent.rules.actions import Action

# Points of evidence that a program wrote a message
_ENOUGH_POINTS = 3
_STRONG_SIGN = 2
_WEAK_SIGN = 1

_PREFIX_CHARACTERS = 40  # by which a resent reply or prompt is recognised
_MAX_CUE_CHARACTERS = 40
_MAX_NUDGE_CHARACTERS = 39
_OPENING_CHARACTERS = 200  # in which a message shows that it is typed, or is a complaint
_MAX_PROMPT_CHARACTERS = 50_000
_MAX_COMPLAINT_CHARACTERS = 4000


class Reply(Struct):
    """Holds a reply of the model, with enough of its request to recognise the next request."""

    text: str
    requests: Sequence[ToolRequest] = ()
    asked: str = ""  # the request's last message
    length: int = 0  # of the request, in messages
    _action: Action | Literal[False] | None = False  # False until it is read

    @property
    def action(self) -> Action | None:
        """Return the first tool request as an action, or else the action in the text."""
        if self.requests:
            name = self.requests[0].name
            return Action(name, arguments=None, text=name, form="tool call")
        if self._action is False:
            self._action = actions.read(frames.cue(self.asked) + self.text)
        return self._action

    @property
    def tool(self) -> Action | None:
        """Return the action, if a tool is to run for it."""
        action = self.action
        if action is None or action.is_final:
            return None
        return action


class RequestEnd(NamedTuple):
    """Describes the last messages of a request."""

    before: str  # the message before the model's latest reply
    echo: str  # that reply, as the program resent it
    tail: Sequence[Message]  # the messages after that reply
    length: int  # of the whole request, in messages


class FollowUp(NamedTuple):
    """Holds what a request has added after a reply."""

    texts: list[str]  # one for each message
    is_in_place: bool  # the request also has the message that the reply answered
    is_rewritten: bool = False  # the program cut the reply down, or added to it


class ActionStyle(NamedTuple):
    """Describes how a conversation's program has acted so far."""

    form: str  # of the actions that it ran; see `Action.form`
    frame: str  # how its results open; see `frames.opening`


class Prompt(NamedTuple):
    """Holds a conversation's instructions, to tell what they say about actions."""

    system: str
    first_message: str
    has_stop: bool = False  # the request has a stop sequence

    @property
    def promises_results(self) -> bool:
        """Return whether it tells the model that its actions will be run, or results come back."""
        if _contains(phrases.PROMISE_OF_RESULTS.regex, self.system[:_MAX_PROMPT_CHARACTERS]):
            return True
        # A person may well say that a script will be run, but does not tell the model how to reply.
        first_message = self.first_message[:_MAX_PROMPT_CHARACTERS]
        if not _contains(phrases.INSTRUCTION.regex, first_message):
            return False
        return _contains(phrases.PROMISE_OF_RESULTS.regex, first_message)

    def shows(self, form: str) -> bool:
        """Return whether it shows the model this form of action.

        A code block in the first message does not count, because a person's may hold code too.
        """
        system = self.system[:_MAX_PROMPT_CHARACTERS].lower()
        if form.startswith("```"):
            return "```" in system or "code block" in system
        marker = form.rstrip(":")
        return marker in system or marker in self.first_message[:_MAX_PROMPT_CHARACTERS].lower()


@functools.lru_cache(maxsize=16)  # every step resends the same prompt
def _contains(pattern: re.Pattern[str], text: str) -> bool:
    return pattern.search(text.lower()) is not None


class StepReading(NamedTuple):
    """Describes a step, as it was read from a program's follow-up."""

    result: str
    action: Action | None = None  # None if the program only asked the model to go on or try again
    is_rejection: bool = False  # the program complained about the form of the reply
    # How many messages right before this one were taken for a person's, and now prove not to be
    earlier_steps: int = 0


def text_of(message: Message) -> str:
    """Return the tool results and the text of a message as one text."""
    texts = [lenient_json.arguments(result.content) for result in message.tool_results]
    texts.append(message.text)
    return "\n".join(text for text in texts if text)


def follow_up(reply: Reply, ending: RequestEnd) -> FollowUp | None:
    """Return what a request has added after this reply, or None if it does not go on from it."""
    texts = [text_of(message) for message in ending.tail]
    if not texts:
        return _added_to_the_reply(reply, ending)
    new_messages = ending.length - reply.length
    if _leaves_out_the_reply(reply, texts, new_messages):
        return FollowUp(texts[-new_messages:], is_in_place=True, is_rewritten=True)
    after_the_reply = _added_after_the_reply(reply, ending, texts)
    if after_the_reply or new_messages != 0:
        return after_the_reply
    inserted = _added_to_a_growing_prompt(reply, prompt=texts[-1])
    if inserted is None:
        return None
    return FollowUp([inserted], is_in_place=True)


def _leaves_out_the_reply(reply: Reply, texts: list[str], new_messages: int) -> bool:
    """Return whether the new messages come right after the one that the reply answered."""
    if not reply.asked or not 0 < new_messages < len(texts):
        return False
    return texts[-new_messages - 1] == reply.asked


def _added_to_the_reply(reply: Reply, ending: RequestEnd) -> FollowUp | None:
    """Return what a program has appended to the model's own message."""
    reply_text = reply.text.strip()
    echo = ending.echo.strip()
    if not reply_text or reply_text not in echo:
        return None
    added = echo.rpartition(reply_text)[2]
    if not added:
        return None
    is_in_place = ending.before == reply.asked or echo.startswith(reply.asked.strip())
    return FollowUp([added], is_in_place)


def _added_after_the_reply(reply: Reply, ending: RequestEnd, texts: list[str]) -> FollowUp | None:
    """Return the messages that follow the reply, if the request resends it as a message."""
    echo = ending.echo.strip()
    is_in_place = ending.before == reply.asked
    if not echo or not _is_echo(reply, echo, is_in_place=is_in_place):
        return None
    if len(texts) > 1 and texts[-1] == reply.asked:  # a reminder that ends every request
        texts = texts[:-1]
    reply_text = reply.text.strip()
    is_rewritten = echo != reply_text and "</think>" not in reply_text
    return FollowUp(texts, is_in_place, is_rewritten)


def _is_echo(reply: Reply, echo: str, *, is_in_place: bool) -> bool:
    """Return whether a resent message stands for this reply.

    Programs add to a reply, cut it down to its action, or write it anew.
    """
    reply_text = reply.text.strip()
    if reply_text and reply_text[:_PREFIX_CHARACTERS] in echo:
        return True
    if echo in reply_text and (is_in_place or len(echo) > _PREFIX_CHARACTERS):
        return True
    if not is_in_place and not reply.requests:
        return False
    action = reply.action
    return action is not None and (action.name in echo or action.text in echo)


def _added_to_a_growing_prompt(reply: Reply, prompt: str) -> str | None:
    """Return what follows the reply, for an agent that keeps its whole history in one prompt."""
    old_prompt = reply.asked
    if not old_prompt or len(prompt) <= len(old_prompt):
        return None
    if prompt[:_PREFIX_CHARACTERS] != old_prompt[:_PREFIX_CHARACTERS]:
        return None
    echo = _echo_in(prompt, reply)
    if not echo:
        return None

    # The new text lies between a start and an end that both prompts share.
    start = len(old_prompt)
    if not prompt.startswith(old_prompt):
        start = common_prefix_length(old_prompt, prompt)
    shared_end = common_prefix_length(old_prompt[start:][::-1], prompt[::-1])
    if len(old_prompt) - start - shared_end > _MAX_CUE_CHARACTERS:
        return None  # more of the old prompt has changed than its cue

    # The reply must stand about where the new text starts.
    earliest = max(0, start - min(_MAX_CUE_CHARACTERS, len(echo) - 1))
    position = prompt.find(echo, earliest, start + _MAX_CUE_CHARACTERS + len(echo))
    if position < 0:
        return None
    added = prompt[position + len(echo) : len(prompt) - shared_end]
    if shared_end > 0 and frames.cue(old_prompt[:start]):
        return frames.without_cue(added)
    return added


def _echo_in(prompt: str, reply: Reply) -> str:
    """Return as much of the reply as the prompt holds: all of it, only its action, or nothing."""
    reply_text = reply.text.strip()
    if reply_text in prompt:
        return reply_text
    if reply.action and reply.action.text in prompt:
        return reply.action.text
    return ""


def common_prefix_length(one: str, other: str) -> int:
    """Return the length of the longest start that two texts share."""
    # A binary search compares whole slices, which is much faster than a loop over characters.
    lengths = range(1, min(len(one), len(other)) + 1)
    return bisect.bisect_left(lengths, True, key=lambda length: one[:length] != other[:length])


def read(
    reply: Reply, follow: FollowUp, prompt: Prompt, style: ActionStyle | None, *, is_declared: bool
) -> StepReading | None:
    """Read a follow-up as a step. Return None if a person may have written it.

    In a chat that `is_declared`, only the program writes.
    """
    text = follow.texts[0]
    action = reply.tool
    if frames.cue(reply.asked) and frames.cue(text):
        text = frames.without_cue(text)
        if not text.strip() and action is None:
            return StepReading("")  # the program asks for the next part of the same step

    frame_points = _frame_points(text, prompt, style)
    has_frame = frame_points > 0
    # What an action printed may read like a complaint too.
    if not _may_be_a_result(text, action, style, has_frame=has_frame) and is_complaint(text):
        expects_a_program = is_declared or style or follow.is_rewritten or prompt.promises_results
        if expects_a_program:
            return StepReading(frames.without_frame(text), is_rejection=True)

    if style and style.frame and not has_frame:
        style = None  # a program that frames its results always does
    points = frame_points + _expectation_points(action, prompt, style)
    if follow.is_rewritten:
        points += _WEAK_SIGN
    looks_typed = frame_points < _STRONG_SIGN and is_typed(text)
    if looks_typed:
        points -= _STRONG_SIGN
    is_certain = points >= _ENOUGH_POINTS
    if not is_declared and (not is_certain or phrases.SPEAKER_LABEL.regex.match(text)):
        return None

    ran = _action_that_ran(
        reply, has_frame=has_frame, looks_typed=looks_typed, is_certain=is_certain
    )
    return StepReading(frames.without_frame(text), ran)


def _may_be_a_result(
    text: str, action: Action | None, style: ActionStyle | None, *, has_frame: bool
) -> bool:
    """Return whether a message may be the output of the reply's action."""
    if action is None:
        return False
    if has_frame:
        return True
    if style and style.frame:  # this program's results have a frame
        return False
    shows_the_form = action.form in text.lower()  # as a complaint about the form would
    return not shows_the_form


def _action_that_ran(
    reply: Reply, *, has_frame: bool, looks_typed: bool, is_certain: bool
) -> Action | None:
    """Return the action whose result a program's message is, or None if no tool ran."""
    action = reply.tool
    if has_frame and not looks_typed:
        return action or actions.unnamed(reply.text)
    if action is None or not action.ends_reply:
        return None
    if looks_typed and not is_certain:
        return None
    return action


def _frame_points(text: str, prompt: Prompt, style: ActionStyle | None) -> int:
    """Return the evidence in a message's frame that a program wrote it."""
    opening = frames.opening(text)
    if opening and style and opening == style.frame:
        return _ENOUGH_POINTS
    if opening and opening == frames.opening(prompt.first_message):
        return 0  # it is how this program passes on a person's questions
    if frames.is_unmistakable(text):
        return _STRONG_SIGN
    if frames.has_label(text):
        return _WEAK_SIGN
    return 0


def _expectation_points(action: Action | None, prompt: Prompt, style: ActionStyle | None) -> int:
    """Return the evidence that a program will answer a reply, before it has."""
    points = 0
    if prompt.has_stop:
        points += _WEAK_SIGN
    if action is None or not action.ends_reply:
        if style is not None or prompt.promises_results:
            points += _WEAK_SIGN
        return points
    if style and style.form == action.form:
        return _ENOUGH_POINTS
    points += _WEAK_SIGN if action.is_code else _STRONG_SIGN
    if prompt.promises_results:
        points += _STRONG_SIGN if prompt.shows(action.form) else _WEAK_SIGN
    return points


def awaits_program(reply: Reply, prompt: Callable[[], Prompt], style: ActionStyle | None) -> bool:
    """Return whether a program will surely answer this reply, so that the task is not over.

    `prompt` is a function, because most replies settle this without the prompt.
    """
    action = reply.action
    if action is None:
        # Without an action, it takes both signs: a stop sequence, and a program that acts.
        if not _is_a_thought(reply):
            return False
        return _expectation_points(None, prompt(), style) == 2 * _WEAK_SIGN
    if action.is_final:
        return False
    return _expectation_points(action, prompt(), style) >= _ENOUGH_POINTS


def _is_a_thought(reply: Reply) -> bool:
    """Return whether the reply is one line after a cue such as `Thought 2:`, and no answer."""
    if not frames.cue(reply.asked):
        return False
    return "\n" not in reply.text.strip() and "answer:" not in reply.text.lower()


def is_typed(text: str) -> bool:
    """Return whether a message opens the way that people write."""
    if is_nudge(text):
        return True
    first_line = text.lstrip()[:_OPENING_CHARACTERS].partition("\n")[0]
    return phrases.TYPED_BY_A_PERSON.regex.search(first_line) is not None


def is_nudge(text: str) -> bool:
    """Return whether a message only tells the model to go on, as "continue" does."""
    return len(text) <= _MAX_NUDGE_CHARACTERS and phrases.NUDGE.regex.fullmatch(text) is not None


def is_complaint(text: str) -> bool:
    """Return whether a message tells the model that its reply was in the wrong form."""
    if len(text) > _MAX_COMPLAINT_CHARACTERS:
        return False
    opening = text[:_OPENING_CHARACTERS]
    if phrases.FIRST_PERSON.regex.match(opening):
        return False
    if not phrases.COMPLAINT.regex.search(opening):
        return False
    return phrases.WORD_ABOUT_A_REPLY.regex.search(opening) is not None
