"""Telling from other libraries' spans what is one chat, one tool call, and no failure."""

import itertools
import json
from importlib.metadata import version

import pytest

import otel_agent
from support import cli, otlp
from support.otlp import record, span
from support.web import Site

pytestmark = pytest.mark.both_stores

CALL = {
    "gen_ai.operation.name": "chat",
    "gen_ai.provider.name": "openai",
    "gen_ai.request.model": "gpt-5",
}
CALL |= {"gen_ai.usage.input_tokens": 1000, "gen_ai.usage.output_tokens": 100}
AGENT = {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": "shop"}


def says(role, content):
    return {"role": role, "parts": [{"type": "text", "content": content}]}


def asks(call_id, name="refund", **arguments):
    return {
        "role": "assistant",
        "parts": [{"type": "tool_call", "id": call_id, "name": name, "arguments": arguments}],
    }


def result(call_id, content):
    return {
        "role": "tool",
        "parts": [{"type": "tool_call_response", "id": call_id, "response": content}],
    }


def call(*messages):
    return CALL | {
        "gen_ai.input.messages": json.dumps(messages[:-1]),
        "gen_ai.output.messages": json.dumps(messages[-1:]),
    }


def tool(name, **more):
    return {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": name, **more}


def conversation(question):
    """Its tool calls have the same ids as any other's."""
    steps = [
        asks("c0", order=1),
        result("c0", "done"),
        asks("c1", order=2),
        result("c1", "Error: no such order"),
    ]
    return [says("user", question), *steps, says("assistant", f"Answer to {question}")]


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_calls_that_each_have_their_own_trace_become_chats_with_tools(site, default_store, order):
    for turn in order * 2:
        for number, question in enumerate(("one", "two")):
            start = 1 + 2 * turn + number
            otlp.send(site, span(start, call(*conversation(question)[: 2 * turn + 2]), trace=start))

    chats = sorted(
        (c.user_message, c.assistant_message, c.status, c.llm_calls_count, c.tool_calls_count)
        for c in default_store.chats()
    )
    assert chats == [("one", "Answer to one", "ok", 3, 2), ("two", "Answer to two", "ok", 3, 2)]
    tools = sorted(
        (t.args_json, t.success, t.inferred, t.latency_ms) for t in default_store.tools()
    )
    assert tools == [('{"order":1}', 1, 1, 1500)] * 2 + [('{"order":2}', 0, 1, 1500)] * 2
    assert cli.data("usage")["total"]["cost_usd"] == 0.0135


def test_a_persons_next_question_is_a_new_chat(site, default_store):
    first = conversation("one")
    turns = [
        first[:2],
        first[:4],
        first,
        [*first, says("user", "thanks"), says("assistant", "Bye.")],
    ]

    otlp.send(
        site,
        *(span(number, call(*messages), trace=number) for number, messages in enumerate(turns, 1)),
    )

    assert sorted((chat.user_message, chat.llm_calls_count) for chat in default_store.chats()) == [
        ("one", 3),
        ("thanks", 1),
    ]


def test_an_agent_that_acts_in_text_and_loops(site, default_store):
    messages = [
        says("system", "Reply with Action: tool[input]. You will get an Observation."),
        says("user", "Find it"),
    ]
    for number in range(1, 6):
        messages.append(says("assistant", "Thought: look.\nAction: search[it]"))
        otlp.send(site, span(number, call(*messages), trace=number))
        messages.append(says("user", "Observation: nothing found"))

    chat = default_store.only_chat()
    assert chat.user_message == "Find it"
    assert chat.llm_calls_count == 5
    assert chat.tools_used_json == '["search"]'
    assert chat.tool_calls_count == 4
    assert [finding["kind"] for finding in cli.findings()] == ["loop"]


ACTS_IN_TEXT = "Reply with Action: tool[input]. You will get an Observation."


def steps_in_text(question, *texts):
    """The calls of an agent, given its replies and their results in turn."""
    messages = [says("system", ACTS_IN_TEXT), says("user", question)]
    messages += [
        says(role, text) for role, text in zip(itertools.cycle(["assistant", "user"]), texts)
    ]
    return [call(*messages[:end]) for end in range(3, len(messages) + 1, 2)]


def results_by_answer(store):
    return {
        chat.assistant_message: [
            json.loads(t.result_json)
            for t in sorted(store.tools(), key=lambda t: t.ts)
            if t.trace_id == chat.trace_id
        ]
        for chat in store.chats()
    }


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (1, 2, 3, 0), (0, 3, 2, 1)])
def test_two_people_who_ask_the_same_keep_their_own_results(site, default_store, order):
    first = steps_in_text(
        "My order?", "Action: orders[one]", "Observation: Oslo", "Final Answer: Oslo"
    )
    second = steps_in_text(
        "My order?", "Action: orders[two]", "Observation: Rome", "Final Answer: Rome"
    )
    calls = [first[0], second[0], first[1], second[1]]

    for number in order:
        otlp.send(site, span(number + 1, calls[number], trace=number + 1))

    assert results_by_answer(default_store) == {
        "Final Answer: Oslo": ["Oslo"],
        "Final Answer: Rome": ["Rome"],
    }


