"""Daily and monthly `[[budgets]]`, which are counted in the store."""

import contextlib
import sqlite3
import time
from datetime import datetime
from pathlib import Path

import httpx2
import pytest

import otel_agent
from otel_agent import LimitExceeded
from otel_agent.rules.budget_rules import BudgetRule
from support import cli
from support.processes import BIN, CALL, eventually, run_python, until_ctrl_c
from support.provider import WITH_USAGE
from support.sdks import CHAT
from support.web import Site, proxy

pytestmark = pytest.mark.both_stores

COST = 0.000325  # of one call
ON = {"OTEL_AGENT_ENABLED": "1"}


@pytest.fixture(autouse=True)
def around_noon(monkeypatch):
    """A zone in which no day ends during the test."""
    with monkeypatch.context() as patched:
        patched.setenv("TZ", f"Etc/GMT{time.gmtime().tm_hour - 12:+d}")
        time.tzset()
        yield
    time.tzset()


def set_budget(calls, period="day", per=None, before=""):
    group = f'per = "{per}"' if per else ""
    budget = f'[[budgets]]\nmax_cost_usd = {calls * COST:.6f}\nperiod = "{period}"\n{group}'
    Path("otel-agent.toml").write_text(f"{before}\n{budget}")


def restart():
    otel_agent.shutdown()
    otel_agent.init()


def calls_until_stopped(provider, most=20, **options):
    before = len(provider.requests)
    with contextlib.suppress(LimitExceeded):
        for _ in range(most):
            provider.ask(**options)
    return len(provider.requests) - before


def test_it_holds_across_restarts(provider, default_store):
    set_budget(5)
    made = []
    for _ in range(3):
        restart()
        made.append(calls_until_stopped(provider, most=3))

    assert made == [3, 2, 0]
    with pytest.raises(
        LimitExceeded, match=r"the daily budget is used up: \$0.001625 of \$0.001625"
    ) as caught:
        provider.ask()
    assert caught.value.limit == "max_cost_usd"
    assert caught.value.maximum == 0.001625
    assert default_store.chats()[-1].status == "limited"


def test_what_was_spent_before_it_was_set_counts_and_own_calls_count_once(provider, store):
    calls_until_stopped(provider, most=2)
    set_budget(6)
    restart()

    for _ in range(4):
        provider.ask()
        assert otel_agent.flush(60)
        time.sleep(0.1)  # for a reading of the store that has this call

    assert calls_until_stopped(provider) == 0


def within(per, value):
    if per == "agent":
        return otel_agent.chat(value)
    if per == "user":
        return otel_agent.session("any", user=value)
    return otel_agent.session("any", attributes={"customer": value})


@pytest.mark.parametrize(
    ("per", "values", "settings"),
    [
        ("user", ("ann", "bob"), ""),
        ("user", ("ann@example.com", "bob@example.com"), "redact = { email = '\\S+@\\S+' }"),
        ("agent", ("clerk", "judge"), ""),
        ("attr:customer", ("acme", "globex"), "content = false"),
        ("attr:customer", (7, True), ""),
    ],
)
def test_each_has_its_own(provider, default_store, per, values, settings):
    set_budget(3, per=per, before=settings)
    restart()
    with within(per, values[0]):
        provider.ask()
    restart()

    made = []
    for value in values:
        with within(per, value):
            made.append(calls_until_stopped(provider))

    assert made == [2, 3]
    assert calls_until_stopped(provider) == 3  # calls that name nobody share one


@pytest.mark.parametrize(("period", "days"), [("day", 1), ("month", 31)])
def test_the_next_period_starts_from_nothing(provider, default_store, clock, period, days):
    set_budget(2, period)
    clock.wait(-days * 86_400)
    restart()
    assert calls_until_stopped(provider) == 2

    clock.wait(days * 86_400)
    provider.ask()
    restart()

    assert calls_until_stopped(provider) == 1


