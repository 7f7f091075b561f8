"""The span processor that puts finished spans into the queue for the OTLP endpoint."""

import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import cast

from opentelemetry.sdk.resources import SERVICE_NAME, Resource
from opentelemetry.sdk.trace import ReadableSpan, SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.id_generator import IdGenerator
from opentelemetry.trace import Tracer
from opentelemetry.util.types import Attributes

from otel_agent.base import attributes
from otel_agent.base.guard import guard
from otel_agent.outputs.otlp import sender
from otel_agent.outputs.otlp.transports import address
from otel_agent.outputs.span_queue import SpanQueue
from otel_agent.settings import Settings
from otel_agent.tracing import state

_BYTES_PER_ATTRIBUTE = 50  # for its key and its framing
_MAX_BYTES_PER_CHARACTER = 4  # in UTF-8


class OtlpProcessor(SpanProcessor):
    """Queues each sampled span, unless the application already exports it to the same endpoint."""

    def __init__(self, settings: Settings, on_thread_start: Callable[[], None]) -> None:
        self._address = address(settings.otlp_endpoint or "")
        make_output = functools.partial(
            sender.OtlpOutput, settings, may_wait=lambda: self.queue.may_wait
        )
        self.queue: SpanQueue = SpanQueue(
            sender.NAME,
            make_output,
            sender.batching(),
            tries=1,  # the exporter has retried by the time that it reports a failure
            on_thread_start=on_thread_start,
        )
        self.provider: object = None  # the application's, once we have joined it

    def own_tracer(self, settings: Settings) -> Tracer:
        """Return a tracer to export through for as long as the application has no provider."""
        provider = TracerProvider(
            resource=_resource(settings),
            shutdown_on_exit=False,
            id_generator=cast(IdGenerator, state.ids),
        )
        provider.add_span_processor(self)
        return provider.get_tracer(attributes.SCOPE)

    def on_end(self, span: ReadableSpan) -> None:
        with guard:
            if span.context.trace_flags.sampled and not self._application_exports_here():
                self.queue.put(span, _estimated_bytes(span))

    def _application_exports_here(self) -> bool:
        """Whether the application's provider has an exporter for our endpoint.

        Such an exporter reads the same variables as ours, and every span would arrive twice.
        """
        all_processors = getattr(self.provider, "_active_span_processor", None)
        for processor in getattr(all_processors, "_span_processors", ()):
            exporter = getattr(processor, "span_exporter", None)
            endpoint = getattr(exporter, "_endpoint", None)
            if isinstance(endpoint, str) and address(endpoint) == self._address:
                return True
        return False


def _estimated_bytes(span: ReadableSpan) -> int:
    """Estimate the span's encoded size on the high side, so that batches can be split by size."""
    size = _attribute_bytes(span.attributes)
    for event in span.events:
        size += _attribute_bytes(event.attributes)
    return size


def _attribute_bytes(attributes: Attributes) -> int:
    if not attributes:
        return 0
    size = 0
    for value in attributes.values():
        text = value if isinstance(value, str) else repr(value)
        size += _BYTES_PER_ATTRIBUTE
        if text.isascii():
            size += len(text)
        else:
            size += _MAX_BYTES_PER_CHARACTER * len(text)
    return size


def _resource(settings: Settings) -> Resource:
    """Describe this process. A service that has no name is named after the running script."""
    given = {}
    if settings.service_name:
        given[SERVICE_NAME] = settings.service_name
    resource = Resource.create(given)
    is_unnamed = str(resource.attributes[SERVICE_NAME]).startswith("unknown_service")
    if is_unnamed and sys.argv:
        script = Path(sys.argv[0]).stem
        if script[:1].isalnum():  # and not "-c" or "__main__"
            return resource.merge(Resource({SERVICE_NAME: script}))
    return resource
