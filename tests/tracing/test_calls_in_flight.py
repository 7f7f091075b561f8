"""A call reserves an estimate of its cost, so that calls made at once cannot pass a limit together."""

import asyncio
import concurrent.futures
import contextlib
import random
import threading
import time

import httpx2
import openai
import pytest

import otel_agent
from otel_agent import LimitExceeded, Limits
from support.provider import HELLO, WITH_USAGE
from support.replies import Reply

COST = 0.000325  # of one call
CHAT = {"model": "gpt-5", "messages": [HELLO]}


def in_tasks(provider, calls, **options):
    async def main():
        client = provider.async_openai()
        asked = (client.chat.completions.create(**CHAT | options) for _ in range(calls))
        return await asyncio.gather(*asked, return_exceptions=True)

    provider.pause = lambda: asyncio.sleep(0.005)
    return asyncio.run(main())


def in_threads(provider, calls, **options):
    answer = provider.model
    provider.model = lambda body: time.sleep(0.005) or answer(body)
    client = provider.openai()
    with concurrent.futures.ThreadPoolExecutor(calls) as pool:
        futures = [
            pool.submit(client.chat.completions.create, **CHAT | options) for _ in range(calls)
        ]
    return [future.exception() or future.result() for future in futures]


at_once = pytest.mark.parametrize("at_once", [in_tasks, in_threads])


@at_once
@pytest.mark.parametrize("limits", [Limits(max_cost_usd=10 * COST), Limits(max_tokens=1200)])
def test_they_stop_where_calls_in_a_row_would(provider, store, at_once, limits):
    with otel_agent.chat(limits=limits):
        results = at_once(provider, 40)

    assert sum(isinstance(result, LimitExceeded) for result in results) == 30
    assert len(provider.requests) == len(store.calls()) == 10


@at_once
def test_a_run_within_its_limit_only_waits(provider, store, at_once):
    with otel_agent.chat(limits=Limits(max_cost_usd=40 * COST)):
        at_once(provider, 40, max_completion_tokens=100_000)

    assert store.only_chat().status == "ok"
    assert [call.outcome for call in store.calls()] == ["completed"] * 40


@pytest.mark.parametrize("seed", range(3))
def test_calls_that_state_their_maximum_pass_the_limit_by_less_than_one_call(provider, store, seed):
    rng = random.Random(seed)
    provider.model = lambda _: Reply(input=10, output=rng.randrange(20_000))
    limit = rng.uniform(0.3, 2)

    with otel_agent.chat(limits=Limits(max_cost_usd=limit)):
        in_tasks(provider, 60, max_completion_tokens=20_000)

    assert limit <= store.only_chat().estimated_cost_usd < limit + 0.2001


def test_far_from_the_limit_nothing_waits(provider, store):
    together = threading.Barrier(20, timeout=60)
    provider.model = lambda _: Reply(str(together.wait()))

    with otel_agent.chat(limits=Limits(max_cost_usd=5)):
        in_threads(provider, 20)

    assert [call.outcome for call in store.calls()] == ["completed"] * 20


def test_a_call_does_not_wait_for_a_stream_that_its_own_thread_reads(provider, store):
    with otel_agent.chat(limits=Limits(max_cost_usd=0.01)):
        stream = provider.ask(**WITH_USAGE)
        next(stream)
        provider.ask("meanwhile")
        list(stream)

    assert [call.outcome for call in store.calls()] == ["completed"] * 2


def test_a_call_does_not_wait_for_ever_for_a_stream_that_nobody_reads(provider, store):
    async def main():
        client = provider.async_openai()
        streams = await asyncio.gather(
            *(client.chat.completions.create(**CHAT, **WITH_USAGE) for _ in range(2))
        )
        for stream in streams:
            async for _ in stream:
                pass

    with otel_agent.chat(limits=Limits(max_cost_usd=0.01)):
        asyncio.run(main())

    assert [call.outcome for call in store.calls()] == ["completed"] * 2


def test_streams_that_are_opened_and_not_read_count_too(provider, store):
    streams = []
    with (
        pytest.raises(LimitExceeded, match="by an estimate"),
        otel_agent.chat(limits=Limits(max_cost_usd=0.1)),
    ):
        for _ in range(300):
            streams.append(provider.ask(**WITH_USAGE, max_completion_tokens=3000))

    assert len(streams) == 4  # each may cost $0.03


def test_calls_that_time_out_count_for_the_answers_that_the_provider_went_on_with(provider, store):
    provider.model = lambda _: httpx2.ReadTimeout("too slow")

    with pytest.raises(LimitExceeded), otel_agent.chat(limits=Limits(max_cost_usd=0.1)):
        for _ in range(40):
            with contextlib.suppress(openai.APITimeoutError):
                provider.ask(max_completion_tokens=3000)

    assert len(provider.requests) == 4


def test_a_call_does_not_wait_for_one_in_the_event_loop_that_it_blocks(provider, store):
    async def main():
        provider.pause = (may_answer := asyncio.Event()).wait
        first = asyncio.create_task(provider.async_openai().chat.completions.create(**CHAT))
        while not provider.requests:
            await asyncio.sleep(0.001)
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            pool.submit(provider.ask).result()
        may_answer.set()
        await first

    with otel_agent.chat(limits=Limits(max_cost_usd=0.05)):
        asyncio.run(main())

    assert [call.outcome for call in store.calls()] == ["completed"] * 2


def test_a_call_that_is_cancelled_while_it_waits_leaves_no_row(provider, store):
    async def main():
        client, may_answer = provider.async_openai(), asyncio.Event()
        provider.pause = may_answer.wait
        first = asyncio.create_task(client.chat.completions.create(**CHAT))
        while not provider.requests:
            await asyncio.sleep(0.001)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(client.chat.completions.create(**CHAT), 0.2)
        may_answer.set()
        await first

    with otel_agent.session("s", limits=Limits(max_cost_usd=0.01)):
        asyncio.run(main())

    assert [(chat.status, chat.llm_calls_count) for chat in store.chats()] == [
        ("ok", 1),
        ("interrupted", 0),
    ]


def test_a_failed_call_gives_its_room_back(provider, store):
    for _ in range(5):
        provider.fail(500)

    with otel_agent.chat(limits=Limits(max_cost_usd=2 * COST)):
        in_tasks(provider, 7)

    assert [call.outcome for call in store.calls()] == ["error"] * 5 + ["completed"] * 2
