"""Run an agent under real servers, with rolling restarts and a store that is locked now and then.

    python benchmarks/soak.py [SECONDS]

For each server it prints the model calls that were answered and stored, and the workers' memory. It exits with 1 if
a call is missing or a request failed. One worker of each server is never restarted, so that a leak would show.
"""

import contextlib
import http.server
import json
import os
import socket
import sqlite3
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx2
import psutil

SERVERS = {
    "uvicorn": "uvicorn app:asgi --lifespan off --log-level warning --fd {fd}",
    "gunicorn sync": "gunicorn app:wsgi --no-control-socket --log-level warning --bind fd://{fd}",
    "gunicorn gevent": "gunicorn app:wsgi --no-control-socket --log-level warning --bind fd://{fd} -k gevent --preload",
}
RESTART_EVERY, LOCK_EVERY, LOCKED_FOR, CLIENTS = 20, 45, 8, 4

APP = """
import os, sys
if "gevent" in sys.argv:
    import gevent.monkey; gevent.monkey.patch_all()
import asyncio
import httpx2
from otel_agent import traced_chat, traced_tool

client = httpx2.Client(base_url=os.environ["MODEL"], timeout=60, limits=httpx2.Limits(max_keepalive_connections=0))

@traced_tool
def search(query):
    return os.urandom(1000).hex()

@traced_chat
def ask(question):
    messages = [{"role": "user", "content": question}]
    for _ in range(2):
        client.post("/v1/chat/completions", json={"model": "gpt-5", "messages": messages}).raise_for_status()
        messages += [{"role": "assistant", "content": "looking"}, {"role": "user", "content": search(question)}]

def wsgi(environ, start_response):
    ask("hello")
    start_response("200 OK", [])
    return [b""]

async def asgi(scope, receive, send):
    await asyncio.to_thread(ask, "hello")
    await send({"type": "http.response.start", "status": 200})
    await send({"type": "http.response.body"})
"""
REPLY = {
    "model": "gpt-5",
    "choices": [{"message": {"content": "looking"}, "finish_reason": "stop"}],
    "usage": {"prompt_tokens": 100, "completion_tokens": 20},
}


class Model(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["content-length"]))
        time.sleep(0.2)
        self.server.answered.append(None)
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(REPLY).encode())

    def log_message(self, *_):
        pass


def soak(name, seconds, folder):
    def start():
        program, *arguments = SERVERS[name].format(fd=listener.fileno()).split()
        variables = {"OTEL_AGENT_ENABLED": "1", "MODEL": f"http://127.0.0.1:{model.server_port}"}
        command = [Path(sys.executable).with_name(program), *arguments]
        return subprocess.Popen(
            command, cwd=folder, env=os.environ | variables, pass_fds=[listener.fileno()]
        )

    def ask_on():
        with httpx2.Client(timeout=60, headers={"connection": "close"}) as client:
            while time.monotonic() < end:
                try:
                    statuses.append(
                        client.get(f"http://127.0.0.1:{listener.getsockname()[1]}").status_code
                    )
                except (
                    httpx2.TransportError
                ):  # a server that stops closes a connection that it has not read yet
                    statuses.append("closed")

    def lock_now_and_then():
        while time.monotonic() + LOCK_EVERY < end:
            time.sleep(LOCK_EVERY - LOCKED_FOR)
            with contextlib.closing(sqlite3.connect(db, timeout=60)) as connection:
                connection.execute("BEGIN IMMEDIATE")
                time.sleep(LOCKED_FOR)

    Path(folder, "app.py").write_text(APP)
    db, end, statuses, memory = (
        Path(folder, "logs", "evals.sqlite"),
        time.monotonic() + seconds,
        [],
        [],
    )
    model, listener = (
        http.server.ThreadingHTTPServer(("127.0.0.1", 0), Model),
        socket.create_server(("127.0.0.1", 0)),
    )
    model.answered = []
    threading.Thread(target=model.serve_forever, daemon=True).start()
    steady, rolling = start(), start()
    with ThreadPoolExecutor(CLIENTS + 1) as pool:
        jobs = [pool.submit(lock_now_and_then), *(pool.submit(ask_on) for _ in range(CLIENTS))]
        while time.monotonic() < end:
            time.sleep(RESTART_EVERY)
            worker = (psutil.Process(steady.pid).children() or [psutil.Process(steady.pid)])[0]
            memory.append(worker.memory_info().rss >> 20)
            rolling.terminate()
            rolling.wait()
            rolling = start() if time.monotonic() < end else rolling
        for job in jobs:
            job.result()
    for server in (steady, rolling):
        server.terminate()
        server.wait()
    command = [
        Path(sys.executable).with_name("otel-agent"),
        "sessions",
    ]  # which moves in what was left pending
    subprocess.run(command, cwd=folder, check=True, capture_output=True)
    with contextlib.closing(sqlite3.connect(db)) as connection:
        (stored,) = connection.execute(
            "SELECT COUNT(*) FROM llm_calls WHERE output_tokens = 20"
        ).fetchone()
    answered, sizes = len(model.answered), " ".join(map(str, memory[:: max(1, len(memory) // 10)]))
    print(
        f"{name}: {answered:,} answered, {stored:,} stored, {len(memory)} restarts, {dict(Counter(statuses))}"
    )
    print(f"{name}: MB over time: {sizes}")
    return answered == stored and set(statuses) <= {200, "closed"}


def main(seconds=600):
    def in_a_folder(name):
        with tempfile.TemporaryDirectory() as folder:
            return soak(name, float(seconds), folder)

    with ThreadPoolExecutor(len(SERVERS)) as pool:
        sys.exit(not all(list(pool.map(in_a_folder, SERVERS))))


if __name__ == "__main__":
    main(*sys.argv[1:])
