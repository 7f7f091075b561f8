"""Reading OTLP's exports and writing its responses, in protobuf and in JSON."""

import base64
import re
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec
from google.protobuf import json_format
from google.protobuf.message import DecodeError
from google.protobuf.wrappers_pb2 import StringValue
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2
from opentelemetry.proto.common.v1.common_pb2 import InstrumentationScope
from opentelemetry.proto.logs.v1 import logs_pb2
from opentelemetry.proto.resource.v1.resource_pb2 import Resource
from opentelemetry.proto.trace.v1 import trace_pb2

from otel_agent.receiver.otlp import event_names, splitting
from otel_agent.receiver.otlp.splitting import Piece
from otel_agent.receiver.otlp.values import MAX_EMOJI_SPAN_BYTES, ValueReader
from otel_agent.spans import LogRecord, SpanData, SpanEvent, library_name
from otel_agent.store.db.rows import epoch_ms

PROTOBUF = "application/x-protobuf"
JSON = "application/json"

_BATCH_BYTES = 4 << 20
_BATCH_VALUES = 200_000
_MAX_EVENTS = 1000  # of a span, since each becomes a row
_EVENTS_DROPPED = "otel_agent.events_dropped"
_MAX_TIME_NS = (1 << 63) - 1

_STATUS_ERROR = 2
_TRACE_ID_BYTES = 16
_SPAN_ID_BYTES = 8
_ID_FIELDS = ("traceId", "trace_id", "spanId", "span_id", "parentSpanId", "parent_span_id")
_BASE64_ID = re.compile(r"[\w+/-]{11}=?|[\w+/-]{22}(==)?")  # 8 or 16 bytes, as in "7u7u7u7u7u4="
_FIELD_2_TAG = b"\x12"

_DECODING_ERRORS = (
    DecodeError,
    msgspec.DecodeError,
    json_format.Error,
    TypeError,
    RecursionError,
    OverflowError,
)
# Why spans were rejected
_INVALID = "they have no valid trace id and span id, or could not be stored"
_TOO_LARGE = (
    f"a span may have {splitting.MAX_SPAN_BYTES >> 20} MiB, and not hundreds of thousands of values"
)


class _Origin(NamedTuple):
    """The process and the library that some spans come from."""

    resource: dict[str, Any]
    library: str


def media_type_of(content_type: str) -> str:
    """Return a Content-Type header's value without its parameters, such as the charset."""
    return content_type.partition(";")[0].strip().lower()


