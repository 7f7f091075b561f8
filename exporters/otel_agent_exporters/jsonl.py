"""The exporter that writes a run's events, one JSON object to a line."""

import functools
import os
from pathlib import Path

from otel_agent.outputs.events_output import EventsOutput
from otel_agent.receiver.exporter import OutputExporter
from otel_agent.receiver.row_maker import ReceivedRowMaker

__all__ = ["JsonlExporter"]


class JsonlExporter(OutputExporter):
    """A span exporter that appends the events that `otel-agent events` shows to a file.

    `path` defaults to the `events` setting, and else to logs/events.jsonl.
    """

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        output = functools.partial(EventsOutput, row_maker=ReceivedRowMaker)
        super().__init__(output, "events", path, Path("logs/events.jsonl").absolute())
