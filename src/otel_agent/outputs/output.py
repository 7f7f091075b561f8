"""What a queue writes to."""

from collections.abc import Mapping, Sequence
from typing import Any

from otel_agent.spans import SpanData


class Output:
    """This one drops everything."""

    refused = 0  # spans that a write left out, because they would never be taken
    is_diverting = False  # the last write put its spans aside, where they wait for the real place

    def write(self, spans: Sequence[Any]) -> bool:
        """After False it is safe to write the same spans again."""
        return True

    def is_busy(self) -> bool:
        """Whether the last write failed only because it was somebody else's turn."""
        return False

    def set_aside(self, spans: Sequence[Any]) -> bool:
        """The process is ending. True if these spans will get there all the same."""
        return False

    def note_lost(self, count: int, cause: str | None) -> None:
        """Leave word of all the spans that this process has lost. Without a `cause`, it was the last write's."""

    def note_left_out(self, counts: Mapping[str, int]) -> None:
        """Leave word of all that this process has had no room to record, by cause."""

    def close(self) -> None:
        pass


def newest(spans: Sequence[SpanData]) -> list[SpanData]:
    """The last revision of each span, in the order in which they first came."""
    last: dict[tuple[int, int], SpanData] = {}
    for span in spans:
        key = (span.trace_id, span.span_id)
        if key not in last or span.revision > last[key].revision:
            last[key] = span
    return list(last.values())
