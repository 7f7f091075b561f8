"""An undecorated agent's task has one budget, with its nudges and with the model calls of its tools."""

import concurrent.futures
import contextlib

import pytest

import otel_agent
from otel_agent import LimitExceeded, Limits
from support.agent import Agent

TOOLS = [{"type": "function", "function": {"name": "research", "parameters": {}}}]
NUDGES = {
    "the same words": lambda step: "Continue.",
    "a count": lambda step: f"That was step {step} of 100.",
    "other words": lambda step: f"Go on, {'very ' * step}quickly.",
}


def nudged_task(provider, nudge, steps=12):
    agent = Agent(provider).user("read the book")
    for step in range(steps):
        agent.use("read", {"page": step}, f"Page {step}")
        if text := nudge(step):
            agent.user(text)
    agent.answer()


def test_a_nudge_after_each_result_does_not_start_a_chat(provider, store):
    nudged_task(provider, NUDGES["the same words"])

    # The first one cannot be told from a person's.
    assert [(chat.user_message, chat.llm_calls_count) for chat in store.chats()] == [
        ("read the book", 1),
        ("read the book", 12),
    ]


@pytest.mark.parametrize(
    ("nudge", "calls"),
    [
        (NUDGES["the same words"], 6),
        (NUDGES["a count"], 6),
        (lambda step: "Keep going." if step % 2 else None, 6),
        (NUDGES["other words"], 7),
        (lambda step: NUDGES["other words"](step) if step % 2 else None, 8),
    ],
)
def test_a_nudged_task_has_one_budget(provider, default_store, nudge, calls):
    otel_agent.init(limits=Limits(max_llm_calls=6))

    with pytest.raises(LimitExceeded):
        nudged_task(provider, nudge)

    assert len(provider.requests) == calls


def test_a_nudge_after_the_programs_own_acknowledgement(provider, store):
    agent = Agent(provider).user("read the book")
    for step in range(6):
        agent.use("read", {"page": step}, f"Page {step}").messages.append(
            {"role": "assistant", "content": "Noted."}
        )
        agent.user("Continue.")
    agent.answer()

    assert [(chat.llm_calls_count, chat.tool_calls_count) for chat in store.chats()] == [
        (1, 1),
        (6, 5),
    ]


def test_a_person_who_cuts_in_twice_gets_a_new_chat_each_time(provider, store):
    nudged_task(provider, {2: "wait, only the even pages", 3: "no, the odd ones"}.get, steps=6)

    assert [(chat.user_message, chat.llm_calls_count) for chat in store.chats()] == [
        ("read the book", 3),
        ("wait, only the even pages", 1),
        ("no, the odd ones", 3),
    ]


def test_the_retry_of_a_persons_interjection_is_no_nudge(provider, store):
    agent = Agent(provider).user("read the book").use("read", {}, "Page 1").user("never mind")
    provider.fail(503)

    provider.openai(max_retries=1).chat.completions.create(model="gpt-5", messages=agent.messages)

    assert [(chat.user_message, chat.llm_calls_count) for chat in store.chats()] == [
        ("read the book", 1),
        ("never mind", 2),
    ]


def directly(work):
    work()


def in_a_pool(work):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(work).result()


def in_a_declared_chat(work):
    with otel_agent.chat("researcher"):
        work()


@pytest.mark.parametrize("run_tool", [directly, in_a_pool, in_a_declared_chat])
def test_calls_inside_a_tool_spend_the_budget_of_the_chat_that_asked(
    provider, default_store, run_tool
):
    otel_agent.init(limits=Limits(max_llm_calls=5))
    agent = Agent(provider, tools=TOOLS).user("write a report").use("research", {}, "notes")

    for number in range(20):
        with contextlib.suppress(LimitExceeded):
            run_tool(lambda: provider.ask(f"summarize page {number}"))  # noqa: B023
    with pytest.raises(LimitExceeded):
        agent.answer()

    assert len(provider.requests) == 5
    assert default_store.chats()[0].status == "limited"
    provider.ask("the next task")


@pytest.mark.parametrize(
    ("tool", "options", "next_options"),
    [
        ("research", {"tools": TOOLS}, {"tools": TOOLS}),
        (
            "research",
            {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "research"}}},
            {},
        ),
        ("research", {"tools": TOOLS, "tool_choice": "required"}, {}),
        ("final_answer", {"tools": TOOLS}, {}),
    ],
    ids=["the same agent", "structured output", "the only tool is required", "a final answer"],
)
def test_after_a_tool_request_that_is_never_answered_each_task_has_its_own(
    provider, default_store, tool, options, next_options
):
    otel_agent.init(limits=Limits(max_llm_calls=2))
    provider.call_tool(tool, {})
    provider.ask("the first task", **options)

    for number in range(5):
        provider.ask(f"task {number}", **next_options)

    assert len(provider.requests) == 6
