"""`otel-agent serve` on the large store: `python benchmarks/server.py FILE`. Received spans go to an empty store."""

import contextlib
import itertools
import json
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import httpx2
import psutil
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from large_store import CHATS, WORDS, build, chance, prose

RUNS, TRACES, BATCH = 9, 2000, 512
# Each takes a random number, so that no answer comes from the findings kept for the one before.
PAGES = {
    "list": lambda n: f"/?after={n}",
    "list, with all its findings": lambda n: f"/api/chats?after={n}",
    "list by cost, filtered": lambda n: f"/?sort=cost&helper=helper-{n % 12}",
    "search, a common word": lambda n: f"/?q={WORDS[n % 10]}",
    "search, a rare word": lambda n: f"/?q={WORDS[-n % 5000 + 15_000]}",
    "search, no match": lambda n: f"/?q=zz{n}",
    "chat": lambda n: f"/chats/{n}",
    "session": lambda n: f"/sessions/session-{n % 2000:04}",
    "logs": lambda n: "/logs",
    "analytics": lambda n: "/analytics",
    "analytics of a week, by agent": lambda n: "/analytics?since=7d&split=agent",
    "analytics of a customer": lambda n: f"/analytics?where=customer=customer-{n % 40}",
    "list of a user": lambda n: f"/?user=user-{n % 500}",
    "list of a customer": lambda n: f"/?where=customer=customer-{n % 40}",
    "list by score": lambda n: "/?sort=score",
    "sessions": lambda n: "/sessions",
    "sessions by cost, searched": lambda n: f"/sessions?sort=cost&q={WORDS[n % 5000]}",
    "compare": lambda n: f"/compare?a={n}&b={CHATS - n}",
    "problems, while it checks": lambda n: "/problems?since=7d",
    "problems of all time, as JSON": lambda n: (
        "/api/problems"
    ),  # the first request checks all chats
    "problems": lambda n: "/problems?since=7d",
}


@contextlib.contextmanager
def serving(db: object) -> Iterator[tuple[httpx2.Client, psutil.Process]]:
    command = [
        Path(sys.executable).with_name("otel-agent"),
        "serve",
        "--port",
        "0",
        "--db",
        str(db),
    ]
    with (
        httpx2.Client(timeout=600) as client,
        psutil.Popen(command, stdout=subprocess.PIPE, text=True) as process,
    ):
        try:
            client.base_url = process.stdout.readline().split()[1]
            yield client, process
        finally:
            process.terminate()


def milliseconds(client: httpx2.Client, path: str) -> float:
    start = time.perf_counter()
    client.get(path).raise_for_status()
    return 1000 * (time.perf_counter() - start)


def first_page(db: Path) -> float:
    start = time.perf_counter()
    with serving(db) as (client, _):
        milliseconds(client, "/")
        return time.perf_counter() - start


def seconds_until_profiled(client: httpx2.Client, query: str) -> float:
    start = time.perf_counter()
    while client.get(f"/api/analytics{query}").json()["profiling_at"]:
        pass
    return time.perf_counter() - start


def pages(db: Path) -> None:
    print(f"{'first page':<30}{statistics.median(first_page(db) for _ in range(5)):8.2f} s")
    start = time.perf_counter()
    with serving(db) as (client, process):
        milliseconds(client, "/")
        print(f"{'search, before it is indexed':<30}{milliseconds(client, '/?q=zzzz'):8.0f} ms")
        while process.cpu_percent(0.5) > 5:
            pass
        print(f"{'indexed after':<30}{time.perf_counter() - start:8.0f} s")
        print(f"{'idle':<30}{process.memory_info().rss / 1e6:8.0f} MB")
        for query in ("?since=7d", ""):
            print(f"{'first profiles' + query:<30}{seconds_until_profiled(client, query):8.0f} s")
        for name, path in PAGES.items():
            times = [milliseconds(client, path(chance.randrange(1, CHATS))) for _ in range(RUNS)]
            print(f"{name:<30}{statistics.median(times):8.0f} ms, at most {max(times):.0f}")
        print(f"{'idle after all these':<30}{process.memory_info().rss / 1e6:8.0f} MB")


def exports(traces: int, steps: int, batch: int) -> list[bytes]:
    """Each trace is an agent whose steps are calls and tool calls in turn. Every span has 5 KB of text of its own."""
    provider, finished = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(finished))
    tracer = provider.get_tracer("benchmark")

    def said() -> dict[str, str]:
        sides = {"input": ("user", 600), "output": ("assistant", 120)}
        return {
            f"gen_ai.{side}.messages": json.dumps(
                [{"role": role, "parts": [{"type": "text", "content": prose(size)}]}]
            )
            for side, (role, size) in sides.items()
        }

    call = {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "openai",
        "gen_ai.request.model": "gpt-5",
    }
    tool = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": "read_file"}
    for _ in range(traces):
        with tracer.start_as_current_span(
            "agent", attributes={"gen_ai.operation.name": "invoke_agent"} | said()
        ):
            for step in range(steps):
                usage = {
                    f"gen_ai.usage.{side}_tokens": chance.randrange(1, 5000)
                    for side in ("input", "output")
                }
                own = (
                    tool | {"gen_ai.tool.call.result": prose(780)}
                    if step % 2
                    else call | usage | said()
                )
                tracer.start_span("step", attributes=own).end()
    spans = finished.get_finished_spans()
    return [
        encode_spans(spans[n : n + batch]).SerializeToString() for n in range(0, len(spans), batch)
    ]


def receiving(name: str, traces: int, steps: int, batch: int) -> None:
    """The rate is that of the second half."""
    bodies, ends = exports(traces, steps, batch), []
    with (
        tempfile.TemporaryDirectory() as folder,
        serving(f"{folder}/evals.sqlite") as (client, process),
    ):
        for body in bodies:
            client.post(
                "/v1/traces", content=body, headers={"content-type": "application/x-protobuf"}
            )
            ends.append(time.perf_counter())
        with contextlib.closing(sqlite3.connect(f"{folder}/evals.sqlite")) as store:
            (stored,) = store.execute(
                "SELECT sum(1 + llm_calls_count + tool_calls_count) FROM llm_chats"
            ).fetchone()
        assert stored == traces * (steps + 1)
        rate = batch / statistics.median(
            after - before for before, after in itertools.pairwise(ends[len(ends) // 2 :])
        )
        print(
            f"{name:<30}{rate:8.0f} spans/s, in batches of {batch}; {process.memory_info().rss / 1e6:.0f} MB"
        )


if __name__ == "__main__":
    build(Path(sys.argv[1]))
    pages(Path(sys.argv[1]))
    receiving("received, 10 to a trace", TRACES, 9, BATCH)
    receiving("received, all in one trace", 1, TRACES * 10 - 1, BATCH)
