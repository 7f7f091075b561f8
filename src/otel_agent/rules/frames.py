"""The frame that a program puts around a result when it sends it as text: `Observation: ...`, `<output>...`."""

import re

_REACH = 400  # a frame is at the start or the end

_RESULT_WORDS = r"observations?|output|results?|returned|response|stdout|stderr|feedback"
_EXIT_CODE = r"(?:exit|return)[ _-]?(?:code|status)"
# Nobody types these.
_UNMISTAKABLE = re.compile(
    r"\W{0,4}(?:observation[ \d]*\W{0,3}[:\n\]]|(?:tool[ _])?call[ _]id\b|(?:tool|function)[ _](?:result|output|resp))"
    rf"|<\w{{0,30}}?(?:{_RESULT_WORDS}|{_EXIT_CODE}|information|error|reminder)\w*[ >]"
    rf'|\{{.{{0,60}}?"(?:{_RESULT_WORDS}|{_EXIT_CODE})":'
    rf"|\W{{0,4}}{_EXIT_CODE}\W+\d+.{{0,100}}?(?:output|stdout|stderr)\W",
    re.I | re.S,
)
_LABEL = re.compile(rf"(?:\[[^\n]{{0,150}}?\]|[^\n:<{{]{{0,60}}?)\b(?:{_RESULT_WORDS})\b[^\n:]{{0,60}}:(?!\S)", re.I)
_STATUS = re.compile(rf"[^\n]{{0,60}}?\b(?:{_EXIT_CODE}|exit(?:ed with \w+)?)\W+-?\d", re.I)
_ERROR = re.compile(r"\W*(?:\w*error|failure|failed|\w*exception)\b", re.I)
_ID_LINE = re.compile(r"^(?:tool[ _])?call[ _]id: ?\S+\n", re.I | re.M)
_COUNTER = re.compile(
    r"\W*(?:(?:\w+ ){0,3}(?:step|turn|round|iteration)\W{1,2}\d+ ?(?:of|/) ?\d+"
    r"|(?:\w+\W{1,2}){0,5}\d+ (?:more )?(?:steps?|turns?|rounds?|attempts?|actions?) (?:left|remaining))",
    re.I,
)
_CUE = re.compile(r"(?:\A|\n)[ \t]*([A-Za-z][\w ]{0,24}:|>)\s*\Z")


def is_unmistakable(text: str) -> bool:
    return _UNMISTAKABLE.match(text[:_REACH].lstrip()) is not None or _COUNTER.match(text[:_REACH]) is not None


def has_label(text: str) -> bool:
    """It opens by saying that a result follows, as a person also may."""
    head = text[:_REACH].lstrip()
    return bool(_LABEL.match(head) or _STATUS.match(head))


def opening(text: str) -> str:
    """What a later result of the same program would open with too. Empty if there is no frame."""
    head = text[:_REACH].lstrip()
    found = re.match(r"<\w+|[^\n:]{1,80}:", head) if not _ERROR.match(head) else None
    return re.sub(r"\d+", "0", found[0]) if found else ""


def cue(prompt: str) -> str:
    """The label that a prompt ends in, such as `Action 2:`, which the reply goes on from."""
    end = prompt[-60:].rstrip()
    found = _CUE.search(end) if end.endswith((":", ">")) else None
    return found[1] if found else ""


def without_cue(text: str) -> str:
    return text.rstrip().removesuffix(cue(text))


def removed(text: str) -> str:
    """The result alone. Ids and step numbers would make every result look new."""
    text = _ID_LINE.sub("", text.strip())
    for _ in range(2):  # one frame may hold another
        if (label := _LABEL.match(text[:_REACH])) and not _ERROR.match(text):
            text = text[label.end() :].lstrip()
    first, _, rest = text.partition("\n")
    text = rest if rest and _COUNTER.match(first[:_REACH]) else text
    rest, _, last = text.rpartition("\n")
    return (rest if rest and _COUNTER.match(last[:_REACH]) else text).strip()