class Export:
    """Reads the spans or the log records of one export, and keeps count of what is lost."""

    def __init__(self, media_type: str, signal: splitting.Signal) -> None:
        self._media_type = media_type
        self._signal = signal
        self._values = ValueReader()
        self._rejection_reason = _INVALID
        self.rejected = 0
        self.dropped_events = 0

    def batches(self, body: bytes) -> Iterator[list[Any]]:
        """Yield the spans or the records in batches. Raise ValueError or TooLarge.

        A batch is emptied when the next one is asked for, which frees its memory.
        """
        try:
            yield from self._batches(body)
        except _DECODING_ERRORS as error:
            raise ValueError(str(error)) from None

    def response_body(self) -> bytes:
        """Return the response to an export that was stored, wholly or in part."""
        warning = self._warning()
        if self._media_type == JSON:
            return self._json_response_body(warning)
        # The response for logs has the same fields as the one for traces.
        response = trace_service_pb2.ExportTraceServiceResponse()
        if warning:
            response.partial_success.rejected_spans = self.rejected
            response.partial_success.error_message = warning
        return bytes(response.SerializeToString())

    def _json_response_body(self, warning: str) -> bytes:
        if not warning:
            return b"{}"
        count_name = "rejectedSpans" if self._signal == "traces" else "rejectedLogRecords"
        partial_success = {count_name: str(self.rejected), "errorMessage": warning}
        return msgspec.json.encode({"partialSuccess": partial_success})

    def _warning(self) -> str:
        """Say what was not stored. OTLP allows such a message even if no span was rejected."""
        problems = []
        if self.rejected:
            problems.append(self._rejection_reason)
        if self._values.cut_texts:
            size = f"{MAX_EMOJI_SPAN_BYTES >> 20} MiB"
            problems.append(f"in spans of over {size}, texts that hold an emoji were cut")
        if self.dropped_events:
            problems.append(
                f"a span keeps only its last {_MAX_EVENTS:,} events, "
                f"so {self.dropped_events:,} were dropped"
            )
        return "; ".join(problems)

    def _batches(self, body: bytes) -> Iterator[list[Any]]:
        batch: list[Any] = []
        batch_bytes = 0
        values_before_batch = 0
        for piece, origin in self._pieces(body):
            item = self._read(piece, origin)
            if item is None:
                self.rejected += 1
                continue
            batch.append(item)
            del item  # a large one must be freed before the next is parsed
            batch_bytes += len(piece)
            batch_values = self._values.count - values_before_batch
            if batch_bytes > _BATCH_BYTES or batch_values > _BATCH_VALUES:
                yield batch
                batch.clear()
                batch_bytes = 0
                values_before_batch = self._values.count
        if batch:
            yield batch

    def _pieces(self, body: bytes) -> Iterator[tuple[Piece, _Origin]]:
        """Yield the bytes of each span or record, with where it comes from."""
        if self._media_type == JSON:
            senders = splitting.split_json(body, self._signal)
        else:
            senders = splitting.split_protobuf(body)
        for sender in senders:
            resource = self._read_resource(sender.resource)
            for group in sender.groups:
                origin = _Origin(resource, self._read_library(group.scope))
                for piece in group.spans:
                    yield piece, origin

    def _read_resource(self, piece: Piece | None) -> dict[str, Any]:
        """Return those attributes of a resource that are texts or whole numbers."""
        resource = self._parse(Resource, piece)
        if resource is None:
            return {}
        attributes = self._values.attributes(resource.attributes)
        return {key: value for key, value in attributes.items() if type(value) in (str, int)}

    def _read_library(self, piece: Piece | None) -> str:
        scope = self._parse(InstrumentationScope, piece)
        if scope is None:
            return library_name(None)
        return library_name(scope.name)

    def _read(self, piece: Piece, origin: _Origin) -> SpanData | LogRecord | None:
        """Read a span or a record. Return None if it is rejected."""
        if self._signal == "logs":
            return self._read_log_record(piece, origin)
        return self._read_span(piece, origin)

    def _parse(self, message_type: Any, piece: Piece | None) -> Any:
        """Parse a piece as a protobuf message. Return None if it is absent or too large."""
        if piece is None:
            return None
        is_protobuf = self._media_type == PROTOBUF
        descriptor = message_type.DESCRIPTOR if is_protobuf else None
        if not splitting.is_safe_to_parse(piece, descriptor):
            self._rejection_reason = _TOO_LARGE
            return None
        self._values.start_span(len(piece))
        if is_protobuf:
            return message_type.FromString(piece)
        return _parse_json(message_type, piece)

    def _read_log_record(self, piece: Piece, origin: _Origin) -> LogRecord | None:
        record = self._parse(logs_pb2.LogRecord, piece)
        if record is None:
            return None
        name = self._event_name(piece)
        attributes = self._values.attributes(record.attributes)
        return LogRecord(
            name=name,
            trace_id=int.from_bytes(record.trace_id[:_TRACE_ID_BYTES]),
            span_id=int.from_bytes(record.span_id[:_SPAN_ID_BYTES]),
            time=_clamp_time(_time_of_record(record, attributes)),
            attributes=attributes,
            body=self._values.value(record.body),
            resource=origin.resource,
            library=origin.library,
        )

    def _event_name(self, record: Piece) -> str:
        if self._media_type == PROTOBUF:
            return event_names.from_protobuf(record)
        return event_names.from_json(record)

    def _read_span(self, piece: Piece, origin: _Origin) -> SpanData | None:
        span = self._parse(trace_pb2.Span, piece)
        if span is None or not _has_valid_ids(span):
            return None
        start = _clamp_time(span.start_time_unix_nano)
        end = _clamp_time(span.end_time_unix_nano)
        error = None
        if span.status.code == _STATUS_ERROR:
            error = span.status.message

        losses_before = self._values.cut_texts + self.dropped_events
        attributes = self._values.attributes(span.attributes)
        events = self._read_events(span.events, start)
        dropped_by_us = self._values.cut_texts + self.dropped_events - losses_before
        dropped_by_sender = span.dropped_attributes_count + span.dropped_events_count
        return SpanData(
            name=span.name,
            trace_id=int.from_bytes(span.trace_id),
            span_id=int.from_bytes(span.span_id),
            parent_id=int.from_bytes(span.parent_span_id[:_SPAN_ID_BYTES]),
            attributes=attributes,
            start_time=start or end,
            end_time=max(start, end),
            error=error,
            resource=origin.resource,
            library=origin.library,
            events=events,
            dropped=dropped_by_sender + dropped_by_us,
        )

    def _read_events(self, messages: Any, span_start: int) -> list[SpanEvent]:
        """Read a span's events. If it has too many, the earliest are dropped."""
        self._values.add_to_count(len(messages))
        dropped = max(0, len(messages) - _MAX_EVENTS)
        events = []
        for message in messages[dropped:]:
            attributes = self._values.attributes(message.attributes)
            events.append(SpanEvent(message.name, attributes, _clamp_time(message.time_unix_nano)))
        if dropped:
            self.dropped_events += dropped
            # The store says so too, since most exporters ignore a warning in the response.
            details = {"count": dropped, "limit": _MAX_EVENTS}
            events.append(SpanEvent(_EVENTS_DROPPED, details, span_start))
        return events


