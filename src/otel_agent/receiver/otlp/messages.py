"""OTLP's messages, in protobuf and in JSON."""

import base64
import re
import time
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec
from google.protobuf import json_format
from google.protobuf.message import DecodeError
from google.protobuf.wrappers_pb2 import StringValue
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2
from opentelemetry.proto.common.v1.common_pb2 import InstrumentationScope
from opentelemetry.proto.logs.v1 import logs_pb2
from opentelemetry.proto.resource.v1.resource_pb2 import Resource
from opentelemetry.proto.trace.v1 import trace_pb2

from otel_agent.protocols import excerpts
from otel_agent.receiver.otlp import event_names, splitting
from otel_agent.spans import LogRecord, SpanData, SpanEvent, library_name
from otel_agent.store.db.rows import epoch_ms
from otel_agent.tracing.values import cut

PROTOBUF, JSON = "application/x-protobuf", "application/json"

_SCALARS = ("string_value", "int_value", "double_value", "bool_value")
_ERROR = 2
_MAX_EVENTS = 1000  # of a span, since each becomes a row
_EVENTS_DROPPED = "otel_agent.events_dropped"
_BATCH_BYTES, _BATCH_VALUES = 4 << 20, 200_000
# Python keeps a text with an emoji in four bytes a character, and translating a span makes several copies of it.
_MAX_EMOJI_SPAN_BYTES = 8 << 20
_EMOJI = re.compile(r"[\U00010000-\U0010ffff]|\\u[dD][89abAB]")
_JSON_START = re.compile(r'\s*(?:\[\s*[{\["]|{\s*"|")')
_SHORT_TEXT_CHARACTERS = 1000
_BASE64_ID = re.compile(r"[\w+/-]{11}=?|[\w+/-]{22}(==)?")
_ID_FIELDS = ("traceId", "trace_id", "spanId", "span_id", "parentSpanId", "parent_span_id")
_INVALID = "they have no valid trace id and span id, or could not be stored"
_TOO_LARGE = (
    f"a span may have {splitting.MAX_SPAN_BYTES >> 20} MiB, and not hundreds of thousands of values"
)


def media_type(content_type: str) -> str:
    return content_type.partition(";")[0].strip().lower()


