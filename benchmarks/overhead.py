#!/usr/bin/env python3
"""CPU that an LLM instrumentation adds to one call of the real `openai` SDK.

    overhead.py --python VENV_PYTHON --subject SUBJECT [--rounds N] [--json]

Two long-lived workers from the same venv, one plain and one instrumented, are pinned to one core
and take turns running short batches over an in-process mock transport (no sockets). A figure is
the median of the per-round differences, with its 95% interval. `caller` is time.thread_time over
the calls; `total` is time.process_time over the calls and the flush after each batch.
`--subject none` compares plain with plain, which shows the noise.

Every subject captures message content. They differ in where the spans go:

    PEER                  to a counting null exporter, so it pays for no encoding or I/O
    PEER_otlp             through a batch processor and the official OTLP/HTTP exporter, to a sink
                          on loopback in another process, whose CPU is not counted
    otel_agent            to SQLite
    otel_agent_exporting  to SQLite, and to the null exporter
    otel_agent_otlp       only over OTLP/HTTP, to the same kind of sink

Each run checks that every call arrived as one span with token counts.
"""

import argparse
import contextlib
import json
import math
import os
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from importlib import import_module, metadata
from typing import NamedTuple

import otlp_sink

INSTRUMENTORS = {
    "official": "opentelemetry.instrumentation.genai.openai",
    "openllmetry": "opentelemetry.instrumentation.openai",
    "openinference": "openinference.instrumentation.openai",
}
SUBJECTS = [
    "none",
    *INSTRUMENTORS,
    *(f"{name}_otlp" for name in INSTRUMENTORS),
    "logfire",
    "otel_agent",
    "otel_agent_exporting",
    "otel_agent_otlp",
]
BATCH = {"short": 20, "agent": 5, "stream": 3}  # calls per round
ENV = {
    "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT": "span_only",
    "TRACELOOP_TRACE_CONTENT": "true",
    "TRACELOOP_TELEMETRY": "false",
    "PYTHONHASHSEED": "0",
    "no_proxy": "127.0.0.1",  # for the sink
}
MODEL = "gpt-4o-mini"
USAGE = {"prompt_tokens": 1234, "completion_tokens": 200, "total_tokens": 1434}
PROSE = "The build step reads each module, resolves its imports and writes a short report. "


def null_pipeline():
    """Return a BatchSpanProcessor and the counts kept by its exporter."""
    from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult

    counts = {"spans": 0, "with_tokens": 0}

    class Null(SpanExporter):
        def export(self, spans):
            for span in spans:
                counts["spans"] += 1
                counts["with_tokens"] += any(span.attributes.get(k) for k in otlp_sink.TOKEN_KEYS)
            return SpanExportResult.SUCCESS

    return BatchSpanProcessor(Null()), counts


class Tracing(NamedTuple):
    """A subject that is switched on."""

    flush: Callable[[], object]
    count: Callable[[], dict]  # the spans that have arrived, and those of them with token counts


def instrument(subject, stack):
    """Switch the subject on. `stack` cleans up its folder and its sink."""
    if subject == "none":
        return Tracing(flush=lambda: None, count=dict)
    if subject.endswith("_otlp"):
        sink = stack.enter_context(otlp_sink.Sink())
        return instrument_over_otlp(subject.removesuffix("_otlp"), sink)
    folder = stack.enter_context(tempfile.TemporaryDirectory())
    if subject.startswith("otel_agent"):
        return instrument_with_store(folder, is_exporting=subject == "otel_agent_exporting")
    if subject == "logfire":
        return instrument_logfire(folder)
    processor, counts = null_pipeline()
    instrument_peer(subject, processor)
    return Tracing(flush=processor.force_flush, count=lambda: counts)


def instrument_over_otlp(name, sink):
    if name == "otel_agent":
        import otel_agent

        otel_agent.init(db="none", otlp_endpoint=sink.url)
        return Tracing(flush=otel_agent.flush, count=sink.counts)

    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    processor = BatchSpanProcessor(OTLPSpanExporter(endpoint=sink.url))
    instrument_peer(name, processor)
    return Tracing(flush=processor.force_flush, count=sink.counts)


def instrument_with_store(folder, *, is_exporting):
    import otel_agent

    db = os.path.join(folder, "spans.db")
    if not is_exporting:
        otel_agent.init(db=db)
        return Tracing(flush=otel_agent.flush, count=lambda: row_counts(db))

    from opentelemetry.sdk.trace import TracerProvider

    processor, _ = null_pipeline()
    provider = TracerProvider()
    provider.add_span_processor(processor)
    otel_agent.init(db=db, tracer_provider=provider)
    return Tracing(flush=provider.force_flush, count=lambda: row_counts(db))


def instrument_logfire(folder):
    import logfire

    processor, counts = null_pipeline()
    logfire.configure(
        send_to_logfire=False,
        console=False,
        fleet=False,
        config_dir=folder,
        data_dir=folder,
        additional_span_processors=[processor],
    )
    logfire.instrument_openai()
    # Its flush also drains logfire's own queue.
    return Tracing(flush=logfire.force_flush, count=lambda: counts)


