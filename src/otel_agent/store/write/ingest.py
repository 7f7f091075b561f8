"""Putting spans into the store, or beside it when it cannot be written."""

import contextlib
import os
import time
from collections.abc import Sequence
from pathlib import Path

import sqlalchemy as sa

from otel_agent.base.errors import StoreError
from otel_agent.base.guard import guard, report_fault
from otel_agent.base.redaction import Redactor
from otel_agent.settings import Settings
from otel_agent.spans import SpanData
from otel_agent.store.db.database import open_database
from otel_agent.store.db.rows import Rows
from otel_agent.store.write import losses, pending, writer
from otel_agent.store.write.content_writer import ContentWriter
from otel_agent.store.write.row_maker import RowMaker

_LOSSES_SECONDS = 30  # between looks for other processes' notes of lost spans
_MAX_ASIDE_BYTES = 16 << 20  # in one file, since it is moved in whole


class Ingest:
    """Writes the spans that this process recorded. The receiver extends it for other spans."""

    row_maker = RowMaker

    def __init__(
        self,
        path: str,
        chosen: Settings,
        redactor: Redactor,
        session: str | None,
        patience: float = 10,
    ) -> None:
        """`session` is for spans that name none."""
        self.database = open_database(path, patience)
        self.settings = chosen
        self.maker = self.row_maker(redactor, chosen, session)
        self._redactor = redactor
        self._session = session
        self._contents = ContentWriter(redactor)
        self._pending_folder = pending.folder_of(path)
        self._file_aside: Path | None = None
        self._losses_due = 0.0

    def write(self, spans: Sequence[SpanData]) -> int:
        """Write spans, and return how many could not be stored.

        After a StoreError it is safe to write them all again.
        """
        size = self.database.max_spans
        batches = [spans[start : start + size] for start in range(0, len(spans), size)]
        refused = sum(self._write_batch(batch) for batch in batches or [[]])  # none make the store
        with guard, contextlib.suppress(StoreError):  # they can wait
            self._move_in_what_others_left()
        return refused

    def store(self, connection: sa.Connection, rows: Rows) -> None:
        """Write one batch inside its transaction."""
        writer.write(connection, rows, self._contents)

    def set_aside(self, spans: Sequence[SpanData]) -> Path:
        """Leave spans for `pending.move_in`, and return their folder. Raises StoreError."""
        draft = self._pending_folder / f"{time.time_ns()}-{os.getpid()}{pending.DRAFT}"
        with contextlib.suppress(OSError):  # another process may have moved it in
            if self._file_aside and self._file_aside.stat().st_size < _MAX_ASIDE_BYTES:
                self._file_aside.rename(draft)
        holds_spans = draft.exists()
        aside = type(self)(str(draft), self.settings, self._redactor, self._session)
        try:
            with aside.database:
                # Another process may just have removed the empty folder.
                with contextlib.suppress(StoreError):
                    aside.database.read(lambda _: None)
                aside.write(spans)
                holds_spans = True
        finally:
            pending.finish(draft, keep=holds_spans)
            self._file_aside = draft.with_suffix(pending.SUFFIX)
        return self._pending_folder

    def _move_in_what_others_left(self) -> None:
        pending.move_in(self._pending_folder, self.database)
        if time.monotonic() > self._losses_due:
            self._losses_due = time.monotonic() + _LOSSES_SECONDS
            losses.move_in(self.database)

    def _write_batch(self, spans: Sequence[SpanData]) -> int:
        """Write spans in one transaction, and return how many could not be stored."""
        try:
            rows = self.maker.rows(spans)
            self.database.write_spans(lambda connection: self.store(connection, rows))
        except StoreError:
            raise
        except Exception as error:
            if len(spans) > 1:  # one span that cannot be stored must not take the others along
                middle = len(spans) // 2
                return self._write_batch(spans[:middle]) + self._write_batch(spans[middle:])
            report_fault(error)
            if not spans:
                raise StoreError(f"it could not be opened ({type(error).__name__})") from None
            if spans[0].content:  # its counts and its cost may still go in
                return self._write_batch([spans[0].without_content()])
            return 1
        return 0
