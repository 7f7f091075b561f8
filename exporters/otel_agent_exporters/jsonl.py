"""The exporter that writes a run's events, one JSON object to a line."""

import os
from collections.abc import Sequence
from pathlib import Path

import msgspec
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult

from otel_agent import settings
from otel_agent.analysis.reports.event_stream import Stream
from otel_agent.base.guard import guard, warn_once
from otel_agent.base.redaction import Redactor
from otel_agent.outputs.output import is_second_copy, newest, own_setup
from otel_agent.outputs.span_queue import Output
from otel_agent.protocols.types import Response
from otel_agent.store.read.records import CallRecord, ChatRecord, Records, SpanRecord, ToolRecord, from_rows
from otel_agent.store.write.row_maker import RowMaker
from otel_agent.tracing import state

__all__ = ["JsonlExporter"]

_MOST_REMEMBERED = 20_000


class JsonlExporter(SpanExporter):
    """Appends the events that `otel-agent events` shows to a file, from spans in the GenAI conventions.

    `path` is by default that of OTEL_AGENT_EVENTS or otel-agent.toml, else logs/events.jsonl.
    """

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        self._set_up(*own_setup({"events": path}))

    def _set_up(self, chosen: settings.Settings, redactor: Redactor, session: str) -> None:
        self._path = chosen.events or Path("logs/events.jsonl").absolute()
        self._rows = RowMaker(redactor, chosen, session)
        self._redactor, self._stream = redactor, Stream(_MOST_REMEMBERED)

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        direct = state.active is not None and state.active.settings.events == self._path
        rows = self._rows.batch()
        for span in newest([span for span in spans if not (direct and is_second_copy(span))]):
            with guard:
                self._rows.add(rows, span)
        chats = from_rows(ChatRecord, (row | {"llm_calls_count": 0} for row in rows.chats.values()))
        calls, tools = from_rows(CallRecord, rows.calls.values()), from_rows(ToolRecord, rows.tools.values())

        def response_of(call: CallRecord) -> Response:
            content = rows.contents.get((call.trace_id or "", call.span_id or ""))
            said, clean = content.response if content else Response(), self._redactor.text
            return Response(text=clean(said.text or said.refusal), reasoning=clean(said.reasoning))

        events = self._stream.new(
            Records(chats, calls, tools, from_rows(SpanRecord, rows.others.values())), response_of
        )
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            # One unbuffered write, so that the lines of several processes do not mix.
            with open(self._path, "ab", buffering=0, opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
                file.write(msgspec.json.Encoder().encode_lines(events))
        except OSError as error:
            warn_once(f"cannot write to {self._path}: {error.strerror}")
            return SpanExportResult.FAILURE
        return SpanExportResult.SUCCESS

    def force_flush(self, timeout_millis: int = 30000) -> bool:
        return True


class _EventsOutput(JsonlExporter, Output):
    def __init__(self, active: state.Recorder) -> None:
        self._set_up(active.settings, active.redactor, active.session)
