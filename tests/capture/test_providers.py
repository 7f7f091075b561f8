"""Gemini, Bedrock, Ollama, embeddings and compatible hosts, through their real SDKs."""

import asyncio
import gc
import gzip
import json
from pathlib import Path

import aiohttp
import anthropic
import boto3
import botocore.config
import botocore.exceptions
import groq
import httpx
import ollama
import pytest
import requests
from google import genai
from mistralai.client import Mistral

import otel_agent
from support import replies
from support.provider import HELLO, WITH_USAGE, Raw
from support.replies import Reply, aws_frame
from support.store import tokens

SONNET = "anthropic.claude-sonnet-4-5-20250929-v1:0"
CONVERSE = {
    "modelId": f"global.{SONNET}",
    "messages": [{"role": "user", "content": [{"text": "hello"}]}],
}
CHAT = {"model": "gpt-5", "messages": [HELLO]}


def gemini(provider, **options):
    return genai.Client(api_key="mock", http_options={"base_url": provider.serve()}, **options)


def bedrock(provider, attempts=1):
    keys = {
        "aws_access_key_id": "mock",
        "aws_secret_access_key": "mock",
        "region_name": "us-east-1",
    }
    config = botocore.config.Config(retries={"total_max_attempts": attempts, "mode": "standard"})
    return boto3.client("bedrock-runtime", endpoint_url=provider.serve(), config=config, **keys)


@pytest.mark.parametrize("vertex", [False, True])
@pytest.mark.parametrize("way", ["sync", "sync stream", "aiohttp", "aiohttp stream"])
def test_gemini(provider, store, way, vertex):
    provider.reply("an answer", reasoning="hmm", input=1000, cached=400, output=100, thoughts=90)
    client = gemini(provider, vertexai=vertex)
    request = {
        "model": "gemini-2.5-flash",
        "contents": "hello",
        "config": {"system_instruction": "rules"},
    }

    async def ask():
        async with client.aio as aio:
            if way == "aiohttp":
                return [await aio.models.generate_content(**request)]
            return [chunk async for chunk in await aio.models.generate_content_stream(**request)]

    if way.startswith("aiohttp"):
        chunks = asyncio.run(ask())
        assert client._api_client._use_aiohttp()
    else:
        models = client.models
        chunks = (
            [models.generate_content(**request)]
            if way == "sync"
            else list(models.generate_content_stream(**request))
        )

    assert "".join(chunk.text or "" for chunk in chunks) == "an answer"
    call, chat = store.only_call(), store.only_chat()
    assert call.provider == ("gcp.vertex_ai" if vertex else "gcp.gemini")
    assert call.operation == "generate_content"
    assert call.outcome == "completed"
    assert call.request_model == "gemini-2.5-flash"
    assert tokens(call) == (600, 100, 400, 0, 90)
    assert call.estimated_cost_usd == pytest.approx((600 * 0.3 + 400 * 0.03 + 100 * 2.5) / 1e6)
    assert chat.system_message == "rules"
    assert chat.user_message == "hello"
    assert chat.assistant_message == "an answer"
    assert store.bodies(call) == (provider.requests[0].body, provider.bodies[0])


def test_geminis_own_function_calling_has_no_ids(provider, store):
    def weather(city: str) -> str:
        """The weather."""
        if city == "Atlantis":
            raise ValueError("sunk")
        return "sunny"

    provider.reply(
        "", tools=[(None, "weather", {"city": "Paris"}), (None, "weather", {"city": "Atlantis"})]
    )
    client = gemini(provider)

    client.models.generate_content(
        model="gemini-2.5-flash", contents="hello", config={"tools": [weather]}
    )

    assert store.only_chat().llm_calls_count == 2
    assert store.only_chat().status == "ok"
    assert [(t.args_json, t.success) for t in store.tools()] == [
        ('{"city":"Paris"}', 1),
        ('{"city":"Atlantis"}', 0),
    ]
    assert "sunk" in store.tools()[1].error


