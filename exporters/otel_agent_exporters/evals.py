"""The exporter that writes the evals store."""

import os

from otel_agent.outputs.store_output import StoreOutput
from otel_agent.receiver.exporter import OutputExporter

__all__ = ["EvalsExporter"]


class EvalsExporter(OutputExporter):
    """A span exporter that writes spans in the GenAI conventions to the store, as chats, calls and tool calls.

    `db` is a path or a URL. It defaults to the `db` setting.
    """

    def __init__(self, db: str | os.PathLike[str] | None = None) -> None:
        super().__init__(StoreOutput, "db", db)
