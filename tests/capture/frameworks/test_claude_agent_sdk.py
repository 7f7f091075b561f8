"""The real Claude Agent SDK, with the Claude Code that it brings, against a scripted model."""

import json
import os
from pathlib import Path

import pytest

import otel_agent
from support import cli
from support.coding_agents import ScriptedModel, claude_variables, claudes_next_step
from support.processes import BIN, missing_service, run

pytestmark = pytest.mark.slow


@pytest.fixture
def model(provider):
    return ScriptedModel(provider, claudes_next_step)


@pytest.fixture
def ask(model, tmp_path):
    """Return a function that runs the program under `run` with these flags, or else without us."""
    folder = os.environ.get("FRAMEWORK_ENVIRONMENTS")
    if not folder:
        missing_service("set FRAMEWORK_ENVIRONMENTS=$(bash .ci/install-frameworks)")
    python = Path(folder, "claude-agent-sdk", "bin", "python")
    program = Path(__file__).with_name("run_claude_agent_sdk.py")

    def run_program(*prompts, flags=(), status=0, **variables):
        under_run = [] if flags is None else [BIN / "otel-agent", "run", *flags, "--"]
        variables |= claude_variables(model.url) | {"HOME": str(tmp_path)}
        return run(*under_run, python, program, *prompts, status=status, **variables)

    return run_program


def test_its_calls_tools_and_sub_agents_add_up_to_its_own_bill(ask, model, default_store):
    printed = json.loads(ask("Fix the build", "And again").stdout)

    chats = default_store.chats()
    assert [(chat.helper_name, chat.parent_chat_id, chat.llm_calls_count) for chat in chats] == [
        ("claude-agent", None, 3),
        ("general-purpose", chats[0].id, 1),
        ("unstreamed", chats[0].id, 1),
        ("claude-agent", None, 1),
    ]
    assert {chat.status for chat in chats} == {"ok"}
    assert (chats[0].user_message, chats[0].assistant_message) == ("Fix the build", "Fixed.")
    assert (chats[1].user_message, chats[1].assistant_message) == ("Count the files", "Two files.")
    assert chats[0].system_message == "Be brief."
    assert chats[0].output_tokens == 1 + 2 + 5
    tools = [(tool.tool_name, tool.success) for tool in default_store.tools()]
    assert tools == [("Bash", 0), ("Bash", 1), ("Agent", 1)]
    info = cli.data("info")
    assert (info["cost_usd"], info["unpriced_calls"]) == (pytest.approx(printed["cost"]), 0)
    assert info["total_tokens"] == sum(reply.input + reply.output for reply in model.replies)


@pytest.mark.parametrize("with_events", ["", "1"])
def test_the_program_and_the_model_get_what_they_get_without_us(ask, provider, with_events):
    def observed(flags):
        printed = json.loads(ask("And again", flags=flags, WITH_EVENTS=with_events).stdout)
        request = json.loads(provider.requests[-1].body)
        del request["metadata"]  # which has the session's id
        return printed["kinds"], request

    assert observed(flags=[]) == observed(flags=None)


def test_a_resumed_session_counts_only_its_new_calls(ask, default_store):
    first = json.loads(ask("Fix the build").stdout)

    ask("And again", flags=["--session", "later"], RESUME=first["session"])

    assert cli.data("info", "later")["llm_calls"] == 1


@pytest.mark.parametrize(
    ("limit", "calls"), [(["--max-cost-usd", "0.001"], 1), (["--max-llm-calls", "2"], 2)]
)
def test_a_limit_stops_it(ask, provider, default_store, limit, calls):
    # While a tool runs, the next call is not yet on its way, however slow the machine is.
    model = ScriptedModel(provider, lambda messages: ("Bash", {"command": "sleep 1.5"}))

    done = ask("Fix the build", flags=limit, status=3)

    assert "LimitExceeded" in done.stderr
    assert "not enforced" not in done.stderr
    assert len(model.replies) == calls
    assert default_store.chats()[0].status == "limited"
    assert default_store.chats()[0].llm_calls_count == calls


def test_the_refusal_of_a_prompt_from_an_iterator_reaches_the_program(ask):
    flags = ["--max-cost-usd", "0.001"]

    done = ask("And again", "And again", flags=flags, status=3, AS_ITERATORS="1")

    assert done.stdout == ""
    assert "LimitExceeded" in done.stderr


def test_under_a_limit_it_does_not_go_on_when_nobody_reads(ask, provider, default_store):
    model = ScriptedModel(provider, lambda messages: ("Bash", {"command": "sleep 1.5"}))

    ask("Fix the build", flags=["--max-llm-calls", "9"], GIVES_UP="1")

    assert len(model.replies) == 1
    assert default_store.chats()[0].status == "interrupted"
    assert cli.data("info")["unpriced_calls"] > 0


def test_its_transcripts_add_nothing_to_the_recording(ask, default_store, tmp_path):
    ask("Fix the build")
    recorded = default_store.calls()

    assert cli.data("import", tmp_path / ".claude" / "projects")["repeated_calls"] == 5
    assert len(default_store.calls()) == len(recorded)


def test_a_limit_that_is_not_reached_changes_nothing(ask):
    done = ask("Fix the build", flags=["--max-cost-usd", "1", "--max-llm-calls", "5"])

    assert json.loads(done.stdout)["kinds"][-1] == "ResultMessage"


def test_a_failed_call_fails_its_chat(ask, provider, default_store):
    for _ in range(5):
        provider.fail(400, "the model is not available")

    ask("Fail", status=1)

    assert default_store.only_chat().status == "error"
    assert default_store.only_call().http_status == 400


def test_a_replay_sends_nothing(ask, model, provider):
    otel_agent.init(session="first")
    provider.ask("Hi")
    otel_agent.shutdown()

    done = ask("And again", flags=["--replay", "first"], status=1)

    assert "replay with the proxy" in done.stderr
    assert len(model.replies) == 1