def instrument_peer(name, processor):
    from opentelemetry.sdk.trace import TracerProvider

    provider = TracerProvider()
    provider.add_span_processor(processor)
    import_module(INSTRUMENTORS[name]).OpenAIInstrumentor().instrument(tracer_provider=provider)


def row_counts(path):
    query = "SELECT count(*), count(nullif(input_tokens, 0)) FROM llm_calls"
    spans, with_tokens = sqlite3.connect(path).execute(query).fetchone()
    return {"spans": spans, "with_tokens": with_tokens}


def mock_client():
    import openai

    httpx = sys.modules.get("httpx2") or import_module("httpx")
    head = {"id": "chatcmpl-1", "created": 1, "model": MODEL}
    choice = {
        "index": 0,
        "finish_reason": "stop",
        "message": {"role": "assistant", "content": PROSE * 3},
    }
    whole = json.dumps(
        {**head, "object": "chat.completion", "choices": [choice], "usage": USAGE}
    ).encode()

    def event(**fields):
        return f"data: {json.dumps({**head, 'object': 'chat.completion.chunk', **fields})}\n\n".encode()

    deltas = [{"role": "assistant", "content": ""}] + [{"content": f" w{i}"} for i in range(197)]
    events = [event(choices=[{"index": 0, "delta": d, "finish_reason": None}]) for d in deltas]
    events += [event(choices=[{"index": 0, "delta": {}, "finish_reason": "stop"}])]
    events += [event(choices=[], usage=USAGE), b"data: [DONE]\n\n"]

    def handle(request):
        if b'"include_usage"' in request.content:
            return httpx.Response(
                200, content=iter(events), headers={"content-type": "text/event-stream"}
            )
        return httpx.Response(200, content=whole, headers={"content-type": "application/json"})

    http = httpx.Client(transport=httpx.MockTransport(handle))
    return openai.OpenAI(api_key="mock", base_url="http://mock.invalid/v1", http_client=http)


def turn(tag):
    """One tool call and its result: two messages, about 1.5 KB."""
    function = {"name": "tool_0", "arguments": json.dumps({"path": f"src/{tag}.py"})}
    call = {"id": f"call_{tag}", "type": "function", "function": function}
    return [
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": f"{tag}\n" + (PROSE + "\n") * 15},
    ]


def workloads():
    """Map each workload to f(round) -> a function that makes one call."""
    create = mock_client().chat.completions.create
    schema = {
        "type": "object",
        "required": ["path"],
        "properties": {
            p: {"type": "string", "description": PROSE} for p in ("path", "pattern", "mode")
        },
    }
    tools = [
        {
            "type": "function",
            "function": {"name": f"tool_{i}", "description": PROSE, "parameters": schema},
        }
        for i in range(10)
    ]

    def opening(tag):
        return [
            {"role": "system", "content": PROSE},
            {"role": "user", "content": f"Task {tag}. {PROSE}"},
        ]

    def short(n):
        return lambda i: create(model=MODEL, messages=opening(f"{n}_{i}"))

    def stream(n):
        def call(i):
            for _ in create(
                model=MODEL,
                messages=opening(f"{n}_{i}"),
                stream=True,
                stream_options={"include_usage": True},
            ):
                pass

        return call

    def agent(n):
        # A fresh conversation each round. The untimed first call sends 74 messages, the timed
        # ones 76..84, so each timed call brings exactly two messages that nobody has seen before.
        history = opening(n) + [m for t in range(35) for m in turn(f"{n}_{t}")]
        turns = [turn(f"{n}_new{i}") for i in range(BATCH["agent"] + 1)]

        def call(i):
            history.extend(turns[i])
            create(model=MODEL, messages=history, tools=tools)

        return call

    return {"short": short, "agent": agent, "stream": stream}


def bare_span():
    """The floor: an OTel SDK span with 15 attributes. Return (workload, flush)."""
    from opentelemetry.sdk.trace import TracerProvider

    processor, _ = null_pipeline()
    provider = TracerProvider()
    provider.add_span_processor(processor)
    tracer = provider.get_tracer("floor")
    attributes = {f"gen_ai.key{i}": i if i % 2 else f"value{i}" for i in range(15)}

    def call(_):
        with tracer.start_as_current_span("chat", attributes=attributes):
            pass

    return lambda n: call, processor.force_flush


def timed(call, calls, flush):
    """Return (caller, total) microseconds per call, after one untimed call."""
    call(0)
    flush()
    total, caller = time.process_time(), time.thread_time()
    for i in range(1, calls + 1):
        call(i)
    caller = time.thread_time() - caller
    flush()
    total = time.process_time() - total
    return caller / calls * 1e6, total / calls * 1e6


