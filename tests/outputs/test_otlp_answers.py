"""What we send over OTLP, what we make of a back end's answers, and that the program is unharmed."""

import logging
import random
import socket
import ssl
import sys
import threading
import time
from pathlib import Path

import pytest
from opentelemetry.sdk.trace.export import SpanExportResult

import otel_agent
from otel_agent import settings
from otel_agent.base import native
from otel_agent.cli import main
from otel_agent.outputs.otlp import sender, transports
from support import cli
from support.otlp_back_end import UNAUTHENTICATED, UNAVAILABLE, BackEnd, Refusal
from support.processes import eventually, run, run_python

over_http = pytest.mark.parametrize("back_end", ["http/protobuf"], indirect=True)


@pytest.fixture(params=["http/protobuf", "grpc"])
def back_end(request, monkeypatch):
    back_end = BackEnd()
    serve = {"http/protobuf": back_end.over_http, "grpc": back_end.over_grpc}[request.param]
    with serve() as back_end.url:
        export_only_to(back_end.url, request.param, monkeypatch)
        yield back_end
        otel_agent.shutdown()


@pytest.fixture
def refusing_socket():
    """A socket that holds a port of ours, and refuses every connection."""
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        yield holder


@pytest.fixture
def https_back_end(monkeypatch):
    """A back end whose certificate is in `authorities/`, under the name that OpenSSL looks for."""
    run(
        *["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-days", "1"],
        *["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"],
        *["-keyout", "key.pem", "-out", "certificate.pem"],
    )
    name = run("openssl", "x509", "-hash", "-noout", "-in", "certificate.pem").stdout.strip()
    Path("authorities").mkdir()
    Path(f"authorities/{name}.0").write_bytes(Path("certificate.pem").read_bytes())
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain("certificate.pem", "key.pem")
    back_end = BackEnd()
    with back_end.over_http(tls) as url:
        back_end.url = url.replace("http:", "https:")
        export_only_to(back_end.url, "http/protobuf", monkeypatch)
        monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(Path("certificate.pem").absolute()))
        yield back_end
        otel_agent.shutdown()


def export_only_to(url, protocol, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", url)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", protocol)
    monkeypatch.setenv("OTEL_AGENT_DB", "none")


def record_events(count):
    otel_agent.init()
    for _ in range(count):
        otel_agent.event("checkpoint")


def assert_that_an_event_arrives(back_end):
    record_events(1)
    assert otel_agent.flush(60)
    assert back_end.requests[-1].spans == ["event checkpoint"]


# The back end's answers


def test_a_refused_batch_is_reported_and_counted_and_the_next_one_goes_out(back_end, caplog):
    back_end.refusals.append(UNAUTHENTICATED)
    record_events(2)
    assert not otel_agent.flush(60)
    record_events(1)
    otel_agent.flush(60)
    otel_agent.shutdown()

    assert [len(request.spans) for request in back_end.requests] == [2, 1]
    why, how_many = caplog.messages
    assert why.endswith(("did not get our spans (HTTP 401)", "spans (UNAUTHENTICATED)"))
    assert how_many == "otel-agent: 2 spans did not reach the OTLP endpoint"


def test_a_batch_is_retried_without_a_word_in_the_programs_log(back_end, caplog):
    caplog.set_level("DEBUG", "opentelemetry")
    caplog.set_level("DEBUG", "urllib3")
    back_end.refusals.append(UNAVAILABLE)

    assert_that_an_event_arrives(back_end)

    assert len(back_end.requests) == 2
    assert caplog.text == ""


@over_http
def test_the_programs_own_exporter_still_logs(back_end, caplog):
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter

    assert_that_an_event_arrives(back_end)
    back_end.refusals.append(UNAUTHENTICATED)

    assert OTLPSpanExporter().export([]) is SpanExportResult.FAILURE
    assert "Failed to export" in caplog.text


@over_http
def test_a_loss_is_reported_when_the_exporters_log_is_switched_off(back_end, monkeypatch, caplog):
    exporter_logger = logging.getLogger("opentelemetry.exporter.otlp.proto.http.trace_exporter")
    monkeypatch.setattr(exporter_logger, "disabled", True)
    back_end.refusals.append(UNAUTHENTICATED)
    record_events(1)

    assert not otel_agent.flush(60)
    eventually(lambda: "the cause is unknown" in caplog.text)


@over_http
def test_a_redirect_is_followed(back_end):
    back_end.refusals.append(Refusal(308, http_headers=(("location", "/moved"),)))

    assert_that_an_event_arrives(back_end)

    assert back_end.requests[-1].headers["path"] == "/moved"


@over_http
@pytest.mark.slow
def test_a_flush_does_not_cut_a_wait_short_and_an_exit_is_not_held_up(back_end, caplog):
    back_end.refusals += [UNAVAILABLE] * 3  # so that the exporter waits for about 7 seconds
    record_events(1)
    eventually(lambda: back_end.requests)

    assert not otel_agent.flush(0.1)
    otel_agent.shutdown()

    assert len(back_end.requests) <= 3
    assert "1 span did not reach" in caplog.text
    eventually(lambda: len(back_end.requests) == 4)  # or it would retry at a port that we closed


