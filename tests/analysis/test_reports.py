"""sessions, report, info, context, calls and usage."""

import csv
import io
import json
import random
import sys
from pathlib import Path

import pytest

import otel_agent
from otel_agent.analysis import words
from otel_agent.analysis.session import figures
from support import cli, ra_h
from support.agent import Agent, runaway
from support.processes import CALL, run_python
from support.provider import HELLO

pytestmark = pytest.mark.both_stores


def call(clock, seconds, model="gpt-5", **fields):
    clock.wait(seconds)
    otel_agent.record_call(
        model, latency_ms=seconds * 1000, **{"input_tokens": 100, "output_tokens": 20} | fields
    )


@pytest.fixture
def delegating(store, clock):
    """Ten seconds: 2 in the model, 3 in a tool, and a tool of 5 whose sub-agent spends 4 in the model."""

    @otel_agent.traced_tool
    def build():
        clock.wait(3)

    @otel_agent.traced_tool
    def delegate():
        clock.wait(1)
        with otel_agent.chat("researcher"):
            call(clock, 4, "gpt-5-mini", cost_usd=0.5)

    with otel_agent.session("work"), otel_agent.chat("lead"):
        otel_agent.annotate(user_message="ship it")
        call(clock, 2, cost_usd=1)
        build()
        delegate()


def test_a_sub_agent_counts_towards_its_request(delegating):
    report = cli.data("report")

    (row,) = report["chats"]
    assert (report["session_id"], row["user_message"], row["status"]) == ("work", "ship it", "ok")
    for one in (row, report["total"]):
        names = ("cost_usd", "llm_calls", "tool_calls", "task_ms", "ai_ms", "tool_ms")
        assert [one[name] for name in names] == [1.5, 2, 2, 10_000, 6000, 4000]
    assert cli.text("report").splitlines()[1:] == [
        "#  message   cost  tools   time  model  in tools",
        "1  ship it  $1.50      2  10.0s   6.0s      4.0s",
        "   total    $1.50      2  10.0s   6.0s      4.0s",
    ]


def test_info_has_a_section_for_each_sub_agent(delegating):
    info = cli.data("info")

    (agent,) = info["sub_agents"]
    assert (agent["helper"], agent["cost_usd"], agent["tokens_per_second"]) == (
        "researcher",
        0.5,
        5,
    )
    assert info["cost_usd"] == 1.5
    assert info["total_tokens"] == 240
    assert len(info["models"]) == 2
    assert "Sub-agent researcher: ran once" in cli.text("info")


def test_overlapping_time_counts_once(agent):
    agent.user("go").use_together(
        [("fetch", {"n": n}, f"page {n}") for n in range(3)], seconds=2
    ).answer()

    total = cli.data("report")["total"]
    assert total["tool_calls"] == 3
    assert total["tool_ms"] == 2000
    assert total["inferred_tools"] is True
    assert "~2.0s" in cli.text("report")


def test_covered_time_is_the_size_of_the_union():
    chance = random.Random(4)
    for _ in range(500):
        intervals = [
            (start := chance.randrange(50), start + chance.randrange(15))
            for _ in range(chance.randrange(8))
        ]
        assert figures.covered(intervals) == len(
            {tick for one in intervals for tick in range(*one)}
        )


def test_the_five_parts_add_up(provider, store):
    provider.reply(input=1000, cached=600, output=50, thoughts=30)
    provider.ask()
    provider.reply(input=500, written=400, output=10)
    provider.anthropic().messages.create(model="claude-sonnet-4-5", max_tokens=9, messages=[HELLO])

    info = cli.data("info")
    parts = {"input": 500, "output": 30, "cache_read": 600, "cache_write": 400, "reasoning": 30}
    assert info["tokens"] == parts | {"total": 1560, "unsplit": 0}
    assert info["cache_saved_usd"] == pytest.approx((600 * (1.25 - 0.125) - 400 * (3.75 - 3)) / 1e6)


def test_unknown_is_not_zero(provider, store):
    provider.ask("priced")
    provider.ask("not priced", model="house-blend")

    report = cli.data("report")
    assert [row["cost_usd"] for row in report["chats"]] == [0.000325, None]
    for name in ("report", "sessions", "usage", "info"):
        assert "$0.000325+" in cli.text(name)
        assert "cost of 1 call is unknown or incomplete" in " ".join(cli.text(name).split())
    assert cli.data("usage")["total"]["mean_cost_usd"] == 0.000325


