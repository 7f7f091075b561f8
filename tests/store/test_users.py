"""Whom the work is for: users and attributes, and forgetting them."""

import itertools

import pytest

import otel_agent
from support import cli, otlp
from support.flushing import flush
from support.otlp import span

pytestmark = pytest.mark.both_stores

CALL_USD = 0.000325


def serve(provider, user, **attributes):
    """A request with a sub-agent, which makes two calls in all."""
    with (
        otel_agent.session(f"of-{user}", user=user, attributes=attributes),
        otel_agent.chat("lead"),
    ):
        provider.ask(f"the secret of {user}")
        with otel_agent.chat("helper"):
            provider.ask("a question that all share")
        otel_agent.score("thumbs", True, comment=f"the remark of {user}")


def costs(*arguments):
    return {group["key"]: group["cost_usd"] for group in cli.data("usage", *arguments)["groups"]}


def test_a_customers_cost_includes_sub_agents(provider, store, site):
    serve(provider, "ann", customer="acme", seats=5, trial=True)
    serve(provider, "bob", customer="acme")
    serve(provider, "cho", customer="Café 'x' = \"y\"")
    provider.ask("for nobody")

    assert costs("--by", "user") == {
        "ann": 2 * CALL_USD,
        "bob": 2 * CALL_USD,
        "cho": 2 * CALL_USD,
        None: CALL_USD,
    }
    assert costs("--by", "attr:customer") == {
        "acme": 4 * CALL_USD,
        "Café 'x' = \"y\"": 2 * CALL_USD,
        None: CALL_USD,
    }
    assert list(costs("--by", "user", "--where", "customer=acme")) == ["ann", "bob"]
    for condition in ("seats=5", "trial=True", "trial = true", "user=ann", "session=of-ann"):
        assert costs("--by", "user", "--where", condition) == {"ann": 2 * CALL_USD}
    assert site.requests(where="customer=") == ["for nobody"]
    assert site.requests(user="cho", helper="lead") == ["the secret of cho"]
    assert site.data("/analytics", where="customer=acme")["total"]["cost_usd"] == 4 * CALL_USD
    assert "NAME=VALUE" in cli.refusal("usage", "--where", "acme")
    assert "NAME=VALUE" in site.words("/", 400, where="acme")


def test_a_sub_agent_that_ran_before_the_user_was_known(provider, store):
    with otel_agent.chat("lead"):
        with otel_agent.chat("early"):
            provider.ask()
        flush()
        otel_agent.annotate(user="ann", customer="acme")
        with otel_agent.chat("late"):
            otel_agent.annotate(customer="its own")
            provider.ask()

    assert [chat.user_id for chat in store.chats()] == ["ann"] * 3
    assert costs("--by", "attr:customer") == {"acme": CALL_USD, "its own": CALL_USD}


def test_spans_carry_the_user(provider, application, default_store):
    otel_agent.init(tracer_provider=application)

    serve(provider, "ann")

    assert {
        one.attributes.get("user.id") for one in application.spans() if "score" not in one.name
    } == {"ann"}


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_a_received_user_reaches_the_chats_below(site, default_store, order):
    agent = {"gen_ai.operation.name": "invoke_agent"}
    spans = [
        span(1, agent | {"gen_ai.agent.name": "lead", "user.id": "ann"}, until=9),
        span(2, agent | {"gen_ai.agent.name": "helper"}, 1, until=8),
        span(3, {"gen_ai.operation.name": "chat"}, 2),
    ]

    for index in order:
        otlp.send(site, spans[index])

    assert [chat.user_id for chat in default_store.chats()] == ["ann", "ann"]


@pytest.mark.parametrize("whose", [("--user", "ann"), ("--session", "of-ann")])
def test_forgetting_leaves_no_word_of_them_and_all_of_the_others(provider, store, site, whose):
    serve(provider, "ann", customer="the firm of ann")
    serve(provider, "bob")
    site.put(
        f"/evals/api/chats/{site.chat('the secret of ann')['chat']['id']}/comment",
        json={"comment": "a note of ann"},
    )
    before = cli.data("context", "of-bob")
    assert cli.data("forget", *whose, "--dry-run")["chats"] == 2
    assert b"secret of ann" in store.every_byte()

    assert cli.text("forget", *whose) == "Deleted 2 chats from 1 session.\n"

    assert b"of ann" not in store.every_byte()
    assert b"of-ann" not in store.every_byte()
    assert cli.data("context", "of-bob") == before
    assert costs("--by", "user") == {"bob": 2 * CALL_USD}
    assert [score.comment for score in store.query("SELECT * FROM scores")] == ["the remark of bob"]


def test_forget_needs_one_whole_name(provider, store):
    serve(provider, "ann")

    assert "--user" in cli.refusal("forget")
    cli.CliRunner().invoke(cli.main, ["forget", "--session", "of-a"])

    assert len(store.chats()) == 2


def test_a_user_who_signs_in_takes_over_what_the_sub_agents_inherited(provider, store):
    with (
        otel_agent.session("s", user="nobody", attributes={"customer": "trial"}),
        otel_agent.chat("lead"),
    ):
        with otel_agent.chat("middle"), otel_agent.chat("early"):
            provider.ask()
        flush()
        otel_agent.annotate(user="ann", customer="acme")

    assert costs("--by", "user") == {"ann": CALL_USD}
    assert costs("--by", "attr:customer") == {"acme": CALL_USD}


def test_a_session_block_inside_a_chat_warns_that_it_misses_that_chat(provider, store, caplog):
    with otel_agent.chat(), otel_agent.session("s", user="ann"):
        provider.ask()

    assert "call annotate()" in caplog.text


def test_users_who_share_a_trace_keep_their_own_scores(provider, application, default_store, site):
    otel_agent.init(tracer_provider=application)
    with application.get_tracer("batch").start_as_current_span("job"):
        for user, value in (("bob", True), ("ann", False)):
            with otel_agent.session(user, user=user), otel_agent.chat():
                provider.ask(user)
                otel_agent.score("thumbs", value, comment=f"the remark of {user}")

    groups = cli.data("usage", "--by", "user")["groups"]
    assert {group["key"]: group["scores"][0]["mean"] for group in groups} == {"ann": 0, "bob": 1}
    assert site.requests(score="thumbs=0") == ["ann"]
    assert len(site.chat("bob")["scores"]) == 1
    cli.command("forget", "--user", "ann")
    assert [score.comment for score in default_store.query("SELECT * FROM scores")] == [
        "the remark of bob"
    ]
