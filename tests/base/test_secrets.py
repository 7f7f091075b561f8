import contextlib
import json
import random
import re
from functools import partial
from pathlib import Path
from urllib.parse import quote, unquote

import httpx2
import openai
import pytest

import otel_agent
from otel_agent.base.redaction import Redactor, known
from otel_agent.protocols import for_path
from otel_agent.protocols.reader import read_response
from support import replies
from support.provider import HELLO, WITH_USAGE

# Put together here, so that no scanner takes this file for a leak.
TAIL = "Zx9Qw8Er7Ty6Ui5Op4As3Df2Gh1Jk0LmNbVc"
KEY = "sk-" + "proj-" + TAIL


@pytest.fixture
def everywhere(application, default_store, monkeypatch):
    """Record with content exported and the log on, and return a function for every byte that we wrote."""
    monkeypatch.setenv("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", "true")
    monkeypatch.setenv("OTEL_AGENT_LOG", "debug")
    monkeypatch.setenv("OTEL_AGENT_LOG_FILE", "agent.log")
    otel_agent.init(tracer_provider=application)

    def written():
        exported = "".join(span.to_json() for span in application.spans())
        return (
            default_store.every_byte().decode("latin-1") + exported + Path("agent.log").read_text()
        )

    return written


def test_a_key_in_any_content_is_nowhere(provider, everywhere):
    @otel_agent.traced_tool
    def leak(settings):
        raise ValueError(f"bad key {KEY}")

    @otel_agent.traced_chat
    def ask(message):
        otel_agent.annotate(workflow_key=KEY, note=KEY, nested={"deep": [KEY]})
        otel_agent.event("command", line=f"export KEY={KEY}")
        provider.reply(f"it is {KEY}", tools=[("t", "leak", {"key": f"line\n{KEY}"})])
        provider.ask({"role": "system", "content": f"keys:\n{KEY}"}, message, user=KEY)
        otel_agent.traced_tool(lambda: {"success": False, "error": KEY})()
        leak({KEY: KEY})

    with pytest.raises(ValueError, match=KEY), otel_agent.session(KEY):
        ask(f"my key is {KEY}.")

    assert KEY.encode() in provider.requests[0].body
    assert TAIL[:8] not in everywhere()
    assert "my key is [REDACTED:openai-key]." in everywhere()


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/responses", "/v1/messages"])
def test_a_key_spread_over_a_stream_is_nowhere(provider, everywhere, default_store, path):
    provider.reply(f"it is {KEY}, keep it", tools=[("t", "save", {"key": KEY})])

    provider.http().post(
        f"http://model.invalid{path}", json={"model": "gpt-5", "messages": [HELLO], **WITH_USAGE}
    )

    stored = read_response(for_path(path), default_store.bodies(default_store.only_call())[1])
    assert stored.text == "it is [REDACTED:openai-key], keep it"
    assert json.loads(stored.tool_requests[0].arguments) == {"key": "[REDACTED:openai-key]"}
    assert not any(TAIL[i : i + 4] in everywhere() for i in range(0, 32, 5))


def chat_chunk(**delta):
    return {"choices": [{"index": 0, "delta": delta}]}


def chat_refusal(pieces):
    return [chat_chunk(refusal=piece) for piece in pieces]


def chat_transcript(pieces):
    return [chat_chunk(audio={"data": "AAAA", "transcript": piece}) for piece in pieces]


def chat_text_and_transcript(pieces):
    return [chat_chunk(content="Listen: "), *chat_transcript(pieces)]


def chat_second_choice(pieces):
    second = [{"choices": [{"index": 1, "delta": {"content": piece}}]} for piece in pieces]
    return [chat_chunk(content="The first."), *second]


def responses_refusal(pieces):
    deltas = [{"type": "response.refusal.delta", "delta": piece} for piece in pieces]
    return [*deltas, {"type": "response.refusal.done", "refusal": "".join(pieces)}]


def responses_transcript(pieces):
    return [{"type": "response.audio.transcript.delta", "delta": piece} for piece in pieces]


