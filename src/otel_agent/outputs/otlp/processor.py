"""The span processor that puts spans on their way to the OTLP endpoint."""

import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import cast

from opentelemetry.sdk.resources import SERVICE_NAME, Resource
from opentelemetry.sdk.trace import ReadableSpan, SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.id_generator import IdGenerator
from opentelemetry.trace import Tracer

from otel_agent.base import attributes
from otel_agent.base.guard import guard
from otel_agent.outputs.otlp import sender
from otel_agent.outputs.otlp.transports import address
from otel_agent.outputs.span_queue import SpanQueue
from otel_agent.settings import Settings
from otel_agent.tracing import state


class OtlpProcessor(SpanProcessor):
    def __init__(self, settings: Settings, on_thread_start: Callable[[], None]) -> None:
        self._address = address(settings.otlp_endpoint or "")
        output = functools.partial(sender.OtlpOutput, settings, lambda: self.queue.may_wait)
        self.queue: SpanQueue = SpanQueue(
            sender.NAME, output, sender.batching(), tries=1, on_thread_start=on_thread_start
        )
        self.provider: object = None  # the application's, once we have joined it

    def own_tracer(self, settings: Settings) -> Tracer:
        """For as long as the application has no provider."""
        ids = cast(IdGenerator, state.ids)
        provider = TracerProvider(
            resource=_resource(settings), shutdown_on_exit=False, id_generator=ids
        )
        provider.add_span_processor(self)
        return provider.get_tracer(attributes.SCOPE)

    def on_end(self, span: ReadableSpan) -> None:
        with guard:
            if span.context.trace_flags.sampled and not self._application_sends_it():
                self.queue.put(span, _size(span))

    def _application_sends_it(self) -> bool:
        """Its own exporter reads the same variables, and every span would arrive twice."""
        processors = getattr(
            getattr(self.provider, "_active_span_processor", None), "_span_processors", ()
        )
        endpoints = (
            getattr(getattr(p, "span_exporter", None), "_endpoint", None) for p in processors
        )
        return any(
            isinstance(endpoint, str) and address(endpoint) == self._address
            for endpoint in endpoints
        )


def _size(span: ReadableSpan) -> int:
    groups = [span.attributes, *(event.attributes for event in span.events)]
    values = [value for group in groups if group for value in group.values()]
    texts = [value if isinstance(value, str) else repr(value) for value in values]
    return sum(50 + (len(text) if text.isascii() else 4 * len(text)) for text in texts)


def _resource(settings: Settings) -> Resource:
    resource = Resource.create(
        {SERVICE_NAME: settings.service_name} if settings.service_name else None
    )
    script = Path(sys.argv[0] if sys.argv else "").stem
    if (
        str(resource.attributes[SERVICE_NAME]).startswith("unknown_service")
        and script[:1].isalnum()
    ):
        return resource.merge(Resource({SERVICE_NAME: script}))
    return resource