def worker(subject):
    """Answer one JSON command per line of stdin."""
    out = sys.stdout
    sys.stdout = sys.stderr  # so that nothing that a library prints is taken for a reply
    with contextlib.ExitStack() as stack:
        flush, count = instrument(subject, stack)
        jobs = workloads()
        jobs["short"](-1)(0)
        startup = time.process_time()
        for line in sys.stdin:
            name, n = json.loads(line)
            if name == "startup":
                reply = startup * 1e3
            elif name == "count":
                flush()
                reply = count()
            elif name == "versions":
                reply = {d.name: d.version for d in metadata.distributions()}
            elif name == "floor":
                job, flush_floor = bare_span()
                reply = [timed(job(i), 100, flush_floor) for i in range(n)]
            else:
                reply = timed(jobs[name](n), BATCH[name], flush)
            print(json.dumps(reply), file=out, flush=True)


class Worker:
    """A process that runs one subject. Calling it sends a command, and returns the reply."""

    def __init__(self, python, subject):
        # Inherited settings could point an exporter at a real backend.
        env = {
            k: v
            for k, v in os.environ.items()
            if not k.startswith(("OTEL_", "LOGFIRE_", "TRACELOOP_", "OPENAI_", "ANTHROPIC_"))
        }
        self.process = subprocess.Popen(
            [python, __file__, "--worker", "--subject", subject],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env={**env, **ENV},
        )

    def __call__(self, name, n=0):
        print(json.dumps([name, n]), file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline() or sys.exit("the worker died"))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.communicate()


def median_interval(values):
    """Return the median and its distribution-free 95% interval."""
    values = sorted(values)
    k = max(0, math.floor(len(values) / 2 - 0.98 * math.sqrt(len(values))) - 1)
    return [round(v) for v in (statistics.median(values), values[k], values[-1 - k])]


def measure(python, subject, rounds, pairs):
    """Compare the subject with an untraced worker, and return all figures."""
    samples = {name: [] for name in BATCH}
    starts = []
    checks = []
    warmup = 2
    per_pair = math.ceil(rounds / pairs)
    for _ in range(pairs):  # fresh processes, so that one lucky memory layout does not decide
        with Worker(python, "none") as plain, Worker(python, subject) as traced:
            starts.append((plain("startup"), traced("startup")))
            for name in BATCH:
                for n in range(warmup + per_pair):
                    order = [traced, plain]
                    if n % 2:
                        order.reverse()
                    got = {worker: worker(name, n) for worker in order}
                    if n >= warmup:
                        samples[name].append((got[plain], got[traced]))
            checks.append(traced("count"))
            versions = plain("versions")
            floor = plain("floor", 20) if "opentelemetry-sdk" in versions else None
    calls = 1 + (warmup + per_pair) * sum(size + 1 for size in BATCH.values())
    result = {"subject": subject, "versions": versions, "calls": calls, "recorded": checks[-1]}
    result["verified"] = subject == "none" or all(c["with_tokens"] == calls for c in checks)
    result["startup_ms"] = dict(
        zip(("plain", "traced"), (round(min(s)) for s in zip(*starts, strict=True)), strict=True)
    )
    result["floor_us"] = floor and [
        round(statistics.median(f), 1) for f in zip(*floor, strict=True)
    ]
    for name, rows in samples.items():
        result[name] = {
            "plain_us": round(statistics.median(p[1] for p, _ in rows)),
            "caller_us": median_interval([t[0] - p[0] for p, t in rows]),
            "total_us": median_interval([t[1] - p[1] for p, t in rows]),
            "ratio": round(statistics.median(t[1] / p[1] for p, t in rows), 3),
        }
    return result


def show(r):
    print(
        f"{r['subject']}, openai {r['versions']['openai']}: {r['calls']} calls a worker, "
        f"recorded {r['recorded']}: {'ok' if r['verified'] else 'NOT VERIFIED'}"
    )
    print(f"{'us per call':12}{'plain':>8}{'added, caller':>26}{'added, total':>26}{'ratio':>8}")
    for name in BATCH:
        caller, total = ("{} [{}, {}]".format(*r[name][k]) for k in ("caller_us", "total_us"))
        print(f"{name:12}{r[name]['plain_us']:>8}{caller:>26}{total:>26}{r[name]['ratio']:>8}")
    print(f"bare span with 15 attributes, us (caller, total): {r['floor_us']}")
    print(f"CPU ms from start to the end of the first call: {r['startup_ms']}")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--python", default=sys.executable, help="interpreter of the subject's venv"
    )
    parser.add_argument("--subject", choices=SUBJECTS, required=True)
    parser.add_argument("--rounds", type=int, default=60, help="rounds per workload, in all")
    parser.add_argument(
        "--pairs", type=int, default=3, help="worker pairs to spread the rounds over"
    )
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        return worker(args.subject)
    if hasattr(os, "sched_setaffinity"):  # inherited by the workers
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    result = measure(args.python, args.subject, args.rounds, args.pairs)
    if args.json:
        print(json.dumps(result))
    else:
        show(result)
    return 0 if result["verified"] else 1


if __name__ == "__main__":
    sys.exit(main())
