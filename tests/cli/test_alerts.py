"""`check` over a period, and as a watch that posts alerts."""

import contextlib
import json
from types import SimpleNamespace

import pytest

import otel_agent
from otel_agent import Limits
from otel_agent.analysis.reports.alerts import BudgetAlert, Watch
from otel_agent.analysis.reports.violations import Rules
from otel_agent.cli.webhook import Webhook
from otel_agent.store.read.periods import Period
from support import cli
from support.agent import Agent, runaway
from support.processes import BIN, eventually, until_ctrl_c
from support.provider import QuietHandler, Raw, serving


@pytest.fixture
def webhook():
    """It is down for the first two posts."""
    seen = SimpleNamespace(tries=0, alerts=[])

    class Handler(QuietHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            seen.tries += 1
            seen.alerts += [json.loads(body)] * (seen.tries > 2)
            self.send_response(200 if seen.tries > 2 else 503)
            self.send_header("content-length", "0")
            self.end_headers()

    with serving(Handler) as seen.url:
        yield seen


def test_a_period_has_every_session_in_it(provider, store, clock):
    clock.wait(-7200)
    for name in ("old", "recent", "last"):
        with otel_agent.session(name):
            provider.ask() if name == "last" else runaway(Agent(provider))
        clock.wait(7000 * (name == "old"))

    judged = json.loads(cli.command("check", "--since", "1h", "--json", status=1).stdout)

    assert {one["session_id"] for one in judged["offences"]} == {"recent"}
    assert judged["requests"] == 3
    assert cli.data("check", "--since", "1s")["passed"]


@pytest.mark.both_stores
def test_a_loop_is_posted_once_while_it_runs(provider, store, webhook):
    def loop(agent, times):
        for _ in range(times):
            agent.use("grep", {"pattern": "a private word"}, [])
        assert otel_agent.flush(60)

    watch = (BIN / "otel-agent", "check", "--watch", "--fail-on", "loop", "--notify", webhook.url)
    with contextlib.ExitStack() as watching:
        for number in (1, 2):
            with otel_agent.chat("<!channel>"):
                loop(agent := Agent(provider).user("a private question"), 7)
                if number == 1:
                    watching.enter_context(until_ctrl_c(*watch))
                eventually(lambda: len(webhook.alerts) >= number)  # noqa: B023
                loop(agent, 3)

    assert [alert["trace_id"] for alert in webhook.alerts] == [
        chat.trace_id for chat in store.chats()
    ]
    alert, first = webhook.alerts[0], store.chats()[0].trace_id
    assert alert["status"] == "running"
    assert alert["kinds"] == ["loop"]
    assert alert["link"].endswith(f"/traces/{first}")
    assert alert["cost_usd"] == pytest.approx(7 * 0.000325)
    assert "still running" in alert["text"]
    assert "private" not in json.dumps(alert)
    assert "<!channel>" not in alert["text"]


@pytest.mark.parametrize("users", [("ann", "bob", "cy", "di", "ed"), (None,) * 5])
def test_each_of_five_who_loop_on_the_same_question_gets_an_alert(provider, store, users):
    watch = Watch(store.address, Period(), Rules(Limits(), None, {"loop"}), [], "")
    assert watch.look() == []

    for user in users:
        with otel_agent.session("shop", user=user):
            agent = Agent(provider).user("where is my parcel")
            for _ in range(6):
                agent.use("track", {"parcel": 7}, {"success": False, "error": "no such parcel"})
            agent.answer()
    chats = store.chats()

    assert [alert.trace_id for alert in watch.look()] == [chat.trace_id for chat in chats]


def test_events_tell_a_finding_once(agent):
    runaway(agent)

    assert [event["kind"] for event in cli.lines("events") if event["type"] == "finding"] == [
        "loop"
    ]


def test_a_period_has_the_request_that_began_before_it(provider, store, clock):
    clock.wait(-7200)
    with otel_agent.chat():
        clock.wait(7000)
        runaway(Agent(provider))

    assert "grep ran 12 times" in cli.command("check", "--since", "1h", status=1).stdout


def test_discord_gets_content_and_no_refusal_is_repeated(provider, capsys, monkeypatch):
    pauses = []
    monkeypatch.setattr("otel_agent.cli.webhook.time", SimpleNamespace(sleep=pauses.append))
    provider.script += [Raw([], 404), Raw([], 429, {"retry-after": "42"}), Raw([], 200)]
    hook = Webhook(provider.serve())
    link = "http://localhost:3000/evals/traces/a_b"

    for text in ("gone", "[@everyone](x) &lt;b&gt;: a loop."):
        hook.post(BudgetAlert(f"{text} {link}", ["budget"], link, 80, None))
    eventually(lambda: len(pauses) == 3)
    hook.close()

    contents = [json.loads(request.body)["content"] for request in provider.requests]
    escaped = rf"\[\@everyone\](x) \<b\>: a loop. {link}"
    assert contents == [f"gone {link}", escaped, escaped]
    assert pauses == [0, 42, 0]
    assert "1 alert never reached the webhook" in capsys.readouterr().err
