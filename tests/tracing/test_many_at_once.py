"""Thousands of tool calls or agents at once are all counted. What there is no room for is reported as lost."""

import asyncio
import json
import random

import httpx2
import pytest
from opentelemetry import trace

import otel_agent
from otel_agent.base.indexed import Indexed
from support import cli
from support.agent import Agent
from support.replies import Reply

URL = "http://model.invalid/v1/chat/completions"


@pytest.mark.parametrize("tool_name", [None, "read", "a_function_of_another_name"])
def test_1500_tool_calls_in_one_reply(provider, store, tool_name):
    agent = Agent(provider).user("read all")
    agent.use_together([("read", {"page": page}, f"Page {page}") for page in range(1500)])
    if tool_name:
        read = otel_agent.traced_tool(name=tool_name)(lambda page: f"Page {page}")
        for page in range(1500):
            read(page)
    agent.answer()

    assert store.only_chat().tool_calls_count == 1500
    assert "1,500 tool calls" in cli.command("check", "--max-tool-calls", 1200, status=1).stdout


def with_tools(messages, number, call_id):
    if len(messages) > 1:
        return Reply(input=number)
    return Reply("", [(call_id, "read", {"page": number})], input=number)


def in_text(messages, number, call_id):
    return Reply("Done." if len(messages) > 1 else f"Action: read[{number}]", input=number)


async def step(client, messages):
    response = await client.post(URL, json={"model": "gpt-5", "messages": messages})
    messages.append(reply := response.json()["choices"][0]["message"])
    if reply.get("tool_calls"):
        messages.append(
            {"role": "tool", "tool_call_id": reply["tool_calls"][0]["id"], "content": "found"}
        )
    else:
        messages.append({"role": "user", "content": "Observation: found"})


def run_side_by_side(provider, agents, model, call_id):
    """All agents take their first step before any takes its second, and each step has a task of its own."""

    def answer(body):
        number = int(body["messages"][0]["content"].split()[-1])
        return model(body["messages"], number, call_id(number))

    async def main():
        client = provider.async_http(httpx2)
        conversations = [
            [{"role": "user", "content": f"read page {number}"}] for number in range(1, agents + 1)
        ]
        for _ in range(2):
            await asyncio.gather(*(step(client, messages) for messages in conversations))

    provider.model = answer
    asyncio.run(main())


@pytest.mark.parametrize("agents", [300, pytest.param(5000, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("model", "call_id"),
    [
        (with_tools, "call_{}".format),
        (with_tools, "call_0".format),
        (with_tools, "".format),
        (in_text, str),
    ],
    ids=["unique ids", "reused ids", "no ids", "in text"],
)
def test_undecorated_agents_side_by_side(provider, store, agents, model, call_id):
    run_side_by_side(provider, agents, model, call_id)

    assert otel_agent.flush(120)
    found = {
        (chat.user_message, chat.input_tokens, chat.tool_calls_count) for chat in store.chats()
    }
    assert found == {(f"read page {number}", 2 * number, 1) for number in range(1, agents + 1)}


def test_text_agents_side_by_side_in_one_declared_chat(provider, store):
    with otel_agent.chat():
        run_side_by_side(provider, 200, in_text, str)

    assert sorted(json.loads(tool.args_json)["input"] for tool in store.tools()) == sorted(
        map(str, range(1, 201))
    )


def too_many_agents(provider):
    run_side_by_side(provider, 5, with_tools, "call_{}".format)


def too_many_tools(provider):
    Agent(provider).user("read").use_together(
        [("read", {"page": page}, "found") for page in range(5)]
    ).answer()


def too_many_events(provider):
    with otel_agent.chat():
        provider.ask()
        for _ in range(5):
            trace.get_current_span().add_event("tick")


@pytest.mark.parametrize(
    ("cap", "work"),
    [
        ("implicit.chats.MAX_WAITING", too_many_agents),
        ("requested_tools.MAX_UNANSWERED", too_many_tools),
        ("span.MAX_GIVEN", too_many_events),
    ],
)
def test_what_is_still_dropped_fails_doctor_and_check(provider, store, monkeypatch, cap, work):
    monkeypatch.setattr(f"otel_agent.tracing.{cap}", 3)

    work(provider)
    otel_agent.shutdown()

    assert "2 spans" in cli.command("doctor", status=1).stdout
    for period in ((), ("--since", "1h")):
        assert (
            "the record lacks 2 spans"
            in cli.command("check", "--max-tool-calls", 99, *period, status=1).stdout
        )


def test_a_loss_does_not_fail_a_later_run(provider, store, monkeypatch):
    monkeypatch.setattr("otel_agent.tracing.span.MAX_GIVEN", 3)
    too_many_events(provider)
    otel_agent.shutdown()

    otel_agent.init()
    provider.ask()

    assert cli.data("check")["passed"]


@pytest.mark.parametrize("seed", range(5))
def test_the_index_agrees_with_a_plain_list(seed):
    rng, index, plain = random.Random(seed), Indexed(), {}
    for _ in range(500):
        item = rng.randrange(20)
        was_there = plain.pop(item, None) is not None
        if rng.random() < 0.3:
            assert index.remove(item) == was_there
        else:
            plain[item] = rng.choices("abcd", k=2)
            index.add(item, plain[item], size=item)
        key = rng.choice("abcd")

        assert index.newest(key, 3) == [one for one in reversed(plain) if key in plain[one]][:3]
        assert index.all() == list(plain)
        assert index.size == sum(plain)
