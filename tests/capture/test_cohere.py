"""Cohere's SDK."""

import json

import cohere
import httpx
import pytest

from support.provider import HELLO, Raw

USAGE = {
    "billed_units": {"input_tokens": 1000, "output_tokens": 100},
    "tokens": {"input_tokens": 1500, "output_tokens": 120},
}
MODEL = "command-a-03-2025"


@pytest.fixture
def client(provider):
    return cohere.ClientV2(api_key="mock", httpx_client=provider.http(httpx))


def answer(provider, **fields):
    provider.script.append(Raw([json.dumps(fields).encode()]))


def test_an_agent_with_a_tool(provider, store, client):
    call = {"id": "c1", "type": "function", "function": {"name": "weather", "arguments": ""}}
    pieces = [{"function": {"arguments": piece}} for piece in ('{"city":', '"Oslo"}')]
    events = [
        {"type": "message-start", "id": "r1", "delta": {"message": {"role": "assistant"}}},
        {"type": "tool-plan-delta", "delta": {"message": {"tool_plan": "I will look."}}},
        {"type": "tool-call-start", "index": 0, "delta": {"message": {"tool_calls": call}}},
        *(
            {"type": "tool-call-delta", "index": 0, "delta": {"message": {"tool_calls": piece}}}
            for piece in pieces
        ),
        {"type": "message-end", "delta": {"finish_reason": "TOOL_CALL", "usage": USAGE}},
    ]
    provider.stream([f"data: {json.dumps(event)}\n\n".encode() for event in events])
    reply = {"role": "assistant", "content": [{"type": "text", "text": "It is wet."}]}
    answer(provider, id="r2", finish_reason="COMPLETE", message=reply, usage=USAGE)

    assert len(list(client.chat_stream(model=MODEL, messages=[HELLO]))) == 6
    asked = {"role": "assistant", "tool_calls": [call]}
    result = {"role": "tool", "tool_call_id": "c1", "content": "wet"}
    client.chat(model=MODEL, messages=[HELLO, asked, result])

    chat = store.only_chat()
    assert (chat.provider, chat.assistant_message) == ("cohere", "It is wet.")
    assert chat.estimated_cost_usd == pytest.approx(2 * 0.0035)
    assert store.only_tool().args_json == '{"city":"Oslo"}'


def test_the_first_version_of_chat(provider, store):
    answer(provider, text="Hello.", meta=USAGE)

    cohere.Client(api_key="mock", httpx_client=provider.http(httpx)).chat(model=MODEL, message="Hi")

    chat = store.only_chat()
    assert (chat.user_message, chat.assistant_message) == ("Hi", "Hello.")
    assert chat.estimated_cost_usd == pytest.approx(0.0035)


@pytest.mark.parametrize(
    ("model", "billed", "cost"),
    [
        ("rerank-v5.0-pro", {"input_tokens": 2000}, 0.0001),
        ("rerank-v5.0-pro", {"search_units": 1}, None),
        ("rerank-v3.5", {"search_units": 1}, None),
    ],
)
def test_rerank(provider, store, client, model, billed, cost):
    answer(provider, results=[{"index": 0, "relevance_score": 0.9}], meta={"billed_units": billed})

    client.rerank(model=model, query="refunds", documents=["Refunds take a week."])

    call = store.only_call()
    assert call.operation == "rerank"
    assert call.estimated_cost_usd == pytest.approx(cost)


def test_embed(provider, store, client):
    meta = {"billed_units": {"input_tokens": 1000}}
    answer(provider, id="e", embeddings={"float": [[0.5]]}, texts=["a"], meta=meta)

    client.embed(model="embed-v4.0", texts=["a"], input_type="search_document")

    assert store.only_call().estimated_cost_usd == pytest.approx(0.00012)
