"""The real Claude Code and Codex against a scripted model."""

import pytest

from support import cli, coding_agents
from support.coding_agents import CodingAgents, ScriptedModel

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

FAILING_COMMAND = "echo broken; exit 3"


@pytest.fixture(scope="module")
def commands(tmp_path_factory):
    return coding_agents.install(tmp_path_factory.mktemp("npm"))


@pytest.fixture
def agents(commands, tmp_path):
    return CodingAgents(commands, tmp_path)


def claudes_next_step(messages):
    """Run a command that fails, and then a sub-agent that runs one of its own."""
    results = messages.count('"tool_result"')
    if "And again" in messages:
        return "Again."
    if "Fix the build" not in messages:
        return "Two files." if results else ("Bash", {"command": "echo a b"})
    delegation = {"description": "count", "prompt": "Count the files"}
    delegation |= {"subagent_type": "general-purpose", "run_in_background": False}
    return [("Bash", {"command": FAILING_COMMAND}), ("Agent", delegation), "Fixed."][results]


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