def test_grpc_sends_the_first_batch_after_an_outage(refusing_socket, monkeypatch):
    port = refusing_socket.getsockname()[1]
    export_only_to(f"http://127.0.0.1:{port}", "grpc", monkeypatch)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "0.7")  # too short for a retry
    record_events(1)
    assert not otel_agent.flush(60)

    refusing_socket.close()
    back_end = BackEnd()
    with back_end.over_grpc(port):
        record_events(1)
        otel_agent.flush(60)

    assert [request.spans for request in back_end.requests] == [["event checkpoint"]]


def test_doctor_tells_a_refusal_from_an_answer(back_end):
    back_end.refusals.append(UNAUTHENTICATED)

    refused = cli.runner().invoke(main, ["doctor"]).stdout
    answered = cli.runner().invoke(main, ["doctor"]).stdout

    assert "(HTTP 401) over http" in refused or "(UNAUTHENTICATED) over grpc" in refused
    assert "answers over" in answered


# The environment


def test_the_standard_variables(back_end, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "x-team=a%20b")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_COMPRESSION", "gzip")
    monkeypatch.setenv("OTEL_TRACES_EXPORTER", "OTLP")
    monkeypatch.setenv("OTEL_BSP_MAX_EXPORT_BATCH_SIZE", "3")
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "3600000")
    record_events(7)

    eventually(lambda: len(back_end.requests) == 2)  # full batches go at once, and the rest waits
    assert otel_agent.flush(60)
    assert [len(request.spans) for request in back_end.requests] == [3, 3, 1]
    assert {request.headers["x-team"] for request in back_end.requests} == {"a b"}


def test_compression_can_be_switched_off_by_name(back_end, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_COMPRESSION", "none")

    assert_that_an_event_arrives(back_end)


@over_http
@pytest.mark.parametrize(
    ("variable", "path"), [("ENDPOINT", "/otlp/v1/traces"), ("TRACES_ENDPOINT", "/otlp")]
)
def test_only_the_general_endpoint_gets_a_path(back_end, monkeypatch, variable, path):
    monkeypatch.setenv(f"OTEL_EXPORTER_OTLP_{variable}", f"{back_end.url}/otlp")

    assert_that_an_event_arrives(back_end)

    assert back_end.requests[0].headers["path"] == path


@over_http
def test_the_size_of_the_queue(back_end, monkeypatch, caplog):
    monkeypatch.setenv("OTEL_BSP_MAX_QUEUE_SIZE", "4")
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "soon")
    release = threading.Event()
    monkeypatch.setattr(sender.OtlpOutput, "write", lambda *_: release.wait(60))
    record_events(10)
    release.set()
    assert not otel_agent.flush(60)
    otel_agent.shutdown()

    assert "6 spans did not reach" in caplog.text
    assert "OTEL_BSP_SCHEDULE_DELAY: expected a number above 0, not 'soon'" in caplog.text


@pytest.mark.parametrize(
    ("variables", "protocol", "endpoint"),
    [
        ({}, "grpc", "localhost:4317"),
        ({"OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"}, "grpc", "localhost:4317"),
        (
            {"OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf"},
            "http/protobuf",
            "http://localhost:4318/v1/traces",
        ),
        (
            {"OTEL_TRACES_EXPORTER": "console,otlp_proto_http"},
            "http/protobuf",
            "http://localhost:4318/v1/traces",
        ),
    ],
)
def test_asking_for_otlp_without_an_endpoint_means_the_standard_one(
    monkeypatch, variables, protocol, endpoint
):
    monkeypatch.setenv("OTEL_TRACES_EXPORTER", "otlp")
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    chosen = settings.load()

    assert chosen.exports_otlp
    assert transports.protocol(chosen) == protocol
    exporter = transports.make_exporter(chosen, timeout=1)  # it connects only when it exports
    exporter.shutdown()
    assert exporter._endpoint == endpoint
    assert not settings.load(outputs=False).exports_otlp


@pytest.mark.parametrize("exporter", ["", "none", "console"])
def test_without_an_endpoint_nothing_is_exported_unasked(monkeypatch, exporter):
    monkeypatch.setenv("OTEL_TRACES_EXPORTER", exporter)

    assert not settings.load().exports_otlp


def test_a_socks_proxy_for_other_hosts(back_end, refusing_socket, monkeypatch):
    monkeypatch.setenv("ALL_PROXY", f"socks5://127.0.0.1:{refusing_socket.getsockname()[1]}")
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    assert_that_an_event_arrives(back_end)


def test_a_directory_of_certificates(https_back_end, monkeypatch):
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(Path("authorities").absolute()))

    assert_that_an_event_arrives(https_back_end)


