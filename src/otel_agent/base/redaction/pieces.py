"""Redacting a large body a piece at a time.

Redaction takes tens of times the memory of what it reads.
"""

import io
from collections.abc import Callable
from typing import NamedTuple

from otel_agent.base.json_text import piece_end

PIECE_BYTES = 1 << 20
_MARGIN_BYTES = 32 << 10  # on each side of a cut; ten times the length of a private key


class _Cut(NamedTuple):
    """A position at which the body is split, and whether it lies inside a JSON string."""

    position: int
    is_in_string: bool

    @property
    def quote(self) -> bytes:
        """The quote that a piece lacks at this cut, if any."""
        return b'"' if self.is_in_string else b""


def redact_in_pieces(data: bytes, redact: Callable[[bytes], bytes]) -> bytes:
    """Apply `redact`, which takes JSON, to pieces that are cut where no secret stands."""
    return _Body(data, redact).redacted()


class _Body:
    """A large body, and the function that redacts each of its pieces."""

    def __init__(self, data: bytes, redact: Callable[[bytes], bytes]) -> None:
        self._data = data
        self._redact = redact

    def redacted(self) -> bytes:
        """Return the whole body, redacted."""
        result = io.BytesIO()
        start = _Cut(0, is_in_string=False)
        while start.position < len(self._data):
            end = self._safe_cut_after(start)
            result.write(self._redact_between(start, end))
            start = end
        return result.getvalue()

    def _safe_cut_after(self, start: _Cut) -> _Cut:
        """Find the next cut whose two sides are redacted alike, whether read apart or together."""
        before = self._advance(start, PIECE_BYTES)
        while True:
            cut = self._advance(before, _MARGIN_BYTES)
            if cut.position == len(self._data):
                return cut
            after = self._advance(cut, _MARGIN_BYTES)
            apart = self._redact_between(before, cut) + self._redact_between(cut, after)
            if apart == self._redact_between(before, after):
                return cut
            before = cut

    def _advance(self, start: _Cut, size: int) -> _Cut:
        """Return the cut that lies at most `size` bytes after `start`."""
        end = piece_end(self._data, start.position, size)
        passed = self._data[start.position : end]
        without_escapes = passed.replace(b"\\\\", b"").replace(b'\\"', b"")
        quotes = without_escapes.count(b'"')
        if quotes % 2 == 0:
            return _Cut(end, is_in_string=start.is_in_string)
        return _Cut(end, is_in_string=not start.is_in_string)

    def _redact_between(self, start: _Cut, end: _Cut) -> bytes:
        """Redact a part of the body.

        Where a cut splits a string, the part gets a quote while it is redacted.
        """
        piece = self._data[start.position : end.position]
        opening = start.quote
        closing = end.quote
        return self._redact(opening + piece + closing).removeprefix(opening).removesuffix(closing)
