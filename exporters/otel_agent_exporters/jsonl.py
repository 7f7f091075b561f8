"""The exporter that writes a run's events, one JSON object to a line."""

import os
from pathlib import Path

from otel_agent.outputs.adapter import OutputExporter
from otel_agent.outputs.events_output import EventsOutput

__all__ = ["JsonlExporter"]


class JsonlExporter(OutputExporter):
    """Appends the events that `otel-agent events` shows to a file, from spans in the GenAI conventions.

    `path` is by default that of OTEL_AGENT_EVENTS or otel-agent.toml, else logs/events.jsonl.
    """

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        super().__init__(EventsOutput, "events", path, Path("logs/events.jsonl").absolute())
