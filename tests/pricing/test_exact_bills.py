"""Bills that are easy to get wrong, at the wire and from other libraries' spans."""

import json
from pathlib import Path

import ollama
import pytest

import otel_agent
from support import otlp, replies
from support.provider import HELLO, Raw
from support.store import tokens

GATEWAY = "http://gateway.invalid/v1"


def cost_of(provider, store, model, url=None, **reply):
    provider.reply(**{"input": 1000, "output": 100} | reply)
    provider.openai(base_url=url).chat.completions.create(model=model, messages=[HELLO])
    return store.calls()[-1].estimated_cost_usd


@pytest.mark.parametrize(
    ("model", "side", "kind", "cost"),
    [
        ("gpt-4o-audio-preview", "prompt", "audio", None),
        ("gpt-4o-audio-preview", "completion", "audio", None),
        ("gpt-audio", "prompt", "audio", 0.006155),
        ("gpt-5", "prompt", "image", 0.00225),  # an image in a prompt is billed as text is
        ("gemini-3.1-pro-preview", "prompt", "audio", 0.0032),  # which has one rate for all input
        ("gemini-2.5-pro", "completion", "image", None),
        ("gemini-2.5-flash-image", "completion", "image", 0.003025),
    ],
)
def test_tokens_that_are_not_text(provider, store, model, side, kind, cost):
    usage = {f"{side}_tokens_details": {f"{kind}_tokens": 90}}

    assert cost_of(provider, store, model, GATEWAY, usage=usage) == cost


def test_the_users_own_price_for_audio(provider, default_store):
    rates = "input = 1\noutput = 2\ncache_read = 0.1\n"
    Path("otel-agent.toml").write_text(
        f"[prices.a]\n{rates}[prices.b]\n{rates}input_audio = 10\n[prices.c]\ninput = 0\noutput = 0"
    )
    otel_agent.init()
    heard = {"prompt_tokens_details": {"audio_tokens": 900}}

    assert [cost_of(provider, default_store, model, usage=heard) for model in "abc"] == [
        None,
        0.0093,
        0,
    ]


@pytest.mark.parametrize(
    ("model", "cost"),
    [
        ("openai/gpt-5", 0.00225),
        ("openai:gpt-5", 0.00225),
        ("litellm_proxy/openai/gpt-5-2025-08-07", 0.00225),
        ("azure/gpt-5", 0.00225),
        ("anthropic/claude-3-7-sonnet-latest", 0.0045),
        ("anthropic/claude-sonnet-4.5", 0.0045),
        ("models/gemini-2.5-flash", 0.00055),
        ("groq/llama-3.3-70b-versatile", 0.000669),
        ("openai/gpt-oss-120b", None),
        ("google/gemma-3-27b-it", None),
        ("ollama/gpt-5", None),
        ("llama3:8b", None),
    ],
)
def test_names_behind_a_gateway(provider, store, model, cost):
    assert cost_of(provider, store, model, GATEWAY) == cost


def test_an_alias_is_priced_as_the_model_that_answered(provider, store):
    provider.reply(input=1000, output=100, model="anthropic/claude-sonnet-4-5")
    provider.openai(base_url=GATEWAY).chat.completions.create(model="smart", messages=[HELLO])
    assert store.only_call().estimated_cost_usd == 0.0045


@pytest.mark.parametrize(("model", "cost"), [("gpt-6.2-sol", 0.048), ("gpt-6.1-sol", 0.057)])
def test_openais_12_hour_cache_writes(provider, store, model, cost):
    details = {
        "cache_write_tokens": 9000,
        "cache_write_tokens_details": {"ttl_12h_tokens": 9000, "ttl_30m_tokens": 0},
    }
    provider.reply(input=10_000, output=1000, usage={"input_tokens_details": details})
    provider.openai().responses.create(model=model, input="hello")
    assert store.only_call().estimated_cost_usd == cost


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("category", "output", "cost"),
    [("cyber", 0, 0), (None, 0, 0), ("bio", 0, 0.01), ("cyber", 10, 0.0105)],
)
def test_anthropics_refusals(provider, store, stream, category, output, cost):
    refusal = {"stop_reason": "refusal", "stop_details": {"type": "refusal", "category": category}}
    provider.reply("", input=1000, output=output, extra=refusal)

    list(
        provider.anthropic().messages.create(
            model="claude-fable-5", max_tokens=9, messages=[HELLO], stream=stream
        )
    )

    assert store.only_call().input_tokens == 1000
    assert store.only_call().estimated_cost_usd == cost


