"""Escaping the control characters that a terminal would obey."""

import re

# For a character class: the controls beyond ASCII's, and the marks that reorder or hide text
UNICODE_CONTROLS = "\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff"
_UNSAFE = re.compile(f"[\0-\x08\x0b-\x1f{UNICODE_CONTROLS}]")


def escape_controls(text: str) -> str:
    """Return the text with its control characters escaped. Tabs and line feeds stay."""
    return _UNSAFE.sub(_escape, text)


def _escape(character: re.Match[str]) -> str:
    return character[0].encode("unicode_escape").decode()
