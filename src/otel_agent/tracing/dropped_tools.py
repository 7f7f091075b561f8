"""Reporting the tool calls that go unrecorded because too many were waiting for their results."""

from collections.abc import Callable


class DroppedTools:
    """Counts the tool requests that there was no room to keep.

    A dropped request is a loss only if its result comes. So a loss is reported for each result
    that matches no request, up to the number that were dropped.
    """

    def __init__(self, note_loss: Callable[[str], None]) -> None:
        self.count = 0
        self._note_loss = note_loss

    def add(self, requests: int) -> None:
        self.count += requests

    def note_unmatched_result(self) -> None:
        if self.count:
            self.count -= 1
            self._note_loss("too many tool calls were waiting for their results")
