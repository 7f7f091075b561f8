"""Pseudonyms for ids that hold a secret.

Redacting such an id like other text would give many users the same id.
"""

import hashlib
import re
from collections.abc import Callable

_PSEUDONYM = re.compile(r"\[REDACTED:id-[a-p]{24}\]")
# The user's patterns for numbers and keys must not match a pseudonym.
_HEX_AS_LETTERS = str.maketrans("0123456789abcdef", "abcdefghijklmnop")


def pseudonym(identifier: str) -> str:
    """Return what stands for an id in the store.

    It is the same in every process, whatever the redaction patterns are.
    """
    digest = hashlib.sha256(identifier.encode(errors="replace")).hexdigest()[:24]
    return f"[REDACTED:id-{digest.translate(_HEX_AS_LETTERS)}]"


def stored_id(identifier: str, redact: Callable[[str], str]) -> str:
    """Return the id itself, or its pseudonym if redaction would change it."""
    if _PSEUDONYM.fullmatch(identifier) or redact(identifier) == identifier:
        return identifier
    return pseudonym(identifier)


def spellings(identifier: str) -> list[str]:
    """Return the two forms in which a store may have an id."""
    return [identifier, pseudonym(identifier)]
