"""The current chat follows the work into sub-agents, tasks and threads, and nowhere else."""

import asyncio
import json
import queue
import threading
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.pool import ThreadPool

import pytest
from opentelemetry import trace

import otel_agent
from otel_agent import traced_chat, traced_tool
from support.replies import Reply


@traced_tool
def grep(pattern, path="."):
    return [f"{path}: {pattern}"]


def test_a_task_that_outlives_its_chat_counts_until_it_may_be_serving_another(store):
    async def main():
        jobs = asyncio.Queue()

        async def work():
            while True:
                grep(await jobs.get())
                jobs.task_done()

        with otel_agent.chat("first"):
            worker = asyncio.create_task(work())
        jobs.put_nowait("finishing up")
        await jobs.join()
        with otel_agent.chat("second"):
            jobs.put_nowait("for the second")
            await jobs.join()
        worker.cancel()

    asyncio.run(main())

    assert [tool.helper_name for tool in store.tools()] == ["first", None]


def test_sub_agents_have_a_parent_and_their_own_totals(provider, store):
    @traced_tool
    def delegate():
        with otel_agent.chat("researcher"):
            provider.ask(), provider.ask()

    with otel_agent.chat("lead"):
        provider.ask()
        delegate()

    lead, researcher = store.chats()
    assert lead.parent_chat_id is None
    assert researcher.parent_chat_id == lead.id
    assert researcher.trace_id == lead.trace_id
    assert researcher.parent_span_id == store.only_tool().span_id
    assert lead.total_tokens == 120
    assert researcher.total_tokens == 240


def in_threads(jobs):
    threads = [threading.Thread(target=grep, args=[job]) for job in jobs]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def in_tasks(jobs):
    async def coroutine(job):
        await asyncio.sleep(0)
        grep(job)

    async def main():
        await asyncio.gather(
            *(asyncio.to_thread(grep, job) if job[-1] == "1" else coroutine(job) for job in jobs)
        )

    asyncio.run(main())


@pytest.mark.parametrize("way", ["threads", "executor", "pool", "tasks"])
def test_tools_elsewhere_are_children_of_their_chat(store, way):
    with ThreadPoolExecutor(2) as executor, ThreadPool(2) as pool:
        spread = {
            "threads": in_threads,
            "executor": lambda jobs: list(executor.map(grep, jobs)),
            "pool": lambda jobs: pool.map(grep, jobs),
            "tasks": in_tasks,
        }[way]
        for name in ("a", "b"):
            with otel_agent.chat(name):
                spread([f"{name}{n}" for n in range(3)])
        spread(["outside"])

    helpers = {chat.span_id: chat.helper_name for chat in store.chats()}
    found = {
        json.loads(tool.args_json)["pattern"]: helpers.get(tool.parent_span_id)
        for tool in store.tools()
    }
    assert found == {
        "a0": "a",
        "a1": "a",
        "a2": "a",
        "b0": "b",
        "b1": "b",
        "b2": "b",
        "outside": None,
    }


def test_a_daemon_thread_does_not_keep_the_chat_that_started_it(provider, store):
    jobs = queue.SimpleQueue()
    with otel_agent.chat("starter"):
        worker = threading.Thread(target=lambda: provider.ask(jobs.get()), daemon=True)
        worker.start()
    jobs.put("somebody else's")
    worker.join()

    starter, other = store.chats()
    assert starter.llm_calls_count == 0
    assert other.llm_calls_count == 1
    assert other.trace_id != starter.trace_id


def test_concurrent_chats_never_mix(provider, store):
    provider.model = lambda body: Reply(input=int(body["messages"][0]["content"]))

    @traced_chat
    async def ask(client, message):
        for _ in range(3):
            await client.chat.completions.create(
                model="gpt-5", messages=[{"role": "user", "content": message}]
            )

    async def main():
        client = provider.async_openai()
        await asyncio.gather(*(ask(client, str(n)) for n in range(1, 31)))

    asyncio.run(main())

    assert {int(c.user_message): c.input_tokens for c in store.chats()} == {
        n: 3 * n for n in range(1, 31)
    }
    assert len({chat.trace_id for chat in store.chats()}) == 30


def test_a_generator_stepped_from_different_threads_leaks_nothing(store, caplog):
    @traced_chat
    def ask():
        with otel_agent.phase("tool_loop"):
            for n in range(3):
                yield grep(f"inside{n}")[0]

    def step():
        next(steps, None)
        assert not trace.get_current_span().get_span_context().is_valid
        grep("consumer")

    steps = ask()
    for _ in range(4):
        with ThreadPoolExecutor(1) as thread:
            thread.submit(step).result()

    chat = store.only_chat()
    assert chat.status == "ok"
    assert chat.tool_calls_count == 3
    assert {("inside" in t.args_json, t.trace_id == chat.trace_id) for t in store.tools()} == {
        (True, True),
        (False, False),
    }
    assert caplog.text == ""
