"""OTLP over gRPC, from the real exporters to a real `serve`."""

import socket

import grpc
import pytest
from opentelemetry.exporter.otlp.proto.grpc._log_exporter import OTLPLogExporter
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk._logs import LoggerProvider
from opentelemetry.sdk._logs.export import SimpleLogRecordProcessor
from opentelemetry.sdk.trace.export import SimpleSpanProcessor

from support import cli
from support.processes import free_ports
from support.web import serve

pytestmark = pytest.mark.slow

CALL = {
    "gen_ai.operation.name": "chat",
    "gen_ai.provider.name": "openai",
    "gen_ai.request.model": "gpt-5",
}
CALL |= {"gen_ai.usage.input_tokens": 1000, "gen_ai.usage.output_tokens": 100}
SIGNED = [("authorization", "Bearer a-long-token")]


@pytest.fixture
def address(default_store):
    (port,) = free_ports(1)
    with serve("--grpc-port", str(port), OTEL_AGENT_TOKEN="a-long-token"):
        yield f"127.0.0.1:{port}"


def test_spans_logs_and_metrics(address, application, default_store):
    options = {
        "endpoint": address,
        "insecure": True,
        "headers": SIGNED,
        "compression": grpc.Compression.Gzip,
    }
    application.add_span_processor(SimpleSpanProcessor(OTLPSpanExporter(**options)))
    logs = LoggerProvider(shutdown_on_exit=False)
    logs.add_log_record_processor(SimpleLogRecordProcessor(OTLPLogExporter(**options)))

    with application.get_tracer("theirs").start_as_current_span("chat", attributes=CALL):
        logs.get_logger("theirs").emit(event_name="gen_ai.user.message", body={"content": "Hi"})
        logs.get_logger("theirs").emit(
            event_name="gen_ai.choice", body={"message": {"content": "Hello."}}
        )

    chat = default_store.only_chat()
    assert chat.user_message == "Hi"
    assert chat.assistant_message == "Hello."
    assert chat.estimated_cost_usd == 0.00225
    method = "/opentelemetry.proto.collector.metrics.v1.MetricsService/Export"
    with grpc.insecure_channel(address) as channel:
        assert channel.unary_unary(method)(b"\x0a\x00", metadata=SIGNED) == b""


def test_it_has_the_same_token_and_limits(address):
    def refusal(body, metadata):
        with grpc.insecure_channel(address) as channel, pytest.raises(grpc.RpcError) as raised:
            channel.unary_unary("/opentelemetry.proto.collector.trace.v1.TraceService/Export")(
                body, metadata=metadata
            )
        return raised.value.code().name

    assert [refusal(b"", given) for given in ([], [("authorization", "Bearer no")])] == [
        "UNAUTHENTICATED"
    ] * 2
    assert refusal(b"\x0a\xff", SIGNED) == "INVALID_ARGUMENT"
    assert refusal(bytes((64 << 20) + 1), SIGNED) == "RESOURCE_EXHAUSTED"


def test_a_port_that_is_taken():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "another with --grpc-port" in cli.refusal(
            "serve", "--port", 0, "--grpc-port", taken.getsockname()[1]
        )