def _parse_json(message_type: Any, piece: Piece) -> Any:
    """Parse OTLP's JSON into a protobuf message. Return None for null."""
    fields = msgspec.json.decode(piece, type=dict[str, Any] | None)
    if fields is None:
        return None
    fields.pop("links", None)  # they are not stored
    for name in _ID_FIELDS:  # OTLP writes them in hex, where protobuf's JSON has base64
        given = fields.get(name)
        if type(given) is str and not _BASE64_ID.fullmatch(given):
            fields[name] = base64.b64encode(bytes.fromhex(given)).decode()
    return json_format.ParseDict(fields, message_type(), ignore_unknown_fields=True)


def _has_valid_ids(span: Any) -> bool:
    return _is_id(span.trace_id, _TRACE_ID_BYTES) and _is_id(span.span_id, _SPAN_ID_BYTES)


def _is_id(value: bytes, size: int) -> bool:
    """Whether an id has the right size, and is not all zeros."""
    return len(value) == size and any(value)


def _time_of_record(record: Any, attributes: dict[str, Any]) -> int:
    """Return when a record's event happened, by the best evidence that it has, or else now."""
    in_fields: int = record.time_unix_nano or record.observed_time_unix_nano
    in_attributes = epoch_ms(attributes.get("event.timestamp", "")) * 10**6
    return in_fields or in_attributes or time.time_ns()


def _clamp_time(ns: int) -> int:
    return min(max(0, ns), _MAX_TIME_NS)


def error_body(media_type: str, message: str) -> bytes:
    """Return the response to an export that failed, which is a `google.rpc.Status`."""
    if media_type == JSON:
        return msgspec.json.encode({"message": message})
    # A Status has its message in field 2. A StringValue has it in field 1, so its tag is replaced.
    encoded: bytes = StringValue(value=message).SerializeToString()
    return _FIELD_2_TAG + encoded[1:]