def test_a_late_span_does_not_let_a_task_join_another_with_the_same_steps(site, default_store):
    same = ["Action: save[it]", "Observation: OK", "Action: list[all]"]
    calls = steps_in_text("One", *same, "Observation: 1", "Final Answer: 1")
    calls += steps_in_text("Two", *same, "Observation: 2", "Final Answer: 2")

    for number in (0, 1, 2, 3, 5, 4):
        otlp.send(site, span(number + 1, calls[number], trace=number + 1))

    assert results_by_answer(default_store) == {
        "Final Answer: 1": ["OK", "1"],
        "Final Answer: 2": ["OK", "2"],
    }


@pytest.mark.parametrize("order", [(0, 2, 1, 3), (3, 2, 1, 0), (0, 3, 1, 2), (1, 3, 0, 2)])
def test_a_growing_prompt_whose_spans_come_in_any_order(site, default_store, order):
    prompt = f"{ACTS_IN_TEXT}\nQuestion: find it\n"
    calls = []
    for word in "abc":
        reply = f"Thought: look\nAction: search[{word}]"
        calls.append(call(says("user", prompt), says("assistant", reply)))
        prompt += f"{reply}\nObservation: found {word}\n"
    calls.append(call(says("user", prompt), says("assistant", "Final Answer: abc")))

    for number in order:
        otlp.send(site, span(number + 1, calls[number], trace=number + 1))

    assert default_store.only_chat().llm_calls_count == 4
    runs = sorted(
        (json.loads(t.args_json)["input"], json.loads(t.result_json)) for t in default_store.tools()
    )
    assert runs == [("a", "found a"), ("b", "found b"), ("c", "found c")]


def test_the_calls_of_a_template_are_not_compared_with_each_other(site, default_store):
    for number in (1, 2):
        prompt = f"Use this context to answer.\n\nSome text\n\nQuestion: what is {number}?\nAnswer:"
        otlp.send(
            site, span(number, call(says("user", prompt), says("assistant", "That.")), trace=number)
        )

    assert [row.answers_text_key for row in default_store.calls()] == [None, None]


@pytest.mark.parametrize("trace", [1, 2], ids=["in one trace", "in two"])
@pytest.mark.parametrize("has_content", [True, False])
@pytest.mark.parametrize("at_once", [True, False])
def test_a_run_that_pauses_for_approval_is_one_chat(
    site, default_store, trace, has_content, at_once
):
    messages = [
        says("user", "Refund it"),
        asks("c0"),
        result("c0", "done"),
        says("assistant", "Refunded."),
    ]
    raised = [
        {
            "name": "exception",
            "attributes": otlp.pairs({"exception.type": "pydantic_ai.ApprovalRequired"}),
        }
    ]
    refund = tool("refund", **{"gen_ai.tool.call.id": "c0"})
    spans = [
        span(2, call(*messages[:2]) if has_content else CALL, 1),
        span(3, refund, 1, status={"code": 2}, events=raised),
        span(1, AGENT, until=4, status={"code": 2, "message": "GraphInterrupt: waiting"}),
        span(61, refund, 60, trace=trace),
        span(62, call(*messages) if has_content else CALL, 60, trace=trace),
        span(60, AGENT, trace=trace, until=63),
    ]

    for batch in [spans] * 2 if at_once else [[one] for one in spans * 2]:
        otlp.send(site, *batch)

    chat = default_store.only_chat()
    assert chat.status == "ok"
    assert chat.error is None
    assert chat.llm_calls_count == 2
    assert (chat.latency_ms, chat.waited_ms) == (6000, 56_000)
    assert (chat.user_message, chat.assistant_message) == (
        ("Refund it", "Refunded.") if has_content else (None, None)
    )
    assert [(tool.success, tool.error) for tool in default_store.tools()] == [
        (None, None),
        (1, None),
    ]


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_an_mcp_tool_that_everybody_reports_is_one_tool_call(site, default_store, order):
    mcp = {"mcp.method.name": "tools/call"}
    spans = [
        (
            "framework",
            span(2, tool("files_read", **{"gen_ai.tool.call.result": "text"}), 1, until=5),
        ),
        ("mcp-python-sdk", span(3, mcp, 2, name="MCP send tools/call read", until=5)),
        ("mcp-python-sdk", span(4, mcp | tool("read"), 3)),
    ]

    for index in order:
        otlp.send(site, spans[index][1], scope=spans[index][0])
    otlp.send(
        site,
        span(1, AGENT, until=6),
        span(5, {"gen_ai.operation.name": "execute_tool"}, 1, name="running 2 tools"),
    )

    assert default_store.only_tool().tool_name == "files_read"
    assert default_store.only_chat().tool_calls_count == 1


