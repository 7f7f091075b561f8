"""The event loop's longest stall around the first model call: `python benchmarks/first_call.py`."""

import os
import statistics
import subprocess
import sys
import tempfile
import time

PROGRAM = """
import asyncio, os, time
import httpx2, openai
if os.environ.get("INIT"):
    import otel_agent
    otel_agent.init()

reply = {"model": "gpt-5", "choices": [{"index": 0, "message": {"content": "ok"}, "finish_reason": "stop"}],
         "usage": {"prompt_tokens": 100, "completion_tokens": 20}}
http = httpx2.AsyncClient(transport=httpx2.MockTransport(lambda request: httpx2.Response(200, json=reply)))
client = openai.AsyncOpenAI(api_key="mock", base_url="http://model.invalid/v1", http_client=http)
create = client.chat.completions.create

async def main():
    call = asyncio.create_task(create(model="gpt-5", messages=[{"role": "user", "content": "hello"}]))
    ticks = [time.perf_counter()]
    while not call.done() or ticks[-1] < ticks[0] + 1.5:  # the first commit is part of it
        await asyncio.sleep(0.001)
        ticks.append(time.perf_counter())
    await call
    print(max(after - before for before, after in zip(ticks, ticks[1:])))

asyncio.run(main())
"""
WAYS = {
    "untraced": {},
    "after init()": {"INIT": "1"},
    "OTEL_AGENT_ENABLED=1": {"OTEL_AGENT_ENABLED": "1"},
}
RUNS = 5


def python(program: str, variables: dict[str, str]) -> tuple[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        output = subprocess.check_output(
            [sys.executable, "-c", program], cwd=folder, env=os.environ | variables
        )
        return output.decode(), time.perf_counter() - start


if __name__ == "__main__":
    for name, variables in WAYS.items():
        stall = statistics.median(float(python(PROGRAM, variables)[0]) for _ in range(RUNS))
        idle = statistics.median(python("pass", variables)[1] for _ in range(RUNS))
        print(
            f"{name:22} longest stall {stall * 1000:4.0f} ms; an empty program takes {idle * 1000:4.0f} ms"
        )
