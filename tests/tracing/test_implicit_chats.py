"""Chats and tool calls from the traffic alone."""

import asyncio
import contextlib
import json
import os
import random
import sys

import httpx2
import openai
import pytest

import otel_agent
from support.processes import eventually, run, shared
from support.provider import HELLO, WITH_USAGE
from support.replies import Reply
from support.sdks import CHAT
from support.store import Store


def user(text):
    return {"role": "user", "content": text}


def agent(question, history=None, tool=lambda name, arguments: f"found {arguments['q']}"):
    """A Chat Completions loop, as a generator: it yields each request's messages, and is sent the reply."""
    history = [] if history is None else history
    history.append(user(question))
    while True:
        message = (yield history).choices[0].message
        history.append(message.model_dump(exclude_none=True))
        if not message.tool_calls:
            return
        for call in message.tool_calls:
            result = tool(call.function.name, json.loads(call.function.arguments))
            history.append({"role": "tool", "tool_call_id": call.id, "content": result})


def drive(provider, *agents, rng=None):
    client = provider.openai()
    running = {steps: next(steps) for steps in agents}
    while running:
        steps = rng.choice(list(running)) if rng else next(iter(running))
        try:
            running[steps] = steps.send(
                client.chat.completions.create(model="gpt-5", messages=running[steps])
            )
        except StopIteration:
            del running[steps]


def summary(store):
    return [
        (c.user_message, c.status, c.llm_calls_count, c.tool_calls_count) for c in store.chats()
    ]


def test_a_tool_loop_is_one_chat_and_a_new_question_another(provider, store):
    provider.reply("", tools=[("a", "grep", {"q": 1}), ("b", "read", {"q": 2})])
    provider.call_tool("grep", {"q": 3}, "c")
    provider.reply("the answer")
    history = []

    drive(provider, agent("first", history))
    drive(provider, agent("second", history))

    assert summary(store) == [("first", "ok", 3, 3), ("second", "ok", 1, 0)]
    assert store.chats()[0].assistant_message == "the answer"
    assert store.chats()[0].tools_used_json == '["grep","read"]'
    assert [
        (t.tool_call_id, t.args_json, t.result_json, t.inferred, t.success) for t in store.tools()
    ] == [(id, f'{{"q":{n}}}', f'"found {n}"', 1, 1) for n, id in enumerate("abc", 1)]


def test_an_inferred_tools_time_is_the_gap(provider, store, monkeypatch):
    now = [10**18]
    monkeypatch.setattr("time.time_ns", lambda: now[0])
    provider.call_tool("slow", {})

    drive(provider, agent("q", tool=lambda *_: now.__setitem__(0, now[0] + 750 * 10**6) or "done"))

    assert store.only_tool().latency_ms == store.only_chat().latency_ms == 750


@pytest.mark.parametrize("ids", ["unique", "reused", "none"])
@pytest.mark.parametrize("questions", ["different", "the same"])
def test_many_agents_interleaved(provider, store, ids, questions):
    def model(body):
        number, step = int(body["messages"][0]["content"]), len(body["messages"]) // 2 - 1
        call_id = {"unique": f"call_{number}_{step}", "reused": "call_0", "none": ""}[ids]
        return Reply(
            "", [(call_id, "grep", {"q": step})] if step < number % 4 else [], input=number
        )

    provider.model = model
    rng = random.Random(1)
    asked = [f"question {n}" if questions == "different" else "question" for n in range(1, 21)]
    agents = [
        agent(text, [{"role": "system", "content": str(n)}]) for n, text in enumerate(asked, 1)
    ]

    drive(provider, *agents, rng=rng)

    found = {
        int(c.system_message): (c.status, c.input_tokens, c.tool_calls_count) for c in store.chats()
    }
    assert len(store.chats()) == 20
    assert found == {n: ("ok", n * (n % 4 + 1), n % 4) for n in range(1, 21)}


def test_identical_agents_in_tasks_with_reused_ids(provider, store):
    provider.model = lambda body: Reply(
        "", [("call_0", "grep", {"q": 1})] if len(body["messages"]) < 5 else []
    )

    async def run_one(client, n):
        steps = agent("the same", tool=lambda *_: str(n))
        with contextlib.suppress(StopIteration):
            messages = next(steps)
            while True:
                messages = steps.send(
                    await client.chat.completions.create(model="gpt-5", messages=messages)
                )

    async def main():
        client = provider.async_openai()
        await asyncio.gather(*(run_one(client, n) for n in range(10)))

    asyncio.run(main())

    assert summary(store) == [("the same", "ok", 3, 2)] * 10
    assert len({(tool.parent_span_id, tool.result_json) for tool in store.tools()}) == 10


