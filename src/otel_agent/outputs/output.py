"""The interface of what a queue writes to: the store, the events file or an OTLP endpoint."""

from collections.abc import Mapping, Sequence
from typing import Any

from otel_agent.spans import SpanData


class Output:
    """A destination for spans. This base class drops them all."""

    # How many spans the writes have left out, because the destination would never take them
    refused = 0
    # Whether the last write set its spans aside, where they wait for the real destination
    is_diverting = False

    def write(self, spans: Sequence[Any]) -> bool:
        """Write one batch, and return whether that worked. A failed batch may be written again."""
        return True

    def is_busy(self) -> bool:
        """Whether the last write failed only because another writer held the destination."""
        return False

    def set_aside(self, spans: Sequence[Any]) -> bool:
        """Keep these spans somewhere else, because the process is ending.

        Return whether they will reach the destination from there.
        """
        return False

    def note_lost(self, count: int, cause: str | None) -> None:
        """Record how many spans this process has lost in all.

        Without a `cause`, they were lost for the reason that the last write failed.
        """

    def note_left_out(self, counts: Mapping[str, int]) -> None:
        """Record how much this process has had no room to trace in all, by cause."""

    def close(self) -> None:
        """Release any connections."""


def newest(spans: Sequence[SpanData]) -> list[SpanData]:
    """Return the latest revision of each span, in the order in which the spans first came."""
    latest: dict[tuple[int, int], SpanData] = {}
    for span in spans:
        key = (span.trace_id, span.span_id)
        if key not in latest or span.revision > latest[key].revision:
            latest[key] = span
    return list(latest.values())
