"""A request joins only a chat of its own user, key and session. Equal text alone does not make a retry."""

import asyncio
import concurrent.futures
import contextlib
import threading

import httpx2
import openai
import pytest

import otel_agent
from otel_agent import LimitExceeded, Limits
from support.agent import Agent, TextAgent
from support.provider import HELLO
from support.sdks import CHAT
from support.web import proxy


def try_to_ask(provider, *messages):
    with contextlib.suppress(openai.APIStatusError):
        provider.ask(*messages)


def in_a_new_thread(work, *arguments):
    thread = threading.Thread(target=work, args=arguments)
    thread.start()
    thread.join()


def summary(store):
    return [(chat.user_id, chat.status, chat.llm_calls_count) for chat in store.chats()]


def test_another_users_question_is_no_retry(provider, store):
    provider.fail(503)

    for user in ("ann", "bob", "ann"):
        with otel_agent.session("shop", user=user):
            try_to_ask(provider)

    assert summary(store) == [("ann", "ok", 2), ("bob", "ok", 1)]


def test_another_users_results_do_not_continue_a_chat(provider, store):
    provider.call_tool("grep", {}, "call_0")
    with otel_agent.session("shop", user="ann"):
        asked = provider.ask().choices[0].message

    with otel_agent.session("shop", user="bob"):
        provider.ask(HELLO, asked, {"role": "tool", "tool_call_id": "call_0", "content": "of bob"})

    assert summary(store) == [("ann", "running", 1), ("bob", "ok", 1)]


def test_strangers_in_an_outage_do_not_lock_out_the_next(provider, default_store):
    otel_agent.init(limits=Limits(max_llm_calls=5))
    for _ in range(6):
        provider.fail(503)

    for _ in range(7):
        in_a_new_thread(try_to_ask, provider)

    assert summary(default_store) == [(None, "error", 1)] * 6 + [(None, "ok", 1)]


def test_strangers_in_the_jobs_of_one_thread_stay_apart(provider, store):
    provider.fail(503)

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        for _ in range(2):
            pool.submit(try_to_ask, provider).result()

    assert summary(store) == [(None, "error", 1), (None, "ok", 1)]


def test_users_whom_only_the_request_names_stay_apart(provider, store):
    provider.fail(503)

    for user in ("ann", "bob"):
        with contextlib.suppress(openai.APIStatusError):
            provider.ask(user=user)

    assert summary(store) == [(None, "error", 1), (None, "ok", 1)]


def test_a_stopped_chat_does_not_refuse_a_stranger_whose_conversation_opens_alike(
    provider, default_store
):
    otel_agent.init(limits=Limits(max_llm_calls=1))
    agent = TextAgent(provider).user("hi").step("Action: search[hi]", "Observation: nothing")
    with pytest.raises(LimitExceeded):
        agent.answer()

    in_a_new_thread(try_to_ask, provider, *agent.messages[:-1], "Observation: something else")

    assert summary(default_store) == [(None, "limited", 1), (None, "ok", 1)]


def test_strangers_in_tasks_stay_apart(provider, store):
    async def serve(client):
        with contextlib.suppress(openai.APIStatusError):
            await client.chat.completions.create(**CHAT)

    async def main():
        for _ in range(2):
            await asyncio.create_task(serve(provider.async_openai()))

    provider.fail(503)
    asyncio.run(main())

    assert summary(store) == [(None, "error", 1), (None, "ok", 1)]


def test_one_threads_requests_in_different_traces_stay_apart(provider, application, default_store):
    otel_agent.init(tracer_provider=application)
    provider.fail(503)

    for _ in range(2):
        with application.get_tracer("app").start_as_current_span("POST /ask"):
            try_to_ask(provider)

    assert summary(default_store) == [(None, "error", 1), (None, "ok", 1)]


def test_a_named_users_retry_may_come_from_another_thread(provider, store):
    def serve():
        with otel_agent.session("shop", user="ann"):
            try_to_ask(provider)

    provider.fail(503)
    for _ in range(2):
        in_a_new_thread(serve)

    assert summary(store) == [("ann", "ok", 2)]


def test_a_retry_in_the_middle_of_a_task_may_come_from_another_thread(provider, store):
    agent = Agent(provider).user("find it").use("grep", {}, "found")
    provider.fail(503)

    for _ in range(2):
        in_a_new_thread(try_to_ask, provider, *agent.messages)

    assert summary(store) == [(None, "ok", 3)]


def test_one_thread_that_keeps_trying_is_still_stopped(provider, default_store):
    otel_agent.init(limits=Limits(max_llm_calls=3))

    with pytest.raises(LimitExceeded):
        for _ in range(9):
            provider.fail(503)
            try_to_ask(provider)

    assert summary(default_store) == [(None, "limited", 3)]


@pytest.mark.slow
def test_the_proxy_joins_only_a_clients_own_retry(provider, default_store):
    def post(**headers):
        httpx2.post(f"{url}/v1/chat/completions", json=CHAT, headers=headers)

    with proxy("--upstream", provider.serve()) as url:
        provider.fail(503)
        post(**{"x-otel-agent-user": "ann"})
        post(**{"x-otel-agent-user": "bob"})
        provider.fail(503)
        post(authorization="Bearer the-first-key")
        post(authorization="Bearer the-first-key")
        post(authorization="Bearer the-second-key", **{"x-stainless-retry-count": "1"})
        provider.fail(503)
        openai.OpenAI(base_url=f"{url}/v1", api_key="the-third-key").chat.completions.create(**CHAT)

    assert summary(default_store) == [
        *[("ann", "error", 1), ("bob", "ok", 1)],
        *[(None, "error", 1), (None, "ok", 1), (None, "ok", 1)],
        (None, "ok", 2),
    ]