def test_old_history_that_is_resent_makes_no_rows(provider, store):
    call = {"id": "old", "type": "function", "function": {"name": "grep", "arguments": "{}"}}
    old = [
        HELLO,
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "old", "content": "x"},
    ]

    provider.ask(*old)
    provider.ask(*old, {"role": "assistant", "content": "done"}, "next")

    assert summary(store) == [("hello", "ok", 1, 0), ("next", "ok", 1, 0)]


def test_a_retry_in_mid_loop_adds_no_second_tool_call(provider, store):
    provider.call_tool("grep", {"q": 1})
    provider.fail(500)
    steps = agent("q")
    messages = steps.send(provider.ask(*next(steps)))

    with pytest.raises(openai.InternalServerError):
        provider.ask(*messages)
    assert summary(store) == [("q", "error", 2, 1)]
    provider.ask(*messages)

    assert summary(store) == [("q", "ok", 3, 1)]
    assert [call.attempt for call in store.calls()] == [1, 1, 2]


def test_a_user_who_cuts_in_starts_a_new_chat(provider, store):
    provider.call_tool("grep", {"q": 1})
    steps = agent("first")

    provider.ask(*steps.send(provider.ask(*next(steps))), "never mind")

    assert summary(store) == [("first", "ok", 1, 1), ("never mind", "ok", 1, 0)]


def test_anthropic_marks_failures_and_may_add_text_to_results(provider, store):
    provider.call_tool("read", {"path": "x"}, "t1")
    create = provider.anthropic().messages.create
    reply = create(model="claude-haiku-4-5", max_tokens=9, messages=[HELLO])
    result = {
        "type": "tool_result",
        "tool_use_id": "t1",
        "content": "no such file",
        "is_error": True,
    }
    answer = user([result, {"type": "text", "text": "a reminder"}])

    create(
        model="claude-haiku-4-5",
        max_tokens=9,
        messages=[HELLO, {"role": "assistant", "content": reply.content}, answer],
    )

    assert summary(store) == [("hello", "ok", 2, 1)]
    assert store.only_tool().success == 0
    assert store.only_tool().error == "no such file"


def test_responses_chained_by_id(provider, store):
    provider.call_tool("grep", {"q": 1}, "c1")
    provider.reply(
        extra={
            "output": [
                {"type": "shell_call", "id": "s", "call_id": "c2", "action": {"commands": ["ls"]}}
            ]
        }
    )
    create = provider.openai().responses.create

    reply = create(model="gpt-5", input="first", instructions="rules")
    for output in [
        ("function_call_output", "c1", "found"),
        ("shell_call_output", "c2", [{"stdout": "a.py"}]),
    ]:
        items = [dict(zip(("type", "call_id", "output"), output, strict=True))]
        reply = create(model="gpt-5", previous_response_id=reply.id, input=items)
    create(model="gpt-5", previous_response_id=reply.id, input="second")

    assert summary(store) == [("first", "ok", 3, 2), ("second", "ok", 1, 0)]
    assert [(t.tool_name, t.args_json) for t in store.tools()] == [
        ("grep", '{"q":1}'),
        ("shell", '{"commands":["ls"]}'),
    ]


def test_a_paused_turn_goes_on(provider, store):
    provider.reply("searching", extra={"stop_reason": "pause_turn"})
    create = provider.anthropic().messages.create
    reply = create(model="claude-haiku-4-5", max_tokens=9, messages=[HELLO])

    create(
        model="claude-haiku-4-5",
        max_tokens=9,
        messages=[HELLO, {"role": "assistant", "content": reply.content}],
    )

    assert summary(store) == [("hello", "ok", 2, 0)]


@pytest.mark.parametrize("function_name", ["grep", "_search_files"])
@pytest.mark.parametrize("declared", [False, True])
def test_a_measured_tool_has_one_row_beside_an_inferred_one(
    provider, store, declared, function_name
):
    provider.reply("", tools=[("a", "grep", {"q": 1}), ("b", "read", {"q": 2})])
    grep = otel_agent.traced_tool(name=function_name)(lambda q: {"hits": q})

    with otel_agent.chat() if declared else contextlib.nullcontext():
        drive(
            provider,
            agent(
                "q", tool=lambda name, args: json.dumps(grep(**args)) if name == "grep" else "text"
            ),
        )

    assert summary(store) == [("q", "ok", 2, 2)]
    assert [(tool.tool_name, tool.inferred) for tool in store.tools()] == [
        (function_name, 0),
        ("read", 1),
    ]


