"""`otel-agent proxy`, between real SDKs and a scripted provider."""

import contextlib
import gzip
import http.client
import json
import shutil
import socket
import threading
import time
from pathlib import Path

import anthropic
import httpx2
import openai
import pytest
from google import genai

import otel_agent
from support import cli, replies
from support.agent import Agent, runaway
from support.processes import eventually, free_ports, missing_service, run
from support.provider import HELLO, WITH_USAGE, Provider, Raw
from support.replies import Reply
from support.sdks import CHAT, CLAUDE, GEMINI
from support.web import proxy

CLIENTS_KEY, PROVIDERS_KEY, TOKEN = (
    "canary-of-the-client-1",
    "canary-of-the-provider-2",
    "a-long-admin-token",
)
ADMIN = {"authorization": f"Bearer {TOKEN}"}
HOLDING = {"OTEL_AGENT_ADMIN_TOKEN": TOKEN, "PROVIDERS_KEY": PROVIDERS_KEY}


def clients(url, key=CLIENTS_KEY, **options):
    return (
        openai.OpenAI(base_url=f"{url}/v1", api_key=key, **options),
        anthropic.Anthropic(base_url=url, api_key=key, **options),
        genai.Client(api_key=key, http_options={"base_url": url}),
    )


def completion(*choices, **more):
    return json.dumps({"model": "gpt-3.5-turbo-instruct", "choices": choices, **more}).encode()


@pytest.mark.slow
def test_every_protocol_passes_and_is_recorded(provider, default_store):
    usage = {"prompt_tokens": 100, "completion_tokens": 20}
    provider.script.append(Raw([completion({"text": "ok"}, usage=usage)]))
    provider.stream(
        [b"data: %s\n\n" % completion({"text": text}) for text in "ok"]
        + [b"data: %s\n\ndata: [DONE]\n\n" % completion(usage=usage)]
    )

    with proxy("--upstream", provider.serve()) as url:
        theirs, claude, gemini = clients(url)
        assert (
            theirs.completions.create(model="gpt-3.5-turbo-instruct", prompt="hello")
            .choices[0]
            .text
            == "ok"
        )
        list(
            theirs.completions.create(model="gpt-3.5-turbo-instruct", prompt="hello", **WITH_USAGE)
        )
        list(theirs.chat.completions.create(**CHAT, **WITH_USAGE))
        assert theirs.responses.create(model="gpt-5", input="hello").output_text == "ok"
        with claude.messages.stream(**CLAUDE) as stream:
            assert stream.get_final_text() == "ok"
        assert (
            "".join(part.text or "" for part in gemini.models.generate_content_stream(**GEMINI))
            == "ok"
        )
        theirs.embeddings.create(model="text-embedding-3-small", input="hello")
        provider.script.append(Raw([b'{"input_tokens": 7}']))
        assert claude.messages.count_tokens(model="m", messages=[HELLO]).input_tokens == 7

    chats = default_store.chats()
    assert [(c.user_message, c.assistant_message, c.total_tokens) for c in chats[:6]] == [
        ("hello", "ok", 120)
    ] * 6
    assert len(chats) == 7
    assert sum(chat.unpriced_calls for chat in chats) == 0
    assert [default_store.bodies(call)[0] for call in default_store.calls()] == [
        r.body for r in provider.requests[:7]
    ]
    assert all(CLIENTS_KEY in str(request.headers) for request in provider.requests)
    assert CLIENTS_KEY.encode() not in default_store.every_byte()


def test_a_loop_gets_the_same_report_and_diagnosis_as_in_process(provider):
    def told(db):
        rows = cli.data("report", "--db", db)["chats"]
        figures = [
            [
                row[name]
                for name in ("user_message", "status", "cost_usd", "llm_calls", "tool_calls")
            ]
            for row in rows
        ]
        return figures, [
            (one["kind"], one["message"], one["evidence"]) for one in cli.findings("--db", db)
        ]

    with proxy("--upstream", provider.serve() + "/v1", "--db", "proxy.sqlite") as url:
        agent = Agent(provider)
        agent.client = clients(url)[0]
        runaway(agent)
    otel_agent.init(db="hook.sqlite")
    runaway(Agent(provider))

    assert told("proxy.sqlite") == told("hook.sqlite")
    assert told("proxy.sqlite")[1][0][0] == "loop"
    assert provider.requests[0].url == "/v1/chat/completions"