def test_span_events_are_kept(site, default_store):
    events = [
        {
            "name": "guardrail",
            "timeUnixNano": otlp.START + 2 * 10**9,
            "attributes": otlp.pairs({"rule": "pii"}),
        }
    ]

    for _ in range(2):
        otlp.send(site, span(1, AGENT, until=3, events=events))

    (event,) = default_store.query("SELECT * FROM spans")
    assert event.name == "guardrail"
    assert event.kind == "event"
    assert event.attributes_json == '{"rule":"pii"}'
    assert event.chat_span_id == default_store.only_chat().span_id


@pytest.mark.parametrize("is_counted", [True, False])
def test_a_history_that_the_attribute_limit_cut_is_not_truncated(site, default_store, is_counted):
    def flattened(numbers):
        fields = (
            {"role": ("user", "assistant")[n % 2], "content": f"Message number {n}."}
            for n in numbers
        )
        told = {
            f"gen_ai.prompt.{n}.{key}": one[key]
            for n, one in zip(numbers, fields, strict=True)
            for key in one
        }
        return CALL | told | {"gen_ai.completion.0.content": f"Message number {numbers[-1] + 1}."}

    cut = span(3, flattened(range(20, 41)), 1, droppedAttributesCount=40 * is_counted)

    otlp.send(site, span(1, AGENT, until=5), span(2, flattened(range(39)), 1), cut)

    assert [call.cut for call in default_store.calls()] == [0, 1]
    assert cli.data("diagnose", "--all")["findings"] == []


def test_every_spelling_of_protobufs_json(site, default_store):
    reads_exponents = not version("protobuf").startswith(("4.", "5."))
    attributes = [
        {"key": "gen_ai.operation.name", "value": {"string_value": "chat"}},
        {"key": "empty", "value": None},
    ]
    attributes += [
        {
            "key": "gen_ai.usage.input_tokens",
            "value": {"intValue": "1e3" if reads_exponents else "1000"},
        }
    ]
    attributes += [{"key": "gen_ai.usage.output_tokens", "value": {"int_value": 100.0}}]
    attributes += [
        {"key": "odd", "value": {"doubleValue": "-Infinity"}},
        {"key": "raw", "value": {"bytesValue": "-_8"}},
    ]
    spelled = {
        "trace_id": "W47/95gDgQPSabYzgT/GDA==",
        "span_id": "AAAAAAAAAAE=",
        "parent_span_id": None,
        "events": None,
    }
    spelled |= {
        "kind": "SPAN_KIND_CLIENT",
        "status": {"code": "STATUS_CODE_ERROR"},
        "attributes": attributes,
        "new": 1,
    }
    spelled |= {"start_time_unix_nano": 1.79e18, "end_time_unix_nano": "1790000001000000000"}

    otlp.post(site, {"resource_spans": [{"resource": None, "scope_spans": [{"spans": [spelled]}]}]})

    call = default_store.only_call()
    assert call.trace_id == "5b8efff798038103d269b633813fc60c"
    assert call.span_id == "0000000000000001"
    assert call.input_tokens == 1000
    assert call.output_tokens == 100
    assert call.outcome == "error"
    assert call.latency_ms == 1000


def test_an_event_without_a_span_is_a_call_and_other_logs_are_left_out(site, default_store):
    details = call(says("user", "Hi"), says("assistant", "Hello."))

    for _ in range(2):
        otlp.log(
            site,
            record(1, details, eventName="gen_ai.client.inference.operation.details"),
            record(2, {}, "started"),
        )

    chat = default_store.only_chat()
    assert chat.user_message == "Hi"
    assert chat.assistant_message == "Hello."
    assert chat.estimated_cost_usd == 0.00225
    assert default_store.query("SELECT * FROM spans") == []


