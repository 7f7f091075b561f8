"""How far eight workers overshoot one daily budget.

python benchmarks/budgets.py [POSTGRESQL_URL]

Each worker calls a mock model, one call after another, until it is refused.
"""

import argparse
import asyncio
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import httpx2

import otel_agent

WORKERS = 8
CALL_USD = 0.00225
REPLY = {
    "model": "gpt-5",
    "choices": [{"message": {"content": "ok"}, "finish_reason": "stop"}],
    "usage": {"prompt_tokens": 1000, "completion_tokens": 100},
}
REQUEST = {"model": "gpt-5", "messages": [{"role": "user", "content": "word " * 800}]}
# The seconds that a call takes, and the calls that the budget pays for
WORKLOADS = [(1.0, 80), (0.1, 400), (0.0, 2000)]
ROUNDS = 3


async def work(call_seconds: float) -> int:
    """Return how many calls this worker made."""

    async def answer(request: httpx2.Request) -> httpx2.Response:
        await asyncio.sleep(call_seconds)
        return httpx2.Response(200, json=REPLY)

    client, calls = httpx2.AsyncClient(transport=httpx2.MockTransport(answer)), 0
    try:
        while True:
            await client.post("http://model.invalid/v1/chat/completions", json=REQUEST)
            calls += 1
    except otel_agent.LimitExceeded:
        return calls


def calls_of_all_workers(db: str | None, call_seconds: float, allowed_calls: int) -> int:
    with tempfile.TemporaryDirectory() as folder:
        # Each round has a user of its own, so that it starts from nothing on a store that is shared.
        budget = f'[[budgets]]\nmax_cost_usd = {allowed_calls * CALL_USD:.5f}\nperiod = "day"\nper = "user"'
        Path(folder, "otel-agent.toml").write_text(budget)
        command = [
            sys.executable,
            os.path.abspath(__file__),
            "--worker",
            str(call_seconds),
            *([db] if db else []),
        ]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        workers = [
            subprocess.Popen(command, cwd=folder, text=True, **pipes) for _ in range(WORKERS)
        ]
        for worker in workers:
            worker.stdout.readline()
        for worker in workers:
            worker.stdin.write("go\n")
            worker.stdin.flush()
        return sum(int(worker.communicate()[0]) for worker in workers)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("db", nargs="?")
    parser.add_argument("--worker", type=float, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.worker is not None:
        otel_agent.init(db=given.db)
        print("ready", flush=True)
        input()
        with otel_agent.session("benchmark", user=Path.cwd().name):
            print(asyncio.run(work(given.worker)))
        return
    for call_seconds, allowed in WORKLOADS:
        over = [
            calls_of_all_workers(given.db, call_seconds, allowed) - allowed for _ in range(ROUNDS)
        ]
        print(
            f"calls of {call_seconds} s, a budget of {allowed}: {statistics.median(over)} too many, of {over}"
        )


if __name__ == "__main__":
    main()