def test_a_gemini_stream_left_early_has_no_output_count(provider, store):
    provider.reply("one two three")
    client = genai.Client(api_key="mock", http_options={"httpx_client": provider.http()})

    next(client.models.generate_content_stream(model="gemini-2.5-flash", contents="hello"))
    gc.collect()

    assert store.only_call().output_tokens is None
    assert store.only_chat().assistant_message == "one "


@pytest.mark.parametrize("stream", [False, True])
def test_bedrock_converse(provider, store, stream):
    one_hour = {"cacheDetails": [{"ttl": "1h", "inputTokens": 100}]}
    provider.call_tool("grep", {"q": 1}, "t1", input=1000, cached=500, written=100, usage=one_hour)
    provider.reply("the answer")
    client = bedrock(provider)
    use = {
        "role": "assistant",
        "content": [{"toolUse": {"toolUseId": "t1", "name": "grep", "input": {"q": 1}}}],
    }
    result = {"toolResult": {"toolUseId": "t1", "content": [{"text": "denied"}], "status": "error"}}

    for more in ([], [use, {"role": "user", "content": [result]}]):
        request = CONVERSE | {
            "messages": CONVERSE["messages"] + more,
            "system": [{"text": "rules"}],
        }
        reply = (
            list(client.converse_stream(**request)["stream"])[-1]["metadata"]
            if stream
            else client.converse(**request)
        )
        assert reply["usage"]["outputTokens"] == 20

    call, chat, tool = store.calls()[0], store.only_chat(), store.only_tool()
    assert call.provider == "aws.bedrock"
    assert call.request_model == f"global.{SONNET}"
    assert tokens(call) == (400, 20, 500, 100, 0)
    assert call.estimated_cost_usd == pytest.approx((400 * 3 + 500 * 0.3 + 100 * 6 + 20 * 15) / 1e6)
    assert chat.system_message == "rules"
    assert chat.assistant_message == "the answer"
    assert chat.status == "ok"
    assert tool.args_json == '{"q":1}'
    assert tool.success == 0
    assert tool.error == "denied"
    assert store.bodies(call) == (provider.requests[0].body, provider.bodies[0])


def test_bedrock_retries_errors_and_early_closes(provider, store):
    frames = replies.bedrock_converse(Reply("one two"), {"stream": True})
    provider.script.append(Raw([b'{"message": "busy"}'], 503))
    provider.script.append(
        Raw([*frames[:2], aws_frame("throttlingException", {"message": "slow"}, ":exception-type")])
    )
    client = bedrock(provider, attempts=2)

    with pytest.raises(botocore.exceptions.EventStreamError):
        list(client.converse_stream(**CONVERSE)["stream"])
    gc.collect()
    client.converse_stream(**CONVERSE, system=[{"text": "no retry"}])["stream"].close()

    assert [(call.attempt, call.outcome, call.error) for call in store.calls()] == [
        (1, "error", "503: busy"),
        (2, "error", "provider_error: throttlingException: slow"),
        (1, "closed", None),
    ]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("way", ["bedrock", "vertex", "boto3"])
def test_anthropic_in_the_clouds(provider, store, way, stream):
    provider.reply("an answer", input=1000, output=0, model="claude-sonnet-4-5-20250929")
    request, model = {"max_tokens": 9, "messages": [HELLO]}, f"us.{SONNET}"
    if way == "boto3":
        client, body = (
            bedrock(provider),
            json.dumps(request | {"anthropic_version": "bedrock-2023-05-31"}),
        )
        if stream:
            list(client.invoke_model_with_response_stream(modelId=model, body=body)["body"])
        else:
            assert (
                json.load(client.invoke_model(modelId=model, body=body)["body"])["type"]
                == "message"
            )
    elif way == "bedrock":
        keys = {"aws_access_key": "mock", "aws_secret_key": "mock", "aws_region": "us-east-1"}
        client = anthropic.AnthropicBedrock(http_client=provider.http(), **keys)
        list(client.messages.create(model=model, stream=stream, **request))
    else:
        model = "claude-sonnet-4-5@20250929"
        client = anthropic.AnthropicVertex(
            region="global", project_id="p", access_token="mock", http_client=provider.http()
        )
        list(client.messages.create(model=model, stream=stream, **request))

    call = store.only_call()
    # A regional endpoint at Bedrock costs a tenth more.
    expected = ("gcp.vertex_ai", 0.003) if way == "vertex" else ("aws.bedrock", 0.0033)
    assert (call.provider, call.estimated_cost_usd) == expected
    assert call.request_model == model
    assert call.outcome == "completed"
    assert store.only_chat().assistant_message == "an answer"


