"""Limits."""

import concurrent.futures
import contextlib
import json
import pickle
import sys
import time
from pathlib import Path

import pytest

import otel_agent
from otel_agent import LimitExceeded, Limits, traced_chat, traced_tool
from support import cli
from support.agent import Agent, runaway
from support.processes import BIN, CALL, run, script, shared
from support.sdks import WAYS

COST = 0.000325  # of one call


@traced_tool
def read(number):
    return f"page {number}"


def calls_until_stopped(provider, **options):
    before = len(provider.requests)
    with pytest.raises(LimitExceeded):
        for _ in range(20):
            provider.ask(**options)
    return len(provider.requests) - before


def test_exactly_twenty_tools_run(store):
    @traced_chat(helper="reader", limits=Limits(max_tool_calls=20))
    def ask(pages):
        return [read(number) for number in range(pages)]

    with pytest.raises(LimitExceeded) as caught:
        ask(99)
    ask(20)

    stopped, exact = store.chats()
    assert [(chat.status, chat.tool_calls_count) for chat in (stopped, exact)] == [
        ("limited", 20),
        ("ok", 20),
    ]
    error = pickle.loads(pickle.dumps(caught.value))
    assert error.limit == "max_tool_calls"
    assert error.value == 20
    assert error.maximum == 20
    assert error.trace_id == stopped.trace_id
    assert str(error) == (
        f'stopped chat "reader" in trace {stopped.trace_id[:12]}: it has made 20 tool calls (max_tool_calls is 20)'
    )


def test_tools_in_threads_share_the_count(store):
    with (
        otel_agent.chat(limits=Limits(max_tool_calls=20)),
        concurrent.futures.ThreadPoolExecutor(8) as pool,
    ):
        futures = [pool.submit(read, number) for number in range(200)]

    assert (
        sum(future.exception() is None for future in futures)
        == store.only_chat().tool_calls_count
        == 20
    )


@pytest.mark.parametrize(
    ("limits", "calls"),
    [
        ({"max_cost_usd": 3 * COST}, 3),
        ({"max_cost_usd": 0.001}, 4),
        ({"max_tokens": 200}, 2),
        ({"max_llm_calls": 0}, 0),
    ],
)
def test_calls_stop_once_it_is_reached(provider, store, limits, calls):
    with otel_agent.chat(limits=Limits(**limits)):
        assert calls_until_stopped(provider) == calls

    assert store.only_chat().status == "limited"
    assert store.only_chat().llm_calls_count == calls


def test_seconds(provider, store, monkeypatch):
    real = time.monotonic
    with (
        pytest.raises(LimitExceeded, match="has run for 61"),
        otel_agent.chat(limits=Limits(max_seconds=60)),
    ):
        read(1)
        monkeypatch.setattr(time, "monotonic", lambda: real() + 61)
        read(2)

    assert store.only_chat().tool_calls_count == 1


@pytest.mark.parametrize("way", WAYS)
def test_it_arrives_as_itself_and_is_not_retried(provider, default_store, way, caplog):
    otel_agent.init(limits=Limits(max_llm_calls=0, warn_only=False))
    caplog.set_level("DEBUG")

    with pytest.raises(LimitExceeded) as caught:
        WAYS[way](provider)

    assert type(caught.value) is LimitExceeded
    assert provider.requests == []
    assert "Retrying" not in caplog.text
    assert default_store.only_chat().status == "limited"
    assert default_store.only_chat().user_message == "hello"


@pytest.mark.parametrize("in_a_chat", [True, False])
def test_an_agent_that_swallows_tool_errors_stops_at_its_next_call(
    provider, default_store, in_a_chat
):
    otel_agent.init(limits=Limits(max_tool_calls=2))
    agent = Agent(provider).user("read on")

    with pytest.raises(LimitExceeded), otel_agent.chat() if in_a_chat else contextlib.nullcontext():
        for number in range(9):
            agent.use("read", {"number": number}, "an error")
            with contextlib.suppress(Exception):
                read(number)

    chat = default_store.only_chat()
    assert chat.status == "limited"
    assert chat.llm_calls_count == 3
    assert chat.tool_calls_count == 2


