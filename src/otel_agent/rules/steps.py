"""Reading steps. A step is a reply of the model, together with what the program sent back because of it.

`follow_up` finds what a request has added after a reply. `read` says whether a program wrote that, and what it was.
"""

import bisect
import functools
import re
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from msgspec import Struct

from otel_agent.protocols import lenient_json
from otel_agent.protocols.types import Message, ToolRequest
from otel_agent.rules import actions, frames
from otel_agent.rules.actions import Action

_ENOUGH = 3  # points of evidence that a program wrote a message
_HEAD = 40  # characters by which a resent reply is known
_MAX_PROMPT_CHARACTERS, _MAX_COMPLAINT_CHARACTERS = 50_000, 4000

_RESULT = r"(?:outputs?|results?|observations?|feedback|stdout)\b"
_PROMISES_RESULTS = re.compile(
    r"\bobservations?\b\W{0,3}(?:\d|[:,>]|will|steps?\b|and\b)"
    r"|\b(?:interact\w* [^.\n]{0,30}with|wait for (?:an?|the) \w+ from) (?:an?|the) (?:\w+ ){0,2}"
    r"(?:shell|terminal|computer|environment|system|database|browser|sandbox|interpreter|repl|household|game)\b"
    r"|(?:action|command|tool|code|query|reply)s?\b[^.\n]{0,30} (?:will (?:then )?be|gets?) (?:executed|run)\b"
    r"|it will be executed|for the user to execute"
    r"|(?:\b(?:i|we)(?: will|'ll)|(?:system|program|environment)(?: will)?) (?:then )?(?:run|execute)s? "
    r"(?:it|th|your|each)"
    r"|(?:(?:you|will|'ll)(?: then)? (?:see|get|receive|be given|be shown)|(?:give|send)s? (?:back|you)|wait for) "
    rf"(?:(?!search)\w+ ){{0,4}}?{_RESULT}"
    rf"|{_RESULT} [^.\n]{{0,40}}(?:returned|sent|fed|given|shown|comes?) (?:back|to you)"
    r"|\bexact(?:ly)? one (?:\w+ ){0,3}(?:action|tool)s?\b|\bone (?:action|tool) (?:per|at a time)"
)
_INSTRUCTS = re.compile(
    r"your (?:\w+ )?(?:repl|respon|output|action|command|turn)|\b(?:reply|respond|action)|observation"
)
_FIRST_PERSON = re.compile(r"[^\n]{0,200}\b(?:I|[Mm]y|me)\b")
_TYPED = re.compile(
    r"\b(?:i|i'm|i've|my|me|thanks?|thx|please|why|still|(?:can|could|would) you|(?:does|did|is|wo)n'?t work)\b"
    r"(?![-/:=])|\?\s*$",
    re.I,
)
_NUDGE = re.compile(
    r"\W*(?:(?:please|continue|go|on|ahead|keep|going|more|next|try|again|retry|proceed|ok(?:ay)?|y(?:es)?|no?)\W*){1,4}",
    re.I,
)
_SPEAKER = re.compile(r"\W*(?:human|user|customer|me|you|q|question)[ \d]*\W{0,2}[:>\n]", re.I)
_FORM = r"(?:format\w*|json|xml|actions?|code (?:block|snippet|blob)s?|tools?(?: calls?)?|function calls?|commands?)"
_COMPLAINT = re.compile(
    r"\b(?:invalid|incorrect|malformed|wrong|missing|no valid|not (?:a |in the )?(?:valid|correct|required|right)"
    r"|exactly one|(?:must|should|(?:did|does) ?n[o']t) (?:\w+ )?(?:contain|include|use|follow|provide|call|match))"
    rf" (?:\S+ ){{0,3}}?{_FORM}\b"
    rf"|\bno {_FORM} (?:\w+ )?(?:found|detected|provided)|\b(?:format\w*|pars(?:e|ing)|tool call) error"
    r"|\b(?:parse|parsing) (?:of )?(?:the |your |llm |model )*(?:output|response|reply|action|code|tool call)",
    re.I,
)
_OF_A_REPLY = re.compile(r"respon|reply|output|format|error|pars|action|tool|block", re.I)


