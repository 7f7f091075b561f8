"""A limit that cannot be kept stops the program. A program that set no limit is never stopped."""

import asyncio
import sys
from pathlib import Path

import pytest

import otel_agent
from otel_agent import LimitExceeded, Limits
from support.processes import BIN, CALL, run, run_python, script
from support.provider import HELLO
from support.replies import Reply

LINES_TO_ADD = '[prices."acme-2.5"]\ninput = 0\noutput = 0'


def test_a_model_without_a_price_is_stopped_after_its_first_call(provider, default_store):
    otel_agent.init(limits=Limits(max_cost_usd=1))
    provider.ask("first", model="acme-2.5")

    with pytest.raises(LimitExceeded, match="0 for a free model") as caught:
        provider.ask("second", model="acme-2.5")
    provider.ask("third", model="gpt-5")

    assert str(caught.value).endswith(LINES_TO_ADD)
    assert len(provider.requests) == 2


def test_the_lines_of_the_message_let_it_run(provider, default_store):
    Path("otel-agent.toml").write_text(LINES_TO_ADD)
    otel_agent.init(limits=Limits(max_cost_usd=1))

    for _ in range(3):
        provider.ask(model="acme-2.5")

    assert [call.estimated_cost_usd for call in default_store.calls()] == [0, 0, 0]


def test_of_many_such_calls_at_once_only_one_is_sent(provider, store):
    async def main():
        create = provider.async_openai().chat.completions.create
        await asyncio.gather(
            *(create(model="acme-2.5", messages=[HELLO]) for _ in range(20)), return_exceptions=True
        )

    with otel_agent.chat(limits=Limits(max_cost_usd=1)):
        asyncio.run(main())

    assert len(provider.requests) == 1


@pytest.mark.parametrize(
    "reply", [Reply(model="gpt-5"), Reply(usage={"cost": 0.000325})], ids=["alias", "stated"]
)
def test_a_name_without_a_price_runs_if_its_responses_tell_the_cost(provider, store, reply):
    provider.model = lambda _: reply
    client = provider.openai(base_url="https://openrouter.ai/api/v1" if reply.usage else None)

    with (
        pytest.raises(LimitExceeded, match="has cost"),
        otel_agent.chat(limits=Limits(max_cost_usd=0.001)),
    ):
        for _ in range(9):
            client.chat.completions.create(model="my-deployment", messages=[HELLO])

    assert len(provider.requests) == 4


@pytest.mark.parametrize(
    "limits", [None, Limits(max_tokens=9999), Limits(max_cost_usd=1, warn_only=True)]
)
def test_without_a_cost_limit_it_is_never_stopped(provider, store, limits):
    with otel_agent.chat(limits=limits):
        for _ in range(3):
            provider.ask(model="acme-2.5")

    assert store.only_chat().status == "ok"


@pytest.mark.slow
def test_run_shows_the_lines_even_after_a_single_call():
    program = script(CALL.replace("gpt-5", "acme-2.5"), "call()")

    done = run(BIN / "otel-agent", "run", "--max-cost-usd", 1, sys.executable, program, status=3)

    assert done.stderr.endswith('  [prices."acme-2.5"]\n  input = 0\n  output = 0\n')


@pytest.mark.parametrize(
    "file",
    [
        'max_cost_usd = "five"',
        "max_cost_usd = 0,5",
        "max_cost = 5",
        "maxCostUsd = 5",
        "cost_limit = 5",
        "max_repeats = 5\nsession = unquoted",
        "[limits]\nmax_llm_calls = 5",
        '[prices."mine"]\ninput = 1\noutput = 2\nmax_cost_usd = 5',
        '[[budgets]]\nmax_cost_usd = 5\nperiod = "week"',
        "[[budgets]]\nmax_cost_usd = 5",
        '[[budget]]\nmax_cost_usd = 5\nperiod = "day"',
        '[[budgets]]\nmax_cost_usd = 5\nperiod = "day"\nper = "customer"',
        "max_cost_usd = 5".encode("utf-16"),
    ],
)
def test_a_limit_that_cannot_be_read_stops_init_and_every_call(provider, file):
    Path("otel-agent.toml").write_bytes(file if isinstance(file, bytes) else file.encode())

    with pytest.raises(RuntimeError, match=r"a limit cannot be kept.*otel-agent\.toml"):
        otel_agent.init()
    with pytest.raises(RuntimeError, match="a limit cannot be kept"):
        provider.ask()

    assert provider.requests == []


@pytest.mark.parametrize(
    "file",
    [
        "# max_cost_usd = 5\nsession = unquoted",
        "max_retries = 3",
        'content = "perhaps"',
        '[prices."budget-model"]\ninput = "free"',
        'max_cost_usd = "five"\nwarn_only = true',
    ],
)
def test_any_other_mistake_stops_nothing(provider, default_store, file):
    Path("otel-agent.toml").write_text(file)
    otel_agent.init()

    provider.ask()

    assert default_store.only_chat().status == "ok"


def test_an_argument_replaces_a_mistyped_setting(provider, monkeypatch):
    monkeypatch.setenv("OTEL_AGENT_MAX_COST_USD", "five")
    otel_agent.init(limits=Limits(max_cost_usd=5))

    assert provider.ask().choices[0].message.content == "ok"


@pytest.mark.parametrize(
    "variable", [{"OTEL_AGENT_MAX_COST_USD": "five"}, {"OTEL_AGENT_MAX_COST": "5"}]
)
def test_a_program_that_never_calls_init_is_stopped_at_its_first_call(variable):
    done = run_python(
        CALL,
        "print('began'); call(); print('went on')",
        status=1,
        OTEL_AGENT_ENABLED="1",
        **variable,
    )

    assert done.stdout == "began\n"
    assert "a limit cannot be kept" in done.stderr.splitlines()[-1]
    assert next(iter(variable)) in done.stderr.splitlines()[-1]


@pytest.mark.parametrize("block", [otel_agent.chat, lambda limits: otel_agent.session("s", limits)])
@pytest.mark.parametrize("is_disabled", [False, True])
def test_limits_in_code_hold_while_recording_is_off(provider, monkeypatch, block, is_disabled):
    if is_disabled:
        monkeypatch.setenv("OTEL_SDK_DISABLED", "true")
        otel_agent.init()

    with pytest.raises(LimitExceeded), block(limits=Limits(max_llm_calls=2)):
        for _ in range(9):
            provider.ask()
    otel_agent.shutdown()

    assert len(provider.requests) == 2
    assert not Path("logs").exists()


def test_a_second_init_adds_its_limits_and_switches_content_off(provider, store):
    otel_agent.init(limits=Limits(max_llm_calls=1), content=False)

    with pytest.raises(LimitExceeded), otel_agent.chat():
        provider.ask("a private question")
        provider.ask()

    assert b"a private question" not in store.every_byte()


def test_budgets_are_not_counted_in_the_default_store_when_db_is_mistyped(monkeypatch):
    Path("otel-agent.toml").write_text('[[budgets]]\nmax_cost_usd = 5\nperiod = "day"')
    monkeypatch.setenv("OTEL_AGENT_DB", "postgress://shop")

    with pytest.raises(RuntimeError, match="OTEL_AGENT_DB"):
        otel_agent.init()
