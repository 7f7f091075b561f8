"""What we send over OTLP, and what we make of a back end's answers."""

import contextlib
import email.utils
import gzip
import random
import threading
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import grpc
import pytest
from google.rpc import error_details_pb2, status_pb2
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc

import otel_agent
from otel_agent.outputs.otlp import encoding, sender
from support.processes import eventually, run_python
from support.provider import QuietHandler, serving

PARTIAL = otlp.ExportTraceServiceResponse(
    partial_success={"rejected_spans": 1, "error_message": "too old \x1b[2J"}
)


class BackEnd(trace_service_pb2_grpc.TraceServiceServicer):
    """An answer is a response, or the seconds to wait."""

    def __init__(self):
        self.answers, self.requests = deque(), []

    def take(self, request, headers):
        groups = [group for sender in request.resource_spans for group in sender.scope_spans]
        self.requests.append(
            SimpleNamespace(
                spans=[s.name for group in groups for s in group.spans], headers=headers
            )
        )
        return self.answers.popleft() if self.answers else otlp.ExportTraceServiceResponse()

    def Export(self, request, context):
        if isinstance(answer := self.take(request, dict(context.invocation_metadata())), int):
            status = status_pb2.Status(code=8)
            status.details.add().Pack(error_details_pb2.RetryInfo(retry_delay={"seconds": answer}))
            context.set_trailing_metadata([("grpc-status-details-bin", status.SerializeToString())])
            context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "later")
        return answer

    @contextlib.contextmanager
    def over_grpc(self):
        server = grpc.server(ThreadPoolExecutor(1))
        trace_service_pb2_grpc.add_TraceServiceServicer_to_server(self, server)
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        yield f"http://127.0.0.1:{port}"
        server.stop(None).wait()

    def over_http(self):
        take = self.take

        class Handler(QuietHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["content-length"]))
                body = gzip.decompress(body) if self.headers["content-encoding"] == "gzip" else body
                answer = take(
                    otlp.ExportTraceServiceRequest.FromString(body),
                    {"path": self.path, **self.headers},
                )
                is_late = isinstance(answer, int | str)
                body = b"" if is_late else answer.SerializeToString()
                self.send_response(429 if is_late else 200)
                self.send_header("retry-after", answer if is_late else "")
                self.send_header("content-length", len(body))
                self.end_headers()
                self.wfile.write(body)

        return serving(Handler)


@pytest.fixture(params=["http/protobuf", "grpc"])
def back_end(request, monkeypatch):
    back_end = BackEnd()
    with back_end.over_grpc() if request.param == "grpc" else back_end.over_http() as back_end.url:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", back_end.url)
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", request.param)
        monkeypatch.setenv("OTEL_AGENT_DB", "none")
        yield back_end
        otel_agent.shutdown()


over_http = pytest.mark.parametrize("back_end", ["http/protobuf"], indirect=True)


@pytest.fixture
def pauses(monkeypatch):
    """The waits between tries, which take no time."""
    waits = []
    monkeypatch.setattr(
        sender.OtlpOutput, "_sleep", lambda _, seconds: waits.append(round(seconds)) or True
    )
    return waits


def events(count):
    otel_agent.init()
    for _ in range(count):
        otel_agent.event("checkpoint")


def test_a_partial_success_is_reported_and_not_sent_again(back_end, caplog):
    back_end.answers.append(PARTIAL)
    events(1)

    assert not otel_agent.flush()
    otel_agent.shutdown()

    assert len(back_end.requests) == 1
    assert r"rejected 1 of 1 spans: too old \x1b[2J" in caplog.text
    assert "1 span did not reach the OTLP endpoint" in caplog.text


def test_it_waits_as_long_and_as_often_as_it_is_asked_to(back_end, pauses):
    back_end.answers += [120] * 8
    events(1)

    assert otel_agent.flush()
    assert (pauses, back_end.requests[-1].spans) == ([120] * 8, ["event checkpoint"])


@over_http
def test_retry_after_as_a_date_or_as_nonsense(back_end, pauses):
    back_end.answers += [email.utils.formatdate(time.time() + 1000, usegmt=True), "soon"]
    events(1)

    assert otel_agent.flush()
    assert pauses == [pytest.approx(1000, abs=300), 0]


