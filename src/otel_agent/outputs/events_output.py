"""A file of events as an output, with one JSON object to a line."""

import functools
import os
from collections.abc import Sequence
from pathlib import Path

import msgspec

from otel_agent.analysis.reports.event_stream import Stream
from otel_agent.base.guard import guard, warn_once
from otel_agent.base.redaction import Redactor
from otel_agent.outputs.output import Output, newest
from otel_agent.protocols.types import Response
from otel_agent.settings import Settings
from otel_agent.spans import SpanData
from otel_agent.store.db.rows import Rows
from otel_agent.store.read.records import (
    CallRecord,
    ChatRecord,
    Records,
    SpanRecord,
    ToolRecord,
    from_rows,
)
from otel_agent.store.write.row_maker import RowMaker

_MAX_REMEMBERED = 20_000


class EventsOutput(Output):
    """Appends the events that `otel-agent events` would show for the same spans."""

    def __init__(
        self,
        path: Path,
        chosen: Settings,
        redactor: Redactor,
        session: str,
        row_maker: type[RowMaker] = RowMaker,
    ) -> None:
        self._path = path
        self._redactor = redactor
        self._maker = row_maker(redactor, chosen, session)
        self._stream = Stream(_MAX_REMEMBERED)

    def write(self, spans: Sequence[SpanData]) -> bool:
        rows = self._maker.rows(())
        for span in newest(spans):
            with guard:
                self._maker.add(rows, span)
        events = self._stream.new(_as_records(rows), functools.partial(self._response_of, rows))
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            # It is one unbuffered write, so that the lines of several processes do not mix.
            with open(self._path, "ab", buffering=0, opener=_open_privately) as file:
                file.write(msgspec.json.Encoder().encode_lines(events))
        except OSError as error:
            warn_once(f"cannot write to {self._path}: {error.strerror}")
            return False
        return True

    def _response_of(self, rows: Rows, call: CallRecord) -> Response:
        """Return what the model said in a call, redacted."""
        content = rows.contents.get((call.trace_id or "", call.span_id or ""))
        if content is None:
            return Response()
        response = content.response
        return Response(
            text=self._redactor.text(response.text or response.refusal),
            reasoning=self._redactor.text(response.reasoning),
        )


def _as_records(rows: Rows) -> Records:
    # A chat without a number of calls would stand for its calls itself.
    chats = (row | {"llm_calls_count": 0} for row in rows.chats.values())
    return Records(
        chats=from_rows(ChatRecord, chats),
        calls=from_rows(CallRecord, rows.calls.values()),
        tools=from_rows(ToolRecord, rows.tools.values()),
        spans=from_rows(SpanRecord, rows.others.values()),
    )


def _open_privately(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