def test_a_cost_keeps_three_digits_however_small():
    chance = random.Random(5)
    for _ in range(500):
        cost = 10 ** chance.uniform(-9, 5)
        assert float(words.dollars(cost)[1:].replace(",", "")) == pytest.approx(cost, rel=0.005)


def test_a_run_in_progress(provider, store, clock):
    @otel_agent.traced_tool
    def hang():
        clock.wait(60)
        return cli.data("report")["chats"][0], cli.data("sessions")["sessions"][0], cli.findings()

    with otel_agent.chat():
        provider.ask()
        row, session, (finding,) = hang()

    assert row["status"] == "running"
    assert row["cost_usd"] == 0.000325
    assert row["tool_ms"] == 60_000
    assert session["status"] == "running"
    assert finding["evidence"] == ["hang({}): 1m00s, not ended"]


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_a_killed_run():
    killed = """
    import os, otel_agent
    with otel_agent.chat():
        call()
        otel_agent.flush(60)
        os.kill(os.getpid(), 9)
    """
    run_python(CALL, killed, status=-9, OTEL_AGENT_ENABLED="1")

    (row,) = cli.data("report")["chats"]
    assert (row["status"], row["cost_usd"], row["user_message"]) == (
        "interrupted",
        0.000325,
        "hello",
    )
    assert cli.data("sessions")["sessions"][0]["status"] == "interrupted"


def test_choosing_a_session(provider, store, clock):
    for name in ("fix", "fix-login", "feature_1", "feature_2"):
        clock.wait(1)
        with otel_agent.session(name):
            provider.ask()

    def chosen(*given):
        return cli.data("report", *given)["session_id"]

    assert [chosen(), chosen("fix"), chosen("fix-")] == ["feature_2", "fix", "fix-login"]
    assert chosen(store.chats()[1].trace_id[:10]) == "fix-login"
    assert "fits several sessions (feature_1, feature_2)" in cli.refusal("report", "feat")
    assert (
        cli.refusal("info", "fi%")
        == 'Error: There is no session "fi%"; list them with: otel-agent sessions\n'
    )
    assert [one["session_id"] for one in cli.data("sessions", "--limit", 2)["sessions"]] == [
        "feature_2",
        "feature_1",
    ]


def test_the_context(agent):
    agent.user("go").use("read_file", {}, "a" * 1001).use("ls", {}, "b" * 1000).use(
        "cat", {}, "c " * 2500
    ).answer()

    def seen(*options):
        return [
            (m["role"], m["name"], m["size"], m["resent"])
            for m in cli.data("context", *options)["messages"]
        ]

    assert seen("--filter", "large") == [("tool", "cat", 5000, 0), ("tool", "read_file", 1001, 2)]
    assert seen("--call", 1) == [("system", None, 13, 3), ("user", None, 2, 3)]
    assert [name for _, name, _, _ in seen("--filter", "assistant")] == ["read_file", "ls", "cat"]
    assert len(seen()) == 8
    assert 'has no call "9"' in cli.refusal("context", "--call", 9)


@pytest.mark.parametrize("chain", [{"previous_response_id": "resp_1"}, {"conversation": "conv_1"}])
def test_the_context_of_a_chained_response_has_what_the_provider_keeps(provider, store, chain):
    client = provider.openai()
    provider.reply("Paris.", id="resp_1")
    client.responses.create(
        model="gpt-5", input="the capital of France", conversation=chain.get("conversation")
    )
    client.responses.create(model="gpt-5", input="and of Peru", **chain)

    assert [m["content"] for m in cli.data("context")["messages"]] == [
        "the capital of France",
        "Paris.",
        "and of Peru",
    ]


def test_calls_and_their_bodies(provider, store):
    provider.ask("first")
    provider.reply("Grüße 你好", model="gpt-5-2025-08-07")
    list(provider.ask("zweite Größe", stream=True, stream_options={"include_usage": True}))

    second = cli.data("calls")["calls"][1]
    assert (second["request_model"], second["response_model"], second["output_tokens"]) == (
        "gpt-5",
        "gpt-5-2025-08-07",
        20,
    )
    assert "asked for gpt-5, got gpt-5-2025-08-07" in cli.text("calls")
    for part, body in (("request", provider.requests[1].body), ("response", provider.bodies[1])):
        assert cli.command("calls", 2, "--part", part).stdout_bytes == body
        assert body in cli.command("calls", second["span_id"][:8], "--raw").stdout_bytes
        assert cli.data("calls", 2, "--raw")["calls"][0][f"{part}_body"].encode() == body
    assert second["span_id"] in cli.text("calls", 2)


