"""Detectors of unquoted YAML that is valid, but may not mean what was typed.

Each detector returns advice on what to write instead, or None if the node is fine. The reader uses
them only where the other meaning could let a scenario pass or be skipped.
"""

import itertools
import json
import re
from collections.abc import Callable

from yaml import MappingNode, Node, ScalarNode, SequenceNode

Detector = Callable[[Node], str | None]

_MAX_LOOKAHEAD = 500  # characters
_BOOLEAN_WORDS = {"yes": "true", "on": "true", "no": "false", "off": "false"}

# A # that was probably meant as text. A real comment has a space after its #, or stands well apart.
_HASH_MEANT_AS_TEXT = re.compile(
    r" #[^\s#]"  # "post #general"
    r"|[ \t]+#\d"  # "order  #1042"
    r"|[ \t]+#\w+\d"  # "ticket  #A17"
    r"| # \d{3}"  # "order # 1042 is late"
    r"| # \d+(\W*|.*\?)$"  # "order # 77." and "order # 77 please?"
)
# A line break, or a comma other than the one in "1,000".
_ITEM_SEPARATOR = re.compile(r"(?<!\d),|,(?!\d{3}\b)|\n")
_THOUSANDS_GROUP = re.compile(r",\d{3}\b")  # the ",000" of "1,000"
_LIST_OF_NUMBERS = re.compile(r"\[\d{3,}(,\d+)+\]")  # "[200,404]"
_ANCHOR = re.compile(r"&(\S+)")  # the "&refund" of "&refund is"
_NEEDS_NO_QUOTES = re.compile(r"[\w .-]+")
_DASH_AND_LETTER = re.compile(r"-[^\W\d]")  # "-thursday", but not "-5"


def is_unquoted(node: Node) -> bool:
    """Return whether a node is a single value that stands in a YAML file without quotes."""
    return (
        isinstance(node, ScalarNode)
        and node.start_mark is not None
        and node.style not in ("'", '"')
    )


def cut_short(node: Node) -> str | None:
    """Detect a text of which YAML drops or splits off a part."""
    if isinstance(node, MappingNode) and node.flow_style:
        return _comma_in_a_value(node)
    if isinstance(node, SequenceNode) and node.flow_style:
        return _comma_in_a_number(node)
    # A value with a style is in quotes or is a block, and YAML keeps both whole.
    if isinstance(node, ScalarNode) and is_unquoted(node) and not node.style:
        return _dropped_first_word(node) or _text_taken_for_a_comment(node)
    return None


def _comma_in_a_value(node: MappingNode) -> str | None:
    """Detect `{input: Hello, world}`, in which `world` is a key without a value."""
    for (_, value), (next_key, next_value) in itertools.pairwise(node.value):
        if not is_unquoted(value) or not is_unquoted(next_key):
            continue
        has_colon = _rest_of_line(next_key).lstrip().startswith(":")
        if next_value.value == "" and not has_colon:
            whole = _quoted(f"{value.value}, {next_key.value}")
            return (
                f"a comma ends a value here; for one text write {whole}, "
                f"or else {next_key.value}: null"
            )
    return None


def _comma_in_a_number(node: SequenceNode) -> str | None:
    """Detect `[costs 1,000]`, which has two items."""
    for first, second in itertools.pairwise(node.value):
        splits_a_number = (
            is_unquoted(first)
            and first.value[-1:].isdecimal()
            and _THOUSANDS_GROUP.match(_rest_of_line(first))
        )
        if splits_a_number and not _LIST_OF_NUMBERS.fullmatch(_as_typed(node)):
            whole = _quoted(f"{first.value},{second.value}")
            return (
                f"a comma ends a value here; for one text write {whole}, "
                f"and for two write {first.value}, {second.value}"
            )
    return None


