"""The exporter that writes the evals store."""

import os

from otel_agent.outputs.adapter import OutputExporter
from otel_agent.outputs.store_output import StoreOutput

__all__ = ["EvalsExporter"]


class EvalsExporter(OutputExporter):
    """Writes spans in the GenAI conventions to the evals store, as chats, calls and tool calls.

    `db` is a path or a URL; by default that of OTEL_AGENT_DB or otel-agent.toml, else logs/evals.sqlite.
    """

    def __init__(self, db: str | os.PathLike[str] | None = None) -> None:
        super().__init__(StoreOutput, "db", db)
