"""POST /v1/traces, as the OTLP specification has it."""

import gzip
import itertools
import json
import random
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from google.rpc.status_pb2 import Status
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans

import otel_agent
from otel_agent.analysis.pages import analytics
from support import cli
from support.store import tokens
from support.web import Site, outline

pytestmark = pytest.mark.both_stores

JSON, PROTOBUF = "application/json", "application/x-protobuf"
CALL = {
    "gen_ai.operation.name": "chat",
    "gen_ai.provider.name": "openai",
    "gen_ai.request.model": "gpt-5",
    "gen_ai.usage.input_tokens": 1000,
    "gen_ai.usage.cache_read.input_tokens": 800,
    "gen_ai.usage.output_tokens": 100,
}
AGENT = {"gen_ai.operation.name": "invoke_agent"}
TOOL = {"gen_ai.operation.name": "execute_tool"}
OLDER = {
    "gen_ai.system": "openai",
    "gen_ai.request.model": "gpt-5",
    "gen_ai.usage.prompt_tokens": 1000,
    "gen_ai.usage.cache_read_input_tokens": 800,
    "gen_ai.usage.completion_tokens": 100,
}


def pairs(attributes):
    return [
        {
            "key": key,
            "value": {"intValue": str(value)} if type(value) is int else {"stringValue": value},
        }
        for key, value in attributes.items()
    ]


def span(number, name, attributes=None, parent=None, **fields):
    """As a sender in another language writes it."""
    return {
        "traceId": "5B8EFFF798038103D269B633813FC60C",
        "spanId": f"{number:016x}",
        "parentSpanId": f"{parent:016x}" if parent else "",
        "name": name,
        "kind": 1,
        "startTimeUnixNano": str(1_790_000_000_000_000_000 + number * 10**7),
        "endTimeUnixNano": 1_790_000_001_000_000_000,
        "attributes": pairs(attributes or {}),
        "aFieldOfTheFuture": True,
    } | fields


def export(*spans):
    group = {"scope": {"name": "theirs"}, "spans": spans}
    return json.dumps(
        {
            "resourceSpans": [
                {"resource": {"attributes": pairs({"service.name": "shop"})}, "scopeSpans": [group]}
            ]
        }
    ).encode()


def post(site, body, media_type=JSON, **headers):
    return site.post("/v1/traces", content=body, headers={"content-type": media_type, **headers})


def packed(site, body, media_type=JSON):
    return post(site, body, media_type, **{"content-encoding": "gzip"})


@pytest.mark.parametrize("gzipped", [False, True])
@pytest.mark.parametrize("media_type", [JSON, f"{JSON}; charset=utf-8", PROTOBUF])
def test_the_answer_comes_after_the_commit(site, default_store, application, media_type, gzipped):
    application.get_tracer("theirs").start_span("chat", attributes=CALL).end()
    is_json = media_type != PROTOBUF
    body = (
        export(span(1, "chat", CALL))
        if is_json
        else encode_spans(application.spans()).SerializeToString()
    )

    response = (
        packed(site, gzip.compress(body), media_type) if gzipped else post(site, body, media_type)
    )

    assert response.status_code == 200
    assert response.content == (b"{}" if is_json else b"")
    assert response.headers["content-type"] == (JSON if is_json else PROTOBUF)
    chat = default_store.only_chat()
    assert tokens(chat) == (200, 100, 800, 0, 0)
    assert chat.estimated_cost_usd == 0.00135


