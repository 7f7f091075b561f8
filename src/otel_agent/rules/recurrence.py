"""Tells a program from a person by what recurs in a conversation, and by no word of any language.

`steps.read` judges one message. Where that is not enough, this judges the last few together.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from otel_agent.rules import actions, frames, phrases, recurring_frames, steps
from otel_agent.rules.recurring_frames import Frame
from otel_agent.rules.steps import FollowUp, Prompt, Reply, StepReading

MAX_EXCHANGES = 4

_ENOUGH_POINTS = 3
_STRONG_SIGN = 2
_WEAK_SIGN = 1

_MAX_COMMAND_CHARACTERS = 300
_MAX_TYPED_CHARACTERS = 120  # a longer line is more likely printed than typed
_MAX_PROMPT_CHARACTERS = 50_000
_EDGE_CHARACTERS = 1000  # of a reply or a message, which is all that is kept of them
# How a sentence ends, as opposed to a command such as `cd ..`
_END_OF_A_SENTENCE = re.compile(r"([^\s./]\.|[!?。！？…:])[\"'*”」)]*\Z")
# What only a command has: an option, a path, a pipe, an assignment or a call
_COMMAND_SYNTAX = re.compile(
    r"\s--?\w|\s[~.]*/\w|\w/\w|\s[|>]\s|&&|\w=\S|\w\(|\s\S+\.[a-z]{1,4}\b|;\Z"
)
_VERB = re.compile(r"(?P<sign>[$>@/!#%]*)\s*(?P<word>\w+)(?P<colon>[ \d]{0,4}[:：])?")
# What a label or a signature lacks: a counter, a bracket or a symbol
_MACHINE_MARKS = re.compile(r"[0\[\]<>【】|=#»→]")
_ONLY_WORDS = re.compile(r"[^\W\d_]+( [^\W\d_]+)*")
_ARGUMENT = re.compile(r"\w{3,}")


class Exchange(NamedTuple):
    """A reply of the model, and the message that came back. Of long texts it has only the edges."""

    reply: Reply
    message: str
    is_rewritten: bool  # the reply was changed before it was resent
    is_in_one_prompt: bool  # which grows, and so has all the earlier messages too

    @staticmethod
    def of(reply: Reply, follow: FollowUp) -> "Exchange":
        cue = frames.cue(reply.asked)
        message = _without_cue(reply, follow)
        if len(message) > 2 * _EDGE_CHARACTERS:
            middle = hash(message[_EDGE_CHARACTERS:-_EDGE_CHARACTERS])
            message = f"{message[:_EDGE_CHARACTERS]}\n{middle}\n{message[-_EDGE_CHARACTERS:]}"
        short_reply = Reply(reply.text[-4 * _EDGE_CHARACTERS :], asked=cue)
        return Exchange(short_reply, message, follow.is_rewritten, is_in_one_prompt=bool(cue))


def _without_cue(reply: Reply, follow: FollowUp) -> str:
    if frames.cue(reply.asked):
        return frames.without_cue(follow.texts[0])
    return follow.texts[0]


class Evidence(NamedTuple):
    """Says that a program wrote the last few messages."""

    exchanges: int  # how many
    frame: Frame


def evidence_in(exchanges: Sequence[Exchange], prompt: Prompt) -> Evidence | None:
    """Return the evidence for as many of the latest exchanges as have enough together."""
    for count in range(len(exchanges), 0, -1):
        latest = exchanges[-count:]
        frame = recurring_frames.shared_by([exchange.message for exchange in latest])
        if count == 1:  # only its label can be told from its content
            frame = frame._replace(end="")
        if _points(latest, frame, prompt) >= _ENOUGH_POINTS:
            if _also_follows_prose(frame, exchanges[:-count], latest, prompt):
                return None
            return Evidence(count, frame)
    return None


def _also_follows_prose(
    frame: Frame, earlier: Sequence[Exchange], latest: Sequence[Exchange], prompt: Prompt
) -> bool:
    """Whether a frame came after a plain answer too, and the later replies may well be answers."""
    if any(is_surely_a_command(exchange.reply, prompt) for exchange in latest):
        return False
    return any(
        frame.fits(exchange.message) and not _command_points(exchange.reply, prompt)
        for exchange in earlier
    )


def goes_on(exchange: Exchange, frame: Frame, prompt: Prompt) -> bool:
    """Whether the program that has used this frame so far also wrote this message."""
    command_points = _command_points(exchange.reply, prompt)
    if _unlike_the_task(frame, prompt).fits(exchange.message):
        return True
    if _is_typed(frame.around(exchange.message)):
        return command_points >= _STRONG_SIGN and _is_output(exchange, prompt)
    if command_points >= _STRONG_SIGN:
        return True
    return command_points > 0 and (frame.fits(exchange.message) or _is_output(exchange, prompt))


def is_surely_a_command(reply: Reply, prompt: Prompt) -> bool:
    return _command_points(reply, prompt) >= _STRONG_SIGN


def as_step(reply: Reply, follow: FollowUp, frame: Frame) -> StepReading:
    """Read a program's message as the result of the reply's action."""
    message = _without_cue(reply, follow)
    if frame.is_set_off and not frame.has_data:
        message = frame.around(message)
    return StepReading(frames.without_frame(message), reply.tool or actions.unnamed(reply.text))


def may_be_evidence(reply: str, message: str) -> bool:
    """Whether an exchange could be a part of any evidence. This needs no other exchange."""
    if _is_bare(reply.strip().rpartition("\n")[2]):
        return True
    return bool(recurring_frames.shared_by([message, message])) and not _is_a_question(message)


def _points(exchanges: Sequence[Exchange], frame: Frame, prompt: Prompt) -> int:
    if any(_is_typed(frame.around(exchange.message)) for exchange in exchanges):
        return 0
    of_commands = [_command_points(exchange.reply, prompt) for exchange in exchanges]
    command_points = max(of_commands) if all(of_commands) else 0
    if exchanges[-1].is_in_one_prompt and not command_points:  # a person's turns have a label too
        return 0
    frame_points = _frame_points(exchanges, _unlike_the_task(frame, prompt), prompt)
    if not command_points:
        return 0 if _may_be_a_habit(frame, exchanges, prompt) else frame_points
    points = command_points
    if prompt.has_stop or all(exchange.is_rewritten for exchange in exchanges):
        points += _WEAK_SIGN
    if frame_points:
        return points + frame_points
    if len(exchanges) == 1:
        return 0
    if _are_answered_with_data(exchanges, prompt):
        return points + _STRONG_SIGN
    is_repeated = len({(one.reply.text, one.message) for one in exchanges}) < len(exchanges)
    printed = sum(_looks_printed(exchange.message) for exchange in exchanges)
    are_outputs = all(_is_output(exchange, prompt) for exchange in exchanges)
    if is_repeated or are_outputs or 2 * printed >= len(exchanges):
        return points + _WEAK_SIGN
    return 0


def _are_answered_with_data(exchanges: Sequence[Exchange], prompt: Prompt) -> bool:
    """Whether each message is data, unlike the task. A person may paste one output after code."""
    if _is_data(prompt.first_message) or not all(_is_data(one.message) for one in exchanges):
        return False
    is_one_message = len({one.message for one in exchanges}) == 1
    return not (is_one_message and all("```" in one.reply.text for one in exchanges))


def _may_be_a_habit(frame: Frame, exchanges: Sequence[Exchange], prompt: Prompt) -> bool:
    """Whether a frame around messages that answer prose may be a person's label or signature."""
    if _MACHINE_MARKS.search(frame.start + frame.end) or prompt.has_stop:
        return False
    if all(exchange.is_rewritten for exchange in exchanges):
        return False
    return not frame.starts_within(_instructions(prompt))