def test_a_stream_is_relayed_as_it_comes_and_a_client_that_leaves_cancels_it(default_store):
    first = b"".join(replies.write(Reply("one two"), "/chat/completions", CHAT | WITH_USAGE)[1][:2])
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        proxy("--upstream", f"http://127.0.0.1:{listener.getsockname()[1]}") as url,
    ):
        for answers in (True, False):
            client = http.client.HTTPConnection(url.removeprefix("http://"))
            client.request("POST", "/v1/chat/completions", json.dumps(CHAT | WITH_USAGE))
            with listener.accept()[0] as upstream:
                upstream.recv(65536)
                if answers:
                    upstream.sendall(b"HTTP/1.1 200 OK\r\ncontent-length: 99999\r\n\r\n" + first)
                    with client.getresponse() as response:
                        assert response.read(len(first)) == first
                client.close()
                while upstream.recv(65536):
                    pass

    assert [call.outcome for call in default_store.calls()] == ["cancelled"] * 2
    assert default_store.chats()[0].assistant_message == "one "


def test_errors_come_unchanged_and_a_broken_stream_breaks(provider, default_store):
    body = gzip.compress(b'{"error": {"message": "slow down"}}')
    provider.script.append(
        Raw([body], 429, {"content-encoding": "gzip", "retry-after": "7", "set-cookie": "a=b"})
    )
    provider.stream([b"data: {}\n\n", ConnectionResetError()])

    with proxy("--upstream", provider.serve()) as url:
        with httpx2.stream("POST", f"{url}/v1/chat/completions", json=CHAT) as response:
            assert response.status_code == 429
            assert response.headers["retry-after"] == "7"
            assert b"".join(response.iter_raw()) == body
        with pytest.raises(httpx2.RemoteProtocolError):
            httpx2.post(f"{url}/v1/chat/completions", json=CHAT | WITH_USAGE)

    assert [(call.outcome, call.error[:14]) for call in default_store.calls()] == [
        ("error", "429: slow down"),
        ("error", "RemoteProtocol"),
    ]
    assert "cookie" not in provider.requests[1].headers


def ask_each(url, *errors, **options):
    theirs, claude, gemini = clients(url, **options)
    asks = (
        lambda: theirs.chat.completions.create(**CHAT),
        lambda: claude.messages.create(**CLAUDE),
        lambda: gemini.models.generate_content(**GEMINI),
    )
    if not errors:
        return [ask() for ask in asks]
    raised = []
    for ask, error in zip(asks, errors, strict=True):
        with pytest.raises(error) as caught:
            ask()
        raised.append(caught.value)
    return raised


ERRORS = (openai.APIStatusError, anthropic.APIStatusError, genai.errors.APIError)


@pytest.mark.slow
def test_a_dead_upstream_is_a_502_in_each_shape():
    with proxy("--upstream", f"http://127.0.0.1:{free_ports(1)[0]}") as url:
        theirs, claudes, geminis = ask_each(url, *ERRORS, max_retries=0)

    assert theirs.status_code == 502
    assert theirs.type == "api_error"
    assert claudes.body["error"]["type"] == "api_error"
    assert geminis.code == 502
    assert geminis.status == "UNAVAILABLE"
    assert "did not answer" in geminis.message


def test_a_limit_is_an_error_that_is_not_retried(provider, default_store):
    with proxy("--upstream", provider.serve(), "--max-session-cost-usd", "0") as url:
        errors = ask_each(url, *ERRORS)

    assert all("max_cost_usd is 0" in str(error) for error in errors)
    assert [chat.status for chat in default_store.chats()] == ["limited"] * 3
    assert provider.requests == []


