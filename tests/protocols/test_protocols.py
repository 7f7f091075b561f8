"""The parsers, on traffic of our own."""

import json
import random

import pytest

from otel_agent import protocols
from otel_agent.protocols import BY_NAME
from otel_agent.protocols.framing import AwsEventStream, JsonLines, ServerSentEvents
from otel_agent.protocols.lenient_json import obj
from otel_agent.protocols.reader import BodyReader, read_response
from otel_agent.protocols.types import ToolRequest, Usage
from support import replies
from support.provider import WITH_USAGE, Raw
from support.replies import Reply, event

GEMINI, BEDROCK, OLLAMA = "/models/m:generateContent", "/model/m/converse", "/api/chat"
PATHS = [
    "/v1/chat/completions",
    "/v1/responses",
    "/v1/messages",
    "/model/m/invoke",
    GEMINI,
    BEDROCK,
    OLLAMA,
]
CHAT = protocols.for_path("/v1/chat/completions")
ODD_VALUES = [
    None,
    True,
    -1,
    1.5,
    10**30,
    "",
    "text",
    [],
    [None],
    [[]],
    {},
    {"type": 7},
    [{"type": []}],
]


def random_reply(rng):
    def words():
        return "".join(rng.choices('ab "\\\n\r:é世😀\u2028', k=rng.randrange(1, 30)))

    tools = [(f"id{n}", f"tool{n}", {"q": words()}) for n in range(rng.randrange(3))]
    return Reply(
        words(),
        tools,
        words(),
        900 + rng.randrange(99),
        50 + rng.randrange(9),
        rng.randrange(800),
        0,
        7,
    )


def body_of(reply, path, stream):
    return b"".join(replies.write(reply, path, {"model": "m", **(WITH_USAGE if stream else {})})[1])


def expected_details(reply, path):
    """Cache read, cache write and reasoning, as far as the protocol has them."""
    return (
        0 if path == OLLAMA else reply.cached,
        0,
        0 if path in (OLLAMA, BEDROCK) else reply.thoughts,
    )


def events_of(body):
    framing = {b"\0": AwsEventStream, b"{": JsonLines}.get(body[:1], ServerSentEvents)()
    return [json.loads(data) for data in framing.feed(body) if data.startswith(b"{")]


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
        body = body_of(reply, path, stream)
        if body.startswith((b"data", b"event")):
            body = body.replace(b"\n", rng.choice([b"\n", b"\r\n", b"\r"]))
        reader, position = BodyReader(protocols.for_path(path)), 0
        while position < len(body):
            size = rng.choice([0, 1, 2, 17, 400])
            reader.feed(body[position : position + size])
            position += size

        response = reader.finish()

        assert response.text == reply.text
        assert response.reasoning == reply.reasoning
        assert response.error is None
        assert response.usage == Usage(reply.input, reply.output, *expected_details(reply, path))
        tools = [
            (None if path == OLLAMA else id, name, arguments) for id, name, arguments in reply.tools
        ]
        assert [(r.id, r.name, json.loads(r.arguments)) for r in response.tool_requests] == tools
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
            body = b"".join(
                event(mutate(data, rng)) for data in events_of(body_of(reply, path, True))
            )

        response = read_response(protocol, body)

        assert isinstance(
            response.text + response.reasoning + (response.model or "") + (response.error or ""),
            str,
        )
        assert all(
            isinstance(r.name + r.arguments + (r.id or ""), str) for r in response.tool_requests
        )
        assert (
            response.usage is None
            or 0 <= response.usage.uncached_input <= response.usage.input < 1 << 42
        )


@pytest.mark.parametrize("path", [*PATHS, "/v1/embeddings"])
def test_no_body_raises_into_the_program(provider, store, path):
    rng, client = random.Random(path), provider.http()
    parts = [
        {"type": "text", "text": "a"},
        {"type": "tool_result", "tool_use_id": "id0", "content": []},
    ]
    parts += [
        {"toolResult": {"toolUseId": "id0", "content": [{"json": 1}]}},
        {"functionResponse": {"name": "tool0"}},
    ]
    turns = [
        {"role": role, "content": parts, "parts": parts, "tool_call_id": "id0"}
        for role in ("user", "model", "tool")
    ]
    fields = {
        "messages": turns,
        "input": turns,
        "contents": turns,
        "system": parts,
        "systemInstruction": turns[0],
    }
    for _ in range(150):
        body = bytearray(body_of(random_reply(rng), path, rng.random() < 0.7))
        for _ in range(rng.randrange(4)):
            at = rng.randrange(len(body) + 1)
            body[at : at + rng.choice([0, 1, 50, 10**6])] = rng.choice(
                [b"", b"[" * 3000, rng.randbytes(3)]
            )
        request = obj(mutate(fields, rng)) | {"model": "m", "anthropic_version": "1"}
        provider.script.append(Raw([bytes(body)], rng.choice([200, 200, 200, 400, 500])))

        assert client.post(f"http://model.invalid{path}", json=request).content == body

    # The `faults` fixture also fails the test if the guard had to hide an error.
    assert len(store.calls()) > 100


def test_comments_and_data_over_several_lines():
    body = b': waiting\n\nid: 1\ndata:{"choices": [{"delta":\ndata: {"content": "hi"}}]}\n\ndata: [DONE]'
    response = read_response(CHAT, body)
    assert response.text == "hi"
    assert response.error is None


