"""Taking OTLP exports over gRPC."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc
from starlette.exceptions import HTTPException

from otel_agent.receiver.otlp.endpoint import Receiver
from otel_agent.receiver.otlp.messages import PROTOBUF
from otel_agent.receiver.otlp.splitting import Signal

# Takes the value of the header `authorization`, and says whether the sender may export.
IsAuthorized = Callable[[str], bool]

_SIGNAL_BY_METHOD: dict[str, Signal] = {
    "/opentelemetry.proto.collector.trace.v1.TraceService/Export": "traces",
    "/opentelemetry.proto.collector.logs.v1.LogsService/Export": "logs",
}
_EXPORT_METRICS = "/opentelemetry.proto.collector.metrics.v1.MetricsService/Export"
# A sender retries only after UNAVAILABLE.
_CODE_BY_HTTP_STATUS = {413: grpc.StatusCode.RESOURCE_EXHAUSTED, 503: grpc.StatusCode.UNAVAILABLE}
_WORKERS = 2  # each reads one export, and the others stay unread
# gRPC holds a message about three times over before we see it. OpenTelemetry's Collector takes
# 4 MiB by default.
_MAX_MESSAGE_BYTES = 16 << 20
_OPTIONS = [
    ("grpc.max_receive_message_length", _MAX_MESSAGE_BYTES),
    # The probe would widen the window, and so buffer the exports that wait for a worker.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.so_reuseport", 0),
]
_GRACE_SECONDS = 15


@contextlib.contextmanager
def serving(receiver: Receiver, is_authorized: IsAuthorized, address: str) -> Iterator[int]:
    """Serve on threads of its own, and yield the port. Raise RuntimeError if it cannot listen."""
    service = _Service(receiver, is_authorized)
    server = grpc.server(ThreadPoolExecutor(_WORKERS), [service], options=_OPTIONS)
    port = server.add_insecure_port(address)
    server.start()
    try:
        yield port
    finally:
        server.stop(_GRACE_SECONDS).wait()


class _Service(grpc.GenericRpcHandler):  # type: ignore[misc]
    """Hands each export to the receiver as bytes, so that gRPC never parses it."""

    def __init__(self, receiver: Receiver, is_authorized: IsAuthorized) -> None:
        self._receiver = receiver
        self._is_authorized = is_authorized

    def service(self, details: Any) -> Any:
        """Return the handler for a remote call, or None for a method that we do not have."""
        authorization = dict(details.invocation_metadata).get("authorization", "")
        if not self._is_authorized(authorization):
            # It is handled as a stream, so that its body is never read.
            return grpc.stream_unary_rpc_method_handler(_refuse)
        if details.method == _EXPORT_METRICS:
            return grpc.unary_unary_rpc_method_handler(_discard)
        signal = _SIGNAL_BY_METHOD.get(details.method)
        if signal is None:
            return None
        return grpc.unary_unary_rpc_method_handler(functools.partial(self._export, signal))

    def _export(self, signal: Signal, body: bytes, context: Any) -> bytes | None:
        try:
            with self._receiver.room.for_a_request() as reserve:
                reserve(len(body))
                return self._receiver.store(signal, PROTOBUF, body)
        except HTTPException as error:
            code = _CODE_BY_HTTP_STATUS.get(error.status_code, grpc.StatusCode.INVALID_ARGUMENT)
            context.abort(code, error.detail)
        return None


def _discard(body: bytes, context: Any) -> bytes:
    return b""


def _refuse(requests: object, context: Any) -> None:
    context.abort(
        grpc.StatusCode.UNAUTHENTICATED, "Send the token, as `authorization: Bearer TOKEN`."
    )
