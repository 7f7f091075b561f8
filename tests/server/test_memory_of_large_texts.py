"""Large texts, which one emoji makes four times as large in Python, and bodies that are small until decompressed."""

import base64
import gzip
import json
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from support.memory import (
    MIB,
    PROTOBUF,
    attribute,
    call,
    export,
    field,
    json_export,
    span,
    under_500_mb,
)
from support.processes import eventually, free_ports
from support.provider import Raw

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")]

SECRET = b"sk-ant-api03-" + b"a1B2" * 10
EMOJI, ESCAPED_EMOJI = "😀".encode(), rb"\ud83d\ude00"
USAGE = b'"usage":{"prompt_tokens":1000,"completion_tokens":100}'
TOOL_CALL = (
    b'"tool_calls":[{"id":"call_%d","type":"function","function":{"name":"read","arguments":"{}"}}]'
)
EXPORT = "/opentelemetry.proto.collector.trace.v1.TraceService/Export"


def text(mebibytes, emoji=EMOJI, line=b"a few more words " * 50 + rb"\n"):
    """The inside of a JSON string, with a secret at each end."""
    lines = line * (int(mebibytes * MIB) // len(line))
    return b"%s %s %s %s %s" % (SECRET, emoji, lines, emoji, SECRET)


def message(role, content):
    return b'{"role":"%s","content":"%s"}' % (role, content)


def request(*messages):
    return b'{"model":"gpt-5","messages":[%s]}' % b",".join(messages)


def completion(fields=b'"content":"ok"'):
    return b'{"model":"gpt-5","choices":[{"message":{%s},"finish_reason":"stop"}],%s}' % (
        fields,
        USAGE,
    )


def stream(pieces):
    events = [
        b'{"model":"gpt-5","choices":[{"delta":{"content":"%s"}}]}' % piece for piece in pieces
    ]
    events.append(b'{"model":"gpt-5","choices":[{"delta":{},"finish_reason":"stop"}],%s}' % USAGE)
    return b"".join(b"data: %s\n\n" % event for event in [*events, b"[DONE]"])


def upstream(provider, answer):
    """Serve what `answer()` returns, without parsing or keeping the requests."""
    provider.answer = lambda url, headers, body: answer()
    return provider.serve()


def post(client, body, path="/v1/chat/completions", **headers):
    """Send it until the server has room, as an SDK does. Return the status."""
    while True:
        with client.stream("POST", path, content=body, headers=headers) as response:
            for _ in response.iter_raw():
                pass
        if response.status_code != 503:
            return response.status_code
        time.sleep(0.5)


def at_once(count, send):
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(send, range(count)))


def wait_until_stored(store, calls):
    """Storing takes the most memory, so it must be over before the peak is read."""
    eventually(lambda: len(store.calls()) == calls, seconds=200)


def assert_counted(store, calls):
    assert [(one.input_tokens, one.output_tokens) for one in store.calls()] == [(1000, 100)] * calls


def text_parts(texts):
    return b",".join(b'{"type":"text","text":"%s"}' % one for one in texts)


REQUESTS = {
    "user": lambda: request(message(b"user", text(30, line=b"a table, with commas,"))),
    "escaped": lambda: request(message(b"user", text(30, ESCAPED_EMOJI))),
    "only escapes": lambda: request(message(b"user", text(8, line=ESCAPED_EMOJI + rb"\\n%20"))),
    "half an emoji": lambda: request(message(b"user", text(30, EMOJI + rb"\ud83d"))),
    "system": lambda: request(message(b"system", text(30)), message(b"user", b"Hi")),
    "many messages": lambda: request(
        *[message(b"user", b"%d %s" % (n, text(0.1))) for n in range(300)]
    ),
    "many parts": lambda: request(
        b'{"role":"user","content":[%s]}' % text_parts([EMOJI + b"x" * 500] * 60_000)
    ),
    "largest": lambda: request(message(b"user", text(63.9, EMOJI + rb"\ud83d"))),
}


