"""A call that nothing waits for is read on the store's thread. That must not show."""

import openai
import pytest

import otel_agent
from otel_agent.tracing import state
from support.provider import HELLO, WITH_USAGE
from support.sdks import CHAT


@pytest.fixture
def backlog(store):
    """As if the store's thread never got round to it."""
    assert otel_agent.flush()
    state.active.backlog.wake = lambda: None
    return state.active.backlog


def test_a_tool_that_was_not_offered_still_continues_the_chat(provider, store, backlog):
    provider.call_tool("grep", {"q": 1})
    said = provider.ask().choices[0].message
    otel_agent.traced_tool(name="grep")(lambda q: "found")(1)
    provider.ask(
        HELLO, said.model_dump(), {"role": "tool", "tool_call_id": "call_1", "content": "found"}
    )

    assert (store.only_chat().llm_calls_count, store.only_tool().inferred) == (2, 0)


def test_a_retry_after_an_error_inside_a_stream_still_continues_the_chat(provider, store, backlog):
    provider.stream([b'data: {"error": {"message": "overloaded"}}\n\n'])
    with pytest.raises(openai.APIError):
        list(provider.ask(**WITH_USAGE))
    list(provider.ask(**WITH_USAGE))

    assert (store.only_chat().status, [call.attempt for call in store.calls()]) == ("ok", [1, 2])


def test_calls_keep_their_times_and_their_order(provider, store, backlog, clock):
    provider.ask("first")
    clock.wait(60)
    provider.ask("second", tools=[{"type": "function", "function": {"name": "grep"}}])

    first, second = store.calls()
    assert (
        first.ts < second.ts,
        first.latency_ms < 60_000,
        store.chats()[0].latency_ms < 60_000,
    ) == (True, True, True)


def test_it_is_bounded(provider, store, backlog):
    with provider.http() as client:
        for number in range(200):
            client.post(
                "http://model.invalid/chat/completions", json=CHAT | {"messages": [HELLO] * number}
            )
            assert len(backlog.keys) <= 64

    assert len(store.calls()) == 200