class Export:
    """One request's spans or log records, read a batch at a time."""

    def __init__(self, form: str, signal: splitting.Signal) -> None:
        self._form, self._signal, self._values = form, signal, 0
        self.rejected, self._reason = 0, _INVALID
        self.dropped_events = 0
        self._cut_texts = 0
        self._share_to_keep = 1.0  # of each text with an emoji, in the span that is being read

    def batches(self, body: bytes) -> Iterator[list[Any]]:
        """Yield the spans or records in batches, each valid until the next. Raises ValueError or TooMuch."""
        batch: list[Any] = []
        size = values = 0
        try:
            for span, span_bytes in self._spans(body):
                batch.append(span)
                del span  # a large one must be freed before the next is parsed
                if (
                    size := size + span_bytes
                ) > _BATCH_BYTES or self._values - values > _BATCH_VALUES:
                    yield batch
                    batch.clear()
                    size, values = 0, self._values
        except (
            DecodeError,
            msgspec.DecodeError,
            json_format.Error,
            TypeError,
            RecursionError,
            OverflowError,
        ) as error:
            raise ValueError(str(error)) from None
        if batch:
            yield batch

    def _warning(self) -> str:
        """Say what was not stored. OTLP allows such a message even if no span was rejected."""
        problems = []
        if self.rejected:
            problems.append(self._reason)
        if self._cut_texts:
            problems.append(
                f"in spans of over {_MAX_EMOJI_SPAN_BYTES >> 20} MiB, texts that hold an emoji were cut"
            )
        if self.dropped_events:
            problems.append(
                f"a span keeps only its last {_MAX_EVENTS:,} events, so {self.dropped_events:,} were dropped"
            )
        return "; ".join(problems)

    def success(self) -> bytes:
        warning = self._warning()
        if self._form == JSON:
            counted = "rejectedSpans" if self._signal == "traces" else "rejectedLogRecords"
            partly = {"partialSuccess": {counted: str(self.rejected), "errorMessage": warning}}
            return msgspec.json.encode(partly if warning else {})
        # The answer to logs has the same fields.
        partial = {"rejected_spans": self.rejected, "error_message": warning} if warning else None
        return bytes(
            trace_service_pb2.ExportTraceServiceResponse(
                partial_success=partial  # type: ignore[arg-type]
            ).SerializeToString()
        )

    def _spans(self, body: bytes) -> Iterator[tuple[SpanData | LogRecord, int]]:
        for sender in (
            splitting.of_json(body, self._signal)
            if self._form == JSON
            else splitting.of_protobuf(body)
        ):
            about = self._parsed(Resource, sender.resource)
            given = self._attributes(about.attributes if about else ())
            plain = {key: value for key, value in given.items() if type(value) in (str, int)}
            for group in sender.groups:
                scope = self._parsed(InstrumentationScope, group.scope)
                library = library_name(scope and scope.name)
                for piece in group.spans:
                    if self._signal == "logs" and (
                        record := self._parsed(logs_pb2.LogRecord, piece)
                    ):
                        yield (
                            self._record(record, self._event_name(piece), plain, library),
                            len(piece),
                        )
                    elif (
                        self._signal == "traces"
                        and (span := self._parsed(trace_pb2.Span, piece))
                        and _has_ids(span)
                    ):
                        yield self._span(span, plain, library), len(piece)
                    else:
                        self.rejected += 1

    def _parsed(self, kind: Any, piece: splitting.Piece | None) -> Any:
        """None if it is absent or too large."""
        if piece is None:
            return None
        if not splitting.is_light(piece, kind.DESCRIPTOR if self._form == PROTOBUF else None):
            self._reason = _TOO_LARGE
            return None
        self._share_to_keep = _MAX_EMOJI_SPAN_BYTES / max(len(piece), _MAX_EMOJI_SPAN_BYTES)
        if self._form == PROTOBUF:
            return kind.FromString(piece)
        if (fields := msgspec.json.decode(piece, type=dict[str, Any] | None)) is None:
            return None
        fields.pop("links", None)  # they are not stored
        for name in _ID_FIELDS:  # OTLP writes them in hex, where protobuf's JSON has base64
            if type(given := fields.get(name)) is str and not _BASE64_ID.fullmatch(given):
                fields[name] = base64.b64encode(bytes.fromhex(given)).decode()
        return json_format.ParseDict(fields, kind(), ignore_unknown_fields=True)

    def _event_name(self, record: splitting.Piece) -> str:
        if self._form == PROTOBUF:
            return event_names.from_protobuf(record)
        return event_names.from_json(record)

    def _record(self, record: Any, name: str, resource: dict[str, Any], library: str) -> LogRecord:
        ids = (int.from_bytes(record.trace_id[:16]), int.from_bytes(record.span_id[:8]))
        attributes = self._attributes(record.attributes)
        told_ns = epoch_ms(attributes.get("event.timestamp", "")) * 10**6
        at = _time(
            record.time_unix_nano or record.observed_time_unix_nano or told_ns or time.time_ns()
        )
        return LogRecord(name, *ids, at, attributes, self._value(record.body), resource, library)

    def _span(self, span: Any, resource: dict[str, Any], library: str) -> SpanData:
        trace_id, span_id, parent_id = map(
            int.from_bytes, (span.trace_id, span.span_id, span.parent_span_id[:8])
        )
        start, end = _time(span.start_time_unix_nano), _time(span.end_time_unix_nano)
        earlier_cuts = self._cut_texts
        attributes = self._attributes(span.attributes)
        dropped_events = max(0, len(span.events) - _MAX_EVENTS)
        events = [self._event(event) for event in list(self._counted(span.events))[dropped_events:]]
        if (
            dropped_events
        ):  # the store says so too, since most exporters ignore a warning in the answer
            self.dropped_events += dropped_events
            events.append(
                SpanEvent(_EVENTS_DROPPED, {"count": dropped_events, "limit": _MAX_EVENTS}, start)
            )
        dropped_by_sender = span.dropped_attributes_count + span.dropped_events_count
        return SpanData(
            *(
                span.name,
                trace_id,
                span_id,
                parent_id,
                attributes,
                start or end,
                max(start, end),
            ),
            error=span.status.message or "" if span.status.code == _ERROR else None,
            resource=resource,
            library=library,
            events=events,
            dropped=dropped_by_sender + dropped_events + self._cut_texts - earlier_cuts,
        )

    def _event(self, event: Any) -> SpanEvent:
        return SpanEvent(
            event.name, self._attributes(event.attributes), _time(event.time_unix_nano)
        )

    def _counted(self, items: Any) -> Iterable[Any]:
        self._values += len(items)
        if self._values > splitting.MAX_VALUES:
            raise splitting.TooMuch(splitting.MAX_VALUES, "values")
        return items  # type: ignore[no-any-return]

    def _attributes(self, pairs: Any) -> dict[str, Any]:
        values = ((pair.key, self._value(pair.value)) for pair in self._counted(pairs))
        return {key: value for key, value in values if value is not None}

    def _value(self, value: Any) -> Any:
        name = value.WhichOneof("value")
        if name == "string_value" and self._share_to_keep < 1:
            return self._shortened(value.string_value)
        if name in _SCALARS:
            return getattr(value, name)
        if name == "array_value":
            return [self._value(item) for item in self._counted(value.array_value.values)]
        if name == "kvlist_value":
            return {
                pair.key: self._value(pair.value)
                for pair in self._counted(value.kvlist_value.values)
            }
        return f"<{len(value.bytes_value)} bytes>" if name == "bytes_value" else None

    def _shortened(self, text: str) -> str:
        """Cut a text of a large span if it holds an emoji. JSON stays valid."""
        if len(text) <= _SHORT_TEXT_CHARACTERS or not _EMOJI.search(text):
            return text
        self._cut_texts += 1
        if not _JSON_START.match(text):
            return cut(text, int(len(text) * self._share_to_keep))
        data = text.encode()
        del text
        return bytes(excerpts.shortened(data, int(len(data) * self._share_to_keep))).decode()


def _has_ids(span: Any) -> bool:
    return (
        (len(span.trace_id), len(span.span_id)) == (16, 8)
        and any(span.trace_id)
        and any(span.span_id)
    )


def _time(ns: int) -> int:
    return min(max(0, ns), (1 << 63) - 1)


def failure(content_type: str, message: str) -> tuple[bytes, str]:
    """The body and its type."""
    if media_type(content_type) == PROTOBUF:
        # A google.rpc.Status has its message in field 2, where this has it in field 1.
        return b"\x12" + StringValue(value=message).SerializeToString()[1:], PROTOBUF
    return msgspec.json.encode({"message": message}), JSON