@pytest.mark.parametrize("kind", REQUESTS)
def test_large_requests_to_the_proxy(kind, provider, default_store):
    body = REQUESTS[kind]()
    packed = gzip.compress(body, 1)

    def send(number):
        if number % 2:
            return post(client, packed, **{"content-encoding": "gzip"})
        return post(client, body)

    with under_500_mb(
        "proxy", "--upstream", upstream(provider, lambda: Raw([completion()]))
    ) as client:
        assert at_once(3, send) == [200] * 3
        wait_until_stored(default_store, 3)

    assert_counted(default_store, 3)
    assert [one.cut for one in default_store.calls()] == [int(kind == "largest")] * 3
    stored = default_store.bodies(default_store.calls()[0])[0]
    assert SECRET not in stored
    assert len(stored) > 4 * MIB


def test_a_large_tool_result_stays_in_its_chat(provider, default_store):
    answers = iter([completion(TOOL_CALL % 1), completion()])
    question = message(b"user", b"Read the log.")
    result = b'{"role":"tool","tool_call_id":"call_1","content":"%s"}' % (EMOJI + b"x" * 30_000_000)

    with under_500_mb(
        "proxy", "--upstream", upstream(provider, lambda: Raw([next(answers)]))
    ) as client:
        assert post(client, request(question)) == 200
        assert (
            post(client, request(question, b'{"role":"assistant",%s}' % (TOOL_CALL % 1), result))
            == 200
        )

    assert default_store.only_chat().user_message == "Read the log."
    (tool,) = default_store.tools()
    kept, _, note = json.loads(tool.result_json).partition("[cut: ")
    assert note == f"{30_000_001 - len(kept)} more characters]"


@pytest.mark.parametrize("status", [200, 500])
def test_many_large_chats_that_wait_for_a_tool_or_a_retry(status, provider, default_store):
    answers = (Raw([completion(TOOL_CALL % number)], status) for number in range(40))

    with under_500_mb("proxy", "--upstream", upstream(provider, lambda: next(answers))) as client:
        for number in range(40):
            assert (
                post(client, request(message(b"user", b"%d %s" % (number, EMOJI + b"x" * 5 * MIB))))
                == status
            )

    assert len(default_store.chats()) == 40
    assert [one.cut for one in default_store.calls()] == [0] * 40


RESPONSES = {
    "text": lambda: completion(b'"content":"%s"' % text(30)),
    "image": lambda: completion(
        b'"content":"%s"' % (base64.b64encode(random.randbytes(22 * MIB)) + ESCAPED_EMOJI)
    ),
    "values": lambda: completion(b'"content":"ok","annotations":[%s{}]' % (b"{}," * 10 * MIB)),
    "endless": lambda: completion(b'"content":"%s"' % text(150)),
    "stream": lambda: stream([SECRET[:20], SECRET[20:] + b" ", *[EMOJI + b"x" * 1000] * 50_000]),
    "one event": lambda: stream([text(30)]),
}


@pytest.mark.parametrize("encoding", ["identity", "gzip"])
@pytest.mark.parametrize("kind", RESPONSES)
def test_large_responses_to_the_proxy(kind, encoding, provider, default_store):
    body = RESPONSES[kind]()
    if encoding == "gzip":
        body = gzip.compress(body, 1)
    answer = Raw([body], headers={"content-encoding": encoding})

    with under_500_mb("proxy", "--upstream", upstream(provider, lambda: answer)) as client:
        assert (
            at_once(6, lambda number: post(client, request(message(b"user", b"%d" % number))))
            == [200] * 6
        )
        wait_until_stored(default_store, 6)

    assert_counted(default_store, 6)
    for one in default_store.calls():
        assert SECRET not in default_store.bodies(one)[1]


def large_call(number, mebibytes, emoji=EMOJI):
    return call(
        number,
        b'[{"role":"user","parts":[{"type":"text","content":"%s"}]}]' % text(mebibytes, emoji),
    )


def large_tool(number, mebibytes):
    result = attribute(b"gen_ai.tool.call.result", text(mebibytes))
    return span(number, attribute(b"gen_ai.operation.name", b"execute_tool") + result)


