"""What Claude Code 2.1.358, Codex 0.177.3 and Gemini CLI 0.72.0 exported over OTLP.

The fixtures in `sent/` are their runs against a scripted model, without the events about start-up
and without their own prompts. Each fixes a build, with a command that fails and a sub-agent. Then
each is sent a prompt for which the model fails.
"""

import pytest

from support import cli, otlp
from support.otlp import record
from support.store import tokens

pytestmark = pytest.mark.both_stores


@pytest.fixture(params=["as sent", "one by one", "twice"])
def send(site, request):
    def send_fixture(name):
        exports = otlp.fixture(name)
        if request.param == "one by one":
            singles = [single for export in exports for single in otlp.one_by_one(export)]
            exports = sorted(singles, key=_time_of)
        elif request.param == "twice":
            exports *= 2
        for export in exports:
            otlp.post(site, export)

    return send_fixture


def _time_of(single):
    for resource in single.get("resourceLogs", []):
        return int(resource["scopeLogs"][0]["logRecords"][0]["observedTimeUnixNano"])
    return 0


def outline(store):
    """Return each chat's agent, parent's agent, status, calls, message and answer."""
    chats = sorted(store.chats(), key=lambda chat: chat.ts)
    agents = {chat.id: chat.helper_name for chat in chats}
    return [
        (
            chat.helper_name,
            agents.get(chat.parent_chat_id),
            chat.status,
            chat.llm_calls_count,
            chat.user_message,
            chat.assistant_message,
        )
        for chat in chats
    ]


def session_of(store, message):
    (chat,) = [chat for chat in store.chats() if chat.user_message == message]
    return chat.session_id


def test_claude_code(send, default_store):
    send("claude-code")

    assert outline(default_store) == [
        ("claude-code", None, "ok", 4, "Fix the build", "Fixed."),
        ("general-purpose", "claude-code", "ok", 2, None, "Two files."),
        ("claude-code", None, "error", 1, "Fail", None),
    ]
    assert [(tool.tool_name, tool.error) for tool in default_store.tools()] == [
        ("Bash", "Shell command failed"),
        ("Write", "permission was denied (config)"),
        ("Bash", None),
        ("Agent", None),
    ]
    info = cli.data("info", session_of(default_store, "Fix the build"))
    assert (info["requests"], info["cost_usd"]) == (1, 0.123615)  # as Claude Code itself printed
    assert tokens(default_store.chats()[0]) == (21_200, 12, 60_000, 0, 0)
    cli.command("check", session_of(default_store, "Fail"), "--fail-on", "error", status=1)


def test_codex(send, default_store):
    send("codex")

    assert outline(default_store) == [
        ("codex", None, "ok", 2, "Fix the build", "Fixed."),
        ("codex", None, "error", 1, "Fail", None),
        ("codex", None, "error", 1, "Break", None),
        ("codex", None, "ok", 3, "Delegate", "Done."),
        ("sub-agent", "codex", "ok", 1, None, "Two files."),
    ]
    command = default_store.tools()[0]
    assert (command.tool_name, command.success) == ("exec_command", 0)
    assert "broken" in command.result_json
    assert tokens(default_store.chats()[0]) == (10_300, 3, 30_000, 0, 0)
    total = cli.data("report", session_of(default_store, "Fix the build"))["total"]
    assert (total["cost_usd"], total["ai_ms"]) == (0.016655, None)
    assert cli.data("info", session_of(default_store, "Break"))["unpriced_calls"] == 1
    assert cli.data("info", session_of(default_store, "Delegate"))["llm_calls"] == 4


def test_gemini_cli(send, default_store):
    send("gemini-cli")

    assert outline(default_store) == [
        ("gemini-cli", None, "ok", 3, "Fix the build", "Fixed."),
        ("generalist", "gemini-cli", "ok", 2, None, None),
        ("gemini-cli", None, "error", 1, "Fail", None),
    ]
    assert [tool.error for tool in default_store.tools()] == ["exit code 3", None, None, None]
    (request,) = cli.data("report", session_of(default_store, "Fix the build"))["chats"]
    assert request["cost_usd"] == 0.07618125


def claude(second, event, **fields):
    return record(
        second, {"event.name": event, "session.id": "s", **fields}, f"claude_code.{event}"
    )


def test_work_on_the_side_does_not_decide_how_a_prompt_ended(site, default_store):
    call = {"model": "claude-sonnet-4-5", "duration_ms": 100}
    otlp.log(
        site,
        claude(0, "user_prompt", prompt="<REDACTED>"),
        claude(1, "api_error", error="Overloaded", status_code=529, query_source="sdk", **call),
        claude(2, "api_request", input_tokens=5, query_source="sdk", **call),
        claude(3, "api_error", error="Overloaded", query_source="prompt_suggestion", **call),
    )

    assert outline(default_store) == [
        ("claude-code", None, "ok", 2, None, None),
        ("prompt_suggestion", "claude-code", "error", 1, None, None),
    ]
    assert default_store.chats()[0].latency_ms == 2000


def test_gemini_clis_thoughts_are_output_and_its_router_works_for_the_prompt(site, default_store):
    def gemini(second, event, prompt_id="g########0", **fields):
        told = {"event.name": f"gemini_cli.{event}", "session.id": "g", "prompt_id": prompt_id}
        return record(second, told | fields)

    usage = {"input_token_count": 1000, "output_token_count": 40, "thoughts_token_count": 60}
    call = {"model": "gemini-2.5-pro", "duration_ms": 900, **usage}

    otlp.log(
        site,
        gemini(0, "user_prompt", prompt="Hi"),
        gemini(1, "api_response", "router-1", role="utility_router", **call),
        gemini(2, "api_response", response_text="Hello.", **call),
    )

    assert outline(default_store) == [
        ("gemini-cli", None, "ok", 1, "Hi", "Hello."),
        ("utility_router", "gemini-cli", "ok", 1, None, None),
    ]
    assert tokens(default_store.chats()[0]) == (1000, 100, 0, 0, 60)


def test_an_event_of_codex_that_is_sent_again_after_its_prompt_counts_once(site, default_store):
    told = {"conversation.id": "c", "model": "gpt-5"}
    call = record(
        2,
        told
        | {
            "event.name": "codex.sse_event",
            "input_token_count": "1000",
            "output_token_count": "100",
        },
    )

    otlp.log(site, call)
    otlp.log(site, record(1, told | {"event.name": "codex.user_prompt", "prompt": "Hi"}), call)

    assert default_store.only_call().estimated_cost_usd == 0.00225


def test_metrics_are_taken_and_dropped(site):
    response = site.post("/v1/metrics", json={"resourceMetrics": [{"scopeMetrics": []}]})

    assert (response.status_code, response.json()) == (200, {})
