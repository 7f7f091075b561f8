"""Reading and writing single strings of JSON, without parsing what is around them."""

import json
import re

from otel_agent.base.json_text import STRING_BEFORE_CLOSING_QUOTE

# A string, whose group `closed` is empty if it has no closing quote. If that quote were required,
# a search of a body that was cut off would start again at each escaped quote.
# Unlike `json_text.STRING`, this ends at a backslash before a line break. JSON never has one, but
# a body that is not JSON may.
PATTERN = STRING_BEFORE_CLOSING_QUOTE + rb'(?P<closed>")?'
IN_BYTES = re.compile(PATTERN)
IN_TEXT = re.compile(PATTERN.decode())


def decode(literal: bytes) -> str:
    """Return the text of a string literal. If an escape is not valid, all stay as written."""
    text = literal.decode(errors="replace")
    if "\\" not in text:
        return text[1:-1]
    try:
        return str(json.loads(text, strict=False))
    except ValueError:
        return text[1:-1]


def encode(text: str) -> bytes:
    """Return the text as a string literal, in UTF-8."""
    return json.dumps(text, ensure_ascii=False).encode(errors="replace")


def is_document(text: str) -> bool:
    """Return whether the text is one JSON object or array."""
    if not text.lstrip().startswith(("{", "[")):
        return False
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True
