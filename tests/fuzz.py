"""Fuzzing with atheris, outside CI.

    PYTHONPATH=tests python tests/fuzz.py TARGET -max_total_time=300

TARGET is protocols, receiver or importer. What it finds belongs in the tests.
"""

import contextlib
import io
import json
import random
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["otel_agent"], enable_loader_override=False):
    from otel_agent import protocols, settings
    from otel_agent.analysis.files import importing
    from otel_agent.analysis.findings import diagnose
    from otel_agent.analysis.reports.report import report
    from otel_agent.analysis.session.tree import Session
    from otel_agent.base.compression import zstd
    from otel_agent.base.redaction import Redactor
    from otel_agent.pricing.prices import Prices
    from otel_agent.protocols.reader import BodyReader
    from otel_agent.receiver.ingest import ReceivedIngest
    from otel_agent.receiver.otlp import messages, splitting
    from otel_agent.store.read import loading, sessions
    from otel_agent.store.write import ingest, transfer

from support import replies
from support.provider import HELLO, WITH_USAGE

PATHS = [
    "/chat/completions",
    "/responses",
    "/messages",
    "/models/m:generateContent",
    "/models/m:streamGenerateContent",
    "/model/m/converse",
    "/model/m/converse-stream",
    "/api/chat",
    "/embeddings",
    "/completions",
]
ODD_VALUES = [
    None,
    True,
    -1,
    0,
    1.5,
    1e300,
    1 << 63,
    1 << 70,
    "",
    "x",
    "\0",
    "\ud83d",
    "{}",
    "[1]",
    [],
    {},
    [None],
    [[]],
    [{}],
]
PRICES = Prices({})


def mutate(data, max_size, seed):
    """Change one line of an input, mostly as JSON: changed bytes seldom get past the parser."""
    rng = random.Random(seed)
    lines = data.split(b"\n")
    number = rng.randrange(len(lines))
    skipped = 1 if number == 0 else 0  # the first byte picks the path or the media type
    start = max(0, lines[number].find(b"{", skipped))
    try:
        document = json.loads(lines[number][start:])
    except (ValueError, RecursionError):
        document = None
    places = places_in(document)
    if not places or rng.random() < 0.3:
        return atheris.Mutate(data, max_size)

    container, key = rng.choice(places)
    other_container, other_key = rng.choice(places)
    replacement = rng.choice([rng.choice(ODD_VALUES), other_container[other_key]])
    container[key] = json.loads(json.dumps(replacement))
    if rng.random() < 0.2:
        del container[key]
    lines[number] = lines[number][:start] + json.dumps(document).encode()
    return b"\n".join(lines)[:max_size]


def places_in(document):
    """Return the container and the key of each value in a JSON document."""
    places = []
    waiting = [document]
    while waiting:
        container = waiting.pop()
        if type(container) is dict:
            keys = list(container)
        elif type(container) is list:
            keys = range(len(container))
        else:
            continue
        for key in keys:
            places.append((container, key))
            waiting.append(container[key])
    return places


def protocols_seeds():
    reply = replies.Reply("one two", tools=[("call_1", "grep", {"q": 1})], cached=10)
    for number, path in enumerate(PATHS):
        path_byte = bytes([ord("0") + number])
        for options in ({}, WITH_USAGE):
            request = {
                "model": "gpt-5",
                "max_tokens": 9,
                "messages": [HELLO],
                "input": [HELLO],
                "prompt": "hi",
                **options,
            }
            yield (
                path_byte
                + json.dumps(request | {"contents": [{"parts": [{"text": "hi"}]}]}).encode()
            )
            with contextlib.suppress(Exception):  # not every path has a scripted reply
                yield path_byte + b"".join(replies.write(reply, path, request)[1])