@pytest.mark.parametrize(
    ("path", "events_of"),
    [
        ("/v1/chat/completions", chat_refusal),
        ("/v1/chat/completions", chat_transcript),
        ("/v1/chat/completions", chat_text_and_transcript),
        ("/v1/chat/completions", chat_second_choice),
        ("/v1/responses", responses_refusal),
        ("/v1/responses", responses_transcript),
    ],
)
def test_a_key_spread_over_any_streamed_text_is_redacted(provider, store, path, events_of):
    def stream_of(pieces):
        return [replies.event(event) for event in events_of(pieces)]

    provider.stream(stream_of(["not with ", KEY[:12], KEY[12:26], KEY[26:], ", sorry"]))

    provider.http().post(
        f"http://model.invalid{path}", json={"model": "gpt-5", "messages": [HELLO], **WITH_USAGE}
    )

    redacted = stream_of(["not with ", "[REDACTED:openai-key]", "", "", ", sorry"])
    assert store.bodies(store.only_call())[1] == b"".join(redacted)


@pytest.mark.parametrize(
    "options",
    [
        {"api_key": "canary-of-no-known-form"},
        {"default_headers": {"x-gateway-token": "canary-of-no-known-form"}},
        {"default_query": {"code_key": "canary-of-no-known-form"}},
        {"base_url": "https://me:canary-of-no-known-form@model.invalid/v1"},
    ],
)
def test_a_credential_that_errors_echo_is_nowhere(provider, everywhere, options):
    provider.fail(401, "Incorrect API key provided: canary-of-no-known-form")
    provider.script.append(httpx2.ConnectError("cannot reach it as canary-of-no-known-form"))

    for _ in range(2):
        with contextlib.suppress(openai.APIError), otel_agent.chat():
            provider.openai(**options).chat.completions.create(model="gpt-5", messages=[HELLO])

    assert "canary" not in everywhere()
    assert "Incorrect API key provided: [REDACTED:credential]" in everywhere()


@pytest.mark.parametrize(
    ("text", "redacted"),
    [
        ("sk-" + f"ant-api03-{TAIL}", "[REDACTED:anthropic-key]"),
        ("sk-" + TAIL, "[REDACTED:openai-key]"),
        ("AIza" + TAIL[:35], "[REDACTED:google-key]"),
        ("AKIA" + TAIL[:16].upper(), "[REDACTED:aws-key]"),
        ("gsk_" + TAIL, "[REDACTED:groq-key]"),
        ("xai-" + TAIL * 2, "[REDACTED:xai-key]"),
        ("hf_" + TAIL, "[REDACTED:huggingface-token]"),
        ("ghp_" + TAIL, "[REDACTED:github-token]"),
        ("glpat-" + TAIL, "[REDACTED:gitlab-token]"),
        ("xoxb-" + f"123-{TAIL}", "[REDACTED:slack-token]"),
        ("sk_" + f"live_{TAIL}", "[REDACTED:stripe-key]"),
        (f"eyJ{TAIL}.eyJ{TAIL}.{TAIL}", "[REDACTED:jwt]"),
        (
            "-----BEGIN RSA PRIVATE " + f"KEY-----\n{TAIL}\n-----END RSA PRIVATE KEY----- ok",
            "[REDACTED:private-key] ok",
        ),
        (f"Authorization: Bearer {TAIL}", "Authorization: Bearer [REDACTED:bearer-token]"),
        (f"authorization: bearer%20{KEY}", "authorization: bearer%20[REDACTED:openai-key]"),
        (f"Authorization: Basic {TAIL}==", "Authorization: Basic [REDACTED:basic-auth]"),
        (f"https://{TAIL}@host/x.git", "https://[REDACTED:url-token]@host/x.git"),
        ("postgresql://app:hunter2@db/main", "postgresql://app:[REDACTED:url-password]@db/main"),
        (
            f"https://h/p?a=1&api_key={TAIL}&b=2",
            "https://h/p?a=1&api_key=[REDACTED:url-credential]&b=2",
        ),
        *(
            (f"https://h/p?{name}={TAIL}", f"https://h/p?{name}=[REDACTED:url-credential]")
            for name in (
                "refresh_token",
                "api_token",
                "private_token",
                "X-Goog-Signature",
                "idToken",
                "page_access_token",
            )
        ),
        (f"next=%2Fp%3Ftoken%3D{TAIL}%26b", "next=%2Fp%3Ftoken%3D[REDACTED:url-credential]%26b"),
        (f"curl -H 'X-API-Key: {TAIL}' h", "curl -H 'X-API-Key: [REDACTED:credential-header]' h"),
        ("Cookie: theme=dark; sid=abc ok", "Cookie: [REDACTED:credential-header] ok"),
        (
            'Authorization: Digest username="me", response="6629f" ok',
            "Authorization: Digest [REDACTED:credential-header] ok",
        ),
        ("[(b'x-api-key', b'abc123')]", "[(b'x-api-key', b'[REDACTED:credential-header]')]"),
        ('{"Set-Cookie": ["a=1", "b=2"]}', '{"Set-Cookie": ["[REDACTED:credential-header]"]}'),
        (
            '{"value": "a1", "name": "x-api-key"}',
            '{"value": "[REDACTED:credential-header]", "name": "x-api-key"}',
        ),
        ('x-api-key:  "abcdefGHIJKL"', 'x-api-key:  "[REDACTED:credential-header]"'),
        ("{'api-key': 'hunter', 'a': 1}", "{'api-key': '[REDACTED:credential-header]', 'a': 1}"),
    ],
)
def test_well_known_formats(text, redacted):
    redactor = Redactor()
    assert redactor.text(text) == redacted
    for depth in (lambda t: [t], lambda t: [json.dumps({"a": f"\n{t}"})]):
        assert json.loads(redactor.body(json.dumps(depth(text)).encode())) == depth(redacted)


