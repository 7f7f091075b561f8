"""Whole exchanges: our own samples, and real traffic, which is under other licences and lives beside the checkout."""

import base64
import contextlib
import gzip
import json
import random
from urllib.parse import unquote, urlsplit

import anthropic
import openai
import pytest

from otel_agent import protocols
from otel_agent.protocols.reader import BodyReader
from support import samples
from support.processes import shared
from support.provider import Raw

PROTOCOLS = [
    "openai-chat",
    "openai-responses",
    "anthropic-messages",
    "openai-embeddings",
    "gemini",
    "bedrock-converse",
]
COUNTS = ["input", "output", "cache_read", "cache_write", "reasoning"]


def recordings(source, protocol):
    if source == "ours":
        return samples.of(protocol)
    found = [
        json.loads(line)
        for line in shared(f"recordings/{protocol}.jsonl").read_bytes().splitlines()
    ]
    assert found
    return found


def body_of(recording):
    body = recording["response"]["body"]
    return base64.b64decode(body) if recording["response"].get("base64") else body.encode()


def cut(data, rng):
    points = sorted(rng.randrange(len(data) + 1) for _ in range(rng.choice([1, 5, 200])))
    return [data[start:end] for start, end in zip([0, *points], [*points, len(data)], strict=True)]


@pytest.mark.parametrize("encoding", ["", "gzip"])
@pytest.mark.parametrize(
    ("source", "name"),
    [
        *(("ours", name) for name in [*PROTOCOLS, "openai-completions", "ollama-chat"]),
        *(("shared", name) for name in PROTOCOLS),
    ],
)
def test_every_recording_reads_as_expected(source, name, encoding):
    rng = random.Random(1)
    for recording in recordings(source, name) * 3:
        path = unquote(urlsplit(recording["request"]["url"]).path)
        expected = dict(recording["expect"])
        protocol = protocols.for_path(path)
        request = protocol.read_request(path, json.dumps(recording["request"]["body"]).encode())
        reader = BodyReader(protocol, recording["response"]["status"], encoding)
        for chunk in cut(
            gzip.compress(body_of(recording)) if encoding else body_of(recording), rng
        ):
            reader.feed(chunk)

        response = reader.finish()

        stated = expected.pop("reported_cost_usd")
        if '"is_byok":true' in recording["response"]["body"].replace(" ", ""):
            assert response.stated_cost > stated, recording["id"]
        else:
            assert response.stated_cost == stated, recording["id"]
        assert protocol.name == name, recording["id"]
        assert request.stream == recording["stream"], recording["id"]
        assert expected == {
            "request_model": request.model,
            "response_model": response.model,
            **{f"{count}_tokens": getattr(response.usage, count, None) for count in COUNTS},
            "text": response.text,
            "tool_calls": response.function_requests,
            "error": response.error is not None,
        }, recording["id"]


@pytest.mark.parametrize("name", PROTOCOLS[:3])
@pytest.mark.parametrize("source", ["ours", "shared"])
def test_every_recording_through_its_sdk_into_the_store(provider, store, source, name):
    rng, recorded = random.Random(2), recordings(source, name)
    method, required = {
        "openai-chat": (provider.openai().chat.completions.create, {"model": "", "messages": []}),
        "openai-responses": (provider.openai().responses.create, {}),
        "anthropic-messages": (
            provider.anthropic().messages.create,
            {"model": "", "messages": [], "max_tokens": 1},
        ),
    }[name]
    for recording in recorded:
        response = recording["response"]
        headers = {"content-type": response["content_type"], "content-encoding": "gzip"}
        provider.script.append(
            Raw(cut(gzip.compress(body_of(recording)), rng), response["status"], headers)
        )
        with contextlib.suppress(openai.APIError, anthropic.APIError):
            result = method(
                **required, stream=recording["stream"], extra_body=recording["request"]["body"]
            )
            if recording["stream"]:
                list(result)

    for recording, call, sent in zip(recorded, store.calls(), provider.requests, strict=True):
        expected = recording["expect"]
        assert call.outcome == ("error" if expected["error"] else "completed"), recording["id"]
        for field in [
            "request_model",
            "response_model",
            *(f"{count}_tokens" for count in COUNTS[1:]),
        ]:
            assert getattr(call, field) == expected[field], recording["id"]
        if expected["input_tokens"] is not None:
            uncached = expected["input_tokens"] - call.cache_read_tokens - call.cache_write_tokens
            assert call.input_tokens == max(0, uncached), recording["id"]
        assert json.loads(call.tool_requests_json) == expected["tool_calls"], recording["id"]
        request_body, response_body = store.bodies(call)
        assert request_body == sent.body, recording["id"]
        # An SDK stops at the last event or at an error, and may leave what follows unread.
        whole = body_of(recording)
        needed = whole.rstrip().removesuffix(b"data: [DONE]" if expected["error"] else b"").rstrip()
        assert whole.startswith(response_body), recording["id"]
        assert response_body.startswith(needed), recording["id"]