def protocols_target(data):
    """Read an input as a request body and as a response. Its first byte picks the path."""
    path = PATHS[0]
    if data:
        path = PATHS[(data[0] - ord("0")) % len(PATHS)]
    body = data[1:]
    protocol = protocols.for_path(path)
    request = protocol.read_request(path, body)
    if request:
        request.results_before(request.tail(), 9)
        request.system_text()
        request.newest_user_text()
    read = []
    for size in (len(body) + 1, 1 + len(body) % 61):
        reader = BodyReader(protocol)
        for start in range(0, len(body), size):
            reader.feed(body[start : start + size])
        read.append(reader.finish())
    assert read[0].usage == read[1].usage, "it depends on where the chunks end"
    cost = PRICES.quote("openai", "gpt-5", read[0], 1_800_000_000 * 10**9).cost
    assert cost is None or cost >= 0
    Redactor().stream(body, [read[0].text])


def receiver_seeds():
    def span(number, parent, attributes):
        pairs = [
            {"key": k, "value": {"intValue" if type(v) is int else "stringValue": v}}
            for k, v in attributes.items()
        ]
        times = {
            "startTimeUnixNano": "1800000000000000000",
            "endTimeUnixNano": "1800000001000000000",
        }
        ids = {"traceId": "ab" * 16, "spanId": f"{number:016x}", "parentSpanId": f"{parent:016x}"}
        return (
            ids
            | times
            | {
                "name": "a span",
                "attributes": pairs,
                "status": {"code": 2},
                "events": [{"name": "exception"}],
            }
        )

    said = json.dumps([{"role": "user", "parts": [{"type": "text", "content": "hi"}]}])
    call = {
        "gen_ai.operation.name": "chat",
        "gen_ai.request.model": "gpt-5",
        "gen_ai.usage.input_tokens": 5,
    }
    call |= {
        "gen_ai.usage.output_tokens": 5,
        "gen_ai.input.messages": said,
        "gen_ai.output.messages": said,
    }
    others = {
        "openinference.span.kind": "LLM",
        "llm.token_count.prompt": 5,
        "llm.input_messages.0.message.role": "user",
    }
    older = {
        "gen_ai.system": "openai",
        "llm.request.type": "chat",
        "gen_ai.prompt.0.content": "hi",
        "session.id": "s",
    }
    tool = {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": "grep",
        "gen_ai.tool.call.arguments": "{}",
    }
    for kind in (call, others, older, tool):
        spans = [
            span(1, 0, {"gen_ai.operation.name": "invoke_agent"}),
            span(2, 1, call),
            span(3, 2, kind),
        ]
        yield (
            b" "
            + json.dumps(
                {"resourceSpans": [{"scopeSpans": [{"scope": {"name": "x"}, "spans": spans}]}]}
            ).encode()
        )


def read_everything(store):
    session = Session(store, sessions.latest(store) or "", loading.read_everything(store))
    if session.chats:
        report(session)
        diagnose(session, "")


def receiver_target(data):
    """Store an input as an export. It is JSON if it starts with a space, and else protobuf."""
    media_type = messages.JSON if data[:1] == b" " else messages.PROTOBUF
    spans = []
    try:
        for batch in messages.Export(media_type, "traces").batches(data):
            spans.extend(batch)
    except (ValueError, splitting.TooLarge):
        return
    if spans:
        INGEST.write(spans)
        INGEST.database.read(read_everything)
        for table in transfer.TABLES.values():
            INGEST.database.write(lambda store, table=table: store.execute(table.delete()))


def importer_seeds():
    for path in Path(__file__).parent.glob("released/*/session.jsonl.zst"):
        yield zstd.decompress(path.read_bytes())


def importer_target(data):
    try:
        found = importing.read(io.BufferedReader(io.BytesIO(data)))
    except importing.Damaged:
        return
    with transfer.in_memory(found) as store:
        read_everything(store)


def fail(error):
    raise error


if __name__ == "__main__":
    name, *options = sys.argv[1:]
    ingest.report_fault = fail
    with tempfile.TemporaryDirectory() as folder:
        INGEST = ReceivedIngest(f"{folder}/evals.sqlite", settings.load(), Redactor(), None)
        corpus = Path(folder, "corpus")
        corpus.mkdir()
        for number, seed in enumerate(globals()[f"{name}_seeds"]()):
            (corpus / str(number)).write_bytes(seed)
        arguments = [sys.argv[0], str(corpus), "-max_len=200000", "-len_control=0", *options]
        atheris.Setup(arguments, globals()[f"{name}_target"], custom_mutator=mutate)
        atheris.Fuzz()
