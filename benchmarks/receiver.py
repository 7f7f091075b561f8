"""How fast OTLP is received, as a share of only decoding and inserting the same spans.

    python benchmarks/receiver.py [--profile] [--also CHECKOUT MODULE]

Both sides run in this process on the same protobuf bodies, and are timed by their CPU. The baseline
parses each body, turns each span's attributes into JSON, and inserts one row for each span into a
plain SQLite table, with one transaction for each body. `--also` then measures another checkout in
that checkout's `.venv`, given the module that has its `Receiver`.
"""

import argparse
import contextlib
import cProfile
import importlib
import json
import os
import pstats
import sqlite3
import subprocess
import tempfile
import time
from collections.abc import Callable
from typing import Any

import httpx2
import openai
from openinference.instrumentation.openai import OpenAIInstrumentor
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import Tracer

from large_store import chance, prose
from otel_agent import settings
from server import exports

ROUNDS = 3  # the fastest counts, since other work on the machine only ever adds time
GENAI_SPANS_IN_A_BODY = 256
OPENINFERENCE_SPANS_IN_A_BODY = 128
GENAI_TRACES = 100
OPENINFERENCE_AGENTS = 23
TOOL_CALLS_OF_AN_AGENT = 10

Store = Callable[[bytes], object]


def genai_bodies() -> list[bytes]:
    """Return exports of agents with 9 steps, whose spans have 5 KB of text each."""
    return exports(GENAI_TRACES, steps=9, batch=GENAI_SPANS_IN_A_BODY)


def openinference_bodies() -> list[bytes]:
    """Return what OpenInference exports for agents that resend a growing history."""
    finished = InMemorySpanExporter()
    provider = TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(finished))
    instrumentor = OpenAIInstrumentor()
    instrumentor.instrument(tracer_provider=provider)
    http_client = httpx2.Client(transport=httpx2.MockTransport(mock_model))
    client = openai.OpenAI(api_key="unused", http_client=http_client)
    system_prompt = prose(300)
    tools = [tool_definition(name) for name in ("read_file", "write_file", "grep", "run", "ask")]
    for _ in range(OPENINFERENCE_AGENTS):
        run_agent(client, provider.get_tracer("agent"), system_prompt, tools)
    instrumentor.uninstrument()

    spans = finished.get_finished_spans()
    starts = range(0, len(spans), OPENINFERENCE_SPANS_IN_A_BODY)
    batches = [spans[start : start + starts.step] for start in starts]
    return [encode_spans(batch).SerializeToString() for batch in batches]


def tool_definition(name: str) -> dict[str, Any]:
    parameters = {"type": "object", "properties": {"path": {"type": "string"}}}
    function = {"name": name, "description": prose(30), "parameters": parameters}
    return {"type": "function", "function": function}


def mock_model(request: httpx2.Request) -> httpx2.Response:
    """Ask for one more tool, until the conversation has enough results. Then answer."""
    messages = json.loads(request.content)["messages"]
    results = [message for message in messages if message["role"] == "tool"]
    if len(results) < TOOL_CALLS_OF_AN_AGENT:
        function = {"name": "read_file", "arguments": json.dumps({"path": prose(3)})}
        call = {"id": f"call_{chance.getrandbits(96):x}", "type": "function", "function": function}
        message = {"role": "assistant", "content": None, "tool_calls": [call]}
        finish_reason = "tool_calls"
    else:
        message = {"role": "assistant", "content": prose(120)}
        finish_reason = "stop"
    completion = {
        "id": f"chatcmpl-{chance.getrandbits(96):x}",
        "object": "chat.completion",
        "created": 0,
        "model": "gpt-5",
        "choices": [{"index": 0, "message": message, "finish_reason": finish_reason}],
        "usage": {"prompt_tokens": len(request.content) // 4, "completion_tokens": 40},
    }
    return httpx2.Response(200, json=completion)


def run_agent(client: openai.OpenAI, tracer: Tracer, system_prompt: str, tools: list[Any]) -> None:
    task = prose(40)
    messages = [{"role": "system", "content": system_prompt}, {"role": "user", "content": task}]
    agent = {"openinference.span.kind": "AGENT", "input.value": task}
    with tracer.start_as_current_span("agent", attributes=agent) as span:
        while True:
            completion = client.chat.completions.create(
                model="gpt-5", messages=messages, tools=tools
            )
            reply = completion.choices[0].message
            if not reply.tool_calls:
                span.set_attribute("output.value", reply.content)
                return
            call = reply.tool_calls[0]
            result = prose(150)
            tool = {
                "openinference.span.kind": "TOOL",
                "tool.name": call.function.name,
                "input.value": call.function.arguments,
                "output.value": result,
            }
            tracer.start_span(call.function.name, attributes=tool).end()
            messages.append(reply.model_dump(exclude_none=True))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})


