"""Real instrumentations and the real OTLP exporter, sending to a real `serve`."""

import contextlib
import shutil
from pathlib import Path

import langchain.agents
import pytest
from langchain_openai import ChatOpenAI
from openinference.instrumentation.anthropic import AnthropicInstrumentor
from openinference.instrumentation.langchain import LangChainInstrumentor
from openinference.instrumentation.openai import OpenAIInstrumentor as OpenInference
from opentelemetry.exporter.otlp.proto.http import Compression
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.instrumentation.genai.openai import OpenAIInstrumentor as Official
from opentelemetry.sdk.trace.export import SimpleSpanProcessor

from support import cli
from support.agent import Agent
from support.processes import BIN, CALL, missing_service, run, run_python
from support.provider import HELLO, WITH_USAGE
from support.store import Store, tokens


@pytest.fixture
def instrument(server, application, monkeypatch):
    monkeypatch.setenv("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", "span_only")
    exporter = OTLPSpanExporter(f"{server}/v1/traces", compression=Compression.Gzip)
    application.add_span_processor(SimpleSpanProcessor(exporter))
    active = []

    def instrument(*libraries):
        for library in libraries:
            library().instrument(tracer_provider=application)
            active.append(library)

    yield instrument
    for library in reversed(active):
        library().uninstrument()


def weather(city: str) -> str:
    """The weather in a city."""
    return f"sunny in {city}"


def to(server, **more):
    return {
        "OTEL_EXPORTER_OTLP_ENDPOINT": server,
        "OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf",
        **more,
    }


@pytest.mark.parametrize(
    "libraries",
    [[Official], [OpenInference], [Official, OpenInference]],
    ids=["official", "openinference", "both"],
)
def test_openai(instrument, provider, application, default_store, site, libraries):
    instrument(*libraries)

    with application.get_tracer("app").start_as_current_span("GET /ask"):
        Agent(provider).user("find it").use(
            "grep", {"q": 1}, "nothing", input=1000, cached=800
        ).answer("No.", id="r2")
    provider.reply("streamed", id="r3")
    list(provider.ask(**WITH_USAGE))

    first, second = default_store.chats()
    assert first.system_message == "You fix code."
    assert first.user_message == "find it"
    assert first.assistant_message == "No."
    assert first.llm_calls_count == 2
    assert tokens(first) == (300, 40, 800, 0, 0)
    assert first.estimated_cost_usd == 0.000875
    assert second.assistant_message == "streamed"
    assert second.estimated_cost_usd == 0.000325
    detail = site.chat("find it", step=site.chat("find it")["calls"][1]["step"])["detail"]
    assert [(m["role"], m["content"]) for m in detail["messages"]] == [
        ("assistant", 'grep({"q":1})'),
        ("tool", "nothing"),
    ]


def test_openinference_for_anthropic(instrument, provider, default_store):
    instrument(AnthropicInstrumentor)
    provider.reply("hi", input=130_213, cached=128_955, written=1253)

    provider.anthropic().messages.create(
        model="claude-sonnet-4-5", max_tokens=99, system="rules", messages=[HELLO]
    )

    chat = default_store.only_chat()
    assert chat.system_message == "rules"
    assert chat.user_message == "hello"
    assert chat.assistant_message == "hi"
    assert tokens(chat) == (5, 20, 128_955, 1253, 0)
    assert chat.estimated_cost_usd == pytest.approx(0.04370025)


@pytest.mark.slow
@pytest.mark.parametrize("also", [[], [OpenInference]], ids=["alone", "with the SDK's"])
def test_openinference_for_langchain(instrument, provider, default_store, also):
    instrument(LangChainInstrumentor, *also)
    provider.call_tool("weather", {"city": "Rome"})
    provider.reply("Sunny.", id="r2")
    model = ChatOpenAI(model="gpt-5", api_key="mock", http_client=provider.http())

    langchain.agents.create_agent(model, [weather], name="forecaster").invoke({"messages": [HELLO]})

    chat, tool = default_store.only_chat(), default_store.only_tool()
    assert chat.helper_name == "forecaster"
    assert chat.user_message == "hello"
    assert chat.assistant_message == "Sunny."
    assert chat.llm_calls_count == 2
    assert chat.tool_calls_count == 1
    assert chat.estimated_cost_usd == 0.00065
    assert tool.tool_name == "weather"
    assert tool.result_json == '"sunny in Rome"'
    assert tool.parent_span_id == chat.span_id


