"""Writing the YAML of drafted scenarios, so that it is safe to print and reads back unchanged."""

import re
from typing import Any

import yaml

_STRING_TAG = "tag:yaml.org,2002:str"
_NEVER_WRAP = 1 << 20  # a width in columns
_SIMPLE_TEXT = re.compile(r"[\w$][\w .:?'-]*")  # "Where is order 1042?"
_LIKE_A_NUMBER = re.compile(r"[\d.eE+-]+")  # "1e3"


class _Dumper(yaml.SafeDumper):
    """Spells out a value that occurs twice, where PyYAML would write an anchor and an alias."""

    def ignore_aliases(self, data: Any) -> bool:
        return True


def _represent_text(dumper: _Dumper, text: str) -> yaml.ScalarNode:
    """Put a text in double quotes unless it is simple.

    It is then never taken for a YAML mistake, and holds nothing that a terminal obeys.
    """
    if _SIMPLE_TEXT.fullmatch(text) and not _LIKE_A_NUMBER.fullmatch(text):
        return dumper.represent_scalar(_STRING_TAG, text)
    return dumper.represent_scalar(_STRING_TAG, text, style='"')


_Dumper.add_representer(str, _represent_text)


def dump(value: Any) -> str:
    """Return a value as YAML, with its keys in their order."""
    return yaml.dump(value, Dumper=_Dumper, allow_unicode=True, sort_keys=False, width=_NEVER_WRAP)


def comment(text: str) -> str:
    """Return a text as a comment of one line. Characters that cannot be printed become spaces."""
    printable = "".join(character if character.isprintable() else " " for character in text)
    return f"# {printable}\n"
