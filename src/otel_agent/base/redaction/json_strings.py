"""Reading and writing single strings of JSON, without parsing what is around them."""

import json
import re

# The closing quote is optional: in a body that was cut off, a search would otherwise start again at each escaped quote.
PATTERN = r'"[^"\\]*+(?:\\.[^"\\]*+)*+(?P<closed>")?'
IN_TEXT = re.compile(PATTERN)
IN_BYTES = re.compile(PATTERN.encode())


def decode(literal: bytes) -> str:
    text = literal.decode(errors="replace")
    if "\\" not in text:
        return text[1:-1]
    try:
        return str(json.loads(text, strict=False))
    except ValueError:
        return text[1:-1]


def encode(text: str) -> bytes:
    return json.dumps(text, ensure_ascii=False).encode(errors="replace")


def is_document(text: str) -> bool:
    """Whether the text is one JSON object or array."""
    if not text.lstrip().startswith(("{", "[")):
        return False
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True