def test_a_certificate_file_that_is_gone(back_end, monkeypatch):
    monkeypatch.delenv("REQUESTS_CA_BUNDLE", raising=False)
    monkeypatch.setenv("SSL_CERT_FILE", "gone.pem")

    assert_that_an_event_arrives(back_end)


@over_http
def test_a_header_in_latin_1(back_end, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "x-team=caf%C3%A9")

    assert_that_an_event_arrives(back_end)

    assert back_end.requests[0].headers["x-team"] == "café"


def test_a_header_that_cannot_be_sent_is_reported_and_not_quoted(back_end, monkeypatch, caplog):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "x-key=hunter2%E6%97%A5")
    record_events(1)
    assert not otel_agent.flush(60)
    otel_agent.shutdown()

    assert "did not get our spans" in caplog.text
    assert "1 span did not reach" in caplog.text
    assert "hunter2" not in caplog.text


def test_a_malformed_header_is_left_out_and_not_quoted(back_end, monkeypatch, caplog):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "Bearer hunter2")

    assert_that_an_event_arrives(back_end)

    assert "an OTLP header is left out" in caplog.text
    assert "hunter2" not in caplog.text


# Values that OTLP cannot hold


def test_half_of_a_surrogate_pair_costs_no_span_of_ours(back_end):
    @otel_agent.traced_tool(name="tool \ud83d")
    def fail():
        raise ValueError("cut \ud83d")

    otel_agent.init()
    with otel_agent.chat("agent \ud83d"), pytest.raises(ValueError, match="cut"):
        otel_agent.event("event \ud83d", text="\ud83d")
        fail()

    assert otel_agent.flush(60)
    assert sum(len(request.spans) for request in back_end.requests) == 3


def test_an_attribute_that_cannot_be_encoded_is_left_out(back_end, application, caplog):
    otel_agent.init(tracer_provider=application)
    otel_agent.event("checkpoint")
    application.get_tracer("shop").start_span("order", attributes={"id": 1 << 70}).end()

    assert otel_agent.flush(60)
    assert back_end.requests[-1].spans[-1] == "order"
    (warning,) = caplog.messages
    assert "an attribute is left out of the export" in warning


# The program is unharmed


def test_a_seeded_programs_random_numbers_stay_the_same(back_end):
    assert_that_an_event_arrives(back_end)
    back_end.refusals.append(UNAVAILABLE)
    before = random.getstate()

    assert_that_an_event_arrives(back_end)

    assert random.getstate() == before


@over_http
def test_our_export_is_not_taken_for_model_traffic(back_end, monkeypatch, caplog):
    monkeypatch.setenv("OPENAI_BASE_URL", f"{back_end.url}/v1")

    assert_that_an_event_arrives(back_end)
    otel_agent.shutdown()

    assert [request.spans for request in back_end.requests] == [["event checkpoint"]]
    assert caplog.text == ""


def test_without_a_thread_a_failing_endpoint_is_not_waited_for(back_end, monkeypatch):
    """From Python 3.12 on, no thread can be started at exit."""
    monkeypatch.setattr(native, "start_thread", lambda work: False)
    back_end.refusals += [UNAVAILABLE] * 6
    record_events(1)
    started = time.monotonic()
    otel_agent.shutdown()

    assert len(back_end.requests) <= 2
    assert time.monotonic() - started < 6  # all of the exporter's retries take longer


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
        assert otel_agent.flush(60)
    """
    assert run_python(program).stdout == ""
    assert len(back_end.requests) == 1


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
def test_a_forked_child_and_its_parent_both_export(back_end):
    program = """
        import os, otel_agent
        otel_agent.init()
        otel_agent.event("before")
        assert otel_agent.flush(60)
        child = os.fork()
        if not child:
            otel_agent.event("child")
            os._exit(0 if otel_agent.flush(60) else 1)
        assert os.waitpid(child, 0)[1] == 0
        otel_agent.event("parent")
        assert otel_agent.flush(60)
    """
    run_python(program)

    names = [request.spans for request in back_end.requests]
    assert names == [["event before"], ["event child"], ["event parent"]]


PATCH = "import gevent.monkey; gevent.monkey.patch_all()"
FIRST_EXPORT = """
    import otel_agent
    otel_agent.init()
    otel_agent.event("first")
    assert otel_agent.flush(60)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "start", [(PATCH, FIRST_EXPORT), (FIRST_EXPORT, PATCH)], ids=["before", "after"]
)
def test_under_gevent_https_works_for_us_and_for_the_program(https_back_end, start):
    program = """
        import os, requests
        requests.post(os.environ["OTEL_EXPORTER_OTLP_ENDPOINT"], data=b"").raise_for_status()
        otel_agent.event("second")
        assert otel_agent.flush(60)
    """
    run_python(*start, program)

    names = [request.spans for request in https_back_end.requests]
    assert names == [["event first"], [], ["event second"]]


@pytest.mark.slow
def test_under_gevent_a_batch_is_retried(back_end):
    back_end.refusals.append(UNAVAILABLE)

    assert run_python(PATCH, FIRST_EXPORT).stderr == ""
    assert len(back_end.requests) == 2
