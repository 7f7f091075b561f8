"""OTLP beside the store: OpenTelemetry's exporters, chosen by the standard variables, on a queue of their own."""

import contextlib
import logging
import os
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import cast
from urllib.parse import urlsplit

from opentelemetry.sdk.resources import SERVICE_NAME, Resource
from opentelemetry.sdk.trace import ReadableSpan, SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult
from opentelemetry.sdk.trace.id_generator import IdGenerator
from opentelemetry.trace import Tracer

from otel_agent.base import attributes
from otel_agent.base.guard import guard, warn_once
from otel_agent.outputs.output import Output
from otel_agent.outputs.span_queue import THREAD_PREFIX, SpanQueue
from otel_agent.settings import Settings
from otel_agent.tracing import state

log = logging.getLogger("otel_agent.otlp")

_NAME = "OTLP endpoint"
_BATCH_BYTES = 3 << 20  # gRPC receivers refuse more than 4 MiB
_HTTP_PATH = "/v1/traces"


def _protocol() -> str:
    given = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or os.environ.get("OTEL_EXPORTER_OTLP_PROTOCOL")
    return (given or "").strip().lower()


def address(endpoint: str) -> str:
    """Host and port, without credentials."""
    return urlsplit(endpoint if "//" in endpoint else f"//{endpoint}").netloc.rpartition("@")[2]


def _quietly(record: logging.LogRecord) -> bool:
    """The exporters log every retry, with the URL. We say it once."""
    return not threading.current_thread().name.startswith(THREAD_PREFIX)


class _OtlpOutput(Output):
    def __init__(self, settings: Settings, timeout: float | None = None) -> None:
        endpoint = settings.otlp_endpoint or ""
        from_environment = settings.sources["otlp_endpoint"].startswith("OTEL_")  # then their rules apply
        self._address = address(endpoint)
        chosen = self.protocol = _protocol() or ("grpc" if self._address.endswith(":4317") else "http/protobuf")
        self._exporter: SpanExporter
        if chosen == "grpc":
            from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as grpc

            self._exporter = grpc.OTLPSpanExporter(None if from_environment else endpoint, timeout=timeout)
            logging.getLogger("opentelemetry.exporter.otlp.proto.grpc.exporter").addFilter(_quietly)
        else:
            from opentelemetry.exporter.otlp.proto.http import trace_exporter as http

            if chosen != "http/protobuf":
                warn_once(f"the OTLP protocol {chosen!r} is not supported; using http/protobuf (the other is grpc)")
            url = endpoint.rstrip("/").removesuffix(_HTTP_PATH) + _HTTP_PATH
            self._exporter = http.OTLPSpanExporter(None if from_environment else url, timeout=timeout)
            logging.getLogger(http.__name__).addFilter(_quietly)
        log.info("exporting OTLP to %s over %s", self._address, chosen)

    def send(self, spans: Sequence[ReadableSpan]) -> bool:
        try:
            return self._exporter.export(spans) is SpanExportResult.SUCCESS
        except OSError:  # as older versions report a dead endpoint
            return False

    def write(self, spans: Sequence[ReadableSpan]) -> bool:
        if is_sent := self.send(spans):
            log.debug("sent %d spans to %s", len(spans), self._address)
        else:
            warn_once(f"the {_NAME} at {self._address} does not answer, or refuses our spans")
        return is_sent

    def close(self) -> None:
        self._exporter.shutdown()


def probe(settings: Settings) -> tuple[str, bool]:
    """Send an empty batch, as a real one would go. Return the protocol, and whether it was accepted."""
    with contextlib.closing(_OtlpOutput(settings, 2)) as exporter, ThreadPoolExecutor(1, THREAD_PREFIX) as quiet:
        return exporter.protocol, quiet.submit(exporter.send, []).result()


class OtlpProcessor(SpanProcessor):
    def __init__(self, settings: Settings, on_thread_start: Callable[[], None]) -> None:
        self._address = address(settings.otlp_endpoint or "")
        self.queue = SpanQueue(
            _NAME, lambda: _OtlpOutput(settings), _BATCH_BYTES, tries=1, on_thread_start=on_thread_start
        )
        self.provider: object = None  # the application's, once we have joined it

    def own_tracer(self, settings: Settings) -> Tracer:
        """For as long as the application has no provider."""
        ids = cast(IdGenerator, state.ids)
        provider = TracerProvider(resource=_resource(settings), shutdown_on_exit=False, id_generator=ids)
        provider.add_span_processor(self)
        return provider.get_tracer(attributes.SCOPE)

    def on_end(self, span: ReadableSpan) -> None:
        with guard:
            if span.context.trace_flags.sampled and not self._application_sends_it():
                self.queue.put(span, _size(span))

    def _application_sends_it(self) -> bool:
        """Its own exporter reads the same variables, and every span would arrive twice."""
        processors = getattr(getattr(self.provider, "_active_span_processor", None), "_span_processors", ())
        endpoints = (getattr(getattr(p, "span_exporter", None), "_endpoint", None) for p in processors)
        return any(isinstance(endpoint, str) and address(endpoint) == self._address for endpoint in endpoints)


def _size(span: ReadableSpan) -> int:
    groups = [span.attributes, *(event.attributes for event in span.events)]
    values = [value for group in groups if group for value in group.values()]
    texts = [value if isinstance(value, str) else repr(value) for value in values]
    return sum(50 + (len(text) if text.isascii() else 4 * len(text)) for text in texts)


def _resource(settings: Settings) -> Resource:
    resource = Resource.create({SERVICE_NAME: settings.service_name} if settings.service_name else None)
    script = Path(sys.argv[0] if sys.argv else "").stem
    if str(resource.attributes[SERVICE_NAME]).startswith("unknown_service") and script[:1].isalnum():
        return resource.merge(Resource({SERVICE_NAME: script}))
    return resource
