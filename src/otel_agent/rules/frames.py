"""Recognises and removes the frame that a program puts around a result that it sends as text.

A frame is a label such as `Observation:`, a tag such as `<output>`, an id, or a step counter.
"""

import re

from otel_agent.rules import phrases

_MAX_FRAME_CHARACTERS = 400  # at the start of a text, or in its last line
_MAX_CUE_CHARACTERS = 60

# A tag's name or a label, such as `<output` or `Observation 2:`
_FIRST_TAG_OR_LABEL = re.compile(r"<\w+|[^\n:]{1,80}:")
# A last line that is only a label or a shell's prompt, such as `Action 2:` or `>`
_CUE = re.compile(r"(?:\A|\n)[ \t]*([^\W\d_][\w ]{0,24}[:：]|>)\s*\Z")
_NUMBER = re.compile(r"\d+")


def is_unmistakable(text: str) -> bool:
    """Return whether the text opens with a frame that only a program would write."""
    head = _head(text)
    return bool(
        phrases.UNMISTAKABLE_OPENING.regex.match(head) or phrases.TURN_COUNTER.regex.match(head)
    )


def has_label(text: str) -> bool:
    """Return whether the text opens by saying that a result follows, as a person also may."""
    head = _head(text)
    return bool(
        phrases.RESULT_LABEL.regex.match(head)
        or phrases.STATUS_OPENING.regex.match(head)
        or phrases.DATA_OPENING.regex.match(head)
    )


def opening(text: str) -> str:
    """Return the start of the frame, which later results of the same program will share.

    Every number in it becomes 0. It is empty if the text has no frame.
    """
    if not is_unmistakable(text) and not has_label(text):
        return ""
    found = _FIRST_TAG_OR_LABEL.match(_head(text))
    if found is None:
        return ""
    return _NUMBER.sub("0", found[0])


def cue(prompt: str) -> str:
    """Return the label that ends a prompt for the reply to continue, such as `Action 2:`, or ""."""
    end = prompt[-_MAX_CUE_CHARACTERS:].rstrip()
    if not end.endswith((":", "：", ">")):
        return ""
    found = _CUE.search(end)
    if found is None:
        return ""
    return found[1]


def without_cue(text: str) -> str:
    """Return the text without the cue at its end."""
    return text.rstrip().removesuffix(cue(text))


def without_frame(text: str) -> str:
    """Return the result without its frame.

    Ids, counters and clocks in the frame would make every result look new.
    """
    text = phrases.CALL_ID_LINE.regex.sub("", text.strip())
    text = _without_label(text)
    text = _without_reminder(text)
    text = _without_turn_counter(text)
    return text.strip()


def _head(text: str) -> str:
    """Return the start of a text, where a frame would be, after any step number."""
    head = text[:_MAX_FRAME_CHARACTERS].lstrip()
    return head[_end_of_step_number(head) :]


def _end_of_step_number(head: str) -> int:
    """Return where a first line such as `Step 2 of 9` ends, or 0 if there is none."""
    line = phrases.STEP_NUMBER_LINE.regex.match(head)
    if line is None:
        return 0
    return line.end()


def _without_label(text: str) -> str:
    """Remove the label that opens a result, and a step number before that label."""
    if phrases.ERROR_WORD.regex.match(text):
        return text
    start = _end_of_step_number(text[:_MAX_FRAME_CHARACTERS])
    label = phrases.RESULT_LABEL.regex.match(text, start)
    if label is None:
        return text
    text = text[label.end() :].lstrip()
    inner_label = phrases.RESULT_LABEL.regex.match(text)
    if inner_label and inner_label[0].endswith(" returned:"):  # one frame may hold another
        return text[inner_label.end() :].lstrip()
    return text


def _without_reminder(text: str) -> str:
    """Remove an element such as `<environment_details>` that ends the text."""
    if not text.endswith(">"):
        return text
    reminder = phrases.REMINDER_TAG.regex.search(text)
    if reminder and text.endswith(f"</{reminder['tag']}>"):
        return text[: reminder.start()]
    return text


def _without_turn_counter(text: str) -> str:
    """Remove a last line such as `3 steps left`, unless it is the only line."""
    earlier_lines, _, last_line = text.rpartition("\n")
    if earlier_lines and phrases.TURN_COUNTER.regex.match(last_line[:_MAX_FRAME_CHARACTERS]):
        return earlier_lines
    return text
