"""An OTLP/HTTP endpoint on loopback, in a process of its own, that only counts spans."""

import json
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TOKEN_KEYS = ("gen_ai.usage.input_tokens", "llm.token_count.prompt")


class Sink:
    """Starts the sink's process, and asks it for its counts."""

    def __init__(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, __file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        self.url = self._process.stdout.readline().strip()

    def counts(self) -> dict[str, int]:
        """Return how many spans have arrived, and how many of them have token counts."""
        print(file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())

    def __enter__(self) -> "Sink":
        return self

    def __exit__(self, *_: object) -> None:
        self._process.communicate()


def has_tokens(span) -> bool:
    return any(pair.key in TOKEN_KEYS and pair.value.int_value for pair in span.attributes)


def serve() -> None:
    """Print the URL, and then the counts for each line of stdin, until that is closed."""
    from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

    counts = {"spans": 0, "with_tokens": 0}

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"  # which keeps the connection open, as a real back end does

        def do_POST(self) -> None:
            body = self.rfile.read(int(self.headers["content-length"]))
            for sender in ExportTraceServiceRequest.FromString(body).resource_spans:
                for group in sender.scope_spans:
                    counts["spans"] += len(group.spans)
                    counts["with_tokens"] += len([span for span in group.spans if has_tokens(span)])
            self.send_response(200)
            self.send_header("content-length", "0")
            self.end_headers()

        def log_message(self, *_: object) -> None:
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print(f"http://127.0.0.1:{server.server_port}/v1/traces", flush=True)
    for _ in sys.stdin:
        print(json.dumps(counts), flush=True)


if __name__ == "__main__":
    serve()
