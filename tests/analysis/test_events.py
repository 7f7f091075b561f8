"""events, run --events and the JSONL exporter."""

import json
import sys
from pathlib import Path

import pytest
from opentelemetry.sdk.trace.export import SimpleSpanProcessor

import otel_agent
from otel_agent_exporters.jsonl import JsonlExporter
from support import cli
from support.processes import BIN, CALL, run, script, until_ctrl_c
from support.provider import HELLO

pytestmark = pytest.mark.both_stores


def work(provider):
    @otel_agent.traced_tool
    def look(path):
        return {"success": False}

    with otel_agent.chat():
        otel_agent.event("injected", source_kind="reminder")
        provider.reply(
            "Looking.",
            reasoning="Hmm.",
            tools=[("t1", "look", {"path": "a"})],
            input=1000,
            cached=900,
        )
        provider.anthropic().messages.create(
            model="claude-sonnet-4-5", max_tokens=9, messages=[HELLO]
        )
        look("a")
        provider.fail(400, "too long")
        with pytest.raises(Exception, match="too long"):
            provider.ask()
        provider.ask()


def test_the_store_and_the_exporter_tell_the_same(provider, monkeypatch):
    monkeypatch.setenv("OTEL_AGENT_EVENTS", "events.jsonl")
    otel_agent.init()
    work(provider)

    events = cli.lines("events")
    injected, thinking, said, cost, use, result, error, _, last = events
    assert [event["type"] for event in events] == [
        *(
            "injected",
            "thinking",
            "assistant",
            "cost",
            "tool_use",
            "tool_result",
            "error",
            "assistant",
            "cost",
        )
    ]
    assert injected["source_kind"] == "reminder"
    assert thinking["content"] == "Hmm."
    assert said["content"] == "Looking."
    assert (cost["input_tokens"], cost["cache_read_tokens"], cost["session_cost"]) == (
        100,
        900,
        0.00087,
    )
    assert (use["tool"], use["tool_id"], use["server"], use["params"]) == (
        "look",
        "t1",
        None,
        {"path": "a"},
    )
    assert result["content"] == {"success": False}
    assert result["success"] is False
    assert "too long" in error["message"]
    assert (last["session_tokens"], last["session_cost"]) == (1140, 0.001195)
    assert [json.loads(line) for line in Path("events.jsonl").read_text().splitlines()] == events


@pytest.mark.slow
def test_with_a_dash_stdout_holds_only_events():
    program = script(CALL, "import subprocess, sys\nprint('chatter')\ncall()")
    twice = ["sh", "-c", f"{sys.executable} {program} && {sys.executable} {program}"]

    done = run(BIN / "otel-agent", "run", "--events", "-", "--", *twice)

    events = [json.loads(line) for line in done.stdout.splitlines()]
    assert [event.get("session_tokens") for event in events] == [None, 120, None, 240]
    assert done.stderr.count("chatter") == 2
    assert "$0.000650" in done.stderr


@pytest.mark.slow
def test_events_to_a_file_need_no_store():
    done = run(
        BIN / "otel-agent",
        "run",
        "--db",
        "none",
        "--events",
        "e.jsonl",
        sys.executable,
        script(CALL, "call()"),
    )
    assert done.stdout == ""
    assert len(Path("e.jsonl").read_text().splitlines()) == 2
    assert Path("logs").exists() is False


def test_following(provider, store):
    provider.ask()
    assert otel_agent.flush(60)
    with until_ctrl_c(BIN / "otel-agent", "events", "--follow") as follower:
        first = [json.loads(follower.stdout.readline()) for _ in range(2)]
        provider.reply("later")
        with otel_agent.session("another"):
            provider.ask()
        later = json.loads(follower.stdout.readline())

    assert [event["type"] for event in first] == ["assistant", "cost"]
    assert (later["content"], later["session_id"]) == ("later", "another")


def test_following_recounts_a_session_whose_calls_were_deleted(provider, store):
    with otel_agent.session("kept"):
        provider.ask()
    assert otel_agent.flush(60)
    with until_ctrl_c(BIN / "otel-agent", "events", "--follow") as follower:
        first = [json.loads(follower.stdout.readline()) for _ in range(2)]
        cli.command("prune", "--keep", "0")
        with otel_agent.session("kept"):
            provider.ask()
        later = [json.loads(follower.stdout.readline()) for _ in range(2)]

    assert first[1]["cost_usd"] > 0
    assert later[1]["session_cost"] == later[1]["cost_usd"]


def test_the_exporter_alone_prices_anybodys_spans(application):
    application.add_span_processor(SimpleSpanProcessor(JsonlExporter("e.jsonl")))
    usage = {"gen_ai.usage.input_tokens": 100, "gen_ai.usage.output_tokens": 20}
    attributes = {"gen_ai.operation.name": "chat", "gen_ai.request.model": "gpt-5", **usage}

    application.get_tracer("theirs").start_span("chat gpt-5", attributes=attributes).end()

    assert json.loads(Path("e.jsonl").read_text())["session_cost"] == 0.000325
