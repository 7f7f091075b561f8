"""OTLP, to the real Jaeger with our configuration."""

import contextlib
import socket
import sys

import pytest
from opentelemetry import trace

import otel_agent
from support.processes import BIN, CALL, run, run_python, shared

TRANSPORTS = pytest.mark.parametrize("protocol", ["http/protobuf", "grpc"])


def total(spans, tag):
    return sum(span.tags.get(tag, 0) for span in spans)


@TRANSPORTS
def test_jaeger_has_the_same_run_as_the_store(jaeger, default_store, protocol):
    run(BIN / "otel-agent", "demo", "--no-serve", OTEL_SERVICE_NAME="shop", **jaeger.over(protocol))

    assert len(default_store.chats()) == 3
    for chat in default_store.chats():
        spans = jaeger.spans(chat.trace_id, 1 + chat.llm_calls_count + chat.tool_calls_count)
        (root,) = [span for span in spans if span.parent is None]
        assert root.name == "invoke_agent demo"
        assert root.id == chat.span_id
        assert {span.parent for span in spans if span is not root} == {root.id}
        assert {(span.service, span.tags["session.id"]) for span in spans} == {
            ("shop", chat.session_id)
        }
        assert (
            total(spans, "gen_ai.usage.input_tokens") + total(spans, "gen_ai.usage.output_tokens")
            == chat.total_tokens
        )
        assert total(spans, "gen_ai.usage.cache_read.input_tokens") == chat.cache_read_tokens > 0
        assert total(spans, "operation.cost") == pytest.approx(chat.estimated_cost_usd)
        assert chat.user_message not in str(spans)


def test_the_runaway_story(jaeger, default_store):
    run(sys.executable, shared("tools/story.py"), "--decorated", **jaeger.over("grpc"))

    chats = default_store.chats()
    assert [(chat.llm_calls_count, chat.tool_calls_count) for chat in chats] == [
        (4, 3),
        (3, 2),
        (85, 84),
    ]
    assert sum(chat.estimated_cost_usd for chat in chats) == pytest.approx(0.2487145, abs=1e-10)
    spans = [
        span for chat in chats for span in jaeger.spans(chat.trace_id, 2 * chat.llm_calls_count)
    ]
    assert sum(span.name == "chat gpt-5" for span in spans) == 92
    assert total(spans, "operation.cost") == pytest.approx(0.2487145, abs=1e-10)


def test_12_mb_of_spans_arrive_through_grpc(jaeger, default_store):
    program = """
        import otel_agent
        otel_agent.init()
        with otel_agent.chat():
            for n in range(40):
                otel_agent.traced_tool(lambda: "x" * 300_000)()
    """
    run_python(
        program, OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT="true", **jaeger.over("grpc")
    )

    spans = jaeger.spans(default_store.only_chat().trace_id, 41)
    assert sum(len(span.tags.get("gen_ai.tool.call.result", "")) for span in spans) == 40 * 300_002


@pytest.mark.parametrize("its_exporter", ["otlp", "console"])
def test_with_the_applications_provider_each_span_arrives_once(jaeger, default_store, its_exporter):
    program = f"""
        from opentelemetry import trace
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor, ConsoleSpanExporter

        trace.set_tracer_provider(provider := TracerProvider())
        exporter = OTLPSpanExporter() if {its_exporter == "otlp"} else ConsoleSpanExporter()
        provider.add_span_processor(BatchSpanProcessor(exporter))
        with trace.get_tracer("app").start_as_current_span("request"):
            call()
    """
    variables = {"OTEL_AGENT_ENABLED": "1", "OTEL_AGENT_LOG": "debug"}
    done = run_python(CALL, program, **variables, **jaeger.over("http/protobuf"))

    spans = jaeger.spans(default_store.only_chat().trace_id, 3)
    assert {span.name for span in spans} == {"request", "invoke_agent", "chat gpt-5"}
    # Jaeger's query drops doubles, so it cannot tell.
    assert ("otel_agent.otlp: sent" in done.stderr) == (its_exporter == "console")


@TRANSPORTS
def test_doctor_asks_the_endpoint(jaeger, protocol):
    assert (
        f"answers over {protocol}"
        in run(BIN / "otel-agent", "doctor", **jaeger.over(protocol)).stdout
    )


def test_otlp_alone(jaeger, provider, tmp_path):
    otel_agent.init(
        db="none", otlp_endpoint=jaeger.over("http/protobuf")["OTEL_EXPORTER_OTLP_ENDPOINT"]
    )
    with otel_agent.chat():
        trace_id = f"{trace.get_current_span().get_span_context().trace_id:032x}"
        provider.ask()

    assert otel_agent.flush(60)
    assert total(jaeger.spans(trace_id, 2), "operation.cost") == 0.000325
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
@TRANSPORTS
@pytest.mark.parametrize("endpoint", ["refuses", "never answers"])
def test_a_dead_endpoint_costs_no_row_and_is_not_waited_for(default_store, protocol, endpoint):
    with contextlib.closing(socket.socket()) as listener:
        listener.bind(("127.0.0.1", 0))
        if endpoint == "never answers":
            listener.listen()
        variables = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{listener.getsockname()[1]}",
            "OTEL_EXPORTER_OTLP_PROTOCOL": protocol,
            "OTEL_EXPORTER_OTLP_TIMEOUT": "3600",  # so that waiting for it would never end
        }
        done = run_python(CALL, "for _ in range(5): call()", OTEL_AGENT_ENABLED="1", **variables)

    assert len(default_store.calls()) == 5
    assert done.stderr == "otel-agent: 10 spans did not reach the OTLP endpoint\n"