def test_the_session_the_user_and_the_trace_come_from_headers(provider, default_store):
    headers = {
        "x-otel-agent-session": "café".encode(),
        "traceparent": f"00-{'ab' * 16}-{'cd' * 8}-01",
    }
    headers["x-otel-agent-user"] = "ann"

    with proxy("--upstream", provider.serve()) as url, httpx2.Client(base_url=url) as client:
        client.post("/v1/chat/completions", json=CHAT, headers=headers)
        client.post("/v1/chat/completions", json=CHAT)

    named, plain = default_store.chats()
    assert named.session_id == "café"
    assert named.trace_id == "ab" * 16
    assert named.parent_span_id == "cd" * 8
    assert plain.session_id != "café"
    assert plain.parent_span_id is None
    assert named.user_id == "ann"
    assert plain.user_id is None
    assert not {"x-otel-agent-session", "x-otel-agent-user"} & {*provider.requests[0].headers}


def test_several_upstreams_and_aliases(provider, default_store):
    with contextlib.closing(Provider()) as other:
        Path("otel-agent.toml").write_text(f"""
            [upstreams]
            main = "{provider.serve()}/api/v1"
            other = {{ url = "{other.serve()}/compatible", api = "anthropic" }}
            [aliases]
            elsewhere = {{ model = "gpt-5-nano", upstream = "other" }}
            flash = {{ model = "gemini-2.5-flash", upstream = "other" }}
        """)
        with proxy("--alias", "mine=gpt-5") as url:
            theirs, claude, gemini = clients(url)
            for model in ("mine", "elsewhere"):
                theirs.chat.completions.create(model=model, messages=[HELLO])
            claude.messages.create(**CLAUDE)
            gemini.models.generate_content(model="flash", contents="hello")
            with pytest.raises(genai.errors.APIError, match="No upstream has api"):
                gemini.models.generate_content(**GEMINI)

    assert [(r.url, json.loads(r.body)["model"]) for r in provider.requests] == [
        ("/api/v1/chat/completions", "gpt-5")
    ]
    assert [request.url.removeprefix("/compatible") for request in other.requests] == [
        "/v1/chat/completions",
        "/v1/messages",
        "/v1/models/gemini-2.5-flash:generateContent",
    ]
    assert [call.input_model for call in default_store.calls()] == [
        "mine",
        "elsewhere",
        "claude-haiku-4-5",
        "flash",
    ]


def test_a_request_cannot_choose_where_it_goes(provider):
    def status(target, **headers):
        connection = http.client.HTTPConnection(url.removeprefix("http://"))
        connection.request("POST", target, json.dumps(CHAT), {"host": "localhost"} | headers)
        return connection.getresponse().status

    with (
        contextlib.closing(Provider()) as other,
        proxy("--upstream", provider.serve() + "/team") as url,
    ):
        elsewhere = other.serve()
        assert status(f"/{elsewhere[6:]}/chat/completions") == 200
        assert {
            status(path)
            for path in ("/../admin", "/v1/%2e%2e/%2E%2e/x", f"{elsewhere}/chat/completions")
        } == {400}
        assert status("/v1/files", host="other.example") == 403
        assert status("/v1/files", origin=elsewhere) == 403
        assert status("/v1/admin/keys", **ADMIN) == 404
        assert httpx2.get(f"{url}/health").json() == {"status": "ok"}

    assert other.requests == []
    assert [request.url[:6] for request in provider.requests] == ["/team/"]