def test_an_undecorated_chat_stays_stopped_and_others_go_on(provider, default_store):
    otel_agent.init(limits=Limits(max_repeats=5))
    agent = Agent(provider)

    with pytest.raises(LimitExceeded, match="repeated a step 6 times"):
        runaway(agent, greps=84)
    for _ in range(2):
        with pytest.raises(LimitExceeded):
            agent.answer()
    provider.script.clear()
    agent.user("never mind").answer()

    assert [(chat.status, chat.tool_calls_count) for chat in default_store.chats()] == [
        ("ok", 1),
        ("limited", 6),
        ("ok", 0),
    ]
    assert cli.kinds() == ["loop"]


def test_what_diagnose_finds_healthy_is_no_repeat(provider, default_store):
    otel_agent.init(limits=Limits(max_repeats=1))
    agent = Agent(provider).user("rename it")

    for number in range(40):
        agent.use("edit", {"path": f"{number}.py"}, "ok")
    agent.answer()

    assert default_store.only_chat().status == "ok"


def test_the_same_call_with_the_same_result_is_a_repeat(store):
    with pytest.raises(LimitExceeded), otel_agent.chat(limits=Limits(max_repeats=3)):
        for _ in range(9):
            read(1)

    assert store.only_chat().tool_calls_count == 4


def test_sub_agents_spend_their_parents_budget(provider, store):
    with otel_agent.chat("lead", limits=Limits(max_llm_calls=3)):
        with otel_agent.chat("frugal", limits=Limits(max_llm_calls=1)):
            assert calls_until_stopped(provider) == 1
        with otel_agent.chat("greedy", limits=Limits(max_llm_calls=99)):
            assert calls_until_stopped(provider) == 2
    with (
        otel_agent.chat("calm"),
        contextlib.suppress(LimitExceeded),
        otel_agent.chat(limits=Limits(max_tokens=0)),
    ):
        provider.ask()

    assert [chat.status for chat in store.chats()] == [
        "limited",
        "limited",
        "limited",
        "ok",
        "limited",
    ]


def test_a_session_keeps_its_budget_from_block_to_block(provider, store):
    def within(name, most):
        return otel_agent.session(name, limits=Limits(max_llm_calls=most))

    with within("a", 3):
        provider.ask("first")
    with within("a", 3):
        assert calls_until_stopped(provider) == 2
    with within("b", 3):
        assert calls_until_stopped(provider) == 3
    with within("a", 4):
        assert calls_until_stopped(provider) == 1


def test_a_sessions_repeats_stop_only_the_chat_with_the_loop(provider, store):
    with otel_agent.session("s", limits=Limits(max_repeats=5)):
        with pytest.raises(LimitExceeded):
            runaway(Agent(provider))
        provider.script.clear()
        provider.ask()

    assert [chat.status for chat in store.chats()] == ["ok", "limited", "ok"]


def test_from_the_environment_with_no_store_and_nothing_sampled(provider, monkeypatch):
    monkeypatch.setenv("OTEL_AGENT_MAX_SESSION_COST_USD", "$0.001")
    monkeypatch.setenv("OTEL_AGENT_MAX_LLM_CALLS", "1")
    monkeypatch.setenv("OTEL_TRACES_SAMPLER", "always_off")
    otel_agent.init(db="none", limits=Limits(max_llm_calls=2))

    with otel_agent.chat():
        assert calls_until_stopped(provider) == 2
    assert calls_until_stopped(provider) == 2


def test_a_call_that_is_over_is_counted_and_never_refused(store):
    with otel_agent.chat(limits=Limits(max_cost_usd=1)):
        for _ in range(2):
            otel_agent.record_call("local", cost_usd=2)
        with pytest.raises(LimitExceeded, match=r"has cost \$4"):
            read(1)