def test_an_embedding_made_by_a_tool_belongs_to_the_chat(provider, store):
    def search(*_):
        provider.openai().embeddings.create(model="text-embedding-3-small", input="a query")
        return "found"

    provider.call_tool("search", {})
    drive(provider, agent("q", tool=search))

    assert summary(store) == [("q", "ok", 3, 1)]
    assert store.only_chat().model == "gpt-5"


def test_inside_a_web_request(provider, application, default_store):
    otel_agent.init(tracer_provider=application)
    provider.call_tool("grep", {"q": 1})

    with application.get_tracer("app").start_as_current_span("POST /ask") as request:
        drive(provider, agent("first"))
        drive(provider, agent("second"))

    assert summary(default_store) == [("first", "ok", 2, 1), ("second", "ok", 1, 0)]
    names = {span.context.span_id: span.name for span in application.spans()}
    assert {
        (span.name, names[span.parent.span_id]) for span in application.spans() if span.parent
    } == {
        ("invoke_agent", request.name),
        ("chat gpt-5", "invoke_agent"),
        ("execute_tool grep", "invoke_agent"),
    }


def test_a_chat_that_gets_no_results_ends_at_exit_as_of_its_last_call(provider, store):
    provider.call_tool("final_answer", {})
    provider.ask()
    assert summary(store) == [("hello", "running", 1, 0)]

    otel_agent.shutdown()

    assert summary(store) == [("hello", "ok", 1, 0)]
    assert store.only_chat().latency_ms == store.only_call().latency_ms


def test_or_after_an_idle_time(provider, default_store, monkeypatch):
    monkeypatch.setenv("OTEL_AGENT_IDLE_SECONDS", "0.05")
    otel_agent.init()
    provider.call_tool("final_answer", {})

    provider.ask()

    assert eventually(lambda: summary(default_store) == [("hello", "ok", 1, 0)])


def test_what_is_remembered_is_bounded(provider, store, monkeypatch):
    monkeypatch.setattr("otel_agent.tracing.implicit.chats.MAX_WAITING", 3)
    provider.model = lambda _: Reply("", [("call_0", "never_run", {})])

    for n in range(5):
        provider.ask(str(n))

    assert [chat.status for chat in store.chats()] == ["ok", "ok", "running", "running", "running"]


def test_a_streamed_loop(provider, store):
    provider.call_tool("grep", {"q": 1})
    with provider.openai().chat.completions.stream(model="gpt-5", messages=[HELLO]) as stream:
        message = stream.get_final_completion().choices[0].message

    list(
        provider.ask(
            HELLO, message, {"role": "tool", "tool_call_id": "call_1", "content": "x"}, **WITH_USAGE
        )
    )

    assert summary(store) == [("hello", "ok", 2, 1)]


@pytest.mark.slow
def test_the_story_is_the_same_with_and_without_decorators():
    def story(db, *flags):
        run(
            sys.executable,
            shared("tools/story.py"),
            *flags,
            OTEL_AGENT_ENABLED="1",
            OTEL_AGENT_DB=db,
        )
        chats = "SELECT system_message, user_message, assistant_message, status, llm_calls_count, estimated_cost_usd"
        tools = "SELECT tool_name, tool_call_id, args_json, result_json, success FROM tool_calls ORDER BY id"
        return Store(db).query(f"{chats}, total_tokens, tools_used_json FROM llm_chats"), Store(
            db
        ).query(tools)

    chats, tools = story("plain.db")

    assert len(chats) == 3
    assert len(tools) == 89
    assert (chats, tools) == story("decorated.db", "--decorated")
    assert os.path.getsize("plain.db") < 750_000


TWO_TOOLS = [("a", "grep", {"q": 1}), ("b", "read", {"q": 2})]


def with_results(message, prefix=""):
    return [
        message,
        *(
            {"role": "tool", "tool_call_id": prefix + c.id, "content": "x"}
            for c in message.tool_calls
        ),
    ]


