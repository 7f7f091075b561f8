"""The credentials that this process has used. A service may use thousands, one for each of its tenants."""

import re

from otel_agent.base.redaction import values

MAX_SENT = 10_000
_MAX_SEARCHED_ONE_BY_ONE = 32
_MARK_BYTES = 12
_WORDS = re.compile(rb"[A-Za-z0-9]+")
_ONLY_WORDS = bytes(byte if bytes([byte]).isalnum() else 32 for byte in range(256))


class KnownCredentials:
    """Each is filed under its mark: the end of its longest run of letters and digits, which no escaping changes."""

    def __init__(self) -> None:
        self._by_mark: dict[bytes, set[str]] = {}
        self._sizes: set[int] = set()  # of the marks
        self._sent: dict[str, None] = {}  # the most recently used last
        self._lasting: set[str] = set()

    def add(self, credential: str, *, lasting: bool = False) -> None:
        if credential in self._lasting or _is_placeholder(credential):
            return
        is_new = self._sent.pop(credential, True)
        if lasting:
            self._lasting.add(credential)
        else:
            self._sent[credential] = None
        if is_new:
            self._file(credential)

    def _file(self, credential: str) -> None:
        """Threads share this without a lock, so each change is one step."""
        self._sizes.add(len(mark := _mark(credential)))
        self._by_mark.setdefault(mark, set()).add(credential)
        for oldest in list(self._sent)[:-MAX_SENT] if len(self._sent) > MAX_SENT * 1.1 else ():
            self._sent.pop(oldest, None)
            (alike := self._by_mark.get(mark := _mark(oldest), set())).discard(oldest)
            if not alike:
                self._by_mark.pop(mark, None)

    def candidates(self, text: str | bytes) -> list[str]:
        """Those that may be in the text, in some form."""
        if not self._by_mark:
            return []
        data = text.encode(errors="replace") if isinstance(text, str) else text
        if len(self._by_mark) <= _MAX_SEARCHED_ONE_BY_ONE:
            marks = {mark for mark in list(self._by_mark) if mark in data}
        else:
            words = set(data.translate(_ONLY_WORDS).split())
            marks = {word[len(word) - size :] for size in list(self._sizes) for word in words}
        return [credential for mark in marks for credential in list(self._by_mark.get(mark, ()))]


def _mark(credential: str) -> bytes:
    longest: bytes = max(_WORDS.findall(credential.encode(errors="replace")), key=len, default=b"")
    return longest[-_MARK_BYTES:]


def _is_placeholder(credential: str) -> bool:
    """Such as "ollama" or "not-needed", which must not vanish from prompts."""
    if len(credential) < 8:
        return True
    is_plain_words = credential.replace("-", "").isalpha() and not values.looks_generated(
        credential
    )
    return is_plain_words and len(credential) < 16
