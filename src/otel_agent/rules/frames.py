"""The frame that a program puts around a result when it sends it as text: `Observation: ...`, `<output>...`."""

import re

_REACH = 400  # a frame is at the start or the end

_RESULT_WORDS = r"observations?|output|results?|returned|response|stdout|stderr|feedback"
_EXIT_CODE = r"(?:exit|return)[ _-]?(?:code|status)"
# Nobody types these.
_UNMISTAKABLE = re.compile(
    r"\W{0,4}(?:observation[ \d]*\W{0,3}[:\n\]]|(?:tool[ _])?call[ _]id\b|(?:tool|function)[ _](?:result|output|resp))"
    rf"|(?-i:<[a-z_-]{{0,30}}?(?:{_RESULT_WORDS}|{_EXIT_CODE}|reminder)[ >])"
    rf'|\{{.{{0,60}}?"(?:observation|stdout|{_EXIT_CODE})":'
    rf"|\W{{0,4}}{_EXIT_CODE}\W+\d+.{{0,100}}?(?:output|stdout|stderr)\W"
    r"|\[[a-z]+_\w+[^\n]{0,150}?\] result:",
    re.I | re.S,
)
# A person might type or paste these too.
_LABEL = re.compile(
    rf"(?!no\b|\d)(?:\[[^\n]{{0,150}}?\] |[^\n:<{{]{{0,60}}?)\b(?:{_RESULT_WORDS})"
    r"(?: ?\d+| (?:of|from|for|is|was)\b[^\n:]{0,60}| ?[(\[][^\n:]{0,60})?\**:\**(?!\S)",
    re.I,
)
_DATA = re.compile(rf'<(?:information|error)>|\{{.{{0,60}}?"(?:{_RESULT_WORDS})":', re.S)
_STATUS = re.compile(rf"[^\n]{{0,60}}?\b(?:{_EXIT_CODE}|exit(?:ed with \w+)?)\W+-?\d", re.I)
_ERROR = re.compile(r"\W*(?:\w*error|failure|failed|\w*exception)\b", re.I)
_ID_LINE = re.compile(r"^(?:tool[ _])?call[ _]id: ?\S+\n", re.I | re.M)
# In a result, "step 2 of 9" may be the progress of what the tool runs. Before the result's label it is the agent's.
_STEP_NUMBER = re.compile(r"\W*step\W{1,2}\d+(?: ?(?:of|/) ?\d+)?\W*\n", re.I)
_COUNTER = re.compile(
    r"\W*(?:(?:\w+ ){0,3}turn\W{1,2}\d+ ?(?:of|/) ?\d+"
    r"|(?:\w+\W{1,2}){0,5}\d+ (?:more )?(?:steps?|turns?|rounds?|attempts?|actions?) (?:left|remaining))",
    re.I,
)
_REMINDER = re.compile(r"\n<([\w-]*(?:environment|reminder)[\w-]*)>")
_CUE = re.compile(r"(?:\A|\n)[ \t]*([A-Za-z][\w ]{0,24}:|>)\s*\Z")


def _head(text: str) -> str:
    head = text[:_REACH].lstrip()
    return head[number.end() :] if (number := _STEP_NUMBER.match(head)) else head


def is_unmistakable(text: str) -> bool:
    head = _head(text)
    return bool(_UNMISTAKABLE.match(head) or _COUNTER.match(head))


def has_label(text: str) -> bool:
    """It opens by saying that a result follows, as a person also may."""
    head = _head(text)
    return bool(_LABEL.match(head) or _STATUS.match(head) or _DATA.match(head))


def opening(text: str) -> str:
    """What a later result of the same program would open with too. Empty if there is no frame."""
    is_framed = is_unmistakable(text) or has_label(text)
    found = re.match(r"<\w+|[^\n:]{1,80}:", _head(text)) if is_framed else None
    return re.sub(r"\d+", "0", found[0]) if found else ""


def cue(prompt: str) -> str:
    """The label that a prompt ends in, such as `Action 2:`, which the reply goes on from."""
    end = prompt[-60:].rstrip()
    found = _CUE.search(end) if end.endswith((":", ">")) else None
    return found[1] if found else ""


def without_cue(text: str) -> str:
    return text.rstrip().removesuffix(cue(text))


def removed(text: str) -> str:
    """The result alone. Ids, counters and clocks in the frame would make every result look new."""
    text = _ID_LINE.sub("", text.strip())
    number = _STEP_NUMBER.match(text[:_REACH])
    if not _ERROR.match(text) and (label := _LABEL.match(text, number.end() if number else 0)):
        text = text[label.end() :].lstrip()
        if (inner := _LABEL.match(text)) and inner[0].endswith(
            " returned:"
        ):  # one frame may hold another
            text = text[inner.end() :].lstrip()
    if (
        text.endswith(">")
        and (reminder := _REMINDER.search(text))
        and text.endswith(f"</{reminder[1]}>")
    ):
        text = text[: reminder.start()]
    rest, _, last = text.rpartition("\n")
    return (rest if rest and _COUNTER.match(last[:_REACH]) else text).strip()