def spans_in(body: bytes) -> list[Any]:
    spans = []
    for sender in ExportTraceServiceRequest.FromString(body).resource_spans:
        for group in sender.scope_spans:
            spans.extend(group.spans)
    return spans


def plain_value(value: Any) -> Any:
    kind = value.WhichOneof("value")
    if kind == "array_value":
        return [plain_value(item) for item in value.array_value.values]
    return getattr(value, kind)


def open_baseline(folder: str, stack: contextlib.ExitStack) -> Store:
    """Return a function that only decodes a body and inserts its spans."""
    database = sqlite3.connect(f"{folder}/baseline.sqlite")
    stack.callback(database.close)
    database.execute("PRAGMA journal_mode = WAL")  # as the store has it
    database.execute("PRAGMA synchronous = NORMAL")
    database.execute("CREATE TABLE spans (trace, span, parent, name, start, end, attributes)")

    def store(body: bytes) -> None:
        rows = []
        for span in spans_in(body):
            attributes = {pair.key: plain_value(pair.value) for pair in span.attributes}
            ids = (span.trace_id.hex(), span.span_id.hex(), span.parent_span_id.hex())
            times = (span.start_time_unix_nano, span.end_time_unix_nano)
            rows.append((*ids, span.name, *times, json.dumps(attributes)))
        with database:
            database.executemany("INSERT INTO spans VALUES (?, ?, ?, ?, ?, ?, ?)", rows)

    return store


def open_receiver(folder: str, module: str) -> Store:
    """Return a function that gives a body to the real receiver."""
    db = f"{folder}/evals.sqlite"
    receiver = importlib.import_module(module).Receiver(settings.load({"db": db}), db)

    def store(body: bytes) -> None:
        warning = receiver.store("traces", "application/x-protobuf", body)
        assert not warning, warning

    return store


def cpu_seconds(store: Store, bodies: list[bytes]) -> float:
    """Time all bodies but the first, which pays for imports and for making the tables."""
    store(bodies[0])
    start = time.process_time()
    for body in bodies[1:]:
        store(body)
    return time.process_time() - start


def compare(name: str, bodies: list[bytes], module: str) -> None:
    baseline_times = []
    receiver_times = []
    for _ in range(ROUNDS):
        with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
            baseline_times.append(cpu_seconds(open_baseline(folder, stack), bodies))
            receiver_times.append(cpu_seconds(open_receiver(folder, module), bodies))
    spans = sum(len(spans_in(body)) for body in bodies[1:])
    baseline_rate = spans / min(baseline_times)
    receiver_rate = spans / min(receiver_times)
    share = receiver_rate / baseline_rate
    print(f"{name:<20}{receiver_rate:10.0f}{baseline_rate:10.0f}{share:8.2f}")


def profile(bodies: list[bytes], module: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        store = open_receiver(folder, module)
        store(bodies[0])
        with cProfile.Profile(time.process_time) as profiler:
            for body in bodies[1:]:
                store(body)
    pstats.Stats(profiler).strip_dirs().sort_stats("cumulative").print_stats(60)


def measure_checkout(checkout: str, module: str) -> None:
    """Run this file on another checkout's code, with that checkout's benchmarks to import from."""
    print(f"\nIn {checkout}:", flush=True)
    command = [f"{checkout}/.venv/bin/python", "-P", __file__, "--module", module]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": f"{checkout}/benchmarks"}, check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--module", default="otel_agent.receiver.otlp.endpoint")
    parser.add_argument(
        "--profile", action="store_true", help="show where the receiver's time goes"
    )
    parser.add_argument("--also", nargs=2, metavar=("CHECKOUT", "MODULE"))
    options = parser.parse_args()
    workloads = {"GenAI conventions": genai_bodies(), "OpenInference": openinference_bodies()}
    print(f"{'spans a CPU second':<20}{'receiver':>10}{'baseline':>10}{'share':>8}")
    for name, bodies in workloads.items():
        compare(name, bodies, options.module)
        if options.profile:
            profile(bodies, options.module)
    if options.also:
        measure_checkout(*options.also)


if __name__ == "__main__":
    main()
