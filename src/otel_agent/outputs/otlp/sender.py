"""Hand the queue's batches to OpenTelemetry's exporter, and report those that it could not send."""

import os
import ssl
from collections.abc import Callable, Sequence

from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult

from otel_agent.base.guard import logger, warn_once
from otel_agent.capture import exchange
from otel_agent.outputs.otlp import exporter_log, transports
from otel_agent.outputs.output import Output
from otel_agent.outputs.span_queue import Batching
from otel_agent.settings import Settings, values

log = logger("otlp")

NAME = "OTLP endpoint"
_MAX_BATCH_BYTES = 3 << 20  # gRPC receivers refuse more than 4 MiB
_DEFAULT_TIMEOUT_SECONDS = 10
_TIMEOUT_SECONDS_WITHOUT_THREAD = 1
_PROBE_TIMEOUT_SECONDS = 2


def batching() -> Batching:
    """Return the sizes and the delay of batches, as the standard `OTEL_BSP_*` variables say."""
    default = Batching()
    queue_spans = _number_in("OTEL_BSP_MAX_QUEUE_SIZE", default.queue_spans)
    batch_spans = _number_in("OTEL_BSP_MAX_EXPORT_BATCH_SIZE", default.batch_spans)
    delay_ms = _number_in("OTEL_BSP_SCHEDULE_DELAY", default.linger_seconds * 1000)
    return Batching(
        batch_bytes=_MAX_BATCH_BYTES,
        batch_spans=max(1, int(min(batch_spans, queue_spans))),
        queue_spans=queue_spans,
        linger_seconds=delay_ms / 1000,
    )


def _timeout_seconds() -> float:
    """Return how long one batch may take, with its retries.

    OTLP's own variables are in seconds, as OpenTelemetry's Python exporters read them.
    """
    for_all_signals = _number_in("OTEL_EXPORTER_OTLP_TIMEOUT", _DEFAULT_TIMEOUT_SECONDS)
    for_traces = _number_in("OTEL_EXPORTER_OTLP_TRACES_TIMEOUT", for_all_signals)
    for_batches_ms = _number_in("OTEL_BSP_EXPORT_TIMEOUT", for_traces * 1000)
    return min(for_traces, for_batches_ms / 1000)


def _number_in(variable: str, default: float) -> float:
    """Return the variable's positive number. Any other value gets a warning and the default."""
    text = os.environ.get(variable, "").strip()
    if not text:
        return default
    try:
        return values.read_duration(text)
    except ValueError as error:
        warn_once(f"{variable}: {error}")
        return default


class OtlpOutput(Output):
    """Sends batches to the OTLP endpoint. The exporter does the retrying.

    `may_wait` tells whether the write runs on the queue's own thread, and is still wanted.
    """

    def __init__(self, settings: Settings, may_wait: Callable[[], bool]) -> None:
        self._settings = settings
        self._may_wait = may_wait
        self._address = transports.address(settings.otlp_endpoint or "")
        self._exporter: SpanExporter | None = None
        self._ssl_class = ssl.SSLContext
        transports.preload(settings)
        log.info("exporting OTLP to %s over %s", self._address, transports.protocol(settings))

    def write(self, spans: Sequence[ReadableSpan]) -> bool:
        has_thread = self._may_wait()
        timeout = _timeout_seconds()
        if not has_thread:  # the program itself is waiting, most likely to exit
            timeout = min(timeout, _TIMEOUT_SECONDS_WITHOUT_THREAD)

        failure = self.send(spans, timeout)

        # A new exporter connects at once. gRPC's old channel would back off for up to two minutes.
        if failure or not has_thread:
            self.close()
        if failure is None:
            log.debug("sent %d spans to %s", len(spans), self._address)
            return True
        queue_gave_up = has_thread and not self._may_wait()  # it has reported the loss itself
        if not queue_gave_up:
            warn_once(f"the {NAME} at {self._address} {failure}")
        return False

    def send(self, spans: Sequence[ReadableSpan], timeout: float) -> str | None:
        """Export one batch. Return what went wrong, or None if the endpoint took it."""
        if self._ssl_class is not ssl.SSLContext:
            # gevent has patched since the last batch, so the open connections no longer work.
            self._ssl_class = ssl.SSLContext
            self._exporter = None
        # The endpoint can share its address with a model, as our server's receiver and proxy do.
        with exchange.unrecorded(), exporter_log.captured() as logged:
            try:
                if self._exporter is None:
                    self._exporter = transports.make_exporter(self._settings, timeout)
                result = self._exporter.export(spans)
            except Exception as error:  # its message can quote the headers
                return f"did not get our spans ({type(error).__name__})"
        if logged.dropped_a_header:
            warn_once("an OTLP header is left out, because it is not a URL-encoded name=value")
        if logged.dropped_an_attribute:
            warn_once("an attribute is left out of the export, because OTLP cannot encode it")
        if result is SpanExportResult.SUCCESS:
            return None
        return f"did not get our spans ({logged.cause_of_failure()})"

    def close(self) -> None:
        exporter = self._exporter
        self._exporter = None
        if exporter:
            exporter.shutdown()


def probe(settings: Settings) -> str | None:
    """Send an empty batch, as a real one would go. Return what went wrong, if anything did."""
    output = OtlpOutput(settings, may_wait=lambda: False)
    try:
        return output.send([], _PROBE_TIMEOUT_SECONDS)
    finally:
        output.close()