@pytest.mark.slow
@pytest.mark.both_stores
def test_issued_keys_and_the_admin_api(provider, default_store):
    arguments = (
        "--upstream",
        provider.serve(),
        "--key-env",
        "PROVIDERS_KEY",
        "--alias",
        "gpt-5=gpt-5-mini",
    )
    with (
        proxy(*arguments, **HOLDING) as url,
        httpx2.Client(base_url=f"{url}/v1/admin", headers=ADMIN) as admin,
    ):
        one, two = (admin.post("/keys", json={"name": name}).json() for name in ("one", "two"))
        provider.reply(input=1000, cached=800, model="gpt-5-mini-2025-08-07")
        ask_each(url, key=one["key"])
        clients(url, two["key"])[0].responses.create(model="gpt-5", input=f"my key is {two['key']}")
        assert admin.delete(f"/keys/{one['id']}").json()["revoked_at"]
        for key in (one["key"], TOKEN, PROVIDERS_KEY):
            assert all("needs a key" in str(error) for error in ask_each(url, *ERRORS, key=key))
        assert (
            admin.get("/keys", headers={"authorization": f"Bearer {two['key']}"}).status_code == 401
        )

        def data(path, **query):
            return admin.get(path, params=query).json()["data"]

        assert [(key["name"], "key" in key) for key in data("/keys")] == [
            ("one", False),
            ("two", False),
        ]
        (first,) = data("/completions", key_id=one["id"], limit=5, offset=2)
        assert len(data("/completions", since=first["created_at"])) == 4
        assert data("/completions", until=first["created_at"]) == []
        totals = {
            bucket: data("/usage", bucket=bucket, key_id=two["id"])
            for bucket in ("hour", "day", "week", "month")
        }
        assert len(data("/usage")) == 4
        assert admin.get("/usage", params={"bucket": "year"}).status_code == 400

    assert first["usage"].pop("request_time_ms") is not None
    assert first["usage"] == {
        "input_tokens": 1000,
        "output_tokens": 20,
        "total_tokens": 1020,
        "cost": 0.00011,
    }
    assert first["input_model"] == "gpt-5"
    assert first["resolved_model"] == "gpt-5-mini-2025-08-07"
    assert first["provider"] == "openai"
    assert first["input"] == [HELLO]
    assert first["output"][0]["content"] == "ok"
    assert first["session_id"] == one["id"]
    assert {(row["calls"], row["total_tokens"], row["cost"]) for (row,) in totals.values()} == {
        (1, 120, 0.000065)
    }
    week, month = (
        time.strptime(totals[bucket][0]["bucket"], "%Y-%m-%dT00:00:00Z")
        for bucket in ("week", "month")
    )
    assert week.tm_wday == 0
    assert month.tm_mday == 1
    assert all(
        PROVIDERS_KEY in str(r.headers) and "oak_" not in str(r.headers) for r in provider.requests
    )
    assert not any(
        key.encode() in default_store.every_byte()
        for key in (one["key"], two["key"], PROVIDERS_KEY)
    )


def test_keys_while_the_store_is_down(provider, postgres):
    def status(key):
        headers = {"authorization": f"Bearer {key['key']}"}
        return httpx2.post(f"{url}/v1/chat/completions", json=CHAT, headers=headers).status_code

    store = postgres.new_store()
    with proxy(
        "--upstream",
        provider.serve(),
        "--key-env",
        "PROVIDERS_KEY",
        "--db",
        store.address,
        **HOLDING,
    ) as url:
        kept, revoked = (httpx2.post(f"{url}/v1/admin/keys", headers=ADMIN).json() for _ in "ab")
        assert status(revoked) == 200
        store.query(
            "UPDATE proxy_keys SET revoked_ts = ts WHERE id = ?", revoked["id"]
        )  # as another proxy would
        eventually(lambda: status(revoked) == 401)
        postgres.stop()
        try:
            assert status(kept) == 200
            assert status(revoked) == 503
        finally:
            postgres.start()


@pytest.mark.slow
def test_an_error_does_not_give_the_providers_key_away(provider):
    provider.fail(401, f"bad key {PROVIDERS_KEY}")

    with proxy("--upstream", provider.serve(), "--key-env", "PROVIDERS_KEY", **HOLDING) as url:
        key = httpx2.post(f"{url}/v1/admin/keys", headers=ADMIN).json()["key"]
        with pytest.raises(openai.AuthenticationError, match=r"bad key \[REDACTED"):
            clients(url, key)[0].chat.completions.create(**CHAT)


