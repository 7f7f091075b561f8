"""Spans into the store, from our exporter and from the OTLP receiver alike."""

import contextlib
import os
import time
from collections.abc import Sequence
from pathlib import Path

import sqlalchemy as sa

from otel_agent.base.errors import StoreError
from otel_agent.base.guard import fault, guard
from otel_agent.base.redaction import Redactor
from otel_agent.receiver import continuations, joined_traces, log_records
from otel_agent.settings import Settings
from otel_agent.spans import LogRecord, SpanData
from otel_agent.store.db.database import open_database
from otel_agent.store.db.rows import Rows
from otel_agent.store.write import losses, pending, writer
from otel_agent.store.write.content_writer import ContentWriter
from otel_agent.store.write.row_maker import RowMaker

_LOSSES_SECONDS = 30
_MAX_ASIDE_BYTES = 16 << 20  # in one file, since it is moved in whole


class Ingest:
    def __init__(
        self,
        path: str,
        chosen: Settings,
        redactor: Redactor,
        session: str | None,
        patience: float = 10,
    ) -> None:
        """`session` is for spans that name none. Without it, each process that sends has its own."""
        self.database = open_database(path, patience)
        self._setup = (chosen, redactor, session)
        self._maker = RowMaker(redactor, chosen, session)
        self._contents = ContentWriter(redactor)
        self._pending = pending.folder_of(path)
        self._aside: Path | None = None
        self._losses_due = 0.0

    def write(self, spans: Sequence[SpanData]) -> int:
        """Return how many could not be stored. After a StoreError it is safe to write them all again."""
        most = self.database.most_spans
        starts = range(0, len(spans) or 1, most)
        refused = sum(self._write(spans[start : start + most]) for start in starts)
        with guard, contextlib.suppress(StoreError):  # they can wait
            pending.move_in(self._pending, self.database)
            if (now := time.monotonic()) > self._losses_due:
                self._losses_due = now + _LOSSES_SECONDS
                losses.move_in(self.database)
        return refused

    def write_logs(self, records: Sequence[LogRecord]) -> int:
        """Like `write`."""
        with_content = self._setup[0].content
        return self.write(
            self.database.read(lambda store: log_records.as_spans(store, records, with_content))
        )

    def set_aside(self, spans: Sequence[SpanData]) -> Path:
        """Leave them for `pending.move_in`, and return the folder. Raises StoreError."""
        draft = self._pending / f"{time.time_ns()}-{os.getpid()}{pending.DRAFT}"
        with contextlib.suppress(OSError):  # another process may have moved it in
            if self._aside and self._aside.stat().st_size < _MAX_ASIDE_BYTES:
                self._aside.rename(draft)
        holds_spans, aside = draft.exists(), Ingest(str(draft), *self._setup)
        try:
            with aside.database:
                with contextlib.suppress(
                    StoreError
                ):  # another process may just have removed the empty folder
                    aside.database.read(lambda _: None)
                aside.write(spans)
                holds_spans = True
        finally:
            pending.finish(draft, keep=holds_spans)
            self._aside = draft.with_suffix(pending.SUFFIX)
        return self._pending

    def _write(self, spans: Sequence[SpanData]) -> int:
        try:
            rows = self._maker.rows(spans)
            self.database.write_spans(lambda connection: self._store(connection, rows))
        except StoreError:
            raise
        except Exception as error:
            if len(spans) > 1:  # one span that cannot be stored must not take the others along
                return self._write(spans[: len(spans) // 2]) + self._write(spans[len(spans) // 2 :])
            fault(error)
            if not spans:
                raise StoreError(f"it could not be opened ({type(error).__name__})") from None
            if spans[0].content:
                return self._write(
                    [spans[0].without_content()]
                )  # its counts and cost may still go in
            return 1
        return 0

    def _store(self, connection: sa.Connection, rows: Rows) -> None:
        rows = joined_traces.moved(connection, rows)
        writer.write(connection, rows, self._contents)
        if not rows.received_traces:
            return
        # What follows from other libraries' spans, together with those that came before
        if told := log_records.take_messages(connection, rows):
            self._store(connection, self._maker.rows(told))
        grown, tools = continuations.follow(connection, rows)
        if grown or tools:
            inferred = self._maker.rows(tools)
            inferred.received_traces |= grown
            writer.write(connection, inferred, self._contents)