@pytest.mark.parametrize(
    ("period", "now", "start"),
    [
        ("day", "2026-03-29T23:59:59+02:00", "2026-03-29T00:00:00+01:00"),
        ("month", "2026-04-01T00:00:00+02:00", "2026-04-01T00:00:00+02:00"),
        ("month", "2026-03-31T23:59:59+02:00", "2026-03-01T00:00:00+01:00"),
    ],
)
def test_a_period_begins_at_midnight_in_the_machines_zone(period, now, start):
    with pytest.MonkeyPatch.context() as patched:
        patched.setenv("TZ", "Europe/Berlin")
        time.tzset()
        now_ns, start_ns = (
            int(datetime.fromisoformat(one).timestamp()) * 10**9 for one in (now, start)
        )

        assert BudgetRule(1, period).start_ns(now_ns) == start_ns


def test_a_stream_that_is_cut_short_counts_for_later_runs(provider, default_store):
    set_budget(3)
    restart()
    provider.reply("word " * 400)
    with provider.ask(**WITH_USAGE) as stream:
        for _ in range(400):
            next(stream)
    restart()

    assert calls_until_stopped(provider) == 0
    assert default_store.only_call().estimated_cost_usd is None
    assert "includes estimates, for 1 call of unknown cost" in cli.text("usage")


def test_a_model_without_a_price_stays_stopped_after_a_restart(provider, default_store):
    set_budget(9)
    made = []
    for _ in range(2):
        restart()
        made.append(calls_until_stopped(provider, model="acme-2"))

    assert made == [1, 0]
    assert calls_until_stopped(provider) == 9


def test_a_replay_is_free(provider, default_store):
    set_budget(1)
    otel_agent.init(session="first")
    provider.ask()

    with otel_agent.replay("first"):
        assert provider.ask().choices[0].message.content == "ok"


@pytest.mark.slow
def test_a_running_program_hears_of_what_another_spends(provider, default_store):
    set_budget(3)
    restart()

    run_python(CALL, "call(), call(), call()", **ON)

    def is_refused():
        provider.fail(400)  # which is free
        with pytest.raises(Exception, match=r"it failed|used up") as caught:
            provider.ask()
        return caught.type is LimitExceeded

    assert eventually(is_refused)


@pytest.mark.slow
def test_a_worker_that_is_killed_in_each_call_is_stopped(default_store):
    set_budget(50)  # each counts for 1,000 tokens of output, which is $0.01
    program = """
        import os, signal, time
        def answer(request):
            time.sleep(1.5)
            os.kill(os.getpid(), signal.SIGKILL)
        body = {"model": "gpt-5", "messages": [{"role": "user", "content": "hello"}]}
        client = httpx2.Client(transport=httpx2.MockTransport(answer))
        client.post("http://model.invalid/v1/chat/completions", json=body)
    """
    for status in (-9, -9, 1):
        done = run_python(CALL, program, status=status, **ON)

    assert "the daily budget is used up" in done.stderr


@pytest.mark.slow
def test_a_forked_worker_counts_its_parents_calls_once(default_store):
    set_budget(5)
    program = """
        import os, time, otel_agent
        call(), call()
        otel_agent.flush(60)
        if not os.fork():
            time.sleep(1.5)
            for _ in range(9): call()
        os.wait()
    """
    run_python(CALL, program, **ON)

    assert len(default_store.calls()) == 5


@pytest.mark.slow
def test_a_key_of_the_proxy_cannot_escape_by_changing_its_session(provider, default_store):
    set_budget(3, per="key")
    variables = {
        "OTEL_AGENT_ADMIN_TOKEN": "a-long-admin-token",
        "PROVIDERS_KEY": "canary-of-the-provider",
    }
    arguments = ("--upstream", provider.serve(), "--key-env", "PROVIDERS_KEY")

    def status(key, session):
        headers = {"authorization": f"Bearer {key}", "x-otel-agent-session": str(session)}
        return httpx2.post(f"{url}/v1/chat/completions", json=CHAT, headers=headers).status_code

    with proxy(*arguments, **variables) as url:
        admin = {"authorization": "Bearer a-long-admin-token"}
        one, other = (
            httpx2.post(f"{url}/v1/admin/keys", headers=admin).json()["key"] for _ in range(2)
        )
        assert [status(one, session) for session in range(2)] == [200, 200]
    with proxy(*arguments, **variables) as url:
        assert [status(one, session) for session in range(2, 5)] == [200, 402, 402]
        assert status(other, 1) == 200


