"""Every way in which a stream can end."""

import asyncio
import gc

import httpx2
import openai
import pytest

import otel_agent
from support import replies
from support.provider import HELLO, WITH_USAGE
from support.replies import Reply, event
from support.store import tokens

REQUEST = {"model": "gpt-5", "messages": [HELLO], **WITH_USAGE}
CLAUDE = {"model": "claude-haiku-4-5", "max_tokens": 100, "messages": [HELLO], "stream": True}
CHUNKS = replies.openai_chat(Reply("one two three"), REQUEST)


def assert_partial(store, outcome, text="one "):
    call, chat = store.only_call(), store.only_chat()
    assert call.outcome == outcome
    assert chat.assistant_message == text
    assert call.output_tokens is None
    assert call.estimated_cost_usd is None
    assert chat.unpriced_calls == 1


def test_break(provider, store):
    provider.stream(CHUNKS)
    for chunk in provider.ask(**WITH_USAGE):
        if chunk.choices[0].delta.content:
            break
    assert_partial(store, "closed")


def test_close(provider, store):
    provider.stream(CHUNKS)
    stream = provider.ask(**WITH_USAGE)
    next(stream), next(stream)
    stream.close()
    assert_partial(store, "closed")


def test_leaving_with(provider, store):
    provider.stream(CHUNKS)
    with provider.ask(**WITH_USAGE) as stream:
        next(stream), next(stream)
    assert_partial(store, "closed")


def test_garbage_collection_in_mid_stream(provider, store):
    provider.stream(CHUNKS)
    stream = provider.ask(**WITH_USAGE)
    next(stream), next(stream)
    stream.cycle = stream
    del stream
    gc.collect()
    assert_partial(store, "abandoned")


def test_a_stream_that_is_never_read(provider, store):
    provider.ask(**WITH_USAGE)
    gc.collect()
    assert_partial(store, "abandoned", None)


def test_a_stream_still_open_at_shutdown(provider, store):
    provider.stream(CHUNKS)
    stream = provider.ask(**WITH_USAGE)
    next(stream), next(stream)
    otel_agent.shutdown()

    assert len(list(stream)) == 5
    assert_partial(store, "abandoned")


def test_async_break(provider, store):
    async def main():
        async for chunk in await provider.async_openai().chat.completions.create(**REQUEST):
            if chunk.choices[0].delta.content:
                break

    provider.stream(CHUNKS)
    asyncio.run(main())
    assert_partial(store, "closed")


@pytest.mark.parametrize("while_waiting_for", ["the model", "something else"])
def test_cancellation(provider, store, while_waiting_for):
    async def read(started):
        async with await provider.async_openai().chat.completions.create(**REQUEST) as stream:
            async for chunk in stream:
                if chunk.choices[0].delta.content:
                    started.set()
                    provider.pause = asyncio.Event().wait
                    if while_waiting_for == "something else":
                        await provider.pause()

    async def main():
        task = asyncio.create_task(read(started := asyncio.Event()))
        await started.wait()
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    provider.stream(CHUNKS)
    asyncio.run(main())
    assert_partial(store, "cancelled")


def test_a_connection_that_breaks(provider, store):
    provider.stream([*CHUNKS[:2], httpx2.ReadError("reset")])
    with pytest.raises(openai.APIConnectionError):
        list(provider.ask(**WITH_USAGE))
    assert_partial(store, "error")
    assert store.only_call().error == "ReadError: reset"


def test_a_stream_that_just_stops(provider, store):
    provider.stream(CHUNKS[:2])
    assert len(list(provider.ask(**WITH_USAGE))) == 2
    assert_partial(store, "error")
    assert "ended before its last event" in store.only_call().error


def test_an_error_inside_a_stream(provider, store):
    provider.stream([*CHUNKS[:2], event({"error": {"message": "overloaded"}})])
    with pytest.raises(openai.APIError, match="overloaded"):
        list(provider.ask(**WITH_USAGE))
    assert_partial(store, "error")
    assert store.only_call().error == "provider_error: overloaded"


def test_null_deltas_and_usage_beside_choices(provider, store):
    def chunk(delta, output, finish=None):
        usage = {"prompt_tokens": 10, "completion_tokens": output}
        return event(
            {
                "model": "gpt-5",
                "choices": [{"index": 0, "delta": delta, "finish_reason": finish}],
                "usage": usage,
            }
        )

    provider.stream(
        [chunk({"content": "a"}, 1), chunk(None, 1), chunk({"content": "b"}, 2, "stop"), CHUNKS[-1]]
    )

    assert len(list(provider.ask(**WITH_USAGE))) == 3
    assert tokens(store.only_call()) == (10, 2, 0, 0, 0)
    assert store.only_chat().assistant_message == "ab"


def test_running_counts_of_a_cut_stream_are_not_its_usage(provider, store):
    usage = {"prompt_tokens": 10, "completion_tokens": 1}
    provider.stream(
        [
            event({"model": "gpt-5", "choices": [{"delta": {"content": "one "}}], "usage": usage}),
            *CHUNKS,
        ]
    )
    with provider.ask(**WITH_USAGE) as stream:
        next(stream)
    assert_partial(store, "closed")


def test_anthropic_output_is_that_of_the_end(provider, store):
    provider.reply(output=20)
    list(provider.anthropic().messages.create(**CLAUDE))
    assert store.only_call().output_tokens == 20


def test_anthropic_output_is_unknown_if_abandoned(provider, store):
    provider.reply("one two three", output=20)
    with provider.anthropic().messages.create(**CLAUDE) as stream:
        next(stream), next(stream), next(stream)

    assert_partial(store, "closed")
    assert store.only_chat().input_tokens == 100
    assert store.only_chat().total_tokens is None


def test_responses_keep_their_partial_text(provider, store):
    provider.reply("one two three")
    with provider.openai().responses.create(model="gpt-5", input="hello", stream=True) as stream:
        next(e for e in stream if e.type == "response.output_text.delta")
    assert_partial(store, "closed")


def test_a_chat_that_returns_its_stream_gets_the_totals_later(provider, store):
    provider.stream(CHUNKS)
    stream = otel_agent.traced_chat(lambda: provider.ask(**WITH_USAGE))()
    assert store.only_call().outcome == "running"
    assert store.only_chat().total_tokens is None

    list(stream)

    chat = store.only_chat()
    assert chat.status == "ok"
    assert chat.total_tokens == 120
    assert chat.assistant_message == "one two three"
