"""Calls through the real SDKs."""

import asyncio
import gzip
import json
import threading
import zlib

import anthropic
import brotli
import httpx
import httpx2
import openai
import pytest

import otel_agent
from otel_agent.base.compression import zstd
from support import replies
from support.provider import HELLO, WITH_USAGE, Raw
from support.replies import Reply
from support.store import tokens

CLAUDE = {"model": "claude-haiku-4-5", "max_tokens": 100}
# API: (the SDK, its method, the request)
APIS = {
    "chat": ("openai", lambda c: c.chat.completions, {"model": "gpt-5", "messages": [HELLO]}),
    "responses": ("openai", lambda c: c.responses, {"model": "gpt-5", "input": "hello"}),
    "messages": ("anthropic", lambda c: c.messages, {**CLAUDE, "messages": [HELLO]}),
}


def create(provider, api, stream, asynchronous=False):
    sdk, resource, request = APIS[api]
    request = request | (WITH_USAGE if stream and api == "chat" else {"stream": stream})

    async def run():
        result = await resource(getattr(provider, f"async_{sdk}")()).create(**request)
        return type(result), [chunk async for chunk in result] if stream else result

    if asynchronous:
        return asyncio.run(run())
    result = resource(getattr(provider, sdk)()).create(**request)
    return type(result), list(result) if stream else result


@pytest.mark.parametrize("asynchronous", [False, True])
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("api", APIS)
def test_a_call_is_recorded_and_the_program_sees_no_difference(
    provider, default_store, api, stream, asynchronous
):
    reply = Reply(
        "Grüße, 世界",
        [("t1", "grep", {"pattern": "x"})],
        "hmm",
        1000,
        50,
        600,
        100,
        30,
        model="served-1",
    )
    provider.script += [reply, reply]
    untraced = create(provider, api, stream, asynchronous)

    otel_agent.init()
    with otel_agent.chat():
        traced = create(provider, api, stream, asynchronous)

    assert traced == untraced
    assert provider.requests[1] == provider.requests[0]
    call = default_store.only_call()
    assert tokens(call) == (300, 50, 600, 100, 30)
    assert call.provider == APIS[api][0]
    assert call.request_model == APIS[api][2]["model"]
    assert call.response_model == "served-1"
    assert call.outcome == "completed"
    assert call.http_status == 200
    assert call.attempt == 1
    assert (
        call.finish_reason
        == {"chat": "tool_calls", "responses": "completed", "messages": "tool_use"}[api]
    )
    assert json.loads(call.tool_requests_json) == [{"id": "t1", "name": "grep"}]
    assert (call.first_chunk_latency_ms is not None) == stream
    assert (call.first_token_latency_ms is not None) == stream
    assert default_store.bodies(call) == (provider.requests[1].body, provider.bodies[1])
    chat = default_store.only_chat()
    assert chat.user_message == "hello"
    assert chat.assistant_message == "Grüße, 世界"


@pytest.mark.parametrize("library", [httpx, httpx2])
def test_plain_clients_over_a_socket(provider, store, library):
    url, body = provider.serve() + "/v1/chat/completions", {"model": "gpt-5", "messages": [HELLO]}

    async def stream():
        async with (
            library.AsyncClient() as client,
            client.stream("POST", url, json=body | WITH_USAGE) as response,
        ):
            return [line async for line in response.aiter_lines()]

    assert library.post(url, json=body).elapsed.total_seconds() > 0
    assert "data: [DONE]" in asyncio.run(stream())
    assert [(call.outcome, call.output_tokens) for call in store.calls()] == [("completed", 20)] * 2


def test_chunks_reach_the_program_as_they_arrive(provider, store):
    seen_by_the_program, waited = threading.Event(), []
    chunks = replies.openai_chat(Reply("one two"), {"model": "gpt-5", **WITH_USAGE})
    provider.stream([*chunks[:2], lambda: waited.append(seen_by_the_program.wait(30)), *chunks[2:]])
    client = openai.OpenAI(api_key="mock", base_url=provider.serve())

    for chunk in client.chat.completions.create(model="gpt-5", messages=[HELLO], **WITH_USAGE):
        if chunk.choices and chunk.choices[0].delta.content == "one ":
            seen_by_the_program.set()

    assert waited == [True]
    assert store.only_chat().assistant_message == "one two"


