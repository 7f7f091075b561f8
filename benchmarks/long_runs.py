"""A chat of thousands of calls, and a session of thousands of chats: `python benchmarks/long_runs.py [FOLDER]`.

With a folder, the stores are kept there and used again.
"""

import contextlib
import json
import sqlite3
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx2
import psutil

import otel_agent
from server import milliseconds, serving

# The last tool is never used, and some results are long, so that `profile` tries all its fixes.
TOOL_NAMES = ("read", "grep", "edit", "deploy")
TOOLS = json.dumps([{"type": "function", "function": {"name": name}} for name in TOOL_NAMES])


def answer(request: httpx2.Request) -> httpx2.Response:
    """The step's number is in a header, which spares parsing the history. Nothing comes from the cache."""
    step, is_last = int(request.headers["step"]), "last" in request.headers
    function = {
        "name": ("read", "grep", "edit")[step % 3],
        "arguments": json.dumps({"path": f"src/{step}.py"}),
    }
    said = (
        {"content": "done"}
        if is_last
        else {"tool_calls": [{"id": f"call_{step}", "function": function}]}
    )
    usage = {"prompt_tokens": len(request.content) // 4, "completion_tokens": 20}
    return httpx2.Response(
        200,
        json={
            "model": "gpt-5",
            "choices": [{"message": {"role": "assistant", **said}}],
            "usage": usage,
        },
    )


def chat(client: httpx2.Client, question: str, calls: int) -> None:
    history = json.dumps({"role": "user", "content": question})
    for step in range(calls):
        body = f'{{"model": "gpt-5", "messages": [{history}], "tools": {TOOLS}}}'
        headers = {"step": str(step)} | ({"last": ""} if step == calls - 1 else {})
        reply = client.post(
            "http://model.invalid/v1/chat/completions", content=body, headers=headers
        ).json()
        result = {
            "role": "tool",
            "tool_call_id": f"call_{step}",
            "content": f"line {step} of the file. " * (300 if step % 500 == 0 else 15),
        }
        history += f", {json.dumps(reply['choices'][0]['message'])}, {json.dumps(result)}"


def recorded(db: Path, chats: int, calls: int) -> Path:
    if not db.exists():
        client, start = httpx2.Client(transport=httpx2.MockTransport(answer)), time.perf_counter()
        otel_agent.init(db=db, session="long")
        for number in range(chats):
            chat(client, f"Task {number}", calls)
        otel_agent.shutdown()
        with contextlib.closing(sqlite3.connect(db)) as store:
            stored, bare = store.execute("SELECT COUNT(*), SUM(cut) FROM llm_calls").fetchone()
        seconds = time.perf_counter() - start
        print(
            f"{chats:,} x {calls:,} calls in {seconds:.0f} s: {stored:,} stored, {bare} without their text"
        )
    return db


def command(name: str, db: Path) -> str:
    """Run a command, and return its time from start to exit and its peak memory."""
    start = time.perf_counter()
    program = Path(sys.executable).with_name("otel-agent")
    process = psutil.Popen([program, name, "--db", db], stdout=subprocess.DEVNULL)
    peak = 0
    while process.poll() is None:
        peak = max(peak, process.memory_info().rss)
        time.sleep(0.01)
    if process.returncode:
        raise RuntimeError(f"{name} failed")
    return f"{time.perf_counter() - start:.1f} s, {peak / 1e6:.0f} MB"


def page(db: Path, path: str) -> str:
    with serving(db) as (client, process):
        milliseconds(client, "/runs")
        first, *later = (milliseconds(client, path) for _ in range(4))
        size, memory = len(client.get(path).content) / 1000, process.memory_info().rss / 1e6
    return (
        f"{first:.0f} ms, then {min(later):.0f} ms; {size:.0f} KB; the server holds {memory:.0f} MB"
    )


def main(folder: Path) -> None:
    for calls in (750, 3000, 5000):
        db = recorded(folder / f"chat-{calls}.sqlite", 1, calls)
        for name in ("diagnose", "profile"):
            print(f"{name}, one chat of {calls:,} calls: {command(name, db)}")
    print("the page of that chat:", page(db, "/chats/1"))
    print(
        "the page of a session of 10,000 chats:",
        page(recorded(folder / "session.sqlite", 10_000, 3), "/sessions/long"),
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1] if sys.argv[1:] else scratch))
