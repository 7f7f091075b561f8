"""The SDK's spans as OTLP's request."""

from collections.abc import Mapping, Sequence
from typing import Any

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.trace import SpanContext

from otel_agent.tracing.values import clean

_KNOWS_IF_REMOTE, _IS_REMOTE = 0x100, 0x200


def request(spans: Sequence[ReadableSpan]) -> bytes:
    message = ExportTraceServiceRequest()
    senders: dict[int, Any] = {}
    groups: dict[tuple[int, int], Any] = {}
    for span in spans:
        resource, scope = span.resource, span.instrumentation_scope
        if (sender := senders.get(id(resource))) is None:
            sender = senders[id(resource)] = message.resource_spans.add(
                schema_url=resource.schema_url
            )
            _set_attributes(sender.resource.attributes, resource.attributes)
        if (group := groups.get((id(resource), id(scope)))) is None:
            group = groups[id(resource), id(scope)] = sender.scope_spans.add(
                schema_url=scope and scope.schema_url
            )
            if scope:
                group.scope.name, group.scope.version = scope.name, scope.version or ""
                _set_attributes(group.scope.attributes, scope.attributes)
        _add_span(group.spans, span)
    return bytes(message.SerializeToString())


def _add_span(spans: Any, span: ReadableSpan) -> None:
    added = spans.add(
        **_ids(span.context),
        trace_state=span.context.trace_state.to_header(),
        parent_span_id=span.parent and span.parent.span_id.to_bytes(8),
        flags=_flags(span.parent),
        name=clean(str(span.name)),
        kind=span.kind.value + 1,  # OTLP keeps 0 for "unspecified"
        start_time_unix_nano=span.start_time,
        end_time_unix_nano=span.end_time,
        status={
            "code": span.status.status_code.value,
            "message": clean(span.status.description or ""),
        },
        dropped_attributes_count=span.dropped_attributes,
        dropped_events_count=span.dropped_events,
        dropped_links_count=span.dropped_links,
    )
    _set_attributes(added.attributes, span.attributes)
    for event in span.events:
        fields = {
            "time_unix_nano": event.timestamp,
            "dropped_attributes_count": event.dropped_attributes,
        }
        _set_attributes(
            added.events.add(name=clean(str(event.name)), **fields).attributes, event.attributes
        )
    for link in span.links:
        fields = {
            "flags": _flags(link.context),
            "dropped_attributes_count": link.dropped_attributes,
        }
        _set_attributes(added.links.add(**_ids(link.context), **fields).attributes, link.attributes)


def _ids(context: SpanContext) -> dict[str, bytes]:
    return {"trace_id": context.trace_id.to_bytes(16), "span_id": context.span_id.to_bytes(8)}


def _flags(other: SpanContext | None) -> int:
    return _KNOWS_IF_REMOTE | (_IS_REMOTE if other and other.is_remote else 0)


def _set_attributes(pairs: Any, attributes: Mapping[str, Any] | None) -> None:
    for key, value in (attributes or {}).items():
        _set_value(pairs.add(key=clean(key)).value, value)


def _set_value(field: Any, value: object) -> None:
    if isinstance(value, str):
        field.string_value = clean(value)
    elif isinstance(value, bool):
        field.bool_value = value
    elif isinstance(value, int) and -(1 << 63) <= value < 1 << 63:
        field.int_value = value
    elif isinstance(value, float):
        field.double_value = value
    elif isinstance(value, bytes):
        field.bytes_value = value
    elif isinstance(value, Mapping):
        field.kvlist_value.SetInParent()
        _set_attributes(field.kvlist_value.values, value)
    elif isinstance(value, Sequence):
        field.array_value.SetInParent()
        for item in value:
            _set_value(field.array_value.values.add(), item)
    elif value is not None:
        field.string_value = clean(str(value))
