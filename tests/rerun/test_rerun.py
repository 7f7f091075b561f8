"""`otel-agent rerun`, against loopback models."""

import json
import os
import sys
from pathlib import Path

import pytest

import otel_agent
from otel_agent.rerun import destinations
from otel_agent.rerun.errors import CannotRerun
from support import cli
from support.agent import Agent
from support.provider import HELLO, Provider
from support.replies import Reply
from support.sdks import WAYS

SECRET = "sk-proj-" + "a1B2" * 12


@pytest.fixture(autouse=True)
def no_real_keys(monkeypatch):
    for name in list(os.environ):
        if name.endswith(("_API_KEY", "_BASE_URL", "_API_BASE", "_AUTH_TOKEN", "OLLAMA_HOST")):
            monkeypatch.delenv(name)


@pytest.fixture
def model():
    """The model that a rerun goes to."""
    model = Provider()
    model.url = model.serve()
    yield model
    model.close()


def record(work, **options):
    otel_agent.init(session="bug", **options)
    work()
    otel_agent.shutdown()


@pytest.fixture
def recorded(provider, default_store):
    def work():
        with otel_agent.chat("coder"):
            Agent(provider).user("a private question").use("grep", {"pattern": "x"}, []).answer()

    record(work)
    return default_store


def sent(model):
    return [json.loads(request.body) for request in model.requests]


@pytest.mark.both_stores
def test_another_model_and_prompt_side_by_side(recorded, model, site):
    Path("prompt.txt").write_bytes("\ufeffBe brief.\r\nNever grep.\r\n".encode())
    model.reply("It is in app.py.", model="gpt-5-mini")
    changes = ("--model", "gpt-5-mini", "--system", "prompt.txt")

    text = cli.text("rerun", "bug", "--call", 1, *changes, "--url", model.url)

    (request,) = sent(model)
    assert request["model"] == "gpt-5-mini"
    assert request["messages"] == [
        {"role": "system", "content": "Be brief.\nNever grep."},
        {"role": "user", "content": "a private question"},
    ]
    rows = [" ".join(line.split()) for line in text.splitlines()]
    assert "cost $0.000325 $0.0000650" in rows
    assert 'reply grep({"pattern":"x"}) It is in app.py.' in rows
    assert "took another action" in text
    assert "otel-agent rerun bug --call 2" in site.words("/chats/1", step="call-2")


def test_it_is_billed_as_a_test_and_stores_no_text(recorded, model):
    model.reply("a private answer")

    cli.command("rerun", "bug", "--call", 1, "--url", model.url)

    rerun = recorded.chats()[1]
    assert (rerun.helper_name, rerun.trial) == ("coder", "rerun")
    assert rerun.user_message is None
    assert b"a private answer" not in recorded.every_byte()
    assert cli.data("usage")["tests"]["cost_usd"] == 0.000325
    assert cli.data("diagnose")["session_id"] == "bug"


def test_repeat_counts_how_often_the_reply_changes(recorded, model):
    model.call_tool("grep", {"pattern": "x"}, id="another id")
    model.call_tool("grep", {"pattern": "y"})
    model.fail(503)
    model.reply("Done.")

    done = cli.command(
        "rerun", "bug", "--call", 1, "--repeat", 4, "--url", model.url, "--json", status=1
    )

    found = json.loads(done.stdout)
    assert [reply["change"] for reply in found["reruns"]] == [None, "arguments", None, "action"]
    assert (found["changed"], found["failed"]) == (2, 1)
    assert found["cost_usd"] == pytest.approx(3 * 0.000325)