@pytest.mark.parametrize("seed", range(6))
def test_spans_out_of_order_and_twice(site, default_store, seed):
    spans = [
        span(1, "GET /ask", {"session.id": "visit"}),
        span(2, "invoke_agent lead", {"gen_ai.operation.name": "invoke_agent"}, 1),
        span(3, "chat", CALL, 2),
        span(
            4,
            "execute_tool",
            {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": "lookup"},
            2,
        ),
        span(
            5,
            "SELECT orders",
            {"db.system.name": "postgresql"},
            4,
            status={"code": 2, "message": "timeout"},
        ),
        span(6, "chat", OLDER, 2),
    ] * 2
    random.Random(seed).shuffle(spans)

    for one in spans:
        assert post(site, export(one)).json() == {}

    chat = default_store.only_chat()
    assert chat.trace_id == "5b8efff798038103d269b633813fc60c"
    assert chat.session_id == "visit"
    assert chat.llm_calls_count == 2
    assert chat.tool_calls_count == 1
    assert chat.estimated_cost_usd == 0.0027
    steps = site.data(f"/chats/{chat.id}")["steps"]
    assert outline(steps) == [
        {"GET /ask": [{"lead": ["gpt-5", {"lookup": ["SELECT orders"]}, "gpt-5"]}]}
    ]
    key = steps[0]["steps"][0]["steps"][1]["steps"][0]["key"]
    assert "Error timeout db.system.name postgresql" in site.words(f"/chats/{chat.id}", step=key)


@pytest.mark.parametrize(
    ("attributes", "events"),
    [
        (
            {
                "gen_ai.prompt.0.role": "user",
                "gen_ai.prompt.0.content": "asked",
                "gen_ai.completion.0.content": "said",
            },
            {},
        ),
        (
            {
                "gen_ai.prompt": '[{"role": "user", "content": "asked"}]',
                "gen_ai.completion": "said",
            },
            {},
        ),
        (
            {},
            {
                "gen_ai.content.prompt": {"gen_ai.prompt": "asked"},
                "gen_ai.content.completion": {"gen_ai.completion": "said"},
            },
        ),
        (
            {},
            {
                "gen_ai.user.message": {"content": "asked"},
                "gen_ai.choice": {"message": '{"content": "said"}'},
            },
        ),
    ],
    ids=["numbered", "whole", "content events", "message events"],
)
def test_older_conventions(site, default_store, attributes, events):
    listed = [{"name": name, "attributes": pairs(fields)} for name, fields in events.items()]

    post(site, export(span(1, "openai.chat", OLDER | attributes, events=listed)))

    chat = default_store.only_chat()
    assert chat.user_message == "asked"
    assert chat.assistant_message == "said"
    assert chat.estimated_cost_usd == 0.00135


def test_secrets_are_redacted_here_too(site, default_store):
    key = "sk-proj-" + "a1B2" * 12

    post(
        site,
        export(
            span(1, f"get {key}", {"note": key}), span(2, "chat", OLDER | {"gen_ai.prompt": key}, 1)
        ),
    )

    assert default_store.only_chat().user_message.startswith("[REDACTED")
    assert key.encode() not in default_store.every_byte()


def test_a_span_without_ids_is_a_partial_success(site, default_store):
    response = post(
        site,
        export(span(1, "chat", CALL), span(2, "chat", CALL, traceId=""), span(0, "chat", CALL)),
    )

    assert response.json()["partialSuccess"]["rejectedSpans"] == "2"
    assert default_store.only_chat().llm_calls_count == 1


def test_odd_values_cost_no_span(site, default_store):
    chance = random.Random(1)
    odd = [
        *(
            {"stringValue": text}
            for text in ("", "\0", "[1]", '[{"parts": 3}]', '{"a": [{}]}', "1e999", "null")
        ),
        *({"intValue": number} for number in ("-5", str((1 << 63) - 1))),
        *({"doubleValue": number} for number in ("NaN", "Infinity", 1.5)),
        *(
            {"boolValue": True},
            {"bytesValue": "AAE="},
            {},
            {"arrayValue": {"values": [{}, {"intValue": 1}]}},
        ),
        {"kvlistValue": {"values": [{"key": "role", "value": {"intValue": 1}}]}},
    ]
    names = """gen_ai.input.messages gen_ai.output.messages gen_ai.system_instructions gen_ai.response.finish_reasons
        gen_ai.response.id gen_ai.tool.name gen_ai.tool.call.arguments gen_ai.tool.call.result gen_ai.agent.name
        gen_ai.tool.definitions gen_ai.prompt session.id operation.cost server.address server.port input.value
        output.value llm.model_name llm.token_count.prompt llm.invocation_parameters llm.input_messages.0.message.role
    """
    names = [*names.split(), *CALL]
    kinds = [
        CALL,
        OLDER,
        *({"gen_ai.operation.name": name} for name in ("invoke_agent", "execute_tool")),
    ]
    kinds += [{"openinference.span.kind": kind} for kind in ("LLM", "TOOL", "AGENT", "CHAIN")]
    spans = []
    for number in range(1, 601):
        spans.append(
            span(
                number,
                "odd",
                chance.choice(kinds),
                chance.randrange(601),
                traceId=f"{number % 20 + 1:032x}",
            )
        )
        spans[-1]["attributes"] += [
            {"key": name, "value": chance.choice(odd)} for name in chance.sample(names, 4)
        ]

    assert post(site, export(*spans)).json() == {}

    for path in (
        "/",
        "/analytics",
        "/logs",
        *(f"/chats/{chat.id}" for chat in default_store.chats()[::8]),
    ):
        site.words(path)


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"{",
        b"[]",
        b"\xff",
        b'{"resourceSpans": 3}',
        b'{"resourceSpans": [3]}',
        export(span(1, "x", traceId="zz")),
    ],
)
def test_malformed_json(site, body):
    response = post(site, body)
    assert response.status_code == 400
    assert "not an OTLP export" in response.json()["message"]


