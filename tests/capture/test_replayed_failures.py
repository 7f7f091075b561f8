"""A replay takes the recorded run's path, though calls failed or hidden fields have changed."""

import asyncio
import socket
import uuid

import aiohttp
import httpx2
import openai
import pytest
import requests

import otel_agent
from otel_agent import ReplayError, replay
from support.provider import HELLO, WITH_USAGE
from support.replies import event

BODY = {"model": "gpt-5", "messages": [HELLO]}


def recorded_and_replayed(work, **options):
    with otel_agent.session("recorded"):
        recorded = work()
    with replay("recorded", **options):
        return recorded, work()


@pytest.mark.parametrize("by_order", [False, True])
@pytest.mark.parametrize("error", [httpx2.ReadTimeout("slow"), httpx2.ConnectError("down")])
def test_each_answer_goes_to_its_own_question(provider, store, error, by_order):
    provider.script.append(error)
    provider.reply("Oslo")

    def work():
        answers = []
        for question in ("Why?", "Where?"):
            try:
                answers.append(provider.ask(question).choices[0].message.content)
            except openai.APIConnectionError as failure:
                answers.append(type(failure.__cause__))
        return answers

    assert recorded_and_replayed(work, by_order=by_order) == ([type(error), "Oslo"],) * 2
    assert len(provider.requests) == 2


def test_a_stream_that_broke_off_breaks_again(provider, store):
    chunk = {"choices": [{"index": 0, "delta": {"content": "Half"}}]}
    provider.stream([event(chunk), httpx2.ReadTimeout("slow")])

    def work():
        pieces = []
        try:
            for piece in provider.ask(**WITH_USAGE):
                pieces.append(piece.choices[0].delta.content)
        except (httpx2.ReadTimeout, openai.APITimeoutError):
            pieces.append("broke")
        return pieces

    assert recorded_and_replayed(work) == (["Half", "broke"],) * 2


def test_the_programs_own_timeout_fires_again(provider, store):
    async def hang(request):
        await asyncio.Event().wait()

    async def ask():
        client = httpx2.AsyncClient(transport=httpx2.MockTransport(hang))
        try:
            async with asyncio.timeout(0.2):
                await client.post("http://model.invalid/v1/chat/completions", json=BODY)
        except TimeoutError:
            return "gave up"

    assert recorded_and_replayed(lambda: asyncio.run(ask())) == ("gave up", "gave up")


def test_a_stream_that_stalled_stalls_again(provider, store):
    async def half_an_answer():
        yield b'data: {"choices": [{"index": 0, "delta": {"content": "A long"}}]}\n\n'
        await asyncio.Event().wait()

    def stall(request):
        return httpx2.Response(
            200, headers={"content-type": "text/event-stream"}, content=half_an_answer()
        )

    async def ask():
        client = httpx2.AsyncClient(transport=httpx2.MockTransport(stall))
        try:
            async with asyncio.timeout(0.2):
                await client.post(
                    "http://model.invalid/v1/chat/completions", json=BODY | {"stream": True}
                )
        except TimeoutError:
            return "gave up"

    assert recorded_and_replayed(lambda: asyncio.run(ask())) == ("gave up", "gave up")


def with_requests(url):
    with pytest.raises(requests.ConnectionError):
        requests.post(url, json=BODY)


def with_aiohttp(url):
    async def post():
        async with aiohttp.ClientSession() as session:
            await session.post(url, json=BODY)

    with pytest.raises(aiohttp.ClientOSError):
        asyncio.run(post())


@pytest.mark.parametrize("fail_to_post", [with_requests, with_aiohttp])
def test_other_clients_fail_with_their_own_errors(store, fail_to_post):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}/v1/chat/completions"
        recorded_and_replayed(lambda: fail_to_post(url))

    assert [call.replayed for call in store.calls()] == [None, 1]


def test_only_what_the_model_sees_must_match(provider, store):
    def ask(order="7"):
        drawn = uuid.uuid4().hex
        function = {"name": "find", "arguments": f'{{"id":"{order}"}}'}
        asked = {"role": "assistant", "tool_calls": [{"id": drawn, "function": function}]}
        result = {"role": "tool", "tool_call_id": drawn, "content": "shipped"}
        hidden = {"prompt_cache_key": drawn, "user": drawn, "metadata": {"run": drawn}}
        return provider.ask(HELLO, asked, result, **hidden).choices[0].message.content

    assert recorded_and_replayed(ask) == ("ok", "ok")
    with replay("recorded"), pytest.raises(ReplayError, match="differs from call 1"):
        ask(order="8")
