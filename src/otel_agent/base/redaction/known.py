"""Remembering the credentials that this process has used.

A service may use thousands, one for each of its tenants.
"""

import re

from otel_agent.base.redaction import values

MAX_SENT = 10_000  # how many credentials are remembered, besides the lasting ones
_EVICTION_SLACK = 1.1  # the oldest are dropped in batches, since that copies the whole list
_MAX_SEARCHED_ONE_BY_ONE = 32
_ANCHOR_BYTES = 12
_MIN_CREDENTIAL_LENGTH = 8
_MIN_PLAIN_WORDS_LENGTH = 16

_WORD = re.compile(rb"[A-Za-z0-9]+")
# A table for `bytes.translate` that turns all but letters and digits into spaces
_KEEP_ONLY_WORDS = re.sub(rb"[^A-Za-z0-9]", b" ", bytes(range(256)))


class KnownCredentials:
    """A set of credentials that can quickly tell which of them a text may hold.

    Each credential is indexed by its anchor: the end of its longest run of letters and digits,
    which no escaping changes. Threads share the set without a lock, so each change is one step,
    and each loop runs over a copy.
    """

    def __init__(self) -> None:
        self._by_anchor: dict[bytes, set[str]] = {}
        self._anchor_sizes: set[int] = set()
        self._sent: dict[str, None] = {}  # an ordered set, with the most recently used last
        self._lasting: set[str] = set()

    def add(self, credential: str, *, lasting: bool = False) -> None:
        """Remember a credential. Unless it is `lasting`, newer ones can push it out."""
        if credential in self._lasting or _is_placeholder(credential):
            return
        is_new = self._sent.pop(credential, True)  # one that is there pops as None
        if lasting:
            self._lasting.add(credential)
        else:
            self._sent[credential] = None
        if is_new:
            self._index(credential)
            self._evict_oldest()

    def candidates(self, text: str | bytes) -> list[str]:
        """Return the credentials that may be in the text, whether escaped or not."""
        if not self._by_anchor:
            return []
        if isinstance(text, str):
            text = text.encode(errors="replace")
        found: list[str] = []
        for anchor in self._possible_anchors(text):
            found.extend(self._by_anchor.get(anchor, ()))
        return found

    def _possible_anchors(self, data: bytes) -> set[bytes]:
        """Return a set that has every anchor in the data, and perhaps other words too."""
        if len(self._by_anchor) <= _MAX_SEARCHED_ONE_BY_ONE:
            return {anchor for anchor in list(self._by_anchor) if anchor in data}
        words = set(data.translate(_KEEP_ONLY_WORDS).split())
        word_ends: set[bytes] = set()
        for size in list(self._anchor_sizes):
            word_ends |= {word[len(word) - size :] for word in words}
        return word_ends

    def _index(self, credential: str) -> None:
        anchor = _anchor_of(credential)
        self._anchor_sizes.add(len(anchor))
        self._by_anchor.setdefault(anchor, set()).add(credential)

    def _evict_oldest(self) -> None:
        """Forget the credentials that were used longest ago, if there are too many."""
        if len(self._sent) <= MAX_SENT * _EVICTION_SLACK:
            return
        for credential in list(self._sent)[:-MAX_SENT]:
            self._sent.pop(credential, None)
            anchor = _anchor_of(credential)
            with_this_anchor = self._by_anchor.get(anchor, set())
            with_this_anchor.discard(credential)
            if not with_this_anchor:
                self._by_anchor.pop(anchor, None)


def _anchor_of(credential: str) -> bytes:
    words = _WORD.findall(credential.encode(errors="replace"))
    longest: bytes = max(words, key=len, default=b"")
    return longest[-_ANCHOR_BYTES:]


def _is_placeholder(credential: str) -> bool:
    """Return whether it is a dummy such as "ollama" or "not-needed", which prompts must keep."""
    if len(credential) < _MIN_CREDENTIAL_LENGTH:
        return True
    if len(credential) >= _MIN_PLAIN_WORDS_LENGTH:
        return False
    return credential.replace("-", "").isalpha() and not values.looks_generated(credential)