def test_other_refusals(site):
    garbled = post(site, b"\x0a\xff", PROTOBUF)

    assert garbled.status_code == 400
    assert "not an OTLP export" in Status.FromString(garbled.content).message
    assert [packed(site, body).status_code for body in (b"{}", gzip.compress(b"{}")[:-4])] == [
        400,
        400,
    ]
    assert post(site, b"{}", "text/plain").status_code == 415
    assert site.get("/v1/traces").status_code == 405
    assert not Path("logs").exists()


def test_too_much_once_unpacked_or_in_chunks(site):
    mebibyte = b" " * (1 << 20)

    assert packed(site, gzip.compress(mebibyte) * 10_000).status_code == 413
    assert post(site, iter([mebibyte] * 65)).json() == {
        "message": "The body is over the limit of 64 MiB."
    }


def test_too_long_a_body_is_refused_before_it_is_sent(server):
    with socket.create_connection(("127.0.0.1", int(server.rpartition(":")[2]))) as connection:
        connection.sendall(
            b"POST /v1/traces HTTP/1.1\r\nhost: localhost\r\ncontent-length: 9999999999\r\n\r\n"
        )
        assert connection.recv(12) == b"HTTP/1.1 413"


def test_when_the_store_cannot_be_written_the_sender_is_told_to_retry():
    Path("notes.txt").write_text("hello " * 100)

    response = post(Site(otel_agent.evals_app("notes.txt")), export(span(1, "chat", CALL)))

    assert response.status_code == 503
    assert response.headers["retry-after"] == "2"
    assert Path("notes.txt").read_text() == "hello " * 100


def test_until_its_agent_comes_a_chat_has_no_status_and_then_keeps_its_address(site, default_store):
    post(site, export(span(2, "chat", CALL, 1)))
    early = default_store.only_chat()
    post(site, export(span(1, "lead", AGENT, status={"code": 2, "message": "boom"})))

    late = default_store.only_chat()
    assert early.status == "unknown"
    assert late.status == "error"
    assert late.error == "boom"
    assert late.id == early.id


def test_without_an_agent_the_root_decides_and_the_feed_keeps_up(site, default_store):
    post(site, export(span(1, "GET /ask"), span(2, "chat", CALL, 1)))
    post(site, export(span(3, "chat", CALL, 1), span(4, "tool", TOOL, 1, status={"code": 2})))

    assert default_store.only_chat().status == "ok"
    assert site.data("/logs")["entries"][0]["chat"]["cost_usd"] == 0.0027


