import random
from datetime import UTC, datetime
from pathlib import Path

import genai_prices
import pytest
from genai_prices.data_snapshot import get_snapshot

import otel_agent
from otel_agent.pricing.prices import Prices
from otel_agent.pricing.tariff import rates_of
from otel_agent.protocols.types import Charge, Response, Usage
from support.provider import HELLO
from support.store import tokens


def ask_claude(provider, model="claude-sonnet-4-5"):
    provider.anthropic().messages.create(model=model, max_tokens=10, messages=[HELLO])


def ask_at(provider, base_url, model):
    provider.openai(base_url=base_url).chat.completions.create(model=model, messages=[HELLO])


def costs(store):
    return [call.estimated_cost_usd for call in store.calls()]


@pytest.mark.parametrize(
    ("model", "per_million"),
    [
        ("gpt-5.4-mini", [0.75, 0.075, 4.50]),
        ("gpt-5.4", [2.50, 0.25, 15]),
        ("gpt-5-mini", [0.25, 0.025, 2]),
        ("gpt-5", [1.25, 0.125, 10]),
        ("gpt-4o-mini", [0.15, 0.075, 0.60]),
        ("claude-sonnet-4-5", [3, 0.3, 15]),
    ],
)
def test_list_prices(provider, store, model, per_million):
    for counts in (
        {"input": 1000, "output": 0},
        {"input": 1000, "cached": 1000, "output": 0},
        {"input": 0, "output": 1000},
    ):
        provider.reply(**counts)
        if "claude" in model:
            ask_claude(provider)
        else:
            provider.ask(model=model)

    assert [cost * 1000 for cost in costs(store)] == pytest.approx(per_million)


def test_cached_tokens_are_billed_once(provider, store):
    provider.reply(input=17_903, cached=17_817, output=0)

    provider.ask()

    chat = store.only_chat()
    assert tokens(chat) == (86, 0, 17_817, 0, 0)
    assert chat.total_tokens == 17_903
    assert chat.cache_hit == 1
    assert chat.cache_savings_pct == 100
    assert chat.estimated_cost_usd == pytest.approx(0.002334625)


def test_anthropic_input_includes_the_cache_on_spans_but_not_in_tables(
    provider, default_store, application
):
    otel_agent.init(tracer_provider=application)
    provider.reply(input=130_213, cached=128_955, written=1_253, output=0)

    ask_claude(provider)

    assert application.spans()[0].attributes["gen_ai.usage.input_tokens"] == 130_213
    assert tokens(default_store.only_chat()) == (5, 0, 128_955, 1_253, 0)
    assert costs(default_store) == pytest.approx([(5 * 3 + 128_955 * 0.3 + 1_253 * 3.75) / 1e6])


def test_thoughts_that_are_only_in_the_total_are_billed_once(provider, store):
    provider.reply(input=0, output=10, usage={"total_tokens": 100})

    ask_at(provider, "https://generativelanguage.googleapis.com/v1beta/openai", "gemini-2.5-flash")

    assert tokens(store.only_call()) == (0, 100, 0, 0, 90)
    assert costs(store) == pytest.approx([100 * 2.5 / 1e6])


def test_one_hour_cache_writes_cost_more(provider, store):
    split = {
        "cache_creation": {"ephemeral_5m_input_tokens": 1000, "ephemeral_1h_input_tokens": 2000}
    }
    provider.reply(input=3000, written=3000, output=0, usage=split)
    ask_claude(provider)
    assert costs(store) == pytest.approx([(1000 * 3.75 + 2000 * 6) / 1e6])


def test_long_context(provider, store):
    for size in (200_000, 200_001):
        provider.reply(input=size, output=1000)
        ask_claude(provider)
    assert costs(store) == pytest.approx([0.6 + 0.015, 1.200006 + 0.0225])


def test_service_tiers(provider, store):
    for tier in ("default", "flex", "priority"):
        provider.reply(input=1000, output=0, extra={"service_tier": tier})
        provider.ask()
    assert costs(store) == pytest.approx([0.00125, 0.000625, 0.0025])


def test_the_price_is_that_of_the_calls_date(provider, store, monkeypatch):
    for day in (datetime(2025, 6, 1, tzinfo=UTC), datetime(2025, 7, 1, tzinfo=UTC)):
        monkeypatch.setattr("time.time_ns", lambda day=day: int(day.timestamp() * 1e9))
        provider.reply(input=1000, output=0)
        provider.ask(model="o3")
    assert costs(store) == pytest.approx([0.010, 0.002])


def test_an_advisor_and_a_compaction_are_part_of_the_cost(provider, store):
    iterations = [
        {"type": "compaction", "input_tokens": 5000, "output_tokens": 0},
        {"type": "message", "input_tokens": 1000, "output_tokens": 100},
        {
            "type": "advisor_message",
            "model": "claude-opus-4-6",
            "input_tokens": 2000,
            "output_tokens": 10,
        },
    ]
    provider.reply(input=1000, output=100, usage={"iterations": iterations})

    ask_claude(provider)

    assert tokens(store.only_call())[:2] == (1000, 100)
    assert costs(store) == pytest.approx([(6000 * 3 + 100 * 15 + 2000 * 5 + 10 * 25) / 1e6])


