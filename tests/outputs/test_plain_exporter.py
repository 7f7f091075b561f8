"""The evals exporter with other people's spans, and without our capture."""

import json
import random

import pytest
from opentelemetry.attributes import BoundedAttributes
from opentelemetry.sdk.trace.export import SimpleSpanProcessor, SpanExportResult

import otel_agent
from otel_agent_exporters.evals import EvalsExporter
from support.store import Store, tokens

pytestmark = pytest.mark.both_stores

SAID = [{"role": "assistant", "parts": [{"type": "text", "content": "said"}]}]
KEEPS_STRUCTURE = bool(BoundedAttributes(attributes={"a": SAID}))  # older SDKs drop such a value
CALL = {
    "gen_ai.operation.name": "chat",
    "gen_ai.provider.name": "openai",
    "gen_ai.request.model": "gpt-5",
    "gen_ai.usage.input_tokens": 1000,
    "gen_ai.usage.cache_read.input_tokens": 800,
    "gen_ai.usage.output_tokens": 100,
    "gen_ai.input.messages": json.dumps(
        [{"role": "user", "parts": [{"type": "text", "content": "asked"}]}]
    ),
    "gen_ai.output.messages": SAID if KEEPS_STRUCTURE else json.dumps(SAID),
}
TOOL = {
    "gen_ai.operation.name": "execute_tool",
    "gen_ai.tool.name": "grep",
    "gen_ai.tool.call.arguments": '{"q": 1}',
}


def agent(name):
    # It repeats its children's usage, as many frameworks do.
    return {
        "gen_ai.operation.name": "invoke_agent",
        "gen_ai.agent.name": name,
        "gen_ai.usage.input_tokens": 2000,
    }


@pytest.fixture
def run_of_two_agents(application):
    span = application.get_tracer("theirs").start_as_current_span
    with (
        span("GET /ask"),
        span("lead", attributes=agent("lead") | {"session.id": "s"}),
        span("step"),
    ):
        for _ in range(2):
            with span("chat", attributes=CALL):
                pass
        with (
            span("tool", attributes=TOOL),
            span("sub", attributes=agent("sub")),
            span("chat", attributes=CALL),
        ):
            pass
    return list(application.spans())


@pytest.mark.parametrize("seed", range(8))
def test_spans_in_any_order_and_batches_give_the_same_chats(run_of_two_agents, default_store, seed):
    rng, exporter, spans = random.Random(seed), EvalsExporter(), run_of_two_agents
    if seed:
        rng.shuffle(spans)
    while spans:
        size = rng.randint(1, 3)
        assert exporter.export(spans[:size]) is SpanExportResult.SUCCESS
        del spans[:size]

    lead, sub = sorted(default_store.chats(), key=lambda chat: chat.helper_name)
    assert tokens(lead) == (400, 200, 1600, 0, 0)
    assert lead.estimated_cost_usd == 0.0027
    assert lead.user_message == "asked"
    assert lead.assistant_message == "said"
    assert lead.session_id == "s"
    assert sub.parent_chat_id == lead.id
    assert sub.llm_calls_count == 1
    assert lead.tool_calls_count == 1
    assert default_store.only_tool().parent_span_id == lead.span_id
    assert default_store.only_tool().args_json == '{"q":1}'


def test_writing_the_same_spans_twice_changes_nothing(run_of_two_agents, default_store):
    EvalsExporter().export(run_of_two_agents)
    before = default_store.dump()

    EvalsExporter().export(run_of_two_agents * 2)

    assert default_store.dump() == before


def test_a_call_with_no_agent_above_it_gets_a_chat(application):
    application.add_span_processor(SimpleSpanProcessor(EvalsExporter("theirs.sqlite")))

    application.get_tracer("theirs").start_span("chat", attributes=CALL).end()

    chat = Store("theirs.sqlite").only_chat()
    assert chat.status == "ok"
    assert chat.model == "gpt-5"
    assert chat.user_message == "asked"
    assert chat.estimated_cost_usd == 0.00135


@pytest.mark.parametrize("db", [None, "none"])
def test_together_with_our_capture_each_call_counts_once(provider, application, default_store, db):
    application.add_span_processor(SimpleSpanProcessor(EvalsExporter()))
    otel_agent.init(db=db, tracer_provider=application)

    with otel_agent.chat("developer"):
        provider.ask()

    chat = default_store.only_chat()
    assert chat.helper_name == "developer"
    assert chat.total_tokens == 120
    assert chat.estimated_cost_usd == 0.000325
    assert chat.user_message == (None if db else "hello")