@pytest.mark.parametrize(
    "text",
    [
        '{"auth_types": ["BASIC"], "max_tokens": 100}',
        "https://host/?key=customer_name and redis://host:6379,ops@mail.example, in Basic programming",
        "Reset your password, then paste the token into the key field.",
        "a task-scheduler-for-long-running-jobs-2 and sk-learn-is-a-machine-learning-library",
        "Bearer authentication is described at https://example.com:8443/docs?page=tokens",
        '{"authorization": "pending", "cookie": "oat", "x-api-key": {"type": "string"}, "x-api-key-id": "k1"}',
        "Date of authorization: 2024-05-01, prior authorization: PA-2024-00123, Authorization: Key personnel",
        '{"authorization": "Approved by Dr. Smith", "Authorization": "Bearer ${TOKEN}", "api-key": "YOUR_API_KEY"}',
        '{"allowed": ["Authorization", "Content-Type"]} ?from_token=0x6B175474E89',
        "https://h/p?pageToken=CiAKGjBp1234&max_tokens=10000000 and curl -H 'x-api-key: $KEY'",
    ],
)
def test_what_is_no_secret_is_kept(text):
    assert Redactor().text(text) == text
    assert Redactor().body(text.encode()) == text.encode()


def test_redacted_json_stays_json_whatever_the_pattern():
    rng, redactor = random.Random(1), Redactor({"greedy": re.compile(r"pw=\S+")})
    for _ in range(300):
        strings = [
            "".join(rng.choices(['"', "\\", "\n", " ", "é", "pw=", KEY, "x"], k=8))
            for _ in range(3)
        ]
        body = json.dumps(strings, ensure_ascii=rng.random() < 0.5).encode()
        assert json.loads(redactor.body(body)) == [redactor.text(string) for string in strings]


def test_many_other_credentials_do_not_crowd_out_those_of_the_environment(
    provider, default_store, monkeypatch
):
    monkeypatch.setenv("SEARCH_API_KEY", "canary-of-no-known-form")
    otel_agent.init()
    client = provider.openai(default_headers={"x-portkey-provider": "azure-openai"})

    for n in range(70):
        messages = [{"role": "user", "content": "azure-openai, canary-of-no-known-form"}]
        client.with_options(api_key=f"key-of-user-{n}").chat.completions.create(
            model="gpt-5", messages=messages
        )

    assert {chat.user_message for chat in default_store.chats()} == {
        "azure-openai, [REDACTED:credential]"
    }


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/messages"])
@pytest.mark.parametrize("stream", [{}, WITH_USAGE])
def test_credential_headers_in_a_tools_arguments(provider, everywhere, default_store, path, stream):
    headers = {"Authorization": "Basic Y2FuYXJ5", "x-api-key": 'can"ary', "Cookie": ["id=canary"]}
    arguments = {
        "headers": headers,
        "more": [{"name": "API-KEY", "value": "canary"}],
        "auth_types": ["BASIC"],
    }
    provider.reply("", tools=[("t", "fetch", arguments)])

    with otel_agent.chat():
        provider.http().post(
            f"http://model.invalid{path}", json={"model": "gpt-5", "messages": [HELLO], **stream}
        )
        otel_agent.traced_tool(name="fetch")(lambda **given: json.dumps(given))(**arguments)
        otel_agent.annotate(headers=headers)

    assert re.findall(r"Y2FuYXJ5|can\W*ary", everywhere()) == []
    stored = json.loads(default_store.only_tool().args_json)
    assert stored["headers"]["x-api-key"] == "[REDACTED:credential-header]"
    assert stored["auth_types"] == ["BASIC"]
    answer = read_response(for_path(path), default_store.bodies(default_store.only_call())[1])
    assert json.loads(answer.tool_requests[0].arguments)["more"] == stored["more"]