def test_a_hosted_agents_own_usage_counts_until_calls_come(site, default_store):
    post(site, export(span(1, "hosted", CALL | AGENT)))
    assert default_store.only_chat().estimated_cost_usd == 0.00135

    post(
        site,
        export(
            span(2, "chat", CALL | {"gen_ai.usage.output_tokens": 0}, 1),
            span(1, "hosted", CALL | AGENT),
        ),
    )

    assert default_store.only_chat().llm_calls_count == 1
    assert default_store.only_chat().estimated_cost_usd == 0.00035
    assert outline(site.data("/chats/1")["steps"]) == [{"hosted": ["gpt-5"]}]


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))), ids=str)
def test_a_frameworks_call_around_a_retry(site, default_store, order):
    refused = {
        "gen_ai.operation.name": "chat",
        "gen_ai.request.model": "gpt-5",
        "http.response.status_code": 429,
    }
    spans = [
        span(1, "theirs", CALL),
        span(2, "first", refused, 1, status={"code": 2}),
        span(3, "second", CALL, 1),
    ]

    for index in order:
        post(site, export(spans[index]))

    assert default_store.only_chat().llm_calls_count == 2
    assert default_store.only_chat().estimated_cost_usd == 0.00135


def test_an_embedding_inside_a_call_and_other_kinds_of_span(site, default_store):
    retrieval = {"gen_ai.operation.name": "retrieval", "gen_ai.retrieval.query.text": "cut \ud83d"}
    embedding = {
        "gen_ai.operation.name": "embeddings",
        "gen_ai.system": "openai",
        "gen_ai.usage.input_tokens": 10,
    }

    post(
        site,
        export(
            span(1, "chat", CALL), span(2, "embed", embedding, 1), span(3, "find", retrieval, 1)
        ),
    )

    assert default_store.only_chat().total_tokens == 1110
    assert "Query cut ?" in site.words("/chats/1", step="span-1")


def test_half_a_surrogate_pair_in_a_key(site, default_store):
    post(site, export(span(1, "chat", CALL), span(2, "find", {"cut \ud83d": "x"}, 1)))

    assert (
        default_store.query("SELECT attributes_json FROM spans")[0].attributes_json
        == '{"cut ?":"x"}'
    )


def test_a_slow_statistics_query_holds_up_neither_ingest_nor_other_pages(site, monkeypatch):
    begun, go_on, real = threading.Event(), threading.Event(), analytics.analytics

    def slow(*arguments):
        real(*arguments)
        begun.set()
        assert go_on.wait(60)
        return real(*arguments)

    monkeypatch.setattr(analytics, "analytics", slow)
    post(site, export(span(1, "chat", CALL)))
    with site, ThreadPoolExecutor(1) as pool:  # one event loop for all requests, as in a server
        statistics = pool.submit(site.data, "/analytics")
        assert begun.wait(60)
        post(site, export(span(2, "chat", CALL, 1) | {"traceId": "cd" * 16}))
        assert len(site.data("/chats")["chats"]) == 2
        assert not statistics.done()
        go_on.set()

        assert statistics.result()["total"]["chats"] == 1


def test_events_beyond_the_limit_are_reported_to_the_sender_and_in_the_store(site, default_store):
    answer = post(site, export(span(1, "busy", events=[{"name": "tick"}] * 1200))).json()

    message = "a span keeps only its last 1,000 events, so 200 were dropped"
    assert answer == {"partialSuccess": {"rejectedSpans": "0", "errorMessage": message}}
    assert len(default_store.query("SELECT id FROM spans WHERE name = 'tick'")) == 1000
    (note,) = default_store.query(
        "SELECT attributes_json FROM spans WHERE name = 'otel_agent.events_dropped'"
    )
    assert json.loads(note.attributes_json) == {"count": 200, "limit": 1000}
    assert "200 spans" in cli.command("doctor", status=1).stdout


@pytest.mark.both_stores
def test_a_large_message_with_an_emoji_is_stored_as_text(site, default_store):
    messages = [{"role": "user", "parts": [{"type": "text", "content": "😀" + "x" * 2_000_000}]}]
    attributes = {"gen_ai.operation.name": "chat", "gen_ai.input.messages": json.dumps(messages)}

    post(site, export(span(1, "chat", attributes)))
    post(site, export(span(2, "chat", attributes)))

    (stored,) = default_store.query("SELECT json FROM messages")
    assert type(stored.json) is str
    assert [json.loads(stored.json)] == messages
