"""OTLP's messages, in protobuf and in JSON."""

import json
from collections.abc import Callable, Iterable
from typing import Any

import msgspec
from google.protobuf.message import DecodeError
from google.rpc.status_pb2 import Status as RpcStatus
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2
from opentelemetry.proto_json.collector.trace.v1 import trace_service

from otel_agent.spans import SpanData, SpanEvent, library_name
from otel_agent.tracing.values import clean

PROTOBUF, JSON = "application/x-protobuf", "application/json"

_SCALARS = ("string_value", "int_value", "double_value", "bool_value")
_ERROR = 2

Kind = Callable[[Any], str | None]  # which field of a value is set


def media_type(content_type: str) -> str:
    return content_type.partition(";")[0].strip().lower()


def decode(body: bytes, form: str) -> tuple[list[SpanData], int]:
    """The spans, and how many had no valid ids. Raises ValueError."""
    try:
        if form == PROTOBUF:
            return _spans(trace_service_pb2.ExportTraceServiceRequest.FromString(body), lambda v: v.WhichOneof("value"))
        document = json.loads(body)  # msgspec refuses half a surrogate pair, which JavaScript leaves when it cuts text
        if type(document) is not dict:
            raise ValueError("expected an object")
        return _spans(trace_service.ExportTraceServiceRequest.from_dict(document), _json_kind)
    except (DecodeError, TypeError, RecursionError, OverflowError) as error:
        raise ValueError(str(error)) from None


def _json_kind(value: Any) -> str | None:
    kinds = (*_SCALARS, "array_value", "kvlist_value", "bytes_value")
    return next((kind for kind in kinds if getattr(value, kind, None) is not None), None)


def _spans(request: Any, kind: Kind) -> tuple[list[SpanData], int]:
    spans: list[SpanData] = []
    invalid = 0
    for sender in request.resource_spans:
        given = _attributes(sender.resource.attributes if sender.resource else (), kind)
        resource = {key: value for key, value in given.items() if type(value) in (str, int)}
        for group in sender.scope_spans:
            library = library_name(group.scope and group.scope.name)
            for span in group.spans:
                if (len(span.trace_id), len(span.span_id)) == (16, 8) and any(span.trace_id) and any(span.span_id):
                    spans.append(_span(span, resource, library, kind))
                else:
                    invalid += 1
    return spans, invalid


def _span(span: Any, resource: dict[str, Any], library: str, kind: Kind) -> SpanData:
    ids = map(int.from_bytes, (span.trace_id, span.span_id, span.parent_span_id[:8]))
    start, end = _time(span.start_time_unix_nano), _time(span.end_time_unix_nano)
    return SpanData(
        *(
            span.name,
            next(ids),
            next(ids),
            next(ids),
            _attributes(span.attributes, kind),
            start or end,
            max(start, end),
        ),
        error=span.status.message or "" if span.status is not None and span.status.code == _ERROR else None,
        resource=resource,
        library=library,
        events=[
            SpanEvent(one.name, _attributes(one.attributes, kind), _time(one.time_unix_nano)) for one in span.events
        ],
        dropped_attributes=span.dropped_attributes_count,
    )


def _time(ns: int) -> int:
    return min(max(0, ns), (1 << 63) - 1)


def _attributes(pairs: Iterable[Any], kind: Kind) -> dict[str, Any]:
    return {clean(pair.key): value for pair in pairs if (value := _value(pair.value, kind)) is not None}


def _value(value: Any, kind: Kind) -> Any:
    if (name := kind(value)) == "string_value":
        return clean(value.string_value)
    if name in _SCALARS:
        return getattr(value, name)
    if name == "array_value":
        return [_value(item, kind) for item in value.array_value.values]
    if name == "kvlist_value":
        return {clean(pair.key): _value(pair.value, kind) for pair in value.kvlist_value.values}
    return f"<{len(value.bytes_value)} bytes>" if name == "bytes_value" else None


def success(form: str, rejected: int) -> bytes:
    reason = "they have no valid trace id and span id, or could not be stored"
    if form == JSON:
        partly = {"partialSuccess": {"rejectedSpans": str(rejected), "errorMessage": reason}}
        return msgspec.json.encode(partly if rejected else {})
    response = trace_service_pb2.ExportTraceServiceResponse()
    if rejected:
        response.partial_success.rejected_spans, response.partial_success.error_message = rejected, reason
    return bytes(response.SerializeToString())


def failure(content_type: str, message: str) -> tuple[bytes, str]:
    """The body and its type."""
    if media_type(content_type) == PROTOBUF:
        return RpcStatus(message=message).SerializeToString(), PROTOBUF
    return msgspec.json.encode({"message": message}), JSON