def _unlike_the_task(frame: Frame, prompt: Prompt) -> Frame:
    """Return the part of a frame that the first message lacks, and so no person's would have."""
    if frame._replace(end="").fits(prompt.first_message):
        frame = frame._replace(start="")
    if frame._replace(start="").fits(prompt.first_message):
        frame = frame._replace(end="")
    return frame


def _frame_points(exchanges: Sequence[Exchange], frame: Frame, prompt: Prompt) -> int:
    """Return the evidence in a frame that all these messages have."""
    latest = exchanges[-1]
    if not frame or phrases.SPEAKER_LABEL.regex.match(latest.message):
        return 0
    if _is_what_people_paste(latest) or _is_hurried(latest.message):
        return 0
    contents = {frame.around(exchange.message) for exchange in exchanges}
    if len(contents) > 1:
        return (_STRONG_SIGN if frame.is_set_off else _WEAK_SIGN) + len(contents) - 2
    # A person may say the same again and again, but not in a frame that the instructions show.
    if frame.is_set_off and frame.starts_within(_instructions(prompt)):
        return _STRONG_SIGN
    return _WEAK_SIGN if frame.is_set_off and latest.is_rewritten else 0


def _instructions(prompt: Prompt) -> str:
    return f"{prompt.system}\n{prompt.first_message}"[:_MAX_PROMPT_CHARACTERS]


