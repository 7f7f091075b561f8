"""The CPU for each of many undecorated agents that run side by side. It should not grow with their number.

python benchmarks/many_agents.py
"""

import asyncio
import json
import tempfile
import time
from pathlib import Path

import httpx2

import otel_agent

URL = "http://model.invalid/v1/chat/completions"


async def answer(request: httpx2.Request) -> httpx2.Response:
    await asyncio.sleep(0.01)
    message = {"role": "assistant", "content": "Done."}
    if len(json.loads(request.content)["messages"]) == 1:
        # All agents get the same id, which is the hardest case.
        asked = {
            "id": "call_0",
            "type": "function",
            "function": {"name": "read", "arguments": "{}"},
        }
        message = {"role": "assistant", "tool_calls": [asked]}
    usage = {"prompt_tokens": 100, "completion_tokens": 20}
    return httpx2.Response(
        200, json={"model": "gpt-5", "choices": [{"message": message}], "usage": usage}
    )


async def agent(client: httpx2.AsyncClient, number: int, all_have_asked: asyncio.Barrier) -> None:
    messages = [{"role": "user", "content": f"read page {number}"}]
    response = await client.post(URL, json={"model": "gpt-5", "messages": messages})
    await all_have_asked.wait()
    messages += [
        response.json()["choices"][0]["message"],
        {"role": "tool", "tool_call_id": "call_0", "content": "ok"},
    ]
    await client.post(URL, json={"model": "gpt-5", "messages": messages})


async def run_all(agents: int) -> None:
    client, all_have_asked = (
        httpx2.AsyncClient(transport=httpx2.MockTransport(answer)),
        asyncio.Barrier(agents),
    )
    await asyncio.gather(*(agent(client, number, all_have_asked) for number in range(agents)))


for agents in (50, 500, 5000):  # the first only warms up
    with tempfile.TemporaryDirectory() as folder:
        otel_agent.init(db=Path(folder, "evals.sqlite"))
        started = time.process_time()
        asyncio.run(run_all(agents))
        otel_agent.shutdown()
        print(
            f"{agents:,} agents: {1000 * (time.process_time() - started) / agents:.1f} ms of CPU each"
        )