def test_each_result_right_after_its_call(provider, store):
    provider.reply("", tools=[*TWO_TOOLS, ("c", "edit", {})])
    client, items = provider.openai(), [HELLO]

    for call in client.responses.create(model="gpt-5", input=items).output:
        items += [
            call,
            {"type": "function_call_output", "call_id": call.call_id, "output": call.name},
        ]
    client.responses.create(model="gpt-5", input=items)

    assert summary(store) == [("hello", "ok", 2, 3)]
    assert [tool.result_json for tool in store.tools()] == ['"grep"', '"read"', '"edit"']


def test_an_answer_that_the_program_begins_for_the_model(provider, store):
    provider.reply("", tools=TWO_TOOLS)
    create, options = (
        provider.anthropic().messages.create,
        {"model": "claude-haiku-4-5", "max_tokens": 9},
    )

    asked = create(messages=[HELLO], **options).content
    results = user(
        [{"type": "tool_result", "tool_use_id": block.id, "content": "x"} for block in asked]
    )
    prefill = {"role": "assistant", "content": "{"}
    create(messages=[HELLO, {"role": "assistant", "content": asked}, results, prefill], **options)

    assert summary(store) == [("hello", "ok", 2, 2)]


def test_ids_that_the_client_has_made_unique(provider, store):
    provider.reply("", tools=TWO_TOOLS)
    provider.ask(HELLO, *with_results(provider.ask().choices[0].message, "reply-1:"))
    assert summary(store) == [("hello", "ok", 2, 2)]


def test_falling_back_on_another_model(provider, store):
    provider.reply("", tools=TWO_TOOLS)
    provider.fail(503)
    messages = [HELLO, *with_results(provider.ask().choices[0].message)]

    with pytest.raises(openai.APIError):
        provider.ask(*messages)
    provider.ask(*messages, model="gpt-4o-mini")

    assert summary(store) == [("hello", "ok", 3, 2)]


def test_a_tools_image_in_the_users_name(provider, store):
    provider.call_tool("screenshot", {})
    image = user(
        [
            {"type": "text", "text": "The image:"},
            {"type": "image_url", "image_url": {"url": "data:,"}},
        ]
    )
    provider.ask(HELLO, *with_results(provider.ask().choices[0].message), image)
    assert summary(store) == [("hello", "ok", 2, 1)]


def test_an_unanswered_tool_request_does_not_collect_later_embeddings(provider, store):
    provider.call_tool("label", {})
    provider.ask("classify")
    provider.ask("something else")
    provider.openai().embeddings.create(model="text-embedding-3-small", input="a page")
    assert [chat.llm_calls_count for chat in store.chats()] == [1, 1, 1]


def test_the_applications_own_chat_route_is_not_ollama(provider, store):
    def app(environ, start_response):
        provider.ask("inside")
        start_response("200 OK", [])
        return [b"{}"]

    client = httpx2.Client(transport=httpx2.WSGITransport(app))
    client.post("http://app.invalid/api/chat", json={"model": "gpt-5", "messages": [HELLO]})

    assert summary(store) == [("inside", "ok", 1, 0)]


def test_a_tool_that_was_not_offered_still_continues_the_chat(provider, store):
    provider.call_tool("grep", {"q": 1})
    reply = provider.ask().choices[0].message
    otel_agent.traced_tool(name="grep")(lambda q: "found")(1)
    provider.ask(
        HELLO, reply.model_dump(), {"role": "tool", "tool_call_id": "call_1", "content": "found"}
    )

    assert store.only_chat().llm_calls_count == 2
    assert store.only_tool().inferred == 0


def test_a_retry_after_an_error_inside_a_stream_still_continues_the_chat(provider, store):
    provider.stream([b'data: {"error": {"message": "overloaded"}}\n\n'])
    with pytest.raises(openai.APIError):
        list(provider.ask(**WITH_USAGE))
    list(provider.ask(**WITH_USAGE))

    assert store.only_chat().status == "ok"
    assert [call.attempt for call in store.calls()] == [1, 2]


def test_calls_keep_their_times_and_their_order(provider, store, clock):
    provider.ask("first")
    clock.wait(60)
    provider.ask("second", tools=[{"type": "function", "function": {"name": "grep"}}])

    first, second = store.calls()
    assert first.ts < second.ts
    assert first.latency_ms < 60_000
    assert store.chats()[0].latency_ms < 60_000


def test_every_call_of_a_burst_is_stored(provider, store):
    with provider.http() as client:
        for number in range(200):
            body = CHAT | {"messages": [HELLO] * number}
            client.post("http://model.invalid/chat/completions", json=body)

    assert len(store.calls()) == 200