def _is_what_people_paste(exchange: Exchange) -> bool:
    """Whether a message opens as an error or an output does that a person shows after some code."""
    action = exchange.reply.action
    if action is not None and not action.is_code:
        return False
    has_code = "```" in exchange.reply.text
    opens_with_an_error = phrases.ERROR_WORD.regex.match(exchange.message) is not None
    is_traceback = exchange.message.lstrip().startswith("Traceback")
    return is_traceback or opens_with_an_error or (has_code and frames.has_label(exchange.message))


def _command_points(reply: Reply, prompt: Prompt) -> int:
    """Return the evidence that a reply is meant for a program."""
    instructions = _instructions(prompt)
    action = reply.action
    if action is not None:
        if action.is_final or not action.ends_reply:
            return 0
        if action.is_code:
            return _WEAK_SIGN if "```" in instructions else 0
        is_taught = _has_word(instructions, action.name) or prompt.shows(action.form)
        return _STRONG_SIGN if is_taught else _WEAK_SIGN

    earlier_lines, _, line = reply.text.strip().rpartition("\n")
    verb = _VERB.match(line.strip())
    if verb is None or not _is_bare(line):
        return 0
    is_taught = _has_word(instructions, verb["word"])
    is_marked = bool(verb["sign"] or verb["colon"] or verb["word"].isupper())
    has_arguments = verb.end() < len(line.strip())
    if is_taught and has_arguments and (is_marked or not verb["word"].istitle()):
        return _STRONG_SIGN if is_marked or not earlier_lines else _WEAK_SIGN
    if earlier_lines:
        return _WEAK_SIGN if is_marked else 0
    if verb["word"].islower() and _COMMAND_SYNTAX.search(line):
        return _STRONG_SIGN
    is_like_a_title = verb["word"].istitle() and not (is_taught or is_marked)  # "Good night"
    return 0 if is_like_a_title else _WEAK_SIGN


def _is_bare(line: str) -> bool:
    """Whether a line is short, and does not end as a sentence does."""
    line = line.strip()
    return 0 < len(line) <= _MAX_COMMAND_CHARACTERS and not _END_OF_A_SENTENCE.search(line)


def _has_word(text: str, word: str) -> bool:
    if not word.isascii():  # not every script puts spaces between words
        return word in text
    return re.search(rf"(?<![A-Za-z0-9_]){re.escape(word)}(?![A-Za-z0-9_])", text) is not None


def _is_output(exchange: Exchange, prompt: Prompt) -> bool:
    """Whether a message looks printed, or is about an argument that the model has come up with."""
    message = exchange.message.strip()
    if _looks_printed(message):
        return True
    if _is_hurried(message):
        return False
    command = exchange.reply.text.strip().rpartition("\n")[2]
    task = prompt.first_message[:_MAX_TYPED_CHARACTERS].lower()
    arguments = _ARGUMENT.findall(command.partition(" ")[2].lower())
    return any(word in message.lower() and word not in task for word in arguments)


def _is_hurried(message: str) -> bool:
    """Whether a message is only words in lower case, as people type them."""
    return message.islower() and _ONLY_WORDS.fullmatch(message.strip()) is not None


def _looks_printed(message: str) -> bool:
    """Whether a message is empty, long, in lines, or data."""
    message = message.strip()
    is_long = "\n" in message or len(message) > _MAX_TYPED_CHARACTERS
    return not message or is_long or _is_data(message)


def _is_data(message: str) -> bool:
    message = message.strip()
    return message.startswith(('{"', '["', "[{", "[[", "[(")) and message.endswith(("}", "]"))


def _is_typed(message: str) -> bool:
    return steps.is_typed(message) or _is_a_question(message)


def _is_a_question(message: str) -> bool:
    return message.rstrip().endswith(("?", "？", "؟"))
