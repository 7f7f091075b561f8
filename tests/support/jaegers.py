"""The real Jaeger binary, with our configurations."""

import contextlib
import os
import shutil
import subprocess
from dataclasses import dataclass
from types import SimpleNamespace

import httpx2

from support.processes import ROOT, eventually, free_ports, missing_service


@contextlib.contextmanager
def running(configuration, log, variables):
    """Run Jaeger with one of the files in collector-config/ during the block."""
    binary = os.environ.get("JAEGER_BINARY") or shutil.which("jaeger")
    if not binary:
        missing_service(
            "Jaeger v2 is not on PATH or in JAEGER_BINARY; .ci/install-jaeger builds it"
        )
    command = [binary, "--config", ROOT / "collector-config" / configuration]
    with (
        log.open("w") as output,
        subprocess.Popen(command, env=variables, stdout=output, stderr=output) as process,
    ):
        try:
            eventually(
                lambda: "Everything is ready" in log.read_text() or process.poll() is not None
            )
            assert process.poll() is None, log.read_text()
            yield
        finally:
            process.kill()


@contextlib.contextmanager
def all_in_one(log):
    """Run a Jaeger that receives, stores and serves traces, and yield a client of it."""
    grpc_port, http_port, query_port, query_grpc_port = free_ports(4)
    variables = {
        "JAEGER_OTLP_GRPC_PORT": str(grpc_port),
        "JAEGER_OTLP_HTTP_PORT": str(http_port),
        "JAEGER_QUERY_HTTP_PORT": str(query_port),
        "JAEGER_QUERY_GRPC_PORT": str(query_grpc_port),
    }
    with running("jaeger.yaml", log, variables):
        yield _Jaeger(grpc_port=grpc_port, http_port=http_port, query_port=query_port)


@dataclass
class _Jaeger:
    grpc_port: int
    http_port: int
    query_port: int

    def over(self, protocol):
        """Return the environment variables that send spans to it by this protocol."""
        port = self.grpc_port if protocol == "grpc" else self.http_port
        return {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{port}",
            "OTEL_EXPORTER_OTLP_PROTOCOL": protocol,
        }

    def spans(self, trace_id, count):
        """Wait until a trace has this many spans, and return them."""
        trace = eventually(lambda: self._fetch(trace_id, min_spans=count))
        assert len(trace["spans"]) == count
        return [_read_span(span, trace["processes"]) for span in trace["spans"]]

    def _fetch(self, trace_id, min_spans):
        response = httpx2.get(f"http://127.0.0.1:{self.query_port}/api/traces/{trace_id}")
        traces = response.json().get("data")
        if traces and len(traces[0]["spans"]) >= min_spans:
            return traces[0]
        return None


def _read_span(span, processes):
    parent = None
    if span["references"]:
        parent = span["references"][0]["spanID"]
    return SimpleNamespace(
        id=span["spanID"],
        name=span["operationName"],
        parent=parent,
        tags={tag["key"]: tag["value"] for tag in span["tags"]},
        service=processes[span["processID"]]["serviceName"],
    )
