"""OTLP's messages, in protobuf and in JSON."""

from collections.abc import Iterable, Iterator
from typing import Any

import msgspec
from google.protobuf.message import DecodeError
from google.protobuf.wrappers_pb2 import StringValue
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2
from opentelemetry.proto.common.v1 import common_pb2
from opentelemetry.proto.resource.v1 import resource_pb2
from opentelemetry.proto.trace.v1 import trace_pb2
from opentelemetry.proto_json.common.v1 import common
from opentelemetry.proto_json.resource.v1 import resource
from opentelemetry.proto_json.trace.v1 import trace

from otel_agent.server.receiver import splitting
from otel_agent.spans import SpanData, SpanEvent, library_name
from otel_agent.tracing.values import clean

PROTOBUF, JSON = "application/x-protobuf", "application/json"

_SCALARS = ("string_value", "int_value", "double_value", "bool_value")
_ERROR = 2
_BATCH_BYTES, _BATCH_VALUES = 4 << 20, 200_000
# The classes of a resource, a scope and a span
_CLASSES: dict[str, tuple[Any, Any, Any]] = {
    PROTOBUF: (resource_pb2.Resource, common_pb2.InstrumentationScope, trace_pb2.Span),
    JSON: (resource.Resource, common.InstrumentationScope, trace.Span),
}
_INVALID = "they have no valid trace id and span id, or could not be stored"
_TOO_LARGE = f"a span may have {splitting.MOST_SPAN_BYTES >> 20} MiB, and not hundreds of thousands of values"


def media_type(content_type: str) -> str:
    return content_type.partition(";")[0].strip().lower()


class Export:
    """One request's spans, read a batch at a time."""

    def __init__(self, form: str) -> None:
        self._form, self._values = form, 0
        self.rejected, self._reason = 0, _INVALID

    def batches(self, body: bytes) -> Iterator[list[SpanData]]:
        """Raises ValueError or TooMuch."""
        batch: list[SpanData] = []
        size = values = 0
        try:
            for span, span_bytes in self._spans(body):
                batch.append(span)
                if (size := size + span_bytes) > _BATCH_BYTES or self._values - values > _BATCH_VALUES:
                    yield batch
                    batch, size, values = [], 0, self._values
        except (DecodeError, TypeError, RecursionError, OverflowError) as error:
            raise ValueError(str(error)) from None
        if batch:
            yield batch

    def success(self) -> bytes:
        if self._form == JSON:
            partly = {"partialSuccess": {"rejectedSpans": str(self.rejected), "errorMessage": self._reason}}
            return msgspec.json.encode(partly if self.rejected else {})
        partial = {"rejected_spans": self.rejected, "error_message": self._reason} if self.rejected else None
        return bytes(trace_service_pb2.ExportTraceServiceResponse(partial_success=partial).SerializeToString())  # type: ignore[arg-type]

    def _spans(self, body: bytes) -> Iterator[tuple[SpanData, int]]:
        resource_class, scope_class, span_class = _CLASSES[self._form]
        for sender in (splitting.of_json if self._form == JSON else splitting.of_protobuf)(body):
            about = self._parsed(resource_class, sender.resource)
            given = self._attributes(about.attributes if about else ())
            plain = {key: value for key, value in given.items() if type(value) in (str, int)}
            for group in sender.groups:
                scope = self._parsed(scope_class, group.scope)
                library = library_name(scope and scope.name)
                for piece in group.spans:
                    if (span := self._parsed(span_class, piece)) and _has_ids(span):
                        yield self._span(span, plain, library), len(piece)
                    else:
                        self.rejected += 1

    def _parsed(self, kind: Any, piece: splitting.Piece | None) -> Any:
        """None if it is absent or too large."""
        if piece is None:
            return None
        if not splitting.is_light(piece, getattr(kind, "DESCRIPTOR", None)):
            self._reason = _TOO_LARGE
            return None
        if self._form == PROTOBUF:
            return kind.FromString(piece)
        return None if (fields := msgspec.json.decode(piece)) is None else kind.from_dict(fields)

    def _span(self, span: Any, resource: dict[str, Any], library: str) -> SpanData:
        trace_id, span_id, parent_id = map(int.from_bytes, (span.trace_id, span.span_id, span.parent_span_id[:8]))
        start, end = _time(span.start_time_unix_nano), _time(span.end_time_unix_nano)
        events = self._counted(span.events)
        return SpanData(
            *(
                span.name,
                trace_id,
                span_id,
                parent_id,
                self._attributes(span.attributes),
                start or end,
                max(start, end),
            ),
            error=span.status.message or "" if span.status is not None and span.status.code == _ERROR else None,
            resource=resource,
            library=library,
            events=[SpanEvent(one.name, self._attributes(one.attributes), _time(one.time_unix_nano)) for one in events],
            dropped_attributes=span.dropped_attributes_count,
        )

    def _counted(self, items: Any) -> Iterable[Any]:
        self._values += len(items)
        if self._values > splitting.MOST_VALUES:
            raise splitting.TooMuch(splitting.MOST_VALUES, "values")
        return items  # type: ignore[no-any-return]

    def _attributes(self, pairs: Any) -> dict[str, Any]:
        values = ((pair.key, self._value(pair.value)) for pair in self._counted(pairs))
        return {clean(key): value for key, value in values if value is not None}

    def _value(self, value: Any) -> Any:
        name = value.WhichOneof("value") if self._form == PROTOBUF else _json_kind(value)
        if name == "string_value":
            return clean(value.string_value)
        if name in _SCALARS:
            return getattr(value, name)
        if name == "array_value":
            return [self._value(item) for item in self._counted(value.array_value.values)]
        if name == "kvlist_value":
            return {clean(pair.key): self._value(pair.value) for pair in self._counted(value.kvlist_value.values)}
        return f"<{len(value.bytes_value)} bytes>" if name == "bytes_value" else None


def _has_ids(span: Any) -> bool:
    return (len(span.trace_id), len(span.span_id)) == (16, 8) and any(span.trace_id) and any(span.span_id)


def _json_kind(value: Any) -> str | None:
    kinds = (*_SCALARS, "array_value", "kvlist_value", "bytes_value")
    return next((kind for kind in kinds if getattr(value, kind, None) is not None), None)


def _time(ns: int) -> int:
    return min(max(0, ns), (1 << 63) - 1)


def failure(content_type: str, message: str) -> tuple[bytes, str]:
    """The body and its type."""
    if media_type(content_type) == PROTOBUF:
        # A google.rpc.Status has its message in field 2, where this has it in field 1.
        return b"\x12" + StringValue(value=message).SerializeToString()[1:], PROTOBUF
    return msgspec.json.encode({"message": message}), JSON
