"""Chat Completions streams that do not ask for their usage."""

import asyncio
import gzip
import json

import httpx2
import pytest

import otel_agent
from support import replies
from support.provider import HELLO, WITH_USAGE, Raw
from support.replies import Reply

REQUEST = {"model": "gpt-5", "messages": [HELLO], "stream": True}


@pytest.fixture
def asking(default_store, monkeypatch):
    monkeypatch.setenv("OTEL_AGENT_STREAM_USAGE", "1")
    otel_agent.init()
    return default_store


def test_by_default_usage_is_unknown_and_one_warning_names_the_fix(provider, store, caplog):
    for _ in range(2):
        list(provider.ask(stream=True))

    assert b"stream_options" not in provider.requests[0].body
    assert [(c.status, c.total_tokens, c.unpriced_calls) for c in store.chats()] == [
        ("ok", None, 1)
    ] * 2
    assert caplog.text.count("include_usage") == caplog.text.count("OTEL_AGENT_STREAM_USAGE=1") == 1


@pytest.mark.parametrize("asynchronous", [False, True])
def test_the_setting_asks_for_it_and_hides_the_chunk(provider, asking, asynchronous):
    async def read():
        return [
            chunk
            async for chunk in await provider.async_openai().chat.completions.create(**REQUEST)
        ]

    traced = asyncio.run(read()) if asynchronous else list(provider.ask(stream=True))
    otel_agent.shutdown()

    assert traced == list(provider.ask(stream=True))
    assert json.loads(provider.requests[0].body) == REQUEST | WITH_USAGE
    assert asking.only_call().estimated_cost_usd == 0.000325


@pytest.mark.parametrize("form", ["bytes one by one", "gzip", "read already"])
def test_the_program_gets_the_bytes_that_it_would_have_got(provider, asking, form):
    expected = b"".join(replies.openai_chat(Reply('"usage": null'), REQUEST))
    sent = b"".join(replies.openai_chat(Reply('"usage": null'), REQUEST | WITH_USAGE))
    sent = sent.replace(b"}]}\n\n", b'}], "usage": null}\n\n')
    client = provider.http()
    if form == "read already":
        client = httpx2.Client(
            transport=httpx2.MockTransport(lambda _: httpx2.Response(200, content=sent))
        )
    elif form == "gzip":
        provider.script.append(Raw([gzip.compress(sent)], headers={"content-encoding": "gzip"}))
    else:
        provider.stream([bytes([byte]) for byte in sent])

    response = client.post("http://model.invalid/v1/chat/completions", json=REQUEST)

    assert response.content == expected
    assert json.loads(response.request.content) == REQUEST
    assert asking.only_call().output_tokens == 20


@pytest.mark.parametrize("include_usage", [True, False])
def test_the_programs_own_choice_stands(provider, asking, include_usage):
    chunks = list(provider.ask(stream=True, stream_options={"include_usage": include_usage}))
    assert (
        (chunks[-1].usage is not None)
        == include_usage
        == (asking.only_call().output_tokens is not None)
    )


def test_a_provider_that_refuses_the_option_is_not_asked(provider, asking):
    list(provider.openai(base_url="https://api.mistral.ai/v1").chat.completions.create(**REQUEST))
    assert json.loads(provider.requests[0].body) == REQUEST
