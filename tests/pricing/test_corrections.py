"""Prices that depend on where a call goes, or on the day of the week."""

import json
from datetime import UTC, datetime

import pytest

from otel_agent.pricing.prices import Prices
from otel_agent.protocols.types import Charge, Response, Usage
from support.provider import HELLO, Raw

VERTEX = "https://{host}/v1/projects/p/locations/{location}/publishers/anthropic/models/{model}:rawPredict"


def cost_at(provider, model, at):
    response = Response(model=model, charges=[Charge(Usage(input=1000, output=100))])
    at_ns = int(datetime.fromisoformat(at).replace(tzinfo=UTC).timestamp()) * 10**9
    return Prices({}).quote(provider, model, response, at_ns).cost


@pytest.mark.parametrize(
    ("host", "location", "model", "cost"),
    [
        ("aiplatform.googleapis.com", "global", "claude-opus-4-5@20251101", 0.0075),
        ("us-east5-aiplatform.googleapis.com", "us-east5", "claude-opus-4-5@20251101", 0.00825),
        ("aiplatform.eu.rep.googleapis.com", "eu", "claude-haiku-4-5@20251001", 0.00165),
        ("gateway.invalid", "europe-west1", "claude-sonnet-4-5@20250929", 0.00495),
        ("us-east5-aiplatform.googleapis.com", "us-east5", "claude-sonnet-4@20250514", 0.0045),
    ],
)
def test_a_region_at_vertex_adds_a_tenth_for_recent_claude(
    provider, store, host, location, model, cost
):
    usage = {"input_tokens": 1000, "output_tokens": 100}
    answer = {"model": model.replace("@", "-"), "stop_reason": "end_turn", "usage": usage}
    provider.script.append(Raw([json.dumps(answer).encode()]))

    body = {"anthropic_version": "vertex-2023-10-16", "messages": [HELLO]}
    provider.http().post(VERTEX.format(host=host, location=location, model=model), json=body)

    assert store.only_call().estimated_cost_usd == pytest.approx(cost)


@pytest.mark.parametrize(
    ("url", "model", "factor"),
    [
        ("https://eu.api.openai.com/v1", "gpt-5.4", 1.1),
        ("https://eu.api.openai.com/v1", "gpt-5", 1),
        ("https://api.eu.mistral.ai/v1", "codestral-latest", 1.1),
    ],
)
def test_a_providers_own_regional_endpoint(provider, store, url, model, factor):
    for base_url in (url.replace("eu.", ""), url):
        provider.openai(base_url=base_url).chat.completions.create(model=model, messages=[HELLO])

    anywhere, regional = store.calls()
    assert regional.provider == anywhere.provider
    assert regional.estimated_cost_usd == pytest.approx(factor * anywhere.estimated_cost_usd)


@pytest.mark.parametrize(("geo", "cost"), [("global", 0.0075), ("us", 0.00825)])
def test_inference_in_one_country_at_anthropic(provider, store, geo, cost):
    provider.reply(input=1000, output=100, usage={"inference_geo": geo})

    provider.anthropic().messages.create(model="claude-opus-4-6", max_tokens=200, messages=[HELLO])

    assert store.only_call().estimated_cost_usd == pytest.approx(cost)


def test_vertex_does_not_follow_the_gemini_apis_rerouting():
    assert cost_at("gcp.gemini", "gemini-2.5-pro", "2026-12-15") == 0.001125
    assert cost_at("gcp.vertex_ai", "gemini-2.5-pro", "2026-12-15") == 0.00225
    assert cost_at("gcp.vertex_ai", "gemini-2.5-pro", "2027-02-01") == 0.00225


def test_gemma_is_free_only_at_the_gemini_api():
    assert cost_at("gcp.gemini", "gemma-4-31b-it", "2026-12-15") == 0
    assert cost_at("gcp.vertex_ai", "gemma-4-31b-it", "2026-12-15") is None


def test_deepseek_has_no_peak_hours_at_weekends():
    friday_peak = cost_at("deepseek", "deepseek-v4-pro", "2026-12-11T07:00")
    friday_off_peak = cost_at("deepseek", "deepseek-v4-pro", "2026-12-11T15:00")

    assert friday_off_peak < friday_peak
    assert cost_at("deepseek", "deepseek-v4-pro", "2026-12-12T07:00") == friday_off_peak
