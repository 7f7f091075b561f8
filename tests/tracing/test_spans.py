"""What an application's own exporters get."""

import json

import pytest
from opentelemetry.sdk.trace import SpanLimits, TracerProvider, sampling

import otel_agent
from support.provider import HELLO, Raw

CONTENT = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
CLAUDE = {"model": "claude-haiku-4-5", "max_tokens": 10, "messages": [HELLO]}


def run_agent(provider):
    provider.reply(
        "looking", tools=[("t1", "grep", {"pattern": "needle"})], input=1000, cached=800, thoughts=5
    )
    with otel_agent.session("s"), otel_agent.chat("developer"):
        provider.ask({"role": "system", "content": "rules"}, "hello")
        otel_agent.traced_tool(name="grep")(lambda pattern: "haystack")("needle")


def test_whole_spans(provider, application, default_store):
    otel_agent.init(tracer_provider=application)
    with application.get_tracer("app").start_as_current_span("GET /ask"):
        run_agent(provider)

    call, tool, chat, request = application.spans()
    assert [span.name for span in (call, tool, chat)] == [
        "chat gpt-5",
        "execute_tool grep",
        "invoke_agent developer",
    ]
    assert call.parent == chat.context
    assert tool.parent == chat.context
    assert chat.parent == request.context
    session = {"session.id": "s", "gen_ai.conversation.id": "s"}
    shared = {
        **session,
        "otel_agent.helper": "developer",
        "otel_agent.chat.span_id": default_store.only_chat().span_id,
    }
    usage = {
        "input_tokens": 1000,
        "output_tokens": 20,
        "cache_read.input_tokens": 800,
        "cache_write.input_tokens": 0,
        "reasoning.output_tokens": 5,
    }
    assert dict(call.attributes) == {
        **shared,
        **{f"gen_ai.usage.{name}": count for name, count in usage.items()},
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "openai",
        "gen_ai.request.model": "gpt-5",
        "gen_ai.response.model": "gpt-5",
        "gen_ai.response.id": "reply-1",
        "gen_ai.response.finish_reasons": ("tool_calls",),
        "operation.cost": 0.00055,
        "otel_agent.cache_saved": 0.0009,
        "otel_agent.price.input": 1.25,
        "otel_agent.price.cache_read": 0.125,
        "server.address": "api.openai.com",
        "server.port": 443,
        "http.response.status_code": 200,
        "otel_agent.attempt": 1,
        "otel_agent.outcome": "completed",
        "otel_agent.tool_requests": '[{"id":"t1","name":"grep"}]',
    }
    assert dict(tool.attributes) == {
        **shared,
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": "grep",
        "gen_ai.tool.call.id": "t1",
    }
    assert dict(chat.attributes) == {
        **session,
        **{f"gen_ai.aggregated_usage.{name}": count for name, count in usage.items()},
        "gen_ai.aggregated_usage.cost": 0.00055,
        "gen_ai.operation.name": "invoke_agent",
        "gen_ai.agent.name": "developer",
        "otel_agent.status": "ok",
    }


@pytest.mark.parametrize("value", ["SPAN_ONLY", "span_and_event", "true"])
def test_content_goes_on_spans_by_choice(provider, application, monkeypatch, value):
    monkeypatch.setenv(CONTENT, value)
    otel_agent.init(tracer_provider=application)

    run_agent(provider)

    call, tool, chat = (span.attributes for span in application.spans())
    assert json.loads(call["gen_ai.input.messages"])[1] == {
        "role": "user",
        "parts": [{"type": "text", "content": "hello"}],
    }
    assert json.loads(call["gen_ai.output.messages"])[0]["parts"] == [
        {"type": "text", "content": "looking"},
        {"type": "tool_call", "id": "t1", "name": "grep", "arguments": {"pattern": "needle"}},
    ]
    assert tool["gen_ai.tool.call.arguments"] == '{"pattern":"needle"}'
    assert tool["gen_ai.tool.call.result"] == '"haystack"'
    assert json.loads(chat["gen_ai.system_instructions"]) == [{"type": "text", "content": "rules"}]