@pytest.mark.parametrize(
    ("category", "first_output", "cost"),
    [("cyber", 0, 0.0075), ("bio", 0, 0.0175), ("cyber", 10, 0.018), ("cyber", None, 0.0075)],
)
def test_a_stream_that_a_fallback_model_takes_over(provider, store, category, first_output, cost):
    models = {"from": {"model": "claude-fable-5"}, "to": {"model": "claude-opus-5"}}
    usage = {"input_tokens": 1000, "output_tokens": 100}
    runs = [usage | models["from"] | {"type": "message", "output_tokens": first_output}]
    runs.append(usage | models["to"] | {"type": "fallback_message"})
    events = [
        {
            "type": "message_start",
            "message": {"id": "m", **models["from"], "content": [], "usage": usage},
        },
        {
            "type": "content_block_start",
            "index": 0,
            "content_block": {"type": "fallback", "trigger": {"category": category}, **models},
        },
        {
            "type": "message_delta",
            "delta": {"stop_reason": "end_turn"},
            "usage": usage | {"iterations": None if first_output is None else runs},
        },
        {"type": "message_stop"},
    ]
    provider.stream([replies.event(one, named=True) for one in events])

    list(
        provider.anthropic().beta.messages.create(
            model="claude-fable-5", max_tokens=9, messages=[HELLO], stream=True
        )
    )

    assert store.only_call().response_model == "claude-opus-5"
    assert store.only_call().estimated_cost_usd == cost


def test_cached_counts_of_ollama_and_perplexity(provider, store):
    counts = {"prompt_eval_count": 1000, "prompt_eval_cached_count": 800, "eval_count": 100}
    provider.script.append(
        Raw([json.dumps({"message": {"role": "assistant"}, "done": True, **counts}).encode()])
    )
    details = {"cache_read_input_tokens": 700, "cache_creation_input_tokens": 50}
    provider.reply(input=1000, output=100, usage={"input_tokens_details": details})

    ollama.Client(provider.serve()).chat("llama3", [HELLO])
    provider.openai(base_url="https://api.perplexity.ai/v1").responses.create(
        model="perplexity/sonar", input="hello"
    )

    assert list(map(tokens, store.calls())) == [(200, 100, 800, 0, 0), (250, 100, 700, 50, 0)]


def received(model="gpt-5", provider="openai", output=100):
    call = {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": provider,
        "gen_ai.request.model": model,
    }
    return call | {"gen_ai.usage.input_tokens": 1000, "gen_ai.usage.output_tokens": output}


CLAUDE = received("claude-sonnet-4-5", "anthropic")
COPY = {
    "choices": [],
    "service_tier": "flex",
    "usage": {"prompt_tokens": 1000, "completion_tokens": 100},
}


@pytest.mark.parametrize(
    ("attributes", "cost"),
    [
        (received() | {"openai.response.service_tier": "priority"}, 0.0045),
        (received() | {"gen_ai.openai.request.service_tier": "flex"}, 0.001125),
        (
            received()
            | {
                "openai.request.service_tier": "priority",
                "openai.response.service_tier": "default",
            },
            0.00225,
        ),
        (
            received() | {"openinference.span.kind": "LLM", "output.value": json.dumps(COPY)},
            0.001125,
        ),
        (received("gpt-audio") | {"gen_ai.usage.audio.input_tokens": 90}, 0.006155),
        (received("gpt-4o-audio-preview") | {"gen_ai.usage.details.input_audio_tokens": 90}, None),
        (
            CLAUDE
            | {
                "gen_ai.usage.cache_write.input_tokens": 500,
                "anthropic.usage.cache_creation.ephemeral_1h_input_tokens": 500,
            },
            0.006,
        ),
        (
            received("claude-fable-5", "anthropic", 0)
            | {"anthropic.message.stop_reason": "refusal"},
            0,
        ),
        (received("anthropic/claude-sonnet-4-5"), 0.0045),
        (received("us.anthropic.claude-sonnet-4-5-20250929-v1:0", "strands-agents"), 0.00495),
        (received("openai/gpt-5", "openrouter") | {"operation.cost": 0.5}, 0.5),
        (received("openai/gpt-5:free", "openrouter") | {"gen_ai.usage.cost": 0.0}, 0),
        (received() | {"operation.cost": 0.5, "server.address": "gateway.invalid"}, 0.5),
        (received() | {"gen_ai.usage.cost": 0.5}, 0.5),
        (
            received() | {"operation.cost": 0.5},
            0.00225,
        ),  # OpenAI states no charge, so this is an estimate
        (received("unheard-of") | {"gen_ai.usage.cost": 0.0}, None),
    ],
)
def test_a_received_span_is_priced_as_at_the_wire(site, default_store, attributes, cost):
    otlp.send(site, otlp.span(1, attributes))
    assert default_store.only_call().estimated_cost_usd == cost