@pytest.mark.parametrize(
    ("stated", "cost"),
    [
        ({"cost": 0.5, "is_byok": False, "cost_details": {"upstream_inference_cost": 0.5}}, 0.5),
        ({"cost": 0}, 0),
        ({"cost": 0.01, "is_byok": True, "cost_details": {"upstream_inference_cost": 0.2}}, 0.21),
        ({"cost": 0.01, "is_byok": True}, 0.01 + 0.000325),
        ({"cost": {"total_cost": 0.3}}, 0.3),
    ],
)
def test_a_stated_cost_wins_where_it_is_the_whole_charge(provider, store, stated, cost):
    provider.reply(usage=stated)
    ask_at(provider, "https://openrouter.ai/api/v1", "openai/gpt-5")
    assert costs(store) == pytest.approx([cost])


def test_an_unknown_price_is_null_and_the_total_says_so(provider, store, caplog):
    with otel_agent.chat():
        provider.ask(model="gpt-5")
        provider.ask(model="mystery")
        provider.ask(model="mystery")

    chat = store.only_chat()
    assert costs(store) == [0.000325, None, None]
    assert chat.estimated_cost_usd == 0.000325
    assert chat.unpriced_calls == 2
    assert chat.total_tokens == 360
    assert caplog.text.count("no price for 'mystery'") == 1


def test_an_open_model_at_an_unknown_host_is_not_billed_as_its_makers_api(provider, store):
    ask_at(provider, "http://localhost:8000/v1", "deepseek-chat")
    ask_at(provider, "http://localhost:8000/v1", "gpt-5")
    assert [(c.provider, c.estimated_cost_usd) for c in store.calls()] == [
        ("localhost", None),
        ("openai", 0.000325),
    ]


def test_a_server_that_counts_nothing_is_not_free(provider, store):
    provider.reply("an answer", input=0, output=0)
    provider.ask()
    assert costs(store) == [None]
    assert store.only_chat().unpriced_calls == 1


def test_more_cached_tokens_than_input_tokens(provider, store):
    provider.reply(input=100, cached=300, output=0)
    provider.ask()
    assert tokens(store.only_call())[:3] == (0, 0, 300)
    assert costs(store) == pytest.approx([300 * 0.125 / 1e6])


def test_users_add_and_override_prices(provider, default_store):
    Path("otel-agent.toml").write_text("""
        [prices."gpt-5"]
        input = 1
        output = 2
        cache_read = 0.5

        [prices."local-*"]
        input = 10
        output = 0
    """)
    otel_agent.init()

    for requested, served in [
        ("gpt-5", "gpt-5-2025-08-07"),
        ("local-7b", None),
        ("gpt-5-mini", None),
    ]:
        provider.reply(input=1000, cached=400, output=100, model=served)
        provider.ask(model=requested)

    assert costs(default_store) == pytest.approx([0.001, 0.01, 0.00036])


@pytest.mark.parametrize("seed", range(5))
def test_our_multiplication_equals_genai_prices(seed):
    rng, prices = random.Random(seed), Prices({})
    sellers = [
        p
        for p in get_snapshot().providers
        if p.id in ("openai", "anthropic", "google", "deepseek", "perplexity")
    ]
    models = [
        (p.id, m.id) for p in sellers for m in p.models if p.find_model(m.id) is m and m.prices
    ]
    for seller, model in rng.sample(models, 60):
        uncached, read, write = (
            rng.choice([0, 1, 100_000, 200_000, rng.randrange(400_000)]) for _ in range(3)
        )
        output, at = rng.randrange(5000), rng.randrange(1_740_000_000, 1_800_000_000)
        one_hour, reasoning = rng.randint(0, write), rng.randint(0, output)
        listed = get_snapshot().find_provider_model(model, None, seller, None)[1].prices
        if "1h" not in str(listed):  # then genai-prices bills the ordinary rate
            one_hour = 0
        usage = Usage(uncached + read + write, output, read, write, reasoning)
        theirs = genai_prices.Usage(
            input_tokens=usage.input,
            output_tokens=output,
            cache_read_tokens=read,
            cache_write_tokens=write,
            cache_write_1h_tokens=one_hour,
            output_reasoning_tokens=reasoning,
        )
        when = datetime.fromtimestamp(at, UTC)
        expected = genai_prices.calc_price(
            theirs, model, provider_id=seller, genai_request_timestamp=when
        )

        ours = prices.quote(
            seller, model, Response(charges=[Charge(usage, long_cache_write=one_hour)]), at * 10**9
        ).cost

        rates = rates_of(expected.model_price)
        if any(rates.values()) and not any(name.endswith("_mtok") for name in rates):
            assert ours is None, model  # it is billed by seconds or pages, and is not free
        else:
            assert ours == pytest.approx(float(expected.total_price), abs=1e-11), model