@pytest.mark.parametrize(
    ("content", "description"), [("false", "ValueError"), ("true", "ValueError: a patient's name")]
)
def test_an_errors_message_is_content(
    application, default_store, monkeypatch, content, description
):
    monkeypatch.setenv(CONTENT, content)
    otel_agent.init(tracer_provider=application)

    with pytest.raises(ValueError, match="name"), otel_agent.chat():
        raise ValueError("a patient's name")

    assert application.spans()[0].status.description == description
    assert default_store.only_chat().error == "ValueError: a patient's name"


def test_flushing_the_provider_flushes_the_store(provider, application, default_store):
    otel_agent.init(tracer_provider=application)
    provider.ask()

    assert application.force_flush()

    with default_store.connect() as connection:
        assert connection.execute("SELECT count(*) FROM llm_calls").fetchone() == (1,)


def test_model_usage_and_session_survive_200_messages(provider, application, monkeypatch):
    monkeypatch.setenv(CONTENT, "true")
    otel_agent.init(tracer_provider=application, session="s")

    provider.ask(*map(str, range(200)))

    call = application.spans()[0].attributes
    assert call["gen_ai.request.model"] == "gpt-5"
    assert call["gen_ai.usage.input_tokens"] == 100
    assert call["session.id"] == "s"
    assert len(json.loads(call["gen_ai.input.messages"])) == 200


@pytest.mark.parametrize(
    "options",
    [{"sampler": sampling.ALWAYS_OFF}, {"span_limits": SpanLimits(max_span_attributes=2)}],
)
def test_the_store_is_whole_whatever_the_provider_drops(provider, default_store, options):
    otel_agent.init(tracer_provider=TracerProvider(shutdown_on_exit=False, **options))

    run_agent(provider)

    chat = default_store.only_chat()
    assert chat.total_tokens == 1020
    assert chat.tool_calls_count == 1
    assert chat.session_id == "s"


@pytest.mark.parametrize("stream", [False, True])
def test_anthropics_own_span_doubles_no_count(provider, application, default_store, stream):
    otel_agent.init(tracer_provider=application)
    client = provider.anthropic(open_telemetry={"tracer_provider": application})

    with otel_agent.chat():
        list(client.messages.create(**CLAUDE, stream=stream))

    spans = {span.name: span.attributes for span in application.spans()}
    assert [
        name for name, a in spans.items() if any(key.startswith("gen_ai.usage.") for key in a)
    ] == ["chat claude-haiku-4-5"]
    assert spans["anthropic.messages.create"]["gen_ai.aggregated_usage.input_tokens"] == 100
    assert default_store.only_chat().total_tokens == 120
    assert "traceparent" in provider.requests[0].headers  # as it is without us


def test_options_tools_and_several_choices(provider, application, default_store, monkeypatch):
    monkeypatch.setenv(CONTENT, "true")
    otel_agent.init(tracer_provider=application)
    choices = [
        {"message": {"content": text}, "finish_reason": why}
        for text, why in (("A", "stop"), ("B", "length"))
    ]
    provider.script.append(Raw([json.dumps({"choices": choices}).encode()]))
    function = {"name": "grep", "description": "Search.", "parameters": {"type": "object"}}

    provider.ask(
        temperature=1,
        max_completion_tokens=9,
        seed=7,
        n=2,
        tools=[{"type": "function", "function": function}],
    )

    call, chat = (span.attributes for span in application.spans())
    options = [
        call[f"gen_ai.request.{name}"]
        for name in ("temperature", "max_tokens", "seed", "choice.count")
    ]
    assert options == [1.0, 9, 7, 2]
    assert call["gen_ai.response.finish_reasons"] == ("stop", "length")
    assert [one["parts"][0]["content"] for one in json.loads(call["gen_ai.output.messages"])] == [
        "A",
        "B",
    ]
    assert json.loads(call["gen_ai.tool.definitions"]) == [{"type": "function", **function}]
    assert "session.id" in call
    assert "gen_ai.conversation.id" not in {*call, *chat}