def _dropped_first_word(node: ScalarNode) -> str | None:
    """Detect a first word that YAML takes for a tag, or for an anchor that no alias uses."""
    typed = _as_typed(node)
    is_custom_tag = typed.startswith("!") and not typed.startswith("!!")
    anchor = _ANCHOR.match(typed)
    is_unused_anchor = anchor is not None and f"*{anchor[1]}" not in _whole_file(node)
    if not is_custom_tag and not is_unused_anchor:
        return None
    return (
        f"YAML drops a first word that starts with {typed[0]}; "
        f"write {_quoted(typed)}, or else {_quoted(node.value)}"
    )


def _text_taken_for_a_comment(node: ScalarNode) -> str | None:
    """Detect `Where is order #1042?`, which ends before the #."""
    rest = _rest_of_line(node)
    if not _HASH_MEANT_AS_TEXT.match(rest):
        return None
    without_rest = _quoted(node.value) if node.value else "null"
    return (
        f"the text ends at the #; to keep the rest write {_quoted(node.value + rest)}, "
        f"and for a comment write {without_rest}  # ..."
    )


def several_in_one(node: Node) -> str | None:
    """Detect `thursday, friday`, which is one text and not a list."""
    if not is_unquoted(node):
        return None
    text = _as_typed(node)
    if text.startswith(("|", ">")):  # a block, whose lines may have been meant as items
        text = node.value
    parts = [part.strip() for part in _ITEM_SEPARATOR.split(text) if part.strip()]
    if len(parts) < 2 and not text.endswith(","):
        return None
    listed = ", ".join(_quoted_if_needed(part) for part in parts)
    return (
        f"this is read as one text; for several write [{listed}], "
        f"and for one write {_quoted(node.value)}"
    )


def dash_without_space(node: Node) -> str | None:
    """Detect `-thursday`, which is a text and not an item of a list."""
    if not is_unquoted(node) or not _DASH_AND_LETTER.match(node.value):
        return None
    return (
        f"the dash is read as text; for a list write - {node.value[1:]}, "
        f"or else write {_quoted(node.value)}"
    )


def several_tools(node: Node) -> str | None:
    """Detect `refund cancel`, which is the name of one tool."""
    names = [node]
    if isinstance(node, MappingNode):
        names = [value for key, value in node.value if key.value == "name"]
    for name in names:
        if not is_unquoted(name):
            continue
        words = name.value.replace(",", " ").split()
        if len(words) > 1:
            return (
                f"this is read as one name; for several write [{', '.join(words)}], "
                f"and for one write {_quoted(name.value)}"
            )
    return None


def not_a_bool(node: Node) -> str | None:
    """Detect `yes` or `off`, which we read as text."""
    if not is_unquoted(node):
        return None
    boolean = _BOOLEAN_WORDS.get(node.value.lower())
    if boolean is None:
        return None
    return (
        f"{node.value} is read as text; for a bool write {boolean}, "
        f"and for text write {_quoted(node.value)}"
    )


def _whole_file(node: Node) -> str:
    """Return the text of the YAML file that a node is from."""
    return str(getattr(node.start_mark, "buffer", ""))


def _as_typed(node: Node) -> str:
    """Return a node as it stands in the file. For a node from JSON, that is empty."""
    if node.start_mark is None or node.end_mark is None:
        return ""
    return _whole_file(node)[node.start_mark.pointer : node.end_mark.pointer]


def _rest_of_line(node: Node) -> str:
    """Return what follows a node on its line. For a node from JSON, that is empty."""
    if node.start_mark is None or node.end_mark is None:
        return ""
    end = node.end_mark.pointer
    following = _whole_file(node)[end : end + _MAX_LOOKAHEAD]
    return re.split("[\r\n\0]", following)[0]  # PyYAML ends the file's text with a NUL


def _quoted(text: str) -> str:
    return json.dumps(text.strip(), ensure_ascii=False)


def _quoted_if_needed(text: str) -> str:
    if _NEEDS_NO_QUOTES.fullmatch(text):
        return text
    return _quoted(text)