def test_a_refusal_is_not_repeated_and_shows_no_key(recorded, model, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", model.url)
    monkeypatch.setenv("OPENAI_API_KEY", "my-own-key-123456")
    model.fail(401, "Incorrect key: my-own-key-123456 \x1b[2J")

    text = cli.command("rerun", "bug", "--call", 1, "--repeat", 5, status=1).stdout

    (request,) = model.requests
    assert request.headers["authorization"] == "Bearer my-own-key-123456"
    assert "answered 401" in text
    assert "my-own-key" not in text
    assert "\x1b" not in text


def test_a_budget_stops_it(recorded, model):
    Path("otel-agent.toml").write_text('[[budgets]]\nmax_cost_usd = 0.0001\nperiod = "month"')

    text = cli.command("rerun", "bug", "--call", 1, "--url", model.url, status=1).stdout

    assert "budget" in text
    assert model.requests == []


@pytest.mark.parametrize("way", WAYS)
def test_each_sdks_call_takes_a_new_prompt(provider, default_store, model, way):
    record(lambda: WAYS[way](provider))
    Path("prompt.txt").write_text("Speak Norwegian.")
    model.reply("hei")

    found = cli.data("rerun", "bug", "--call", 1, "--system", "prompt.txt", "--url", model.url)

    (reply,) = found["reruns"]
    assert (found["recorded"]["text"], reply["text"]) == ("ok", "hei")
    assert reply["total_tokens"] == 120
    (request,) = model.requests
    protocol = otel_agent.protocols.for_path(request.url)
    assert protocol.name == default_store.calls()[0].protocol
    assert protocol.read_request(request.url, request.body).system_text() == "Speak Norwegian."


def editor(monkeypatch, old, new):
    Path("editor.py").write_text(
        "import pathlib, sys\nfile = pathlib.Path(sys.argv[1])\n"
        f"file.write_text(file.read_text().replace({old!r}, {new!r}))"
    )
    monkeypatch.delenv("VISUAL", raising=False)
    monkeypatch.setenv("EDITOR", f"{sys.executable} editor.py")


def test_an_edit_is_sent_and_a_broken_one_is_kept(recorded, model, monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    editor(monkeypatch, "a private", "another\nprivate")
    cli.command("rerun", "bug", "--call", 1, "--edit", "--url", model.url)
    editor(monkeypatch, "a private", 'my "long work')

    error = cli.refusal("rerun", "bug", "--call", 1, "--edit", "--url", model.url)

    assert [one["messages"][1]["content"] for one in sent(model)] == ["another\nprivate question"]
    assert "is not JSON" in error
    (kept,) = tmp_path.glob("rerun-*.json")
    assert kept.name in error
    assert "long work" in kept.read_text()


MCP = {"type": "mcp", "server_label": "shop", "server_url": "https://shop.invalid"}
REFUSED = {
    "a secret was redacted": lambda provider: provider.ask(f"my key is {SECRET}"),
    "real conversation": lambda provider: provider.openai().responses.create(
        model="gpt-5", input="hi", conversation="conv_1"
    ),
    "MCP servers": lambda provider: provider.openai().responses.create(
        model="gpt-5", input="hi", tools=[MCP]
    ),
    "never stored": lambda _: otel_agent.record_call("gpt-5", messages=[HELLO], text="ok"),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_request_that_must_not_be_sent(provider, default_store, model, cause):
    record(lambda: REFUSED[cause](provider))

    assert cause in cli.refusal("rerun", "bug", "--call", 1, "--url", model.url)
    assert model.requests == []


def test_a_call_without_text_or_with_a_cut_one(provider, default_store, model):
    record(provider.ask, content=False)
    record(provider.ask)
    default_store.query("UPDATE llm_calls SET cut = 1 WHERE id = 2")

    assert "never stored" in cli.refusal("rerun", "bug", "--call", 1, "--url", model.url)
    assert "size limit" in cli.refusal("rerun", "bug", "--call", 2, "--url", model.url)
    assert "no call" in cli.refusal("rerun", "bug", "--call", 3, "--url", model.url)


def test_a_host_in_the_store_gets_nothing(default_store, model, monkeypatch):
    client = Provider().openai(base_url=model.url, http_client=None)
    record(lambda: client.chat.completions.create(model="llama", messages=[HELLO]))
    monkeypatch.setenv("OPENAI_API_KEY", "my-own-key")

    assert "give --url, or set OPENAI_BASE_URL" in cli.refusal("rerun", "bug", "--call", 1)
    assert len(model.requests) == 1


@pytest.mark.parametrize(
    ("provider_name", "url", "key_env", "expected_url", "expected_key"),
    [
        ("openai", None, None, "https://api.openai.com/v1", "of OpenAI"),
        ("groq", None, None, "https://api.groq.com/openai/v1", "of Groq"),
        ("openai", "https://api.groq.com/openai/v1/", None, None, "of Groq"),
        ("groq", "http://localhost:8080/v1", None, None, "of OpenAI"),
        ("openai", "https://other.invalid/v1", None, None, ""),
        ("openai", "http://api.openai.com/v1", None, None, ""),
        ("openai", "https://other.invalid/v1", "GROQ_API_KEY", None, "of Groq"),
    ],
)
def test_each_key_goes_only_to_its_own_host(
    monkeypatch, provider_name, url, key_env, expected_url, expected_key
):
    monkeypatch.setenv("OPENAI_API_KEY", "of OpenAI")
    monkeypatch.setenv("GROQ_API_KEY", "of Groq")

    found = destinations.find("openai-chat", provider_name, "m", url=url, key_env=key_env)

    assert found.url == f"{expected_url or url.rstrip('/')}/chat/completions"
    assert found.key == expected_key


def test_a_missing_key_is_named():
    with pytest.raises(CannotRerun, match="ANTHROPIC_API_KEY holds none"):
        destinations.find("anthropic-messages", "anthropic", "m", url=None, key_env=None)


def test_the_same_reply_is_no_change(recorded, model):
    model.model = lambda _: Reply("Done.")

    text = cli.text("rerun", "bug", "--call", 2, "--repeat", 3, "--url", model.url)

    assert "The reply changed in 0 of 3 reruns." in text