@pytest.mark.slow
def test_a_call_that_the_proxy_and_its_client_both_record_counts_once(provider, default_store):
    set_budget(3)
    with proxy("--upstream", provider.serve()) as url:
        restart()
        for _ in range(3):
            assert httpx2.post(f"{url}/v1/chat/completions", json=CHAT).status_code == 200
            eventually(
                lambda: all(call.proxy_recorder and call.recorder for call in default_store.calls())
            )
            time.sleep(1.5)  # for both to read the store


@pytest.mark.sqlite_only
def test_no_call_waits_for_a_locked_store(provider, default_store):
    set_budget(3)
    restart()

    with contextlib.closing(sqlite3.connect(default_store.path, isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        assert calls_until_stopped(provider) == 3


def test_while_the_store_is_down(provider, postgres, monkeypatch):
    monkeypatch.setenv("OTEL_AGENT_DB", postgres.new_store().address)
    set_budget(3)
    restart()
    provider.ask()
    restart()

    postgres.stop()
    try:
        assert calls_until_stopped(provider) == 2  # by the last reading
        restart()
        with pytest.raises(RuntimeError, match="cannot be kept without their store"):
            provider.ask()
    finally:
        postgres.start()

    def refusal():
        with pytest.raises((RuntimeError, LimitExceeded)) as caught:
            provider.ask()
        return caught.type

    eventually(
        lambda: refusal() is LimitExceeded
    )  # it has found the two calls that waited beside the store


def test_it_needs_a_store(provider):
    set_budget(3)
    otel_agent.init(db="none")

    with pytest.raises(RuntimeError, match="cannot be kept without their store: db is none"):
        provider.ask()
    assert "counted in the store" in cli.refusal("run", "--db", "none", "true")


def test_usage_and_analytics_show_how_much_is_used(provider, default_store):
    set_budget(4, "month", per="user")
    restart()
    for user, calls in (("bob", 1), ("<b>ann", 3)):
        with otel_agent.session("s", user=user):
            calls_until_stopped(provider, most=calls)

    budgets = cli.data("usage", "--until", "2020-01-01")["budgets"]

    assert [(one["key"], one["cost_usd"], one["share"]) for one in budgets] == [
        ("<b>ann", 0.000975, 0.75),
        ("bob", 0.000325, 0.25),
    ]
    assert 'the monthly budget of user "bob" $0.000325 $0.00130 25%' in " ".join(
        cli.text("usage").split()
    )
    assert 'budget of user "<b>ann" $0.000975 $0.00130 75%' in Site(otel_agent.evals_app()).words(
        "/analytics"
    )


@pytest.mark.slow
def test_watch_alerts_once_at_each_mark(provider, default_store):
    set_budget(5)
    restart()

    with until_ctrl_c(BIN / "otel-agent", "check", "--watch") as watch:
        calls_until_stopped(provider, most=4)
        assert watch.stdout.readline().startswith(
            "80% of the daily budget is used: $0.00130 of $0.0016"
        )
        provider.ask()
        assert watch.stdout.readline().startswith("100% of the daily budget is used")


def test_prune_keeps_what_a_budget_counts(provider, default_store, clock):
    set_budget(2)
    clock.wait(-2 * 86_400)
    restart()
    provider.ask("old")
    clock.wait(2 * 86_400)
    provider.ask("new")

    assert "the [[budgets]] still count them" in cli.text("prune", "--keep", 0)
    assert default_store.only_chat().user_message == "new"
