"""Several processes writing different traces to PostgreSQL: `python benchmarks/postgres_writers.py URL`.

It adds rows to that database, so give it an empty one.
"""

import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import psycopg

from otel_agent import settings
from otel_agent.base.redaction import Redactor
from otel_agent.spans import SpanData
from otel_agent.store.write.ingest import Ingest

SECONDS, TRACES_IN_A_BATCH = 8, 10
CALL = {
    "gen_ai.operation.name": "chat",
    "gen_ai.usage.input_tokens": 100,
    "gen_ai.usage.output_tokens": 20,
}
WAITING = "SELECT count(*) FROM pg_stat_activity WHERE wait_event_type = 'Lock' AND datname = current_database()"


def trace() -> list[SpanData]:
    """A chat and nine calls."""
    trace_id, chat_id, now = (
        int.from_bytes(os.urandom(16)),
        int.from_bytes(os.urandom(7)),
        time.time_ns(),
    )
    calls = [CALL | {"otel_agent.chat.span_id": f"{chat_id:016x}"}] * 9
    parts = enumerate([{"gen_ai.operation.name": "invoke_agent"}, *calls])
    return [
        SpanData("step", trace_id, chat_id + n, n and chat_id, fields, now, now + 1000)
        for n, fields in parts
    ]


def write(url: str) -> tuple[int, float]:
    ingest, times = Ingest(url, settings.load(), Redactor(), "benchmark"), []
    ingest.write(trace())
    while sum(times) < SECONDS:
        spans, start = (
            [span for _ in range(TRACES_IN_A_BATCH) for span in trace()],
            time.perf_counter(),
        )
        assert ingest.write(spans) == 0
        times.append(time.perf_counter() - start)
    return len(times) * len(spans), max(times)


def main(url: str) -> None:
    Ingest(url, settings.load(), Redactor(), None).write([])
    for writers in (1, 4, 8):
        with ProcessPoolExecutor(writers) as pool, psycopg.connect(url, autocommit=True) as watcher:
            jobs, seen = [pool.submit(write, url) for _ in range(writers)], []
            while not all(job.done() for job in jobs):
                seen.append(watcher.execute(WAITING).fetchone()[0])
                time.sleep(0.05)
        rows, slowest = zip(*(job.result() for job in jobs), strict=True)
        waits = f"one waited for a lock in {sum(map(bool, seen))} of {len(seen)} looks"
        print(
            f"{writers} writers: {sum(rows) / SECONDS:,.0f} rows a second; slowest batch {max(slowest):.2f} s; {waits}"
        )


if __name__ == "__main__":
    main(sys.argv[1])
