"""The exporter that writes the evals store."""

import functools
import os

from otel_agent.outputs.store_output import StoreOutput
from otel_agent.receiver.exporter import OutputExporter
from otel_agent.receiver.ingest import ReceivedIngest

__all__ = ["EvalsExporter"]


class EvalsExporter(OutputExporter):
    """A span exporter that writes GenAI spans to the store, as chats, calls and tool calls.

    `db` is a path or a URL. It defaults to the `db` setting.
    """

    def __init__(self, db: str | os.PathLike[str] | None = None) -> None:
        super().__init__(functools.partial(StoreOutput, ingest=ReceivedIngest), "db", db)