@pytest.mark.parametrize("stream", [False, True])
def test_ollama(provider, store, stream):
    provider.call_tool("grep", {"q": 1})
    provider.reply("the answer")
    client = ollama.Client(provider.serve())
    use = {
        "role": "assistant",
        "tool_calls": [{"function": {"name": "grep", "arguments": {"q": 1}}}],
    }

    for more in ([], [use, {"role": "tool", "tool_name": "grep", "content": "found"}]):
        list(client.chat("deepseek-r1", [HELLO, *more], stream=stream))

    chat = store.only_chat()
    assert chat.provider == "ollama"
    assert chat.total_tokens == 240
    assert chat.assistant_message == "the answer"
    assert chat.estimated_cost_usd is None
    assert store.only_tool().result_json == '"found"'


def test_embeddings(provider, application, default_store):
    otel_agent.init(tracer_provider=application)
    provider.reply(input=1000)

    provider.openai().embeddings.create(model="text-embedding-3-small", input=["one", "two"])

    call = default_store.only_call()
    assert call.operation == "embeddings"
    assert tokens(call) == (1000, 0, 0, 0, 0)
    assert call.estimated_cost_usd == 0.00002
    assert application.spans()[0].name == "embeddings text-embedding-3-small"
    assert default_store.bodies(call)[0] == provider.requests[0].body


@pytest.mark.parametrize(
    ("base_url", "model", "name", "input_price"),
    [
        ("https://shop.openai.azure.com/openai/v1", "gpt-4o-mini", "azure.ai.openai", 0.15),
        ("https://openrouter.ai/api/v1", "openai/gpt-5", "openrouter", 1.25),
        ("https://api.x.ai/v1", "grok-3-mini", "x_ai", 0.3),
        ("https://api.cerebras.ai/v1", "gpt-oss-120b", "cerebras", 0.35),
        ("http://localhost:11434/v1", "gpt-oss:20b", "ollama", None),
        ("https://llm.corp.example/v1", "llama-3.3-70b-versatile", "groq", 0.59),
        ("http://gateway:9000/v1", "codestral-latest", "mistral_ai", 0.3),
        ("http://gateway:9001/v1", "codestral-latest", "gateway", None),
    ],
)
def test_compatible_hosts_and_the_users_own(
    provider, default_store, base_url, model, name, input_price
):
    Path("otel-agent.toml").write_text(
        '[providers]\n"*.corp.example" = "groq"\n"http://gateway:9000/v1" = "mistral"'
    )
    otel_agent.init()
    provider.reply(input=1000, output=0)

    provider.openai(base_url=base_url).chat.completions.create(model=model, messages=[HELLO])

    call = default_store.only_call()
    assert call.provider == name
    assert call.estimated_cost_usd == (input_price and pytest.approx(input_price / 1000))


def test_groqs_and_mistrals_own_sdks(provider, store):
    groq.Groq(api_key="mock", http_client=provider.http(httpx)).chat.completions.create(
        model="llama-3.3-70b-versatile", messages=[HELLO]
    )
    Mistral(api_key="mock", client=provider.http()).chat.complete(
        model="codestral-latest", messages=[HELLO]
    )
    provider.openai(base_url="https://api.deepseek.com").chat.completions.create(
        model="deepseek-chat", messages=[HELLO]
    )

    assert [(call.provider, call.unpriced) for call in store.calls()] == [
        ("groq", 0),
        ("mistral_ai", 0),
        ("deepseek", 0),
    ]