@over_http
def test_a_flush_does_not_cut_a_wait_short_and_an_exit_is_not_held_up(back_end, caplog):
    back_end.answers.append(3000)
    events(1)
    eventually(lambda: back_end.requests)

    assert not otel_agent.flush(0.1)
    otel_agent.shutdown()

    assert (len(back_end.requests), "1 span did not reach" in caplog.text) == (1, True)


def test_the_standard_variables(back_end, monkeypatch):
    variables = {
        "EXPORTER_OTLP_HEADERS": "x-team=a%20b",
        "EXPORTER_OTLP_COMPRESSION": "gzip",
        "TRACES_EXPORTER": "OTLP",
    }
    variables |= {"BSP_MAX_EXPORT_BATCH_SIZE": "3", "BSP_SCHEDULE_DELAY": "3600000"}
    for name, value in variables.items():
        monkeypatch.setenv(f"OTEL_{name}", value)
    events(7)

    eventually(lambda: len(back_end.requests) == 2)  # full batches go at once, and the rest waits
    assert otel_agent.flush()
    assert [(len(one.spans), one.headers["x-team"]) for one in back_end.requests] == [
        (3, "a b"),
        (3, "a b"),
        (1, "a b"),
    ]


@over_http
@pytest.mark.parametrize(
    ("variable", "path"), [("ENDPOINT", "/otlp/v1/traces"), ("TRACES_ENDPOINT", "/otlp")]
)
def test_only_the_general_endpoint_gets_a_path(back_end, monkeypatch, caplog, variable, path):
    monkeypatch.setenv(f"OTEL_EXPORTER_OTLP_{variable}", f"{back_end.url}/otlp")
    caplog.set_level("INFO", "httpx2")
    events(1)

    assert otel_agent.flush()
    assert (back_end.requests[0].headers["path"], caplog.text) == (path, "")


@over_http
def test_the_size_of_the_queue(back_end, monkeypatch, caplog):
    monkeypatch.setenv("OTEL_BSP_MAX_QUEUE_SIZE", "4")
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "soon")
    release = threading.Event()
    monkeypatch.setattr(sender.OtlpOutput, "_sleep", lambda *_: release.wait(60))
    back_end.answers.append(1)
    events(10)
    release.set()
    otel_agent.shutdown()

    assert "6 spans did not reach" in caplog.text
    assert "OTEL_BSP_SCHEDULE_DELAY: expected a number above 0, not 'soon'" in caplog.text


@over_http
def test_the_sending_thread_imports_nothing(back_end):
    """A child that is forked meanwhile would inherit the import's lock."""
    program = """
        import sys, threading, otel_agent
        def note(event, arguments):
            if event == "import" and threading.current_thread().name.startswith("Dummy"):
                print(arguments[0])
        sys.addaudithook(note)
        otel_agent.init(db="evals.sqlite")
        otel_agent.record_call("gpt-5", text="ok")
        assert otel_agent.flush()
    """
    assert (run_python(program).stdout, len(back_end.requests)) == ("", 1)


def test_our_encoding_is_the_official_one(application):
    rng = random.Random(13)
    values = ["", "é\0", 0, -(1 << 63), 1.5, True, False, (), ("a", "b"), (1, 2), (0.5,), b"\xff"]

    def attributes():
        return {f"key{n}": rng.choice(values) for n in range(rng.randrange(5))}

    remote = trace.SpanContext(5, 6, True, trace.TraceFlags(1), trace.TraceState([("a", "b")]))
    tracers = [
        application.get_tracer("one", "1.0", "schema", {"a": 1}),
        application.get_tracer("two"),
    ]
    for tracer in sorted(rng.choices(tracers, k=100), key=tracers.index):
        parent = rng.choice([None, trace.set_span_in_context(trace.NonRecordingSpan(remote))])
        links = [trace.Link(remote, attributes())] * rng.randrange(2)
        with tracer.start_span(
            "name", parent, rng.choice(list(trace.SpanKind)), attributes(), links
        ) as span:
            span.add_event("event", attributes())
            span.set_status(*rng.choice([[trace.StatusCode.OK], [trace.StatusCode.ERROR, "boom"]]))

    ours = otlp.ExportTraceServiceRequest.FromString(encoding.request(application.spans()))
    assert ours == encode_spans(application.spans())
