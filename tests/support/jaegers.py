"""The real Jaeger binary, with our configurations."""

import contextlib
import os
import shutil
import subprocess
from types import SimpleNamespace

import httpx2

from support.processes import ROOT, eventually, free_ports, missing_service


@contextlib.contextmanager
def running(configuration, log, variables):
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
    grpc, http, query, _ = ports = free_ports(4)
    names = ("OTLP_GRPC", "OTLP_HTTP", "QUERY_HTTP", "QUERY_GRPC")

    def spans(trace_id, count):
        def fetch():
            traces = (
                httpx2.get(f"http://127.0.0.1:{query}/api/traces/{trace_id}").json().get("data")
            )
            return traces and len(traces[0]["spans"]) >= count and traces[0]

        trace = eventually(fetch)
        assert len(trace["spans"]) == count
        return [
            SimpleNamespace(
                id=span["spanID"],
                name=span["operationName"],
                parent=next((reference["spanID"] for reference in span["references"]), None),
                tags={tag["key"]: tag["value"] for tag in span["tags"]},
                service=trace["processes"][span["processID"]]["serviceName"],
            )
            for span in trace["spans"]
        ]

    def over(protocol):
        endpoint = f"http://127.0.0.1:{grpc if protocol == 'grpc' else http}"
        return {"OTEL_EXPORTER_OTLP_ENDPOINT": endpoint, "OTEL_EXPORTER_OTLP_PROTOCOL": protocol}

    with running(
        "jaeger.yaml",
        log,
        {f"JAEGER_{name}_PORT": str(port) for name, port in zip(names, ports, strict=True)},
    ):
        yield SimpleNamespace(spans=spans, over=over)
