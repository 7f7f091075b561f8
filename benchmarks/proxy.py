"""What `otel-agent proxy` adds to a request, and how it does with many streams: `python benchmarks/proxy.py`."""

import asyncio
import contextlib
import http.client
import json
import multiprocessing
import socket
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import aiohttp
from aiohttp import web

REQUESTS, STREAMS, CHUNKS, CHUNK_SECONDS = 2000, 200, 100, 0.03
USAGE = {"prompt_tokens": 100, "completion_tokens": CHUNKS}
PATH = "/v1/chat/completions"


async def model(request: web.Request) -> web.StreamResponse:
    if not (await request.json()).get("stream"):
        return web.json_response(
            {"model": "gpt-5", "choices": [{"message": {"content": "ok"}}], "usage": USAGE}
        )
    response = web.StreamResponse(headers={"content-type": "text/event-stream"})
    await response.prepare(request)
    for number in range(CHUNKS):
        await asyncio.sleep(CHUNK_SECONDS)
        chunk = {"model": "gpt-5", "choices": [{"delta": {"content": f" w{number}"}}]}
        await response.write(f"data: {json.dumps(chunk)}\n\n".encode())
    await response.write(
        f"data: {json.dumps({'choices': [], 'usage': USAGE})}\n\ndata: [DONE]\n\n".encode()
    )
    return response


def provide(listener: socket.socket) -> None:
    app = web.Application()
    app.router.add_post(PATH, model)
    web.run_app(app, sock=listener, print=None, backlog=1024)


def question(number: int, **more: object) -> dict[str, object]:
    return {
        "model": "gpt-5",
        "messages": [{"role": "user", "content": f"Question {number}. " * 50}],
        **more,
    }


def latencies(ports: list[int]) -> list[list[float]]:
    """In milliseconds. The two ways take turns."""
    connections, times = [http.client.HTTPConnection("127.0.0.1", port) for port in ports], [[], []]
    for number in range(REQUESTS):
        for connection, own in zip(connections, times, strict=True):
            start = time.perf_counter()
            connection.request("POST", PATH, json.dumps(question(number)).encode())
            assert b'"ok"' in connection.getresponse().read()
            own.append(1000 * (time.perf_counter() - start))
    return times


async def streams(port: int) -> tuple[int, float]:
    """How many came whole, and in what time."""

    async def one(session: aiohttp.ClientSession, number: int) -> bool:
        async with session.post(PATH, json=question(number, stream=True)) as response:
            return (await response.read()).count(b"data: ") == CHUNKS + 2

    start = time.perf_counter()
    async with aiohttp.ClientSession(
        f"http://127.0.0.1:{port}", connector=aiohttp.TCPConnector(limit=0)
    ) as session:
        whole = await asyncio.gather(*(one(session, number) for number in range(STREAMS)))
    return sum(whole), time.perf_counter() - start


if __name__ == "__main__":
    listener = socket.create_server(("127.0.0.1", 0))
    direct = listener.getsockname()[1]
    multiprocessing.Process(target=provide, args=(listener,), daemon=True).start()
    with tempfile.TemporaryDirectory() as folder:
        command = [
            Path(sys.executable).with_name("otel-agent"),
            "proxy",
            "--port",
            "0",
            "--db",
            f"{folder}/db",
        ]
        with subprocess.Popen(
            [*command, "--upstream", f"http://127.0.0.1:{direct}"], stdout=subprocess.PIPE
        ) as proxy:
            try:
                ports = [direct, int(proxy.stdout.readline().rpartition(b":")[2])]
                for name, port, times in zip(
                    ("direct", "proxy"), ports, latencies(ports), strict=True
                ):
                    whole, seconds = asyncio.run(streams(port))
                    slowest = statistics.quantiles(times, n=100)[98]
                    spread = f"median {statistics.median(times):.2f} ms, 99% {slowest:.2f} ms"
                    print(
                        f"{name:<8}{spread}; {whole} of {STREAMS} streams whole, in {seconds:.1f} s"
                    )
            finally:
                proxy.terminate()
        with contextlib.closing(sqlite3.connect(f"{folder}/db")) as store:
            (stored,) = store.execute(
                "SELECT count(*) FROM llm_calls WHERE output_tokens = ?", (CHUNKS,)
            ).fetchone()
        print(f"{stored:,} of {REQUESTS + STREAMS:,} calls stored with their usage")
