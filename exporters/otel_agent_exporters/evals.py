"""The exporter that writes the evals store."""

import logging
import os
from collections.abc import Sequence

from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult

from otel_agent import settings
from otel_agent.base.errors import StoreError
from otel_agent.base.guard import warn_once
from otel_agent.base.redaction import Redactor
from otel_agent.outputs.output import is_second_copy, newest, own_setup
from otel_agent.store.write.ingest import Ingest
from otel_agent.tracing import state

__all__ = ["EvalsExporter"]

log = logging.getLogger("otel_agent.store")


class EvalsExporter(SpanExporter):
    """Writes spans in the GenAI conventions to the evals store, as chats, calls and tool calls.

    `db` is a path or a URL; by default that of OTEL_AGENT_DB or otel-agent.toml, else logs/evals.sqlite.
    """

    def __init__(self, db: str | os.PathLike[str] | None = None) -> None:
        self._set_up(*own_setup({"db": db}))

    def _set_up(self, chosen: settings.Settings, redactor: Redactor, session: str, patience: float = 10) -> None:
        self._ingest = Ingest(chosen.db, chosen, redactor, session, patience) if chosen.db else None
        self._refused = 0
        self._trouble: type[StoreError] | None = None

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        """SUCCESS once the spans are committed. After FAILURE it is safe to export them again."""
        if self._ingest is None:
            return SpanExportResult.SUCCESS
        path = self._ingest.database.address
        direct = state.active is not None and state.active.settings.db == path
        spans = newest([span for span in spans if not (direct and is_second_copy(span))])
        try:
            self._refused += self._ingest.write(spans)
        except StoreError as error:
            self._trouble = type(error)
            warn_once(f"cannot write to {settings.without_password(path)}: {error}")
            return SpanExportResult.FAILURE
        self._trouble = None
        log.debug("committed %d spans", len(spans))
        return SpanExportResult.SUCCESS

    def force_flush(self, timeout_millis: int = 30000) -> bool:
        return True

    def shutdown(self) -> None:
        if self._refused:
            warn_once(f"the store refused {self._refused} span{'s' * (self._refused > 1)}")
        if self._ingest:
            self._ingest.database.close()
