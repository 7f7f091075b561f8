"""The real Claude Code and Codex against a scripted model."""

import pytest

from support import cli, coding_agents
from support.coding_agents import FAILING_COMMAND, CodingAgents, ScriptedModel, claudes_next_step
from support.web import proxy

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


@pytest.fixture(scope="module")
def commands(tmp_path_factory):
    return coding_agents.install(tmp_path_factory.mktemp("npm"))


@pytest.fixture
def agents(commands, tmp_path):
    return CodingAgents(commands, tmp_path)


def codexs_next_step(messages):
    if "And again" in messages:
        return "Again."
    if "function_call_output" in messages:
        return "Fixed."
    return "exec_command", {"cmd": FAILING_COMMAND}


def test_the_transcripts_of_claude_code(agents, provider, default_store):
    model = ScriptedModel(provider, claudes_next_step)
    first = agents.claude(model.url, "Fix the build")
    fork = agents.claude(model.url, "And again", "--resume", first["session_id"], "--fork-session")
    for _ in range(5):  # after a 400, it tries again without some of its beta features
        provider.fail(400, "the model is not available")
    failed = agents.claude(model.url, "Fail")

    (one_file,) = agents.home.rglob(f"{first['session_id']}.jsonl")
    cli.command("import", one_file)
    assert cli.data("info")["llm_calls"] == 5  # with those of its sub-agent
    cli.command("import", agents.home / ".claude" / "projects")

    info = cli.data("info", first["session_id"])
    assert info["cost_usd"] == pytest.approx(first["total_cost_usd"])
    assert (info["requests"], info["llm_calls"], info["tool_calls"]) == (1, 5, 3)
    assert [agent["helper"] for agent in info["sub_agents"]] == ["general-purpose"]
    assert [tool.success for tool in default_store.tools()] == [0, 1, 1]
    assert cli.data("info", fork["session_id"])["llm_calls"] == 1
    cli.command("check", failed["session_id"], "--fail-on", "error", status=1)


def test_the_transcripts_of_codex(agents, provider, default_store):
    model = ScriptedModel(provider, codexs_next_step)
    agents.codex(model.url, "Fix the build")
    agents.codex(model.url, "resume", "--last", "And again")
    provider.fail(400, "the model is not available")
    agents.codex(model.url, "Fail")

    cli.command("import", agents.home / ".codex" / "sessions")

    chats = sorted(default_store.chats(), key=lambda chat: chat.ts)
    assert [(chat.user_message, chat.assistant_message, chat.status) for chat in chats] == [
        ("Fix the build", "Fixed.", "ok"),
        ("And again", "Again.", "ok"),
        ("Fail", None, "error"),
    ]
    assert chats[0].session_id == chats[1].session_id
    sent = sum(reply.input + reply.output for reply in model.replies)
    assert cli.data("usage")["total"]["total_tokens"] == sent
    assert [tool.success for tool in default_store.tools()] == [0]


def test_both_through_the_proxy(agents, provider, default_store):
    def next_step(messages):
        is_codex = "environment_context" in messages
        return codexs_next_step(messages) if is_codex else claudes_next_step(messages)

    model = ScriptedModel(provider, next_step)
    with proxy("--upstream", model.url) as url:
        first = agents.claude(url, "Fix the build")
        second = agents.claude(url, "And again")
    with proxy("--upstream", f"{model.url}/v1") as url:
        agents.codex(url, "Fix the build")

    chats = sorted(default_store.chats(), key=lambda chat: chat.ts)
    assert [(chat.helper_name, chat.user_message, chat.parent_chat_id) for chat in chats] == [
        ("claude-code", "Fix the build", None),
        (chats[1].helper_name, "Count the files", chats[0].id),
        ("claude-code", "And again", None),
        ("codex", "Fix the build", None),
    ]
    # The proxy has the name only if the reply that asks for the sub-agent ends before that starts.
    assert chats[1].helper_name in ("general-purpose", "sub-agent")
    sessions = [chat.session_id for chat in chats]
    assert sessions[:3] == [first["session_id"], first["session_id"], second["session_id"]]
    assert cli.data("info", sessions[0])["cost_usd"] == pytest.approx(first["total_cost_usd"])

    cli.command("import", agents.home / ".claude" / "projects")
    cli.command("import", agents.home / ".codex" / "sessions")

    assert len(default_store.calls()) == len(model.replies)
    assert len(default_store.chats()) == 4


def test_a_limit_of_the_proxy_stops_claude_code(agents, provider, default_store):
    model = ScriptedModel(provider, claudes_next_step)
    with proxy("--upstream", model.url, "--max-cost-usd", "0.001") as url:
        printed = agents.claude(url, "Fix the build")

    assert "otel-agent stopped" in printed["result"]
    assert len(model.replies) == 1
    assert default_store.only_chat().status == "limited"
