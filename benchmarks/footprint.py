"""Measure what otel-agent costs when idle, at the start, and over a long run. See `make bench`."""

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
    """Return how many microseconds longer one call of `traced` takes, as a median."""
    calls = 10_000
    added_seconds = []
    for _ in range(31):
        plain_seconds = timeit.timeit(plain, number=calls)
        added_seconds.append(timeit.timeit(traced, number=calls) - plain_seconds)
    return statistics.median(added_seconds) / calls * 1e6


def when_idle() -> None:
    def work(text: str) -> str:
        return text

    for decorator in (otel_agent.traced_chat, otel_agent.traced_tool):
        traced = decorator(work)
        us = added_us(lambda: work("x"), lambda f=traced: f("x"))
        print(f"{decorator.__name__}, recording off: {us:.2f} us")

    # The method under the hook does nothing, or its own noise would hide the difference.
    real = httpx2.Client._send_single_request
    client = httpx2.Client()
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
    ready = statistics.median(float(seconds) for seconds, _ in runs) * 1000
    first = statistics.median(float(seconds) for _, seconds in runs) * 1000
    print(f"import and init: {ready:.0f} ms; the first span: {first:.0f} ms")


def answer(request: httpx2.Request) -> httpx2.Response:
    """Reply as a model that asks for a tool twice, and then answers."""
    sent = json.loads(request.content)["messages"]
    call = {"id": os.urandom(8).hex(), "function": {"name": "read", "arguments": "{}"}}
    message = {"role": "assistant", "content": "done"}
    if len(sent) < 5:
        message = {"role": "assistant", "tool_calls": [call]}
    usage = {"prompt_tokens": 100, "completion_tokens": 20}
    return httpx2.Response(
        200, json={"model": "gpt-5", "choices": [{"message": message}], "usage": usage}
    )


def over_a_long_run() -> None:
    client = httpx2.Client(transport=httpx2.MockTransport(answer))
    messages = []
    sizes = []
    otel_agent.init()
    for number in range(1, 100_001):
        messages = messages or [{"role": "user", "content": f"question {number} " * 50}]
        reply = client.post(
            "http://model.invalid/v1/chat/completions",
            json={"model": "gpt-5", "messages": messages},
        )
        message = reply.json()["choices"][0]["message"]
        results = [
            {"role": "tool", "tool_call_id": one["id"], "content": "ok"}
            for one in message.get("tool_calls", ())
        ]
        is_dropped_halfway = number % 4 == 0  # its chat then waits for a result that never comes
        messages = [*messages, message, *results]
        if is_dropped_halfway or not results:
            messages = []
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
