"""Two kinds of client of the proxy: one that records its calls too, and OctoHub's."""

import json
from pathlib import Path

import httpx2
import openai
import pytest

import otel_agent
from support import cli
from support.agent import Agent
from support.provider import Raw
from support.web import proxy

pytestmark = [pytest.mark.slow, pytest.mark.both_stores]

ADMIN = {"authorization": "Bearer a-long-admin-token"}
HOLDING = {"OTEL_AGENT_ADMIN_TOKEN": "a-long-admin-token", "PROVIDERS_KEY": "the-providers-key"}


def configure(url):
    upstreams = f'[upstreams.main]\nurl = "{url}/v1"\nkey_env = "PROVIDERS_KEY"\n'
    Path("otel-agent.toml").write_text(
        f'{upstreams}[upstreams.other]\nurl = "{url}/other/v1"\n[aliases]\nsmart = "gpt-5"'
    )


def issue(url):
    return httpx2.post(f"{url}/v1/admin/keys", headers=ADMIN).json()


def listed(url):
    return httpx2.get(f"{url}/v1/admin/completions", headers=ADMIN).json()["data"]


@pytest.mark.parametrize("first", ["the program", "the proxy"])
def test_a_call_that_the_program_and_the_proxy_record_counts_once(provider, default_store, first):
    configure(provider.serve())
    otel_agent.init(db="own.sqlite" if first == "the proxy" else None)

    with proxy(**HOLDING) as url:
        key, agent = issue(url), Agent(provider)
        agent.client = openai.OpenAI(base_url=f"{url}/v1", api_key=key["key"])
        agent.user("find it").use("grep", {"q": 1}, "nothing").answer("No.")
        agent.client.embeddings.create(model="text-embedding-3-small", input="it")
        assert otel_agent.flush(60)
        if first == "the proxy":
            assert len(listed(url)) == 3
            cli.command("export", "--all", "--db", "own.sqlite")
            cli.command("import", "sessions.jsonl.zst")
        assert [call["key_id"] for call in listed(url)] == [key["id"]] * 3

    chat, _ = default_store.chats()
    assert chat.llm_calls_count == 2
    assert chat.tool_calls_count == 1
    assert chat.estimated_cost_usd == 0.00065
    assert len(default_store.calls()) == 3
    assert len(default_store.tools()) == 1
    assert not chat.session_id.startswith("key_")


def complete(url, key, status=200, **body):
    response = httpx2.post(
        f"{url}/v1/completions", json=body, headers={"authorization": f"Bearer {key['key']}"}
    )
    assert response.status_code == status, response.text
    return response.json()


def test_an_octohub_conversation_goes_on_after_a_restart(provider, default_store):
    configure(provider.serve())
    tool = {
        "type": "function",
        "name": "weather",
        "description": "Today's.",
        "parameters": {"type": "object"},
    }
    provider.call_tool("weather", {"city": "Oslo"})
    provider.reply("Yes.")
    with proxy(**HOLDING) as url:
        key, others = issue(url), issue(url)
        first = complete(
            url,
            key,
            model="smart",
            input="Rain?",
            instructions="Be brief.",
            tools=[tool],
            max_output_tokens=0,
        )

    with proxy(**HOLDING) as url:
        result = {"type": "function_call_output", "call_id": "call_1", "output": "rain"}
        goes_on = {
            "model": "other:gpt-5",
            "input": [result],
            "previous_completion_id": first["id"],
            "max_output_tokens": 9,
        }
        refusal = complete(url, others, 400, **goes_on)
        second = complete(url, key, **goes_on)
        calls = listed(url)

    asked = {
        "type": "function_call",
        "call_id": "call_1",
        "name": "weather",
        "arguments": '{"city": "Oslo"}',
    }
    assert first["output"] == [asked | {"id": first["output"][0]["id"]}]
    assert second["output"][0]["content"] == [{"type": "output_text", "text": "Yes."}]
    assert first["id"][:5] == "cmpl_"
    assert first["object"] == "completion"
    assert first["id"] in refusal["error"]["message"]
    assert [(call["id"], call["input_model"], call["usage"]["cost"]) for call in calls] == [
        (second["id"], "other:gpt-5", 0.000325),
        (first["id"], "smart", 0.000325),
    ]
    for name in ("input_tokens", "output_tokens", "total_tokens", "cost"):
        assert second["usage"][name] == calls[0]["usage"][name]
    one, two = (json.loads(request.body) for request in provider.requests)
    opening = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Rain?"}]
    function = {name: tool[name] for name in ("name", "description", "parameters")}
    assert one == {
        "model": "gpt-5",
        "messages": opening,
        "tools": [{"type": "function", "function": function}],
    }
    assert provider.requests[1].url == "/other/v1/chat/completions"
    assert two["max_tokens"] == 9
    assert two["messages"][:2] == opening
    assert (
        two["messages"][2]["tool_calls"][0]["id"] == two["messages"][3]["tool_call_id"] == "call_1"
    )


@pytest.mark.sqlite_only
def test_what_the_real_client_of_octohub_sends(provider, default_store):
    """The requests are those of the crate octolib 0.49.0."""
    lines = Path(__file__).with_name("octolib_requests.jsonl").read_text().splitlines()
    opening, continued, replayed, prewarm = map(json.loads, lines)
    replayed["input"].insert(1, {"type": "reasoning", "content": [{"text": "Hm."}]})
    configure(provider.serve())
    provider.call_tool("weather", {"city": "Oslo"}, input=2000, cached=1500, output=50, thoughts=30)
    provider.script.append(Raw([b'{"choices": [{"message": {"content": "Yes."}}]}']))

    with proxy(**HOLDING) as url:
        key = issue(url)
        first = complete(url, key, **opening)
        without_usage = complete(url, key, **continued | {"previous_completion_id": first["id"]})
        complete(url, key, **replayed)
        not_warmed = complete(url, key, **prewarm)

    assert (first["model"], first["finish_reason"]) == ("gpt-5", "tool_calls")
    parts = ("input", "cache_read", "cache_write", "output", "reasoning", "total")
    assert [first["usage"][f"{part}_tokens"] for part in parts] == [500, 1500, 0, 20, 30, 2050]
    assert (without_usage["usage"]["input_tokens"], without_usage["usage"]["cost"]) == (0, None)
    assert (not_warmed["output"], not_warmed["usage"]["cache_read_tokens"]) == ([], 0)

    one, _, three = (json.loads(request.body) for request in provider.requests)
    assert (one["reasoning_effort"], one["top_p"]) == ("high", 0.75)
    assert one["messages"][0] == {"role": "system", "content": "Be brief."}
    assert "cache_control" not in json.dumps(one)
    assert [said["role"] for said in three["messages"]] == ["system", "user", "assistant", "tool"]
    assert three["messages"][2]["content"] == "Looking."
    assert three["messages"][2]["tool_calls"][0]["id"] == "call_1"
    assert three["response_format"]["json_schema"]["schema"] == replayed["text"]["format"]["schema"]


@pytest.mark.sqlite_only
def test_what_octohubs_form_refuses(provider, default_store):
    configure(provider.serve())
    provider.fail(429, "slow down")
    with proxy(**HOLDING) as url:
        key = issue(url)

        def refusal(status=400, **body):
            return complete(url, key, status, **{"model": "smart", "input": "Hi"} | body)["error"][
                "message"
            ]

        assert "cmpl_nope" in refusal(previous_completion_id="cmpl_nope")
        assert "$.temperature" in refusal(temperature="hot")
        assert '"picture"' in refusal(input=[{"type": "picture"}])
        assert provider.requests == []
        assert refusal(429) == "slow down"
