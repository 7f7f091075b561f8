"""The interface of what a queue writes to: the store, the events file or an OTLP endpoint."""

from collections.abc import Mapping, Sequence
from typing import Any

from otel_agent.spans import SpanData


class Output:
    """A destination for spans. This base class drops them all.

    The store and the events file get `SpanData`, and OTLP gets the SDK's spans.
    """

    # How many spans the destination has rejected for good, so that writing them again is no use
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
        """Record the total of spans that were queued or refused, and never reached the destination.

        Without a `cause`, they were lost for the reason that the last write failed.
        """

    def note_left_out(self, counts: Mapping[str, int]) -> None:
        """Record the totals, by cause, of steps that never became spans for lack of room."""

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
