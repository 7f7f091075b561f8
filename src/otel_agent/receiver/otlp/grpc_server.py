"""OTLP over gRPC."""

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

Admits = Callable[[str], bool]  # by the header `authorization`
_SIGNALS: dict[str, Signal] = {
    "/opentelemetry.proto.collector.trace.v1.TraceService/Export": "traces",
    "/opentelemetry.proto.collector.logs.v1.LogsService/Export": "logs",
}
# A sender tries again only after UNAVAILABLE.
_CODES = {413: grpc.StatusCode.RESOURCE_EXHAUSTED, 503: grpc.StatusCode.UNAVAILABLE}
_WORKERS = 2  # each reads one request, and the others stay unread
# gRPC holds a message about three times over before we see it. OpenTelemetry's Collector takes 4 MiB by default.
_MAX_MESSAGE_BYTES = 16 << 20
_OPTIONS = [
    ("grpc.max_receive_message_length", _MAX_MESSAGE_BYTES),
    (
        "grpc.http2.bdp_probe",
        0,
    ),  # or it would widen the window, and buffer the requests that wait for a worker
    ("grpc.so_reuseport", 0),
]
_GRACE_SECONDS = 15


class _Service(grpc.GenericRpcHandler):  # type: ignore[misc]
    def __init__(self, receiver: Receiver, admits: Admits) -> None:
        self._receiver, self._admits = receiver, admits

    def service(self, details: Any) -> Any:
        if not self._admits(dict(details.invocation_metadata).get("authorization", "")):
            return grpc.stream_unary_rpc_method_handler(
                _refuse
            )  # as a stream, so that its body is never read
        if signal := _SIGNALS.get(details.method):
            return grpc.unary_unary_rpc_method_handler(functools.partial(self._export, signal))
        return None

    def _export(self, signal: Signal, body: bytes, context: Any) -> bytes | None:
        try:
            with self._receiver.room.for_a_request() as reserve:
                reserve(len(body))
                return self._receiver.store(signal, PROTOBUF, body)
        except HTTPException as error:
            context.abort(
                _CODES.get(error.status_code, grpc.StatusCode.INVALID_ARGUMENT), error.detail
            )
        return None


def _refuse(requests: object, context: Any) -> None:
    context.abort(
        grpc.StatusCode.UNAUTHENTICATED, "Send the token, as `authorization: Bearer TOKEN`."
    )


@contextlib.contextmanager
def serving(receiver: Receiver, admits: Admits, address: str) -> Iterator[int]:
    """Gives the port. Raises RuntimeError if it cannot listen there."""
    server = grpc.server(
        ThreadPoolExecutor(_WORKERS), [_Service(receiver, admits)], options=_OPTIONS
    )
    port = server.add_insecure_port(address)
    server.start()
    try:
        yield port
    finally:
        server.stop(_GRACE_SECONDS).wait()
