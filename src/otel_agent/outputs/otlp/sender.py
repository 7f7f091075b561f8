"""An OTLP endpoint as an output: when to try again, and what to make of its answer."""

import contextlib
import os
import ssl
import time
from collections.abc import Callable, Sequence

from google.protobuf.message import DecodeError
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse
from opentelemetry.sdk.trace import ReadableSpan

from otel_agent.base.guard import logger, warn_once
from otel_agent.base.redaction import Redactor
from otel_agent.outputs.otlp import encoding, transports
from otel_agent.outputs.otlp.transports import NotSent
from otel_agent.outputs.output import Output
from otel_agent.outputs.span_queue import Batching
from otel_agent.settings import Settings, values

log = logger("otlp")

NAME = "OTLP endpoint"
_BATCH_BYTES = 3 << 20  # gRPC receivers refuse more than 4 MiB
_BACKOFF_SECONDS = (0.5, 1, 2, 4, 8)
_MAX_WAITING_SECONDS = 3600  # for one batch, when the endpoint asks for it


def _number(variable: str, default: float) -> float:
    try:
        return values.seconds(given) if (given := os.environ.get(variable, "").strip()) else default
    except ValueError as error:
        warn_once(f"{variable}: {error}")
        return default


def batching() -> Batching:
    usual = Batching()
    most = _number("OTEL_BSP_MAX_QUEUE_SIZE", usual.queue_spans)
    at_once = min(_number("OTEL_BSP_MAX_EXPORT_BATCH_SIZE", usual.batch_spans), most)
    delay_ms = _number("OTEL_BSP_SCHEDULE_DELAY", usual.linger_seconds * 1000)
    return Batching(_BATCH_BYTES, max(1, int(at_once)), most, delay_ms / 1000)


def _timeout() -> float:
    """OTLP's own variables are in seconds, as OpenTelemetry's Python exporters read them."""
    own = _number("OTEL_EXPORTER_OTLP_TRACES_TIMEOUT", _number("OTEL_EXPORTER_OTLP_TIMEOUT", 10))
    return min(own, _number("OTEL_BSP_EXPORT_TIMEOUT", own * 1000) / 1000)


class OtlpOutput(Output):
    def __init__(self, chosen: Settings, may_wait: Callable[[], bool]) -> None:
        self._settings, self._may_wait = chosen, may_wait
        self._address = transports.address(chosen.otlp_endpoint or "")
        self._transport: transports.Http | transports.Grpc | None = None
        self._tls_class = ssl.SSLContext
        transports.preload(chosen)
        log.info("exporting OTLP to %s over %s", self._address, transports.protocol(chosen))

    def write(self, spans: Sequence[ReadableSpan]) -> bool:
        try:
            answer = self._send_patiently(encoding.request(spans))
        except NotSent as error:
            if (
                self._may_wait() or not error.may_pass
            ):  # otherwise the queue has given up, and has said so
                warn_once(f"the {NAME} at {self._address} {error}")
            return False
        log.debug("sent %d spans to %s", len(spans), self._address)
        with contextlib.suppress(DecodeError):  # some answer in JSON, or with a page
            partial = ExportTraceServiceResponse.FromString(answer).partial_success
            self.refused += (rejected := min(max(0, partial.rejected_spans), len(spans)))
            if rejected or partial.error_message:
                what = (
                    f"rejected {rejected} of {len(spans)} spans"
                    if rejected
                    else "took our spans with a warning"
                )
                reason = (
                    Redactor(self._settings.redact).text(partial.error_message)
                    or "it gave no reason"
                )
                warn_once(
                    f"the {NAME} at {self._address} {what}: {reason}", key=(NAME, bool(rejected))
                )
        return True

    def _send_patiently(self, body: bytes) -> bytes:
        if (
            self._tls_class is not ssl.SSLContext
        ):  # gevent has patched since, and our connections no longer work
            self._tls_class, self._transport = ssl.SSLContext, None
        self._transport = self._transport or transports.connect(self._settings, _timeout())
        backoff, deadline = iter(_BACKOFF_SECONDS), time.monotonic() + _MAX_WAITING_SECONDS
        while True:
            try:
                return self._transport.send(body)
            except NotSent as error:
                pause = error.asked_to_wait or next(backoff, None)
                if not (
                    error.may_pass
                    and pause
                    and self._sleep(min(pause, deadline - time.monotonic()))
                ):
                    raise

    def _sleep(self, seconds: float) -> bool:
        """False if there is no time for it."""
        end = time.monotonic() + seconds
        while self._may_wait() and (left := end - time.monotonic()) > 0:
            time.sleep(min(left, 1))
        return seconds > 0 and self._may_wait()

    def close(self) -> None:
        if self._transport:
            self._transport.close()


def probe(chosen: Settings) -> str | None:
    """Send an empty batch, as a real one would go. Return what went wrong, if anything did."""
    try:
        with contextlib.closing(transports.connect(chosen, 2)) as transport:
            transport.send(b"")
    except NotSent as error:
        return str(error)
    return None