class Reply(Struct):
    """What the model said, with enough of its request to know the next one."""

    text: str
    requests: Sequence[ToolRequest] = ()
    asked: str = ""  # the request's last message
    length: int = 0  # of the request, in messages
    _action: Action | Literal[False] | None = False  # not yet read

    @property
    def action(self) -> Action | None:
        """Of several tool requests, the first."""
        if self.requests:
            return Action(self.requests[0].name, None, self.requests[0].name, "tool call")
        if self._action is False:
            self._action = actions.read(frames.cue(self.asked) + self.text)
        return self._action

    @property
    def tool(self) -> Action | None:
        """Its action, if a tool is to run for it."""
        return None if self.action is None or self.action.is_final else self.action


class RequestEnd(NamedTuple):
    """How a request ends."""

    before: str  # the message before the model's latest
    echo: str  # the model's latest, as the program resent it
    tail: Sequence[Message]  # the messages since
    length: int


class FollowUp(NamedTuple):
    texts: list[str]  # one for each message
    is_in_place: bool  # the request also has the message that the reply answered
    is_rewritten: bool = False  # the program cut the reply down, or added to it


class ActionStyle(NamedTuple):
    """How a conversation's program has acted so far."""

    form: str
    frame: str


class Prompt(NamedTuple):
    """What a conversation's instructions say about actions."""

    system: str
    first_message: str
    has_stop: bool = False  # a stop sequence

    @property
    def promises(self) -> bool:
        """It tells the model that its actions will be run, or that results will come back."""
        system, first = (
            text[:_MAX_PROMPT_CHARACTERS] for text in (self.system, self.first_message)
        )
        # A person may well say that a script will be run, but does not tell the model how to reply.
        return _has(_PROMISES_RESULTS, system) or (
            _has(_INSTRUCTS, first) and _has(_PROMISES_RESULTS, first)
        )

    def shows(self, form: str) -> bool:
        """A person's first message may hold code too, so there a code block does not count."""
        system, first = (
            text[:_MAX_PROMPT_CHARACTERS].lower() for text in (self.system, self.first_message)
        )
        if form.startswith("```"):
            return "```" in system or "code block" in system
        return form.rstrip(":") in system or form.rstrip(":") in first


@functools.lru_cache(maxsize=16)
def _has(pattern: re.Pattern[str], text: str) -> bool:
    return pattern.search(text.lower()) is not None


class Reading(NamedTuple):
    result: str
    action: Action | None = (
        None  # None if the program only asked the model to go on, or to try again
    )
    is_rejection: bool = False


def follow_up(reply: Reply, ending: RequestEnd) -> FollowUp | None:
    """None if the request does not go on from this reply."""
    texts, new = [text_of(message) for message in ending.tail], ending.length - reply.length
    if (
        reply.asked and 0 < new < len(texts) and texts[-new - 1] == reply.asked
    ):  # the reply was left out
        return FollowUp(texts[-new:], True, is_rewritten=True)
    said, echo, is_in_place = reply.text.strip(), ending.echo.strip(), ending.before == reply.asked
    if not texts:  # the program writes on in the model's own message
        added = echo.rpartition(said)[2] if said and said in echo else ""
        return (
            FollowUp([added], is_in_place or echo.startswith(reply.asked.strip()))
            if added
            else None
        )
    if echo and _is_echo(reply, echo, is_in_place):
        has_reminder = len(texts) > 1 and texts[-1] == reply.asked  # which ends every request
        return FollowUp(
            texts[: len(texts) - has_reminder], is_in_place, echo != said and "</think>" not in said
        )
    inserted = None if new else _inserted(reply, texts[-1])
    return None if inserted is None else FollowUp([inserted], True)


def _is_echo(reply: Reply, echo: str, is_in_place: bool) -> bool:
    """Programs cut a reply down to its action, add to it, or write it anew."""
    said = reply.text.strip()
    if said and (said[:_HEAD] in echo or (echo in said and (is_in_place or len(echo) > _HEAD))):
        return True
    action = reply.action if is_in_place or reply.requests else None
    return action is not None and (action.name in echo or action.text in echo)


def text_of(message: Message) -> str:
    results = [lenient_json.arguments(one.content) for one in message.tool_results]
    return "\n".join(filter(None, (*results, message.text)))


