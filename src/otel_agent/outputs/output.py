"""What a queue writes to."""

from collections.abc import Sequence
from typing import Any

from otel_agent.spans import SpanData


class Output:
    """This one drops everything."""

    def write(self, spans: Sequence[Any]) -> bool:
        """After False it is safe to write the same spans again."""
        return True

    def is_busy(self) -> bool:
        """Whether the last write failed only because it was somebody else's turn."""
        return False

    def set_aside(self, spans: Sequence[Any]) -> bool:
        """The process is ending. True if these spans will get there all the same."""
        return False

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