@pytest.mark.parametrize("way", ["json", "lines", "raw"])
def test_requests(provider, store, way):
    body = CHAT | (WITH_USAGE if way == "lines" else {})
    plain = b"".join(replies.write(Reply(), "/chat/completions", body)[1])
    provider.script.append(Raw([gzip.compress(plain)], headers={"content-encoding": "gzip"}))

    with requests.post(
        provider.serve() + "/v1/chat/completions", json=body, stream=way != "json"
    ) as response:
        read = {
            "json": lambda: response.content,
            "lines": lambda: b"\n".join(response.iter_lines()) + b"\n",
        }
        assert read.get(way, lambda: gzip.decompress(response.raw.read()))() == plain

    assert store.only_call().outcome == "completed"
    assert store.only_call().output_tokens == 20


def test_aiohttp_by_hand(provider, store):
    async def main():
        async with aiohttp.ClientSession(provider.serve()) as session:
            async with session.post("/v1/chat/completions", json=CHAT | WITH_USAGE) as response:
                assert isinstance(response.content, aiohttp.StreamReader)
                assert b"data: [DONE]\n" in [line async for line in response.content]
            async with session.post("/v1/chat/completions", json=CHAT | WITH_USAGE) as response:
                await response.content.readline()
            provider.fail(400)
            with pytest.raises(aiohttp.ClientResponseError):
                await session.post("/v1/chat/completions", json=CHAT, raise_for_status=True)

    asyncio.run(main())

    assert [(call.outcome, call.http_status) for call in store.calls()] == [
        ("completed", 200),
        ("closed", 200),
        ("error", 400),
    ]
    assert store.bodies(store.calls()[0])[0] == provider.requests[0].body


def search_at_anthropic(provider):
    page = {"type": "web_search_result", "url": "https://a.example", "encrypted_content": "xyz"}
    blocks = [
        {"type": "server_tool_use", "id": "s1", "name": "web_search", "input": {"query": "cats"}},
        {"type": "web_search_tool_result", "tool_use_id": "s1", "content": [page]},
    ]
    provider.reply(
        input=1000,
        output=0,
        usage={"server_tool_use": {"web_search_requests": 1}},
        extra={"content": blocks},
    )
    provider.anthropic().messages.create(model="claude-haiku-4-5", max_tokens=9, messages=[HELLO])
    return 0.001 + 0.01


def search_at_openai(provider):
    item = {
        "type": "web_search_call",
        "id": "s1",
        "status": "completed",
        "action": {"type": "search", "query": "cats"},
    }
    provider.reply(input=1000, output=0, extra={"output": [item]})
    provider.openai().responses.create(model="gpt-5", input="hello")
    return 0.00125 + 0.01


def search_at_google(provider):
    provider.reply(
        input=1000, output=0, extra={"groundingMetadata": {"webSearchQueries": ["cats", "dogs"]}}
    )
    client = gemini(provider)
    client.models.generate_content(model="gemini-3-flash-preview", contents="hello")
    return 0.0005 + 2 * 0.014


@pytest.mark.parametrize("search", [search_at_anthropic, search_at_openai, search_at_google])
def test_a_web_search_by_the_provider_is_visible_and_priced(provider, store, search):
    cost = search(provider)

    chat, tool = store.only_chat(), store.only_tool()
    assert chat.status == "ok"
    assert chat.estimated_cost_usd == pytest.approx(cost)
    assert tool.tool_name.endswith("_search")
    assert tool.server == chat.provider
    assert tool.latency_ms is None
    assert "cats" in tool.args_json


def test_a_generated_image_without_its_counts_makes_the_cost_unknown(provider, store):
    provider.reply(
        extra={
            "output": [
                {
                    "type": "image_generation_call",
                    "id": "i",
                    "status": "completed",
                    "result": "AAAA",
                }
            ]
        }
    )

    provider.openai().responses.create(model="gpt-5", input="draw")

    assert store.only_chat().unpriced_calls == 1
    assert store.only_tool().tool_name == "image_generation"