def test_only_warning(store, caplog):
    with otel_agent.chat(limits=Limits(max_tool_calls=2, warn_only=True)):
        for number in range(5):
            read(number)

    assert store.only_chat().status == "ok"
    assert store.only_chat().tool_calls_count == 5
    assert caplog.text.count("a limit would have stopped the chat") == 1
    assert (
        json.loads(store.query("SELECT * FROM spans WHERE name = 'limit'")[0].attributes_json)[
            "value"
        ]
        == 2
    )


@pytest.mark.parametrize("given", [-1, 1.5, float("nan"), True, "20"])
def test_a_bad_limit(given):
    with pytest.raises(ValueError, match="max_tool_calls: expected a whole number, 0 or more"):
        Limits(max_tool_calls=given)
    with pytest.raises(TypeError, match="expected Limits"):
        otel_agent.chat(limits={"max_tool_calls": given})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "arguments", "tools"),
    [(["--max-tool-calls", 20], ["--decorated"], 20), (["--max-repeats", 5], [], 6)],
)
def test_the_story_is_stopped(default_store, flags, arguments, tools):
    done = run(
        BIN / "otel-agent",
        "run",
        *flags,
        sys.executable,
        shared("tools/story.py"),
        *arguments,
        status=3,
    )

    assert [(c.status, c.tool_calls_count) for c in default_store.chats()] == [
        ("ok", 3),
        ("ok", 2),
        ("limited", tools),
    ]
    assert json.loads(done.stdout)["tool_calls"] == 5 + tools


@pytest.mark.slow
def test_run_exits_3_even_if_the_program_hides_it():
    program = (sys.executable, script(CALL, "try: call(), call('again')\nexcept Exception: pass"))
    command = (BIN / "otel-agent", "run", "--db", "none", "--max-session-cost-usd", "0.0001")

    assert "a limit stopped the chat" in run(*command, *program, status=3).stderr
    assert "would have stopped" in run(*command, "--warn-only", *program).stderr
    assert "--max-cost-usd: expected a number" in cli.refusal(
        "run", "--max-cost-usd", "0,5", "true"
    )


def offences(*flags):
    judged = json.loads(cli.command("check", *flags, "--json", status=1).stdout)
    return [(offence["request"], offence["kind"]) for offence in judged["offences"]]


def test_check(agent):
    runaway(agent)

    assert offences() == offences("--fail-on", "loop,error") == [(2, "loop")]
    assert offences("--max-tool-calls", 0) == [(1, "max_tool_calls"), (2, "max_tool_calls")]
    assert offences("--max-repeats", 11, "--max-cost-usd", 0.004) == [
        (2, "max_cost_usd"),
        (2, "max_repeats"),
    ]
    assert offences("--max-session-cost-usd", 0.0045) == [(None, "max_session_cost_usd")]
    assert "passed" in cli.text(
        "check", "--max-tool-calls", 12, "--max-repeats", 12, "--fail-on", "cache_miss"
    )
    assert (
        "request 2: why is the test flaky"
        in cli.command("check", "--max-tokens", 999, status=1).stdout
    )
    assert 'did you mean "loop"' in cli.refusal("check", "--fail-on", "loops")


def test_check_passes_neither_the_unknown_nor_the_empty(provider):
    assert offences() == [(None, "empty")]
    assert not Path("logs").exists()
    otel_agent.init()
    with otel_agent.chat():
        pass
    assert offences("--max-cost-usd", 1) == offences("nobody") == [(None, "empty")]
    provider.ask(model="home-made")
    assert "1 call has no known cost" in cli.command("check", "--max-cost-usd", 1, status=1).stdout


def test_a_session_block_inside_a_chat(provider, store):
    with otel_agent.chat(), otel_agent.session("inner", limits=Limits(max_llm_calls=2)):
        assert calls_until_stopped(provider) == 2


def test_check_sees_a_stopped_sub_agent_and_knows_what_it_cannot_see(provider):
    otel_agent.init(content=False)
    with otel_agent.chat(), otel_agent.chat(limits=Limits(max_llm_calls=1)):
        calls_until_stopped(provider)

    assert offences() == [(1, "limited"), (None, "unknown")]