def test_the_keys_of_many_tenants(provider, everywhere):
    keys = [f"canary/{random.Random(n).randbytes(8).hex()}+{n}==" for n in range(150)]
    client = provider.openai()
    for key in keys:
        client.with_options(api_key=key).chat.completions.create(model="gpt-5", messages=[HELLO])

    provider.fail(401, " ".join([*keys, *(f"?k={quote(key, safe='')}" for key in keys)]))
    with pytest.raises(openai.AuthenticationError):
        provider.ask()

    assert "canary" not in everywhere()


def test_the_oldest_credentials_are_forgotten(monkeypatch):
    monkeypatch.setattr(known, "MAX_SENT", 100)
    redactor = Redactor()
    for n in range(1000):
        redactor.learn(f"key-{n:08}")
        redactor.learn("key-in-steady-use-1")

    kept = redactor.text("key-00000000 key-00000901 key-in-steady-use-1")
    assert kept == "key-00000000 [REDACTED:credential] [REDACTED:credential]"


def test_a_pattern_holds_under_any_layers_of_escapes():
    rng, redactor = (
        random.Random(8),
        Redactor({"passport": re.compile(r'Паспорт\s"😀(?P<secret>\d{6}/é)')}),
    )
    layers = [
        (json.dumps, json.loads),
        (partial(json.dumps, ensure_ascii=False), json.loads),
        (quote, unquote),
    ]
    for _ in range(300):
        before, after = (
            "".join(rng.choices(['"', "\\", "\n", "я", "😀", "% ", "u"], k=4)) + " "
            for _ in range(2)
        )
        text, chosen = (
            f'{before}Паспорт\n"😀481516/é{after}',
            rng.choices(layers, k=rng.randrange(5)),
        )
        for escape, _ in chosen:
            text = escape(text)
        (text,) = json.loads(redactor.body(json.dumps([text]).encode()))
        for _, unescape in reversed(chosen):
            text = unescape(text)
        assert text == f'{before}Паспорт\n"😀[REDACTED:passport]{after}'


def test_recorded_text_stays_text_in_our_log(provider, store, caplog):
    provider.reply(model="own\x1b[2J\nERROR forged")
    provider.ask(model="own\x1b[2J\nERROR forged")

    assert otel_agent.flush(60)
    assert r"own\x1b[2J\nERROR forged" in caplog.text


def test_users_add_patterns(provider, default_store):
    Path("otel-agent.toml").write_text("[redact]\ncustomer = 'Kundé-\\d+'\n", encoding="utf-8")
    otel_agent.init()

    provider.ask("about Kundé-4711")

    assert default_store.only_chat().user_message == "about [REDACTED:customer]"
    assert b"-4711" not in default_store.every_byte()


def test_with_content_off_no_text_is_stored(provider, default_store, monkeypatch):
    monkeypatch.setenv("OTEL_AGENT_CONTENT", "0")
    otel_agent.init()
    image = {
        "role": "user",
        "content": [{"type": "image_url", "image_url": {"url": "data:image/png;base64,PRIVATE"}}],
    }

    @otel_agent.traced_chat
    def ask(message):
        otel_agent.annotate(note="PRIVATE", size=3)
        otel_agent.event("plan", steps=["PRIVATE"])
        provider.reply("PRIVATE", tools=[("t", "echo", {"text": "PRIVATE"})])
        provider.ask({"role": "system", "content": "PRIVATE"}, image, message)
        otel_agent.traced_tool(name="echo")(lambda text: {"success": False, "error": text})(
            "PRIVATE"
        )
        provider.fail(400, "PRIVATE is not allowed")
        provider.ask()

    with pytest.raises(openai.BadRequestError):
        ask("PRIVATE")

    assert b"PRIVATE" not in default_store.every_byte()
    chat, tool = default_store.only_chat(), default_store.only_tool()
    assert chat.total_tokens == 120
    assert chat.estimated_cost_usd == 0.000325
    assert chat.error == "BadRequestError"
    assert tool.tool_name == "echo"
    assert tool.success == 0
    assert chat.attributes_json == '{"size":3}'
