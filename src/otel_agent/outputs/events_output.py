"""A file of events as an output, with one JSON object to a line."""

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
    def __init__(self, path: Path, chosen: Settings, redactor: Redactor, session: str) -> None:
        self._path, self._rows = path, RowMaker(redactor, chosen, session)
        self._redactor, self._stream = redactor, Stream(_MAX_REMEMBERED)

    def write(self, spans: Sequence[SpanData]) -> bool:
        rows = self._rows.rows(())
        for span in newest(spans):
            with guard:
                self._rows.add(rows, span)
        chats = from_rows(ChatRecord, (row | {"llm_calls_count": 0} for row in rows.chats.values()))
        calls, tools = (
            from_rows(CallRecord, rows.calls.values()),
            from_rows(ToolRecord, rows.tools.values()),
        )

        def response_of(call: CallRecord) -> Response:
            content = rows.contents.get((call.trace_id or "", call.span_id or ""))
            said, clean = content.response if content else Response(), self._redactor.text
            return Response(text=clean(said.text or said.refusal), reasoning=clean(said.reasoning))

        others = from_rows(SpanRecord, rows.others.values())
        events = self._stream.new(Records(chats, calls, tools, others), response_of)
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            # One unbuffered write, so that the lines of several processes do not mix.
            with open(
                self._path,
                "ab",
                buffering=0,
                opener=lambda path, flags: os.open(path, flags, 0o600),
            ) as file:
                file.write(msgspec.json.Encoder().encode_lines(events))
        except OSError as error:
            warn_once(f"cannot write to {self._path}: {error.strerror}")
            return False
        return True