@pytest.mark.slow
def test_an_outage_does_not_shut_a_question_out_for_ever(provider):
    for _ in range(2):
        provider.fail(503)

    with proxy(
        "--upstream", provider.serve(), "--max-llm-calls", "2", OTEL_AGENT_IDLE_SECONDS="2"
    ) as url:

        def status():
            headers = {
                "x-otel-agent-user": "u1"
            }  # without a name, equal requests may be strangers'
            return httpx2.post(f"{url}/v1/chat/completions", json=CHAT, headers=headers).status_code

        assert [status(), status(), status()] == [503, 503, 402]
        eventually(lambda: status() == 200)


@pytest.mark.slow
def test_many_conversations_at_once_stay_apart(provider, default_store):
    def model(body):
        asked, steps = body["messages"][0]["content"], len(body["messages"]) // 2
        return (
            Reply(f"for {asked}")
            if steps == 2
            else Reply("", tools=[(f"{asked}-{steps}", "read", {"n": steps})])
        )

    def converse(name):
        messages = [{"role": "user", "content": name}]
        while (
            said := client.chat.completions.create(model="gpt-5", messages=messages)
            .choices[0]
            .message
        ).tool_calls:
            messages += [
                said.model_dump(),
                {"role": "tool", "tool_call_id": said.tool_calls[0].id, "content": name},
            ]

    provider.model = model
    with proxy("--upstream", provider.serve()) as url:
        client = clients(url)[0]
        threads = [threading.Thread(target=converse, args=(f"q{number}",)) for number in range(20)]
        for thread in threads:
            thread.start()
        eventually(lambda: not any(thread.is_alive() for thread in threads))

    assert {
        (c.user_message, c.assistant_message, c.tool_calls_count) for c in default_store.chats()
    } == {(f"q{number}", f"for q{number}", 2) for number in range(20)}


@pytest.mark.slow
def test_the_openai_package_for_node(provider, default_store):
    if not shutil.which("npm"):
        missing_service("npm is not on PATH")
    run(
        "npm",
        "install",
        "--prefix",
        ".",
        "--no-audit",
        "--no-fund",
        "--ignore-scripts",
        "--no-update-notifier",
        "openai@7.79.0",
    )
    Path("agent.mjs").write_text("""
        import OpenAI from "openai";
        const runner = new OpenAI().chat.completions.runTools({
          model: "gpt-5", stream: true, messages: [{ role: "user", content: "hello" }],
          tools: [{ type: "function", function: { name: "weather", function: () => "sunny", parameters: {} } }],
        });
        console.log(await runner.finalContent());
    """)
    provider.call_tool("weather", {})
    provider.reply("It is sunny.")

    with proxy("--upstream", provider.serve(), OTEL_AGENT_STREAM_USAGE="1") as url:
        assert (
            run("node", "agent.mjs", OPENAI_BASE_URL=f"{url}/v1", OPENAI_API_KEY="mock").stdout
            == "It is sunny.\n"
        )

    chat = default_store.only_chat()
    assert chat.status == "ok"
    assert chat.estimated_cost_usd == 0.00065
    assert default_store.only_tool().result_json == '"sunny"'


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "Name a provider"),
        (["--upstream", "localhost:1"], "starts with http"),
        (
            ["--upstream", "http://localhost:1", "--host", "0.0.0.0"],
            "Have it hold the provider's key",
        ),
        (
            ["--upstream", "http://localhost:1", "--key-env", "NOT_SET"],
            "NOT_SET should hold the key",
        ),
        (["--upstream", "http://localhost:xx"], "its port is not a number"),
        (["--upstream", "http://localhost:1", "--alias", "mine"], "NAME=MODEL"),
    ],
)
def test_it_does_not_start_with_a_mistake(arguments, cause):
    assert cause in cli.refusal("proxy", *arguments)