def _inserted(reply: Reply, prompt: str) -> str | None:
    """For an agent that keeps one growing prompt: what it has put after the reply."""
    old, said = reply.asked, reply.text.strip()
    if not old or len(prompt) <= len(old) or prompt[:_HEAD] != old[:_HEAD]:
        return None
    if said not in prompt:  # some keep only the action
        said = reply.action.text if reply.action else ""
    if not said or said not in prompt:
        return None
    start = len(old) if prompt.startswith(old) else shared_start(old, prompt)
    end = len(prompt) - shared_start(old[start:][::-1], prompt[::-1])
    if len(old) - start - (len(prompt) - end) > _HEAD:  # more has changed than the cue
        return None
    at = prompt.find(said, max(0, start - min(_HEAD, len(said) - 1)), start + _HEAD + len(said))
    if at < 0:
        return None
    added, cue = prompt[at + len(said) : end], frames.cue(old[:start])
    return frames.without_cue(added) if cue and end < len(prompt) else added


def shared_start(one: str, other: str) -> int:
    """How many characters two texts begin with alike."""
    return bisect.bisect(
        range(1, min(len(one), len(other)) + 1), False, key=lambda size: one[:size] != other[:size]
    )


def read(
    reply: Reply, follow: FollowUp, prompt: Prompt, style: ActionStyle | None, *, is_declared: bool
) -> Reading | None:
    """None if a person may have written the follow-up. In a chat that `is_declared`, only the program writes."""
    text, action = follow.texts[0], reply.tool
    if frames.cue(reply.asked) and frames.cue(text):
        text = frames.without_cue(text)
        if not text.strip() and action is None:
            return Reading("")  # the program asks for the next part of the same step
    frame = _frame_points(text, prompt, style)
    # What an action printed may read like a complaint too.
    may_be_result = action and (
        frame or not ((style and style.frame) or action.form in text.lower())
    )
    if (
        not may_be_result
        and is_complaint(text)
        and (is_declared or style or follow.is_rewritten or prompt.promises)
    ):
        return Reading(frames.removed(text), is_rejection=True)
    reads_as_typed = frame < 2 and is_typed(text)
    is_usual = style and (frame or not style.frame)  # a program that frames its results always does
    expected = _expectation(action, prompt, style if is_usual else None)
    points = frame + expected + follow.is_rewritten - 2 * reads_as_typed
    if not is_declared and (points < _ENOUGH or _SPEAKER.match(text)):
        return None
    if frame and not reads_as_typed:
        return Reading(frames.removed(text), action or actions.unnamed(reply.text))
    has_run = action and action.ends_reply and (points >= _ENOUGH or not reads_as_typed)
    return Reading(frames.removed(text), action if has_run else None)


def _frame_points(text: str, prompt: Prompt, style: ActionStyle | None) -> int:
    opening = frames.opening(text)
    if style and opening and style.frame == opening:
        return _ENOUGH
    if opening and opening == frames.opening(
        prompt.first_message
    ):  # it is how this program passes on questions
        return 0
    return 2 if frames.is_unmistakable(text) else int(frames.has_label(text))


def _expectation(action: Action | None, prompt: Prompt, style: ActionStyle | None) -> int:
    """The evidence that a program will answer a reply, before it has."""
    if action is None or not action.ends_reply:
        return (style is not None or prompt.promises) + prompt.has_stop
    if style and style.form == action.form:
        return _ENOUGH
    asked_for = 1 + prompt.shows(action.form) if prompt.promises else 0
    return (1 if action.is_code else 2) + asked_for + prompt.has_stop


def awaits_program(reply: Reply, prompt: Callable[[], Prompt], style: ActionStyle | None) -> bool:
    """Whether the task is surely not over. Most replies settle that without the prompt."""
    if reply.action:
        return not reply.action.is_final and _expectation(reply.action, prompt(), style) >= _ENOUGH
    is_a_thought = (
        frames.cue(reply.asked)
        and "\n" not in reply.text.strip()
        and "answer:" not in reply.text.lower()
    )
    return bool(is_a_thought) and _expectation(None, prompt(), style) == 2


def is_typed(text: str) -> bool:
    """Whether it opens the way that people write."""
    return is_nudge(text) or _TYPED.search(text.lstrip()[:200].partition("\n")[0]) is not None


def is_nudge(text: str) -> bool:
    return len(text) < _HEAD and _NUDGE.fullmatch(text) is not None


def is_complaint(text: str) -> bool:
    """Whether it tells the model that its reply was in the wrong form."""
    head = text[:200]
    if len(text) > _MAX_COMPLAINT_CHARACTERS or _FIRST_PERSON.match(head):
        return False
    return bool(_COMPLAINT.search(head) and _OF_A_REPLY.search(head))
