"""An OTLP back end on loopback, which keeps what it gets and answers as a test tells it to."""

import contextlib
import gzip
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import NamedTuple

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc

from support.provider import QuietHandler, serving


class Refusal(NamedTuple):
    http_status: int
    grpc_code: grpc.StatusCode | None = None
    http_headers: tuple[tuple[str, str], ...] = ()


UNAVAILABLE = Refusal(503, grpc.StatusCode.UNAVAILABLE)
UNAUTHENTICATED = Refusal(401, grpc.StatusCode.UNAUTHENTICATED)


class BackEnd(trace_service_pb2_grpc.TraceServiceServicer):
    """Answers with each of `refusals` in turn, and takes every batch after those."""

    def __init__(self):
        self.refusals = deque()
        self.requests = []

    def _take(self, request, headers):
        """Keep the request. Return the refusal to answer it with, or None."""
        names = []
        for sender in request.resource_spans:
            for group in sender.scope_spans:
                names += [span.name for span in group.spans]
        self.requests.append(SimpleNamespace(spans=names, headers=headers))
        if self.refusals:
            return self.refusals.popleft()
        return None

    def Export(self, request, context):
        refusal = self._take(request, dict(context.invocation_metadata()))
        if refusal:
            context.abort(refusal.grpc_code, "no")
        return otlp.ExportTraceServiceResponse()

    @contextlib.contextmanager
    def over_grpc(self, port=0):
        server = grpc.server(ThreadPoolExecutor(1))
        trace_service_pb2_grpc.add_TraceServiceServicer_to_server(self, server)
        port = server.add_insecure_port(f"127.0.0.1:{port}")
        server.start()
        try:
            yield f"http://127.0.0.1:{port}"
        finally:
            server.stop(None).wait()

    def over_http(self, tls=None):
        take = self._take

        class Handler(QuietHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["content-length"]))
                if self.headers["content-encoding"] == "gzip":
                    body = gzip.decompress(body)
                request = otlp.ExportTraceServiceRequest.FromString(body)
                refusal = take(request, {"path": self.path, **self.headers})
                if refusal:
                    self.send_response(refusal.http_status)
                    for name, value in refusal.http_headers:
                        self.send_header(name, value)
                else:
                    self.send_response(200)
                self.send_header("content-length", 0)
                self.end_headers()

        return serving(Handler, tls)