def test_json_that_only_pythons_parser_accepts_still_has_its_usage():
    body = rb'{"choices": [{"message": {"content": "a\ud83d"}, "score": NaN}], "usage": {"prompt_tokens": 3, "completion_tokens": 1}}'  # noqa: E501
    response = read_response(CHAT, body)
    assert response.text == "a?"
    assert response.usage == Usage(3, 1)


def test_only_the_first_choice_is_the_answer():
    chunks = [
        {"choices": [{"index": index, "delta": {"content": text}}]}
        for index, text in enumerate("ab")
    ] * 2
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
        {"index": index, "id": id, "function": {"name": name, "arguments": piece}}
        for index, id, name, piece in deltas
    ]
    body = b"".join(event({"choices": [{"delta": {"tool_calls": [call]}}]}) for call in calls)
    assert read_response(CHAT, body).tool_requests == [ToolRequest(*fields) for fields in expected]


@pytest.mark.parametrize(
    "fields",
    [
        {"usage": {"prompt_tokens": 9, "completion_tokens": 2, "cache_read_input_tokens": 4}},
        {
            "usage": {
                "prompt_tokens": 5,
                "completion_tokens": 2,
                "total_tokens": 11,
                "cache_read_input_tokens": 4,
            }
        },
        {"usage": {"prompt_tokens": 9, "completion_tokens": 2, "num_cached_tokens": 4}},
        {"usage": {"prompt_tokens": 9, "completion_tokens": 2, "prompt_cache_hit_tokens": 4}},
        {
            "x_groq": {
                "usage": {
                    "prompt_tokens": 9,
                    "completion_tokens": 2,
                    "prompt_tokens_details": {"cached_tokens": 4},
                }
            }
        },
    ],
)
def test_other_providers_places_for_usage(fields):
    assert read_response(CHAT, json.dumps(fields).encode()).usage == Usage(9, 2, 4)


def test_a_gateways_error_page():
    assert read_response(CHAT, b"<h1>Bad gateway</h1>", 502).error == "<h1>Bad gateway</h1>"
    assert read_response(CHAT, b"<h1>Please log in</h1>", 200).error == "the body is not JSON"


def chat_stream(*deltas):
    body = b"".join(
        b"data: %s\n\n" % json.dumps({"choices": [{"index": 0, "delta": one}]}).encode()
        for one in deltas
    )
    return read_response(BY_NAME["openai-chat"], body + b"data: [DONE]\n\n")


@pytest.mark.parametrize(
    ("pieces", "asked"),
    [
        ([("a", "{}"), ("b", "{}")], [("a", "{}"), ("b", "{}")]),
        ([("a", '{"n":1}'), ("a", '{"n":2}')], [("a", '{"n":1}'), ("a", '{"n":2}')]),
        (
            [("a", ""), ("", "{}"), ("a", ""), ("", '{"n"'), ("", ":2}")],
            [("a", "{}"), ("a", '{"n":2}')],
        ),
        ([("a", ""), ("b", "")], [("a", ""), ("b", "")]),
        ([("a", '{"n":"{}'), ("a", '{}"}')], [("a", '{"n":"{}{}"}')]),
    ],
)
def test_streamed_tool_calls_with_one_index_and_no_ids(pieces, asked):
    calls = [
        {"index": 0, "id": "", "type": "function", "function": {"name": n, "arguments": a}}
        for n, a in pieces
    ]
    response = chat_stream(*({"tool_calls": [call]} for call in calls))
    assert [(one.name, one.arguments) for one in response.tool_requests] == asked


def test_a_spoken_answer_shows_its_transcript():
    whole = json.dumps(
        {"choices": [{"message": {"audio": {"data": "UklGRg==", "transcript": "It will rain."}}}]}
    )
    streamed = chat_stream(
        {"audio": {"transcript": "It will"}},
        {"audio": {"data": "Ukl"}},
        {"audio": {"transcript": " rain."}},
    )
    assert read_response(BY_NAME["openai-chat"], whole.encode()).text == "It will rain."
    assert streamed.text == "It will rain."


@pytest.mark.parametrize("name", protocols.BY_NAME)
def test_no_protocol_fails_on_fields_of_any_type(name):
    """The keys are those that the billed endpoints, Cohere and Interactions read."""
    rng = random.Random(name)
    protocol = protocols.BY_NAME[name]
    words = (
        "usage meta billed_units input_tokens total_input_tokens seconds duration predictions "
        "outputs model text answers response steps type event_type delta message content index step "
        "interaction status input prompt query file tool_calls usageMetadata promptTokenCount"
    )
    keys = words.split()

    def value(depth):
        kind = rng.randrange(3 if depth else 1)
        if kind == 0:
            return rng.choice([None, True, 0, -1, 7, 1e300, "", "step.delta", "function_call"])
        if kind == 1:
            return [value(depth - 1) for _ in range(2)]
        return document(depth - 1)

    def document(depth):
        return {key: value(depth) for key in rng.sample(keys, 9)}

    for _ in range(60):
        body = json.dumps(document(2)).encode()
        request = protocol.read_request("", body)
        if request:
            assert type(request.tail()) is list
        for form in (body, b"data: %s\n\n" % body):
            assert type(read_response(protocol, form).text) is str