@pytest.mark.slow
def test_our_own_spans_give_the_same_receipt_and_findings(server, default_store):
    content = {"OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT": "true"}

    run(BIN / "otel-agent", "demo", "--no-serve", "--db", "local.sqlite", **to(server, **content))

    assert cli.data("report") == cli.data("report", "--db", "local.sqlite")
    assert cli.findings() == cli.findings("--db", "local.sqlite") != []


@pytest.mark.slow
def test_sending_to_the_server_of_our_own_store_doubles_nothing(server, default_store):
    run_python(CALL, "call()", OTEL_AGENT_ENABLED="1", **to(server))

    chat = default_store.only_chat()
    assert chat.status == "ok"
    assert chat.user_message == "hello"
    assert chat.estimated_cost_usd == 0.000325
    assert default_store.bodies(default_store.only_call())[1].startswith(b'{"model"')


@pytest.mark.slow
def test_a_sender_that_dies_leaves_its_calls_in_a_chat(server, default_store):
    program = """
        import ctypes, otel_agent
        with otel_agent.chat("worker"):
            call()
            otel_agent.flush(60)
            ctypes.CDLL(None)._exit(0)  # which no hook sees
    """
    run_python(CALL, program, OTEL_AGENT_ENABLED="1", OTEL_AGENT_DB="local.sqlite", **to(server))

    chat = default_store.only_chat()
    assert chat.span_id == Store("local.sqlite").only_chat().span_id
    assert chat.helper_name == "worker"
    assert chat.status == "running"
    assert chat.estimated_cost_usd == 0.000325


@pytest.mark.slow
@pytest.mark.parametrize("also", [[], [LangChainInstrumentor]], ids=["alone", "with LangChain's"])
def test_a_run_too_long_for_a_spans_128_attributes(
    instrument, provider, application, default_store, also
):
    instrument(OpenInference, *also)
    for number in range(30):
        provider.reply(
            "", tools=[(f"c{number}", "weather", {"city": str(number)})], id=f"r{number}"
        )
    provider.reply("Sunny.")
    model = ChatOpenAI(model="gpt-5", api_key="mock", http_client=provider.http())

    with (
        application.get_tracer("app").start_as_current_span("GET /ask")
        if not also
        else contextlib.nullcontext()
    ):
        langchain.agents.create_agent(model, [weather]).invoke(
            {"messages": [HELLO]}, {"recursion_limit": 99}
        )

    assert any(span.dropped_attributes for span in application.spans())
    chat = default_store.only_chat()
    assert chat.llm_calls_count == 31
    assert chat.estimated_cost_usd == 0.010075
    assert chat.assistant_message == "Sunny."


@pytest.mark.slow
def test_a_node_program_with_the_vercel_ai_sdk(provider, server, site):
    if not shutil.which("npm"):
        missing_service("npm is not on PATH")
    tracing = ("@opentelemetry/sdk-trace-node@2", "@opentelemetry/exporter-trace-otlp-http")
    run(
        "npm",
        "install",
        "--no-audit",
        "--no-fund",
        "--ignore-scripts",
        "--prefix",
        ".",
        "ai@6",
        "@ai-sdk/openai@3",
        "zod@4",
        *tracing,
    )
    shutil.copy(Path(__file__).parent / "sent" / "vercel.mjs", ".")
    provider.call_tool("weather", {"city": "Oslo"}, input=1000, output=100)
    provider.reply("Yes.", input=2000, cached=800, output=50)

    run(
        "node",
        "vercel.mjs",
        OPENAI_API_KEY="mock",
        OPENAI_BASE_URL=provider.serve(),
        OTEL_EXPORTER_OTLP_ENDPOINT=server,
    )

    assert all(words in site.words("/") for words in ("Rain in Oslo?", "forecaster", "$0.00435"))
