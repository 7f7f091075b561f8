"""One call through each supported SDK, with its retries on. Each function returns the reply."""

import asyncio
import inspect

import aiohttp
import boto3
import groq
import httpx
import ollama
import requests
from google import genai
from mistralai.client import Mistral

from support.provider import HELLO, WITH_USAGE

CHAT = {"model": "gpt-5", "messages": [HELLO]}
CLAUDE = {"model": "claude-haiku-4-5", "max_tokens": 9, "messages": [HELLO]}
CONVERSE = {
    "modelId": "global.anthropic.claude-sonnet-4-5-20250929-v1:0",
    "messages": [{"role": "user", "content": [{"text": "hello"}]}],
}
GEMINI = {"model": "gemini-2.5-flash", "contents": "hello"}
WAYS = {}


def way(function):
    """Add a function to `WAYS`, in a form that a synchronous test can call."""
    if inspect.iscoroutinefunction(function):
        WAYS[function.__name__] = lambda provider: asyncio.run(function(provider))
    else:
        WAYS[function.__name__] = function


@way
def openai_chat(provider):
    return provider.openai(max_retries=2).chat.completions.create(**CHAT).choices[0].message.content


@way
async def openai_async_stream(provider):
    client = provider.async_openai(max_retries=2)
    text = ""
    async for chunk in await client.chat.completions.create(**CHAT, **WITH_USAGE):
        for choice in chunk.choices:
            text += choice.delta.content or ""
    return text


@way
def openai_responses(provider):
    return provider.openai(max_retries=2).responses.create(model="gpt-5", input="hello").output_text


@way
def anthropic_stream(provider):
    with provider.anthropic(max_retries=2).messages.stream(**CLAUDE) as stream:
        return stream.get_final_text()


@way
async def anthropic_async(provider):
    return (await provider.async_anthropic(max_retries=2).messages.create(**CLAUDE)).content[0].text


@way
def groq_chat(provider):
    client = groq.Groq(api_key="mock", http_client=provider.http(httpx))
    reply = client.chat.completions.create(model="llama-3.3-70b-versatile", messages=[HELLO])
    return reply.choices[0].message.content


@way
async def groq_async(provider):
    client = groq.AsyncGroq(api_key="mock", http_client=provider.async_http(httpx))
    reply = await client.chat.completions.create(model="llama-3.3-70b-versatile", messages=[HELLO])
    return reply.choices[0].message.content


@way
def mistral(provider):
    client = Mistral(api_key="mock", client=provider.http())
    reply = client.chat.complete(model="codestral-latest", messages=[HELLO])
    return reply.choices[0].message.content


def _gemini(provider):
    return genai.Client(
        api_key="mock",
        http_options={"base_url": provider.serve(), "retry_options": {"attempts": 3}},
    )


@way
def gemini(provider):
    with _gemini(provider) as client:
        return client.models.generate_content(**GEMINI).text


@way
async def gemini_aiohttp_stream(provider):
    async with _gemini(provider).aio as client:
        stream = await client.models.generate_content_stream(**GEMINI)
        return "".join([chunk.text or "" async for chunk in stream])


def _bedrock(provider):
    keys = {
        "aws_access_key_id": "mock",
        "aws_secret_access_key": "mock",
        "region_name": "us-east-1",
    }
    return boto3.client("bedrock-runtime", endpoint_url=provider.serve(), **keys)


@way
def bedrock(provider):
    return _bedrock(provider).converse(**CONVERSE)["output"]["message"]["content"][0]["text"]


@way
def bedrock_stream(provider):
    events = _bedrock(provider).converse_stream(**CONVERSE)["stream"]
    return "".join(
        event["contentBlockDelta"]["delta"]["text"]
        for event in events
        if "contentBlockDelta" in event
    )


@way
def ollama_stream(provider):
    return "".join(
        part.message.content or ""
        for part in ollama.Client(provider.serve()).chat("m", [HELLO], stream=True)
    )


@way
def plain_requests(provider):
    reply = requests.post(provider.serve() + "/v1/chat/completions", json=CHAT)
    return reply.json()["choices"][0]["message"]["content"]


@way
async def plain_aiohttp(provider):
    async with (
        aiohttp.ClientSession(provider.serve()) as session,
        session.post("/chat/completions", json=CHAT) as reply,
    ):
        return (await reply.json())["choices"][0]["message"]["content"]
