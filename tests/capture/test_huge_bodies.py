"""Bodies past every limit reach the program whole. What is stored of them is bounded, and marked."""

import hashlib
import itertools
import json
import tracemalloc

import httpx2
import pytest

from support import replies
from support.provider import HELLO, WITH_USAGE
from support.replies import Reply
from support.sdks import CHAT

MB = 1_000_000


def post(path, request, chunks):
    """Return what the program got, as a hash, and the most memory that was in use."""
    transport = httpx2.MockTransport(lambda _: httpx2.Response(200, content=chunks))
    got = hashlib.sha256()
    tracemalloc.start()
    try:
        with httpx2.Client(transport=transport).stream(
            "POST", f"http://model.invalid/v1{path}", json=request
        ) as sent:
            for chunk in sent.iter_raw():
                got.update(chunk)
        return got.digest(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def digest(chunks):
    whole = hashlib.sha256()
    for chunk in chunks:
        whole.update(chunk)
    return whole.digest()


@pytest.mark.parametrize("indent", [None, 2])
def test_a_response_of_100_mb_keeps_its_usage(store, indent):
    vectors = [{"index": 0, "embedding": ["@", 0.5], "usage": {"prompt_tokens": 1}}]
    document = {
        "model": "text-embedding-3-small",
        "data": vectors,
        "usage": {"prompt_tokens": 5000, "total_tokens": 5000},
    }
    head, end = json.dumps(document, indent=indent).encode().split(b'"@",')
    chunks = [head, *[b"0.0123456," * (MB // 10)] * 100, end]

    got, _ = post(
        "/embeddings", {"model": "text-embedding-3-small", "input": "hello"}, iter(chunks)
    )

    call = store.only_call()
    assert got == digest(chunks)
    assert call.cut == 1
    assert call.outcome == "completed"
    assert call.input_tokens == 5000
    assert call.response_model == "text-embedding-3-small"
    assert call.estimated_cost_usd == 0.0001
    assert len(store.bodies(call)[1]) == 32 << 20


@pytest.mark.slow
def test_a_request_of_100_mb(provider, store):
    provider.ask("x" * 100 * MB)

    chat, call = store.only_chat(), store.only_call()
    assert len(provider.requests[0].body) > 100 * MB
    assert call.cut == 1
    assert chat.total_tokens == 120
    assert len(store.bodies(call)[0]) == 32 << 20
    assert chat.user_message[10 * MB :] == "[cut: 90000000 more characters]"


@pytest.mark.slow
@pytest.mark.parametrize("path", ["/chat/completions", "/messages"])
def test_memory_does_not_grow_with_an_endless_stream(store, path):
    request = CHAT | WITH_USAGE | {"max_tokens": 1, "messages": [HELLO]}
    events = replies.write(Reply("one @ three"), path, request)[1]
    at = next(number for number, event in enumerate(events) if b"@" in event)
    filler = events[at].replace(b"@", b"word " * 20_000)

    def stream(megabytes):
        return itertools.chain(
            events[:at], itertools.repeat(filler, megabytes * 10), events[at + 1 :]
        )

    _, short = post(path, request, stream(150))
    assert store.only_call().cut
    got, long = post(path, request, stream(600))

    assert got == digest(stream(600))
    assert long < 1.2 * short
    assert [(call.cut, call.outcome, call.output_tokens) for call in store.calls()] == [
        (1, "completed", 20)
    ] * 2


@pytest.mark.slow
def test_a_cut_body_gives_no_figure_that_its_middle_could_change(store):
    (whole,) = replies.write(Reply("@"), "/responses", CHAT)[1]
    events = replies.write(Reply("one @ three"), "/messages", CHAT | WITH_USAGE)[1]
    at = next(number for number, event in enumerate(events) if b"@" in event)

    post(
        "/responses",
        {"model": "gpt-5", "input": "hello"},
        iter([whole.replace(b"@", b"x" * 40 * MB)]),
    )
    post(
        "/messages",
        CHAT | WITH_USAGE | {"max_tokens": 1},
        iter([*events[:at], events[at].replace(b"@", b"x" * 40 * MB)]),
    )

    unread, broken = store.calls()
    assert unread.output_tokens == 20
    assert unread.estimated_cost_usd is None
    assert unread.unpriced == 1
    assert broken.outcome == "error"
    assert broken.output_tokens is None
