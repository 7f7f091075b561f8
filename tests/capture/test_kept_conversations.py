"""Work that the provider keeps between requests: background responses, conversations and threads."""

import json
from pathlib import Path

import httpx2
import openai
import pytest

import otel_agent
from otel_agent import LimitExceeded, Limits
from support import cli, replies
from support.provider import HELLO
from support.replies import Reply

QUEUED = {"id": "resp_1", "model": "gpt-5", "status": "queued", "background": True, "output": []}


def done(**fields):
    return replies.openai_responses(
        Reply(**{"id": "resp_1", "input": 1000, "output": 100} | fields), {"model": "gpt-5"}
    )


def answering(*bodies):
    waiting = iter(bodies)

    def answer(request):
        body = next(waiting)
        if type(body) is list:
            return httpx2.Response(
                200, content=iter([replies.event(one, named=True) for one in body])
            )
        return httpx2.Response(200 if body else 500, json=body)

    return openai.OpenAI(
        api_key="mock",
        max_retries=0,
        http_client=httpx2.Client(transport=httpx2.MockTransport(answer)),
    ).responses


def test_a_background_response_is_one_call_however_often_it_is_fetched(store):
    responses = answering(QUEUED, QUEUED, {}, done(text="The report."), done(text="The report."))

    responses.create(model="gpt-5", input="Write a report", background=True)
    assert store.only_call().finish_reason == "queued"
    assert store.only_call().unpriced == 1
    assert store.only_chat().status == "running"
    responses.retrieve("resp_1")
    with pytest.raises(openai.InternalServerError):
        responses.retrieve("resp_1")
    responses.retrieve("resp_1")
    responses.retrieve("resp_1")

    chat = store.only_chat()
    assert chat.status == "ok"
    assert chat.llm_calls_count == 1
    assert chat.estimated_cost_usd == 0.00225
    assert chat.unpriced_calls == 0
    assert chat.user_message == "Write a report"
    assert chat.assistant_message == "The report."


def test_its_tools_continue_the_chat_and_its_cost_counts_against_a_limit(default_store):
    otel_agent.init(limits=Limits(max_cost_usd=0.002))
    responses = answering(QUEUED, done(text="", tools=[("c1", "search", {})]))
    responses.create(model="gpt-5", input="Write a report", background=True)
    responses.retrieve("resp_1")

    with pytest.raises(LimitExceeded):
        result = {"type": "function_call_output", "call_id": "c1", "output": "found"}
        responses.create(model="gpt-5", input=[result], previous_response_id="resp_1")

    assert default_store.only_chat().status == "limited"
    assert default_store.only_tool().result_json == '"found"'


def test_a_background_stream_that_is_resumed(store):
    started = [
        {"type": "response.created", "response": QUEUED},
        {"type": "response.output_text.delta", "delta": "The"},
    ]
    responses = answering(
        started, [{"type": "response.completed", "response": done(text="The report.")}]
    )

    with responses.create(
        model="gpt-5", input="Write a report", background=True, stream=True
    ) as stream:
        next(stream)
    list(responses.retrieve("resp_1", stream=True, starting_after=1))

    assert store.only_call().estimated_cost_usd == 0.00225
    assert store.only_chat().assistant_message == "The report."


def test_a_cancelled_one(store):
    responses = answering(QUEUED, QUEUED | {"status": "cancelled"})
    responses.create(model="gpt-5", input="Write a report", background=True)
    responses.cancel("resp_1")
    assert store.only_call().outcome == "cancelled"
    assert store.only_call().estimated_cost_usd is None


@pytest.mark.both_stores
def test_one_that_a_later_process_fetches(store):
    responses = answering(QUEUED, done(text="The report."), done(id="resp_of_nobody"))
    responses.create(model="gpt-5", input="Write a report", background=True)
    otel_agent.shutdown()
    otel_agent.init()

    responses.retrieve("resp_1")
    responses.retrieve("resp_of_nobody")

    chat = store.only_chat()
    assert chat.llm_calls_count == 1
    assert chat.estimated_cost_usd == 0.00225
    assert chat.assistant_message == "The report."
    assert json.loads(store.bodies(store.only_call())[1])["status"] == "completed"


def test_the_later_process_uses_the_users_own_price(default_store):
    Path("otel-agent.toml").write_text('[prices."gpt-5"]\ninput = 1\noutput = 1')
    otel_agent.init()
    responses = answering(QUEUED, done() | {"model": "gpt-5-2025-08-07"})
    responses.create(model="gpt-5", input="Write a report", background=True)
    otel_agent.shutdown()
    otel_agent.init()

    responses.retrieve("resp_1")

    assert default_store.only_chat().estimated_cost_usd == 0.0011


def contents():
    return [message["content"] for message in cli.data("context")["messages"]]


def test_openais_conversation(provider, store):
    for number, text in enumerate(["Action: search[it]", "Final Answer: here"]):
        provider.reply(text, id=f"r{number}")
    options = {
        "model": "gpt-5",
        "conversation": {"id": "conv_1"},
        "instructions": "Use Action: and await an Observation.",
    }

    for text in ("Find it", "Observation: found"):
        provider.openai().responses.create(input=text, **options)

    assert store.only_chat().user_message == "Find it"
    assert store.only_tool().tool_name == "search"
    assert contents()[1:4] == ["Find it", "Action: search[it]", "Observation: found"]
    assert otel_agent.load_messages(store.only_chat().session_id)[0] == {
        "role": "user",
        "content": "Find it",
    }


def test_anthropics_thread(provider, store):
    provider.script.extend([Reply("", [("t1", "search", {})], id="m1"), Reply("Here.", id="m2")])
    create = provider.anthropic().beta.messages.create
    result = {
        "role": "user",
        "content": [{"type": "tool_result", "tool_use_id": "t1", "content": "found"}],
    }

    create(
        model="claude-sonnet-4-5",
        max_tokens=9,
        system="Be brief.",
        messages=[HELLO],
        thread={"type": "create"},
    )
    create(
        model="claude-sonnet-4-5",
        max_tokens=9,
        messages=[result],
        thread={"type": "continue", "previous_message_id": "m1"},
    )

    assert store.only_chat().llm_calls_count == 2
    assert store.only_tool().result_json == '"found"'
    assert contents()[:4] == ["Be brief.", "hello", "search({})", "found"]
    assert cli.findings() == []
