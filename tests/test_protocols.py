"""The parsers, on traffic of our own."""

import json
import random

import pytest

from otel_agent import protocols
from otel_agent.protocols.reader import BodyReader, read_response
from otel_agent.protocols.types import ToolRequest, Usage
from support import replies
from support.provider import WITH_USAGE
from support.replies import Reply, event

PATHS = ["/v1/chat/completions", "/v1/responses", "/v1/messages"]
CHAT = protocols.for_path("/v1/chat/completions")
ODD_VALUES = [None, True, -1, 1.5, 10**30, "", "text", [], [None], [[]], {}, {"type": 7}, [{"type": []}]]


def random_reply(rng):
    def words():
        return "".join(rng.choices('ab "\\\n\r:é世😀\u2028', k=rng.randrange(1, 30)))

    tools = [(f"id{n}", f"tool{n}", {"q": words()}) for n in range(rng.randrange(3))]
    return Reply(words(), tools, words(), 900 + rng.randrange(99), 50 + rng.randrange(9), rng.randrange(800), 0, 7)


def body_of(reply, path, stream):
    return b"".join(replies.write(reply, path, {"model": "m", **(WITH_USAGE if stream else {})})[1])


def mutate(value, rng):
    if rng.random() < 0.08:
        return rng.choice(ODD_VALUES)
    if isinstance(value, dict):
        return {key: mutate(item, rng) for key, item in value.items() if rng.random() > 0.03}
    return [mutate(item, rng) for item in value] if isinstance(value, list) else value


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", PATHS)
def test_chunk_boundaries_and_line_endings_never_change_a_reading(path, stream):
    rng = random.Random(path)
    for _ in range(60):
        reply = random_reply(rng)
        body = body_of(reply, path, stream).replace(b"\n", rng.choice([b"\n", b"\r\n", b"\r"]))
        reader, position = BodyReader(protocols.for_path(path)), 0
        while position < len(body):
            size = rng.choice([0, 1, 2, 17, 400])
            reader.feed(body[position : position + size])
            position += size

        response = reader.finish()

        assert (response.text, response.reasoning, response.error) == (reply.text, reply.reasoning, None)
        assert response.usage == Usage(reply.input, reply.output, reply.cached, 0, 7)
        assert [(r.id, r.name, json.loads(r.arguments)) for r in response.tool_requests] == reply.tools
        assert reader.body == body


@pytest.mark.parametrize("path", PATHS)
def test_a_cut_body_gives_a_part_of_the_text_and_never_a_wrong_count(path):
    reply = random_reply(random.Random(1))
    body = body_of(reply, path, stream=True)
    for end in range(0, len(body), 13):
        response = read_response(protocols.for_path(path), body[:end])

        assert reply.text.startswith(response.text)
        assert response.usage is None or response.usage.output in (None, reply.output)


@pytest.mark.parametrize("path", PATHS)
def test_odd_types_anywhere_give_a_well_typed_reading(path):
    rng, protocol = random.Random(path), protocols.for_path(path)
    for _ in range(500):
        reply = random_reply(rng)
        if rng.random() < 0.5:
            body = json.dumps(mutate(json.loads(body_of(reply, path, False)), rng)).encode()
        else:
            lines = [line[6:] for line in body_of(reply, path, True).split(b"\n") if line.startswith(b"data: {")]
            body = b"".join(event(mutate(json.loads(line), rng)) for line in lines)

        response = read_response(protocol, body)

        assert isinstance(response.text + response.reasoning + (response.model or "") + (response.error or ""), str)
        assert all(isinstance(r.name + r.arguments + (r.id or ""), str) for r in response.tool_requests)
        assert response.usage is None or 0 <= response.usage.uncached_input <= response.usage.input < 1 << 42


def test_comments_and_data_over_several_lines():
    body = b': waiting\n\nid: 1\ndata:{"choices": [{"delta":\ndata: {"content": "hi"}}]}\n\ndata: [DONE]'
    response = read_response(CHAT, body)
    assert (response.text, response.error) == ("hi", None)


def test_json_that_only_pythons_parser_accepts_still_has_its_usage():
    body = rb'{"choices": [{"message": {"content": "a\ud83d"}, "score": NaN}], "usage": {"prompt_tokens": 3, "completion_tokens": 1}}'  # noqa: E501
    response = read_response(CHAT, body)
    assert (response.text, response.usage) == ("a?", Usage(3, 1))


def test_only_the_first_choice_is_the_answer():
    chunks = [{"choices": [{"index": index, "delta": {"content": text}}]} for index, text in enumerate("ab")] * 2
    assert read_response(CHAT, b"".join(map(event, chunks))).text == "aa"


@pytest.mark.parametrize(
    ("deltas", "expected"),
    [
        ([(None, "a", "f", "{}"), (None, "b", "f", "{}")], [("a", "f", "{}"), ("b", "f", "{}")]),
        ([(0, "a", "f", "{}"), (0, "b", "g", "{}")], [("a", "f", "{}"), ("b", "g", "{}")]),
        ([(None, "", "f", "{}"), (None, "", "f", "{}")], [(None, "f", "{}"), (None, "f", "{}")]),
        ([(0, "a", "f", "{"), (0, "a", "f", "}")], [("a", "f", "{}")]),
        (
            [(0, "a", "f", "["), (1, "b", "g", "{"), (0, None, None, "]"), (1, None, None, "}")],
            [("a", "f", "[]"), ("b", "g", "{}")],
        ),
    ],
)
def test_tool_calls_in_irregular_deltas(deltas, expected):
    calls = [
        {"index": index, "id": id, "function": {"name": name, "arguments": piece}} for index, id, name, piece in deltas
    ]
    body = b"".join(event({"choices": [{"delta": {"tool_calls": [call]}}]}) for call in calls)
    assert read_response(CHAT, body).tool_requests == [ToolRequest(*fields) for fields in expected]


@pytest.mark.parametrize(
    "fields",
    [
        {"usage": {"prompt_tokens": 9, "completion_tokens": 2, "num_cached_tokens": 4}},
        {"usage": {"prompt_tokens": 9, "completion_tokens": 2, "prompt_cache_hit_tokens": 4}},
        {
            "x_groq": {
                "usage": {"prompt_tokens": 9, "completion_tokens": 2, "prompt_tokens_details": {"cached_tokens": 4}}
            }
        },
    ],
)
def test_other_providers_places_for_usage(fields):
    assert read_response(CHAT, json.dumps(fields).encode()).usage == Usage(9, 2, 4)


def test_a_gateways_error_page():
    assert read_response(CHAT, b"<h1>Bad gateway</h1>", 502).error == "<h1>Bad gateway</h1>"
    assert read_response(CHAT, b"<h1>Please log in</h1>", 200).error == "the body is not JSON"