@pytest.mark.sqlite_only
def test_with_content_off_no_text_of_a_log_or_an_event_is_stored(default_store, monkeypatch):
    monkeypatch.setenv("OTEL_AGENT_CONTENT", "0")
    site, inside = Site(otel_agent.evals_app()), {"traceId": f"{1:032x}", "spanId": f"{1:016x}"}

    otlp.log(site, record(1, {}, {"content": "canary"}, eventName="gen_ai.user.message", **inside))
    otlp.log(
        site,
        record(1, {"event.name": "codex.user_prompt", "conversation.id": "c", "prompt": "canary"}),
    )
    otlp.send(
        site,
        span(1, call(says("user", "canary"), asks("c0")), events=[{"name": "the canary sang"}]),
    )

    assert len(default_store.chats()) == 2
    assert b"canary" not in default_store.every_byte()


@pytest.mark.parametrize("order", [1, -1])
def test_a_log_record_that_names_only_the_response_repeats_its_call(site, default_store, order):
    told = CALL | {"gen_ai.response.id": "chatcmpl-1", "installation.id": "of another program"}
    details = record(2, told, eventName="gen_ai.client.inference.operation.details")

    for send in [lambda: otlp.send(site, span(1, told)), lambda: otlp.log(site, details)][::order]:
        send()

    assert default_store.only_call().latency_ms == 500
    assert cli.data("usage")["total"]["cost_usd"] == 0.00225


def test_fetching_a_response_again_is_no_new_call(site, default_store):
    fetched = {key: value for key, value in CALL.items() if key != "gen_ai.request.model"}
    same = {"gen_ai.response.id": "resp_1", "gen_ai.response.model": "gpt-5"}

    for number, attributes in enumerate([CALL, fetched, fetched], 1):
        otlp.send(site, span(number, attributes | same, trace=number))

    assert default_store.only_call().request_model == "gpt-5"


@pytest.mark.parametrize(
    ("model", "more", "cost"),
    [
        ("my-gateway/gpt-5", {}, 0.00225),
        ("openai/gpt-oss-20b", {}, None),
        ("someone/claude-4.5-opus-distill-qwen3", {}, None),
        (
            "models/gemini-2.5-pro",
            {"gen_ai.provider.name": "gcp.gemini", "operation.cost": 9.0},
            0.00225,
        ),
        (
            "gpt-5",
            {
                "openinference.span.kind": "LLM",
                "llm.invocation_parameters": '{"service_tier":"flex"}',
            },
            0.001125,
        ),
    ],
)
def test_what_a_name_or_an_option_does_to_the_price(site, default_store, model, more, cost):
    otlp.send(site, span(1, CALL | {"gen_ai.request.model": model} | more))

    assert default_store.only_call().estimated_cost_usd == cost


def test_a_frameworks_span_that_lost_its_usage_repeats_the_call_within_it(site, default_store):
    answered = {"gen_ai.response.model": "gpt-5", "session.id": "one"}
    without_usage = {"openinference.span.kind": "LLM", "llm.model_name": "gpt-5"}
    without_usage["llm.input_messages.0.message.content"] = "hello"
    outer = span(1, without_usage | answered, until=4, droppedAttributesCount=40)

    otlp.send(site, span(2, CALL | answered, trace=2), scope="their-sdk")
    otlp.send(site, outer, scope="their-framework")

    (stored,) = default_store.calls()
    assert stored.output_tokens == 100


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_a_tool_in_a_trace_of_its_own_joins_by_its_call_id(site, default_store, order):
    messages = [
        says("user", "Refund it"),
        asks("c7"),
        result("c7", "done"),
        says("assistant", "ok"),
    ]
    spans = [
        span(1, call(*messages[:2]), trace=1),
        span(2, tool("refund", **{"gen_ai.tool.call.id": "c7"}), trace=2),
        span(3, call(*messages), trace=3),
    ]

    for index in order:
        otlp.send(site, spans[index])

    chat, run = default_store.only_chat(), default_store.only_tool()
    assert (chat.llm_calls_count, chat.tool_calls_count) == (2, 1)
    assert run.parent_span_id == chat.span_id
    assert (run.inferred, run.latency_ms) == (0, 500)


def test_a_tool_of_another_session_joins_no_chat(site, default_store):
    asked = call(says("user", "Refund it"), asks("c7")) | {"session.id": "ann"}
    ran = tool("refund", **{"gen_ai.tool.call.id": "c7", "session.id": "bob"})

    otlp.send(site, span(1, asked, trace=1))
    otlp.send(site, span(2, ran, trace=2))

    tools_by_session = {chat.session_id: chat.tool_calls_count for chat in default_store.chats()}
    assert tools_by_session == {"ann": 0, "bob": 1}
