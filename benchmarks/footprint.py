"""What otel-agent costs when idle, at the start, and over a long run: `python benchmarks/footprint.py`."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import timeit
from collections.abc import Callable

import httpx2
import psutil

import otel_agent

START = """
import time
start = time.perf_counter()
import otel_agent
otel_agent.init()
ready = time.perf_counter()
with otel_agent.chat(): pass
print(ready - start, time.perf_counter() - ready)
"""


def added_us(plain: Callable[[], object], traced: Callable[[], object]) -> float:
    rounds = [[timeit.timeit(one, number=10_000) for one in (plain, traced)] for _ in range(31)]
    return statistics.median(after - before for before, after in rounds) * 100


def when_idle() -> None:
    def work(text: str) -> str:
        return text

    for decorator in (otel_agent.traced_chat, otel_agent.traced_tool):
        traced = decorator(work)
        print(
            f"{decorator.__name__}, recording off: {added_us(lambda: work('x'), lambda f=traced: f('x')):.2f} us"
        )

    # The method under the hook does nothing, or its own noise would hide the difference.
    real, client = httpx2.Client._send_single_request, httpx2.Client()
    httpx2.Client._send_single_request = bare = lambda client, request: None
    otel_agent.init(db="none")
    hooked = httpx2.Client._send_single_request
    for method in ("GET", "POST"):
        request = httpx2.Request(method, "http://shop.invalid/api/v1/orders")
        us = added_us(lambda r=request: bare(client, r), lambda r=request: hooked(client, r))
        print(f"the hook, on a {method} that is not for a model: {us:.2f} us")
    otel_agent.shutdown()
    httpx2.Client._send_single_request = real


def at_the_start() -> None:
    runs = [
        subprocess.check_output([sys.executable, "-c", START], text=True).split() for _ in range(9)
    ]
    ready, first = (
        statistics.median(map(float, times)) * 1000 for times in zip(*runs, strict=True)
    )
    print(f"import and init: {ready:.0f} ms; the first span: {first:.0f} ms")


def answer(request: httpx2.Request) -> httpx2.Response:
    """Two tool calls, then an answer."""
    sent = json.loads(request.content)["messages"]
    call = {"id": os.urandom(8).hex(), "function": {"name": "read", "arguments": "{}"}}
    said = {"role": "assistant"} | (
        {"tool_calls": [call]} if len(sent) < 5 else {"content": "done"}
    )
    usage = {"prompt_tokens": 100, "completion_tokens": 20}
    return httpx2.Response(
        200, json={"model": "gpt-5", "choices": [{"message": said}], "usage": usage}
    )


def over_a_long_run() -> None:
    client, messages, sizes = httpx2.Client(transport=httpx2.MockTransport(answer)), [], []
    otel_agent.init()
    for number in range(1, 100_001):
        messages = messages or [{"role": "user", "content": f"question {number} " * 50}]
        reply = client.post(
            "http://model.invalid/v1/chat/completions",
            json={"model": "gpt-5", "messages": messages},
        )
        said = reply.json()["choices"][0]["message"]
        results = [
            {"role": "tool", "tool_call_id": one["id"], "content": "ok"}
            for one in said.get("tool_calls", ())
        ]
        # Many conversations are dropped halfway, and so wait in vain.
        messages = [*messages, said, *results] if results and number % 4 else []
        if number % 500 == 0:  # the mock answers faster than any model, and than the store
            assert otel_agent.flush(60)
        if number % 10_000 == 0:
            sizes.append(round(psutil.Process().memory_info().rss / 1e6))
    otel_agent.shutdown()
    print("MB in use after each 10,000 calls:", *sizes)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        when_idle()
        at_the_start()
        over_a_long_run()
