"""The exporter that writes the evals store."""

import logging
import os
from collections.abc import Sequence

from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult

from otel_agent import settings
from otel_agent.content import RecordedSpan
from otel_agent.diagnostics import fault, warn_once
from otel_agent.pricing import Prices
from otel_agent.redaction import Redactor
from otel_agent.store import writer
from otel_agent.store.content_writer import ContentWriter
from otel_agent.store.database import Database
from otel_agent.store.fields import Rows
from otel_agent.store.migrations import StoreError
from otel_agent.store.rows import RowMaker
from otel_agent.tracing import recorder
from otel_agent_exporters._shared import is_second_copy, newest, own_setup

__all__ = ["EvalsExporter"]

log = logging.getLogger("otel_agent.store")

_MOST_IN_A_TRANSACTION = 500


class EvalsExporter(SpanExporter):
    """Writes spans in the GenAI conventions to the evals store, as chats, calls and tool calls.

    `db` is a path; by default that of OTEL_AGENT_DB or otel-agent.toml, else logs/evals.sqlite.
    """

    def __init__(self, db: str | os.PathLike[str] | None = None) -> None:
        self._set_up(*own_setup({"db": db}))

    @classmethod
    def _for_recorder(cls, active: recorder.Recorder) -> "EvalsExporter":
        exporter = cls.__new__(cls)
        exporter._set_up(active.settings, active.redactor, active.session)
        return exporter

    def _set_up(self, chosen: settings.Settings, redactor: Redactor, session: str) -> None:
        self._database = Database(chosen.db) if chosen.db else None
        self._rows = RowMaker(redactor, Prices(chosen.prices), chosen.content, session)
        self._contents = ContentWriter(redactor)

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        """SUCCESS once the spans are committed. After FAILURE it is safe to export them again."""
        if self._database is None:
            return SpanExportResult.SUCCESS
        direct = recorder.active is not None and recorder.active.settings.db == self._database.path
        spans = newest([span for span in spans if not (direct and is_second_copy(span))])
        try:
            for start in range(0, len(spans) or 1, _MOST_IN_A_TRANSACTION):
                self._write(self._database, spans[start : start + _MOST_IN_A_TRANSACTION])
        except StoreError as error:
            warn_once(f"cannot write to {self._database.path}: {error}")
            return SpanExportResult.FAILURE
        log.debug("committed %d spans to %s", len(spans), self._database.path)
        return SpanExportResult.SUCCESS

    def force_flush(self, timeout_millis: int = 30000) -> bool:
        return True

    def shutdown(self) -> None:
        if self._database:
            self._database.close()

    def _write(self, database: Database, spans: Sequence[ReadableSpan]) -> None:
        try:
            rows = Rows()
            for span in spans:
                self._rows.add(rows, span)
            database.write(lambda connection: writer.write(connection, rows, self._contents))
        except StoreError:
            raise
        except Exception as error:
            if len(spans) > 1:  # one span that cannot be stored must not take the others along
                self._write(database, spans[: len(spans) // 2])
                self._write(database, spans[len(spans) // 2 :])
                return
            fault(error)
            if not spans:
                raise StoreError(f"it could not be opened ({type(error).__name__})") from None
            if isinstance(span := spans[0], RecordedSpan) and span.content:
                span.content = None  # its counts and cost may still go in
                self._write(database, spans)