def test_the_first_token_is_not_the_first_chunk(provider, store, monkeypatch):
    now = [1_800_000_000 * 10**9]
    monkeypatch.setattr("time.time_ns", lambda: now[0])

    def wait(ms):
        return lambda: now.__setitem__(0, now[0] + ms * 10**6)

    role, word, *rest = replies.openai_chat(Reply("word"), {"model": "gpt-5", **WITH_USAGE})
    provider.stream([wait(100), role, wait(250), word, wait(400), *rest])

    with otel_agent.chat():
        wait(30)()
        list(provider.ask(**WITH_USAGE))

    call, chat = store.only_call(), store.only_chat()
    assert call.first_chunk_latency_ms == 100
    assert call.first_token_latency_ms == 350
    assert call.latency_ms == 750
    assert chat.first_chunk_latency_ms == 130
    assert chat.first_token_latency_ms == 380
    assert chat.latency_ms == 780
    assert chat.ts == "2027-01-15T08:00:00.000Z"
    assert call.ts == "2027-01-15T08:00:00.030Z"


@pytest.mark.parametrize(
    ("encoding", "compress"),
    [
        ("gzip", gzip.compress),
        ("deflate", zlib.compress),
        ("br", brotli.compress),
        ("zstd", zstd.compress),
    ],
)
def test_compressed_responses(provider, store, encoding, compress):
    plain = b"".join(replies.openai_chat(Reply("packed"), {"model": "gpt-5", **WITH_USAGE}))
    packed = compress(plain)
    headers = {"content-type": "text/event-stream", "content-encoding": encoding}
    provider.script.append(
        Raw([packed[i : i + 7] for i in range(0, len(packed), 7)], headers=headers)
    )

    list(provider.ask(**WITH_USAGE))

    assert store.only_call().output_tokens == 20
    assert store.bodies(store.only_call())[1] == plain


@pytest.mark.parametrize("sdk", ["openai", "anthropic"])
def test_each_retry_is_a_call_of_the_same_chat(provider, store, sdk):
    provider.fail(429, "slow down")
    provider.script.append(httpx2.ConnectError("refused"))
    provider.reply("at last")
    _, resource, request = APIS["chat" if sdk == "openai" else "messages"]

    resource(getattr(provider, sdk)(max_retries=2)).create(**request)

    assert [
        (c.attempt, c.outcome, c.http_status, c.error, c.input_tokens) for c in store.calls()
    ] == [
        (1, "error", 429, "429: slow down", None),
        (2, "error", None, "ConnectError: refused", None),
        (3, "completed", 200, None, 100),
    ]
    chat = store.only_chat()
    assert chat.status == "ok"
    assert chat.error is None
    assert chat.llm_calls_count == 3
    assert chat.unpriced_calls == 0


def test_a_timeout_may_have_been_billed(provider, store):
    provider.script.append(httpx2.ReadTimeout("too slow"))

    with pytest.raises(openai.APITimeoutError):
        provider.ask()

    chat = store.only_chat()
    assert chat.status == "error"
    assert chat.estimated_cost_usd is None
    assert chat.unpriced_calls == 1


def test_an_error_reaches_the_program_as_itself(provider, store):
    provider.fail(400, "max_tokens is too large")

    with pytest.raises(anthropic.BadRequestError, match="max_tokens is too large"):
        create(provider, "messages", stream=True)

    assert store.only_call().error == "400: max_tokens is too large"
    assert store.only_chat().status == "error"
    assert store.only_chat().success == 0


@pytest.mark.slow
def test_a_truncated_response_is_retried_exactly_as_often_as_untraced(provider, default_store):
    def requests_made():
        provider.requests.clear()
        provider.model = lambda _: Raw([b'{"id": ', httpx2.RemoteProtocolError("cut")])
        with pytest.raises(openai.APIConnectionError):
            provider.openai(max_retries=2).chat.completions.create(model="gpt-5", messages=[HELLO])
        return len(provider.requests)

    untraced = requests_made()
    otel_agent.init()

    assert requests_made() == untraced == len(default_store.calls())