def test_usage(delegating, agent):
    runaway(agent, greps=2)

    def rows(by):
        return {
            g["key"]: (g["chats"], g["cost_usd"], g["mean_cost_usd"])
            for g in cli.data("usage", "--by", by)["groups"]
        }

    assert rows("helper") == {
        "lead": (1, 1, 1),
        "researcher": (1, 0.5, 0.5),
        None: (2, 0.001625, 0.0008125),
    }
    assert rows("model")["gpt-5-mini"] == (1, 0.5, 0.5)
    assert rows("session")["work"] == (2, 1.5, 1.5)  # its two chats are one request
    for by in ("hour", "day"):
        assert sum(cost for _, cost, _ in rows(by).values()) == pytest.approx(1.501625)


def test_a_chat_with_two_models_is_billed_to_each(store, clock):
    with otel_agent.chat():
        call(clock, 1, "gpt-5", cost_usd=3)
        call(clock, 1, "gpt-5-mini", cost_usd=1)

    usage = cli.data("usage", "--by", "model")
    assert [(group["key"], group["cost_usd"]) for group in usage["groups"]] == [
        ("gpt-5", 3),
        ("gpt-5-mini", 1),
    ]
    assert (usage["total"]["chats"], usage["total"]["cost_usd"]) == (1, 4)


def test_usage_in_a_period(store, clock):
    clock.ns = 1_769_853_600 * 10**9  # 2026-01-31T10:00Z
    for _ in range(3):
        call(clock, 0)
        clock.wait(86_400)

    def days(*options):
        return [group["key"][5:] for group in cli.data("usage", "--by", "day", *options)["groups"]]

    assert days("--since", "2026-02-01") == ["02-01", "02-02"]
    assert days("--until", "2026-02-01") == ["01-31", "02-01"]
    assert days("--until", "2026-02-01T11:00+02:00") == ["01-31"]
    assert days("--since", "1h") == []
    assert '"01/02/2026" is not an age' in cli.refusal("usage", "--since", "01/02/2026")


def test_csv_holds_no_formula(store, clock):
    for helper in ("=cmd|' /C calc'!A0", "+1", " -1", "@SUM(A1)", 'plain, "quoted"'):
        with otel_agent.chat(helper):
            call(clock, 0, cost_usd=0.00001)

    rows = list(csv.DictReader(io.StringIO(cli.text("usage", "--csv"))))
    assert {row["helper"] for row in rows} == {
        "'=cmd|' /C calc'!A0",
        "'+1",
        "' -1",
        "'@SUM(A1)",
        'plain, "quoted"',
    }
    assert {row["cost_usd"] for row in rows} == {"0.00001"}


def test_secrets_stay_redacted_in_raw_bodies(provider, store):
    key = "sk-ant-api03-" + "a1B2" * 20
    Agent(provider).user(f"my key is {key}").answer()

    raw = cli.text("calls", "--raw")
    assert key not in raw
    assert "my key is [REDACTED" in raw
    assert json.loads(cli.text("calls", 1, "--part", "request"))["model"] == "gpt-5"


@pytest.mark.parametrize(("tables", "cost"), [(ra_h.OLD_RA_H, None), (ra_h.NEW_RA_H, 0.03)])
def test_an_ra_h_file_is_explained_and_not_changed(tables, cost, monkeypatch):
    before = ra_h.write(Path("ra-h.sqlite"), tables).read_bytes()
    monkeypatch.setenv("OTEL_AGENT_DB", "ra-h.sqlite")

    report = cli.data("report")
    assert [row["tool_calls"] for row in report["chats"]] == [1, 0, 6]
    assert [
        report["chats"][2][name]
        for name in ("cost_usd", "llm_calls", "task_ms", "ai_ms", "tool_ms")
    ] == [*(cost, None, 9000, None, 600)]
    assert cli.findings()[0]["message"].startswith(
        "request 3: queryNodes ran 6 times and found nothing each time"
    )
    assert (cli.data("info")["tokens"]["total"], cli.data("usage")["total"]["total_tokens"]) == (
        1030,
        1030,
    )
    assert (
        cli.data("context", "--filter", "user")["messages"][0]["content"] == "find my note on bees"
    )
    for name in ("sessions", "report", "info", "diagnose", "context", "calls", "usage", "events"):
        assert cli.text(name)
    assert Path("ra-h.sqlite").read_bytes() == before
    assert list(Path().iterdir()) == [Path("ra-h.sqlite")]
