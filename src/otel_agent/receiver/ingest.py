"""Putting received spans and log records into the store."""

from collections.abc import Sequence

import sqlalchemy as sa

from otel_agent.receiver import continuations, joined_traces, log_records, message_events
from otel_agent.receiver.row_maker import ReceivedRowMaker
from otel_agent.spans import LogRecord
from otel_agent.store.db.rows import Rows
from otel_agent.store.write.ingest import Ingest


class ReceivedIngest(Ingest):
    """Also writes what follows from a batch together with the spans that came before it."""

    row_maker = ReceivedRowMaker

    def write_logs(self, records: Sequence[LogRecord]) -> int:
        """Write log records as spans, and return how many could not be stored."""
        spans = self.database.read(
            lambda connection: log_records.as_spans(connection, records, self.settings.content)
        )
        return self.write(spans)

    def store(self, connection: sa.Connection, rows: Rows) -> None:
        rows = joined_traces.with_current_ids(connection, rows)
        super().store(connection, rows)
        if not rows.received_traces:
            return

        calls_with_messages = message_events.take_messages(connection, rows)
        if calls_with_messages:
            self.store(connection, self.maker.rows(calls_with_messages))

        continued = continuations.follow(connection, rows)
        if continued.grown_traces or continued.tools:
            inferred = self.maker.rows(continued.tools)
            inferred.received_traces |= continued.grown_traces
            super().store(connection, inferred)