def large_answer(number, operation):
    messages = b'[{"role":"assistant","parts":[{"type":"text","content":"%s"}]}]' % text(15.5)
    return span(
        number,
        attribute(b"gen_ai.operation.name", operation)
        + attribute(b"gen_ai.output.messages", messages),
    )


SPANS = {
    "answers": lambda number: large_answer(number, b"chat"),
    "agents": lambda number: large_answer(number, b"invoke_agent"),
    "whole calls": lambda number: large_call(number, 7.9),
    "calls": lambda number: large_call(number, 15.5),
    "escaped": lambda number: large_call(number, 15.5, ESCAPED_EMOJI),
    "tools": lambda number: large_tool(number, 15.5),
    "others": lambda number: span(number, attribute(b"note", text(15.5))),
}


@pytest.mark.parametrize("kind", SPANS)
def test_large_spans_over_http(kind, default_store):
    padding = field(
        15, bytes(31 * MIB)
    )  # a field that OTLP does not have, which fills the room but is quick to skip
    bodies = [gzip.compress(export(SPANS[kind](1) + SPANS[kind](2)) + padding, 1)]
    bodies += [export(span(number)) + padding for number in (3, 4)]

    def send(number):
        headers = {"content-type": PROTOBUF, "content-encoding": "identity" if number else "gzip"}
        return post(client, bodies[number], "/v1/traces", **headers)

    with under_500_mb("serve") as client:
        assert at_once(3, send) == [200] * 3

    table = {"tools": "tool_calls", "others": "spans", "agents": "llm_chats"}.get(kind, "llm_calls")
    assert (
        len(default_store.query(f"SELECT id FROM {table} WHERE span_id < '0000000000000003'")) == 2
    )


def test_large_spans_in_json(default_store):
    def one(number):
        messages = b'[{"role":"user","parts":[{"type":"text","content":"%s"}]}]' % text(14.5)
        values = {"gen_ai.operation.name": "chat", "gen_ai.input.messages": messages.decode()}
        attributes = [
            {"key": key, "value": {"stringValue": value}} for key, value in values.items()
        ]
        fields = {
            "traceId": f"{number:032x}",
            "spanId": f"{number:016x}",
            "name": "\ud83d",
            "attributes": attributes,
        }
        return json.dumps(fields).encode()

    with under_500_mb("serve") as client:
        body = json_export(b",".join(map(one, range(1, 5))))
        assert post(client, body, "/v1/traces", **{"content-type": "application/json"}) == 200

    assert len(default_store.calls()) == 4


@pytest.mark.parametrize("compression", [grpc.Compression.NoCompression, grpc.Compression.Gzip])
def test_many_senders_over_grpc(compression, default_store):
    def send(sender):
        body = export(large_call(1 + sender, 0.01 if sender % 8 else 15.5))
        body += field(
            15, bytes(16 * MIB - len(body) - 10)
        )  # up to the limit, with a field that OTLP does not have
        while True:
            try:
                return export_over_grpc(body)
            except grpc.RpcError as error:
                if error.code() != grpc.StatusCode.UNAVAILABLE:
                    raise
                time.sleep(0.5)

    def export_over_grpc(body):
        options = [("grpc.use_local_subchannel_pool", 1)]  # a connection for each sender
        with grpc.insecure_channel(f"127.0.0.1:{port}", options, compression) as channel:
            return channel.unary_unary(EXPORT)(body)

    (port,) = free_ports(1)
    with under_500_mb("serve", "--grpc-port", port):
        answers = at_once(16, send)
        with pytest.raises(grpc.RpcError, match="RESOURCE_EXHAUSTED"):
            export_over_grpc(field(1, bytes(600 * MIB)))

    assert [b"texts that hold an emoji were cut" in answer for answer in answers] == (
        [True] + [False] * 7
    ) * 2
    assert sorted(one.cut for one in default_store.calls()) == [0] * 14 + [1] * 2
