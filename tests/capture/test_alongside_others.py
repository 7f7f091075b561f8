"""With other instrumentations on, and metrics."""

import json

import pytest
from openinference.instrumentation.openai import OpenAIInstrumentor as OpenInference
from opentelemetry.instrumentation.genai.openai import OpenAIInstrumentor as Official
from opentelemetry.sdk.trace.export import SimpleSpanProcessor

import otel_agent
from otel_agent_exporters.evals import EvalsExporter
from support.processes import run_python
from support.provider import HELLO, WITH_USAGE


@pytest.fixture(params=[Official, OpenInference], ids=["official", "openinference"])
def other(request, application):
    request.param().instrument(tracer_provider=application)
    yield request.param
    request.param().uninstrument()


def total(spans, key):
    return sum(span.attributes.get(key, 0) for span in spans)


@pytest.mark.parametrize("options", [{}, WITH_USAGE], ids=["whole", "streamed"])
def test_each_call_is_counted_once(provider, application, default_store, other, options):
    application.add_span_processor(SimpleSpanProcessor(EvalsExporter()))
    otel_agent.init(tracer_provider=application)
    provider.call_tool("grep", {})

    list(provider.ask(**options))
    list(provider.ask(HELLO, {"role": "tool", "tool_call_id": "call_1", "content": "x"}, **options))

    chat, spans = default_store.only_chat(), application.spans()
    assert chat.llm_calls_count == 2
    assert chat.tool_calls_count == 1
    assert chat.total_tokens == 240
    assert chat.parent_span_id is None
    assert total(spans, "gen_ai.usage.input_tokens") == 200
    assert total(spans, "operation.cost") == 0.00065
    assert total(spans, "otel_agent.repeats_call") == 2


def test_spans_that_go_elsewhere_than_ours_keep_their_tokens(provider, application, store, other):
    provider.ask()

    key = "gen_ai.usage.input_tokens" if other is Official else "llm.token_count.prompt"
    assert total(application.spans(), key) == store.only_chat().input_tokens == 100


@pytest.mark.slow
@pytest.mark.parametrize("official", [False, True])
def test_metrics(provider, official):
    provider.reply(input=1000, cached=800, output=100)
    provider.fail(400)
    program = f"""
        import contextlib, json, openai
        from opentelemetry import metrics, trace
        from opentelemetry.instrumentation.genai.openai import OpenAIInstrumentor
        from opentelemetry.sdk.metrics import MeterProvider
        from opentelemetry.sdk.metrics.export import InMemoryMetricReader
        from opentelemetry.sdk.trace import TracerProvider

        metrics.set_meter_provider(MeterProvider([reader := InMemoryMetricReader()]))
        if {official}:
            trace.set_tracer_provider(TracerProvider())
            OpenAIInstrumentor().instrument()
        for _ in range(2):
            with contextlib.suppress(openai.BadRequestError):
                openai.OpenAI().chat.completions.create(model="gpt-5", messages=[])
        print(reader.get_metrics_data().to_json())
    """
    output = run_python(
        program, OTEL_AGENT_ENABLED="1", OPENAI_BASE_URL=provider.serve(), OPENAI_API_KEY="mock"
    ).stdout

    scopes = json.loads(output)["resource_metrics"][0]["scope_metrics"]
    points = [
        (m["name"], point)
        for scope in scopes
        for m in scope["metrics"]
        for point in m["data"]["data_points"]
    ]
    used = [
        (p["attributes"]["gen_ai.token.type"], p["sum"])
        for name, p in points
        if name == "gen_ai.client.token.usage"
    ]
    timed = [
        ("error.type" in p["attributes"], p["count"])
        for name, p in points
        if name.endswith("operation.duration")
    ]
    costs = [
        (p["attributes"]["gen_ai.request.model"], p["value"])
        for name, p in points
        if name == "otel_agent.cost"
    ]
    assert sorted(used) == [("input", 1000), ("output", 100)]
    assert sorted(timed) == [(False, 1), (True, 1)]
    assert costs == [("gpt-5", 0.00135)]