def test_raw_and_parsed_forms_have_their_tokens(provider, store):
    completions, request = provider.openai().chat.completions, APIS["chat"][2]

    assert completions.with_raw_response.create(**request).parse().usage.total_tokens == 120
    with completions.with_streaming_response.create(**request) as response:
        assert response.parse().choices[0].message.content == "ok"
    with completions.with_streaming_response.create(**request, **WITH_USAGE) as response:
        assert "data: [DONE]" in list(response.iter_lines())
    assert completions.parse(**request).choices[0].message.content == "ok"
    with completions.stream(**request, stream_options={"include_usage": True}) as stream:
        assert stream.get_final_completion().choices[0].message.content == "ok"
    with provider.openai().responses.stream(**APIS["responses"][2]) as stream:
        assert stream.get_final_response().output_text == "ok"
    with provider.anthropic().messages.stream(**APIS["messages"][2]) as stream:
        assert stream.get_final_text() == "ok"

    assert [(c.outcome, c.input_tokens, c.output_tokens) for c in store.calls()] == [
        ("completed", 100, 20)
    ] * 7


def test_messages_from_a_generator_or_changed_later_are_recorded_as_sent(provider, store):
    message = {"role": "user", "content": "as it was"}

    provider.openai().chat.completions.create(model="gpt-5", messages=(m for m in [message]))
    message["content"] = "changed"

    assert json.loads(provider.requests[0].body)["messages"] == [
        {"role": "user", "content": "as it was"}
    ]
    assert store.bodies(store.only_call())[0] == provider.requests[0].body
    assert store.only_chat().user_message == "as it was"


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/threads/t1/messages", {"role": "user", "content": "hi"}),
        ("/v1/messages/count_tokens", {**CLAUDE, "messages": [HELLO]}),
        ("/forms/7/responses", {"input": "five stars"}),
        ("/orders", {"model": "gpt-5", "messages": []}),
    ],
)
def test_other_traffic_is_not_recorded(provider, store, path, body):
    provider.script.append(Raw([b"{}"]))

    assert provider.http().post(f"http://api.invalid{path}", json=body).json() == {}
    assert store.chats() == []


def test_a_request_body_that_is_a_stream_is_left_to_the_client(provider, store):
    body = json.dumps(APIS["chat"][2]).encode()

    httpx2.post(
        provider.serve() + "/v1/chat/completions",
        content=iter([body]),
        headers={"content-length": str(len(body))},
    )

    assert provider.requests[0].body == body
    assert store.only_call().request_model is None
    assert store.only_call().output_tokens == 20


def test_a_transport_that_forwards_through_another_client_counts_once(provider, store):
    inner = provider.http()
    outer = httpx2.Client(transport=httpx2.MockTransport(inner.send))

    provider.openai(http_client=outer).chat.completions.create(**APIS["chat"][2])

    assert store.only_call().output_tokens == 20


def test_a_fault_of_ours_does_not_reach_the_program(provider, store, faults, monkeypatch):
    monkeypatch.setattr("otel_agent.protocols.reader.BodyReader.feed", lambda *_: 1 / 0)

    assert provider.ask().choices[0].message.content == "ok"

    assert store.only_chat().unpriced_calls == 1
    assert "ZeroDivisionError" in faults.pop()


@pytest.mark.parametrize("library", [httpx, httpx2])
def test_the_private_method_that_we_hook_is_there_and_is_put_back(library):
    classes = (library.Client, library.AsyncClient)
    originals = [vars(c)["_send_single_request"] for c in classes]

    otel_agent.init()
    assert [c._send_single_request.__wrapped__ for c in classes] == originals
    otel_agent.shutdown()
    assert [c._send_single_request for c in classes] == originals


def test_a_client_without_that_method_gets_a_warning(monkeypatch, caplog):
    monkeypatch.delattr(httpx.Client, "_send_single_request")

    otel_agent.init()

    assert "skipped httpx: this version has no Client._send_single_request" in caplog.text
