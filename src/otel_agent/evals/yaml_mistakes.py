"""Unquoted YAML that is valid, but may not mean what was typed. Each function says what to write instead, or None.

The reader asks only where the other meaning could let a scenario pass or be skipped.
"""

import json
import re

from yaml import MappingNode, Node, ScalarNode, SequenceNode

# A comment has a space after its #, or stands well apart.
_NO_COMMENT = re.compile(r"( #[^\s#]|[ \t]+#\d|[ \t]+#\w+\d| # \d{3}| # \d+(\W*|.*\?)$)")
_SEPARATOR = re.compile(r"(?<!\d),|,(?!\d{3}\b)|\n")


def _typed(node: Node) -> tuple[str, str]:
    """It as it stands in the file, and the rest of its line. In JSON, both are empty."""
    if node.start_mark is None or node.end_mark is None:
        return "", ""
    text, start, end = str(node.start_mark.buffer), node.start_mark.pointer, node.end_mark.pointer
    return text[start:end], re.split("[\r\n\0]", text[end : end + 500])[0]


def is_unquoted(node: Node) -> bool:
    return (
        isinstance(node, ScalarNode)
        and node.start_mark is not None
        and node.style not in ("'", '"')
    )


def _quoted(text: str) -> str:
    return json.dumps(text.strip(), ensure_ascii=False)


def cut_short(node: Node) -> str | None:
    typed, rest = _typed(node)
    if isinstance(node, MappingNode) and node.flow_style:
        for (_, value), (key, nothing) in zip(node.value, node.value[1:], strict=False):
            if (
                is_unquoted(value)
                and is_unquoted(key)
                and nothing.value == ""
                and ":" not in _typed(key)[1].lstrip()[:1]
            ):
                whole = _quoted(f"{value.value}, {key.value}")
                return f"a comma ends a value here; for one text write {whole}, or else {key.value}: null"
    if isinstance(node, SequenceNode) and node.flow_style:
        for first, second in zip(node.value, node.value[1:], strict=False):
            is_number = (
                is_unquoted(first)
                and first.value[-1:].isdecimal()
                and re.match(r",\d{3}\b", _typed(first)[1])
            )
            if is_number and not re.fullmatch(r"\[\d{3,}(,\d+)+\]", typed):
                whole, parts = (
                    _quoted(f"{first.value},{second.value}"),
                    f"{first.value}, {second.value}",
                )
                return f"a comma ends a value here; for one text write {whole}, and for two write {parts}"
    if not is_unquoted(node) or getattr(node, "style", None):
        return None
    if typed.startswith("!") and not typed.startswith("!!"):
        return f"YAML drops a first word that starts with !; write {_quoted(typed)}, or else {_quoted(node.value)}"
    if (anchor := re.match(r"&(\S+)", typed)) and f"*{anchor[1]}" not in str(
        getattr(node.start_mark, "buffer", "")
    ):
        return f"YAML drops a first word that starts with &; write {_quoted(typed)}, or else {_quoted(node.value)}"
    if _NO_COMMENT.match(rest):
        whole, short = _quoted(node.value + rest), _quoted(node.value) if node.value else "null"
        return f"the text ends at the #; to keep the rest write {whole}, and for a comment write {short}  # ..."
    return None


def several_in_one(node: Node) -> str | None:
    typed = _typed(node)[0] if is_unquoted(node) else ""
    typed = node.value if typed[:1] in ("|", ">") else typed
    if len(
        parts := [part.strip() for part in _SEPARATOR.split(typed) if part.strip()]
    ) < 2 and not typed.endswith(","):
        return None
    listed = ", ".join(part if re.fullmatch(r"[\w .-]+", part) else _quoted(part) for part in parts)
    return f"this is read as one text; for several write [{listed}], and for one write {_quoted(node.value)}"


def dash_without_space(node: Node) -> str | None:
    if is_unquoted(node) and re.match(r"-[^\W\d]", node.value):
        return f"the dash is read as text; for a list write - {node.value[1:]}, or else write {_quoted(node.value)}"
    return None


def several_tools(node: Node) -> str | None:
    names = (
        [value for key, value in node.value if key.value == "name"]
        if isinstance(node, MappingNode)
        else [node]
    )
    for name in filter(is_unquoted, names):
        if len(parts := name.value.replace(",", " ").split()) > 1:
            listed, whole = ", ".join(parts), _quoted(name.value)
            return (
                f"this is read as one name; for several write [{listed}], and for one write {whole}"
            )
    return None


def not_a_bool(node: Node) -> str | None:
    if is_unquoted(node) and (
        meant := {"yes": "true", "on": "true", "no": "false", "off": "false"}.get(
            node.value.lower()
        )
    ):
        return f"{node.value} is read as text; for a bool write {meant}, and for text write {_quoted(node.value)}"
    return None
