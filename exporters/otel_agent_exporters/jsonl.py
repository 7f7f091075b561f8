"""The exporter that writes a run's events, one JSON object to a line."""

import os
from pathlib import Path

from otel_agent.outputs.events_output import EventsOutput
from otel_agent.receiver.exporter import OutputExporter

__all__ = ["JsonlExporter"]


class JsonlExporter(OutputExporter):
    """A span exporter that appends the events that `otel-agent events` shows to a file.

    `path` defaults to the `events` setting, and else to logs/events.jsonl.
    """

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        super().__init__(EventsOutput, "events", path, Path("logs/events.jsonl").absolute())
