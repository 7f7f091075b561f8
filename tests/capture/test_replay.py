"""Replay, and `load_messages`."""

import json
import sys
from pathlib import Path

import pytest

import otel_agent
from otel_agent import LimitExceeded, Limits, ReplayError, load_messages, replay
from support import cli
from support.agent import Agent, runaway
from support.processes import BIN, CALL, run, run_python, script, shared
from support.provider import HELLO, WITH_USAGE
from support.sdks import WAYS

pytestmark = pytest.mark.both_stores


@pytest.fixture
def recorded(store):
    return otel_agent.session("recorded")


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.sqlite_only
def test_every_sdk_gets_its_answer_and_nothing_is_sent(provider, store, recorded, way):
    provider.reply("said once ✓")
    with recorded:
        WAYS[way](provider)

    with replay("recorded"):
        assert WAYS[way](provider) == "said once ✓"
        with pytest.raises(ReplayError, match="more often than it did in session recorded"):
            WAYS[way](provider)

    first, again, refused = store.calls()
    assert len(provider.requests) == 1
    assert refused.unpriced == 0
    assert again.replayed == 1
    assert again.estimated_cost_usd == 0
    assert again.replayed_cost_usd == first.estimated_cost_usd
    assert again.outcome == "completed"
    assert again.output_tokens == 20
    assert store.bodies(again) == store.bodies(first)


@pytest.mark.slow
@pytest.mark.sqlite_only
def test_the_story_runs_offline_again_and_again_and_from_a_file(default_store):
    story = (sys.executable, shared("tools/story.py"), "--decorated")
    run(*story)
    cli.command("export", "-o", "story.jsonl.zst")

    run(*story, "--offline", OTEL_AGENT_REPLAY="my-feature-x")
    run(*story, "--offline", OTEL_AGENT_REPLAY="my-feature-x")
    done = run(
        BIN / "otel-agent",
        "run",
        "--db",
        "ci.sqlite",
        "--replay",
        "story.jsonl.zst",
        *story[:2],
        "--offline",
    )

    assert json.loads(done.stdout)["tool_calls"] == 89
    assert "Replayed, and so free: 92 calls" in done.stderr
    total = cli.data("usage", "--by", "model")["total"]
    assert total["llm_calls"] == 3 * 92
    assert total["cost_usd"] == 0.2487145


def test_a_difference_is_named(provider, recorded):
    with recorded:
        Agent(provider).user("go").use(
            "clock", {}, "It is " + "very " * 20 + "late, 09:00."
        ).answer("Late.")

    with replay("recorded"), pytest.raises(ReplayError) as caught:
        Agent(provider).user("go").use("clock", {}, "")
        provider.ask(*json.loads(provider.requests[1].body.replace(b"09:00", b"09:01"))["messages"])

    assert str(caught.value) == (
        "this call differs from call 2 of session recorded at messages[3].content: "
        'it was "...very very very very very very late, 09:00.", '
        'and now is "...very very very very very very late, 09:01."'
    )
    assert len(provider.requests) == 2


def test_by_content_in_any_order_or_by_order_whatever_is_asked(provider, recorded):
    with recorded:
        for number in "12":
            provider.reply(f"answer {number}")
            provider.ask(f"question {number}")

    def answers(*questions):
        return [provider.ask(question).choices[0].message.content for question in questions]

    with replay("recorded"):
        assert answers("question 2", "question 1") == ["answer 2", "answer 1"]
    with replay("recorded", by_order=True):
        assert answers("it is 09:01") == ["answer 1"]
        with pytest.raises(ReplayError, match="has a whole openai-chat response"):
            provider.ask(**WITH_USAGE)
        with pytest.raises(ReplayError, match="no more calls"):
            provider.ask()
    assert answers("live again") == ["ok"]


def test_retries_and_secrets(provider, store, recorded):
    request = {
        "model": "gpt-5",
        "messages": [{"role": "user", "content": "my key is sk-proj-" + "a1B2" * 9}],
    }
    provider.fail(429)
    with recorded:
        provider.openai(max_retries=1).chat.completions.create(**request)

    with replay("recorded"):
        provider.openai(max_retries=1).chat.completions.create(**request)

    assert [(call.http_status, call.replayed) for call in store.calls()[2:]] == [(429, 1), (200, 1)]


def test_limits_and_check_see_the_recorded_cost(provider, store, recorded):
    with recorded:
        provider.ask(), provider.ask()

    with (
        replay("recorded"),
        otel_agent.session("again"),
        otel_agent.chat(limits=Limits(max_cost_usd=0.0003)),
    ):
        provider.ask()
        with pytest.raises(LimitExceeded):
            provider.ask()

    assert cli.data("report", "again")["total"]["cost_usd"] == 0
    cli.command("check", "again", "--max-cost-usd", 0.0003, status=1)


def test_with_recording_off_it_answers_and_records_nothing(provider, store, recorded):
    with recorded:
        provider.ask()
    otel_agent.shutdown()

    with replay("recorded"):
        provider.ask()
    provider.ask()

    assert len(provider.requests) == 2
    assert len(store.calls()) == 1


def test_a_recording_that_cannot_be_read_sends_nothing(provider, default_store):
    otel_agent.init(content=False, session="bare")
    provider.ask()
    Path("torn.jsonl").write_text("{")

    for source, cause in (
        ("bare", "without content"),
        ("nobody", "no session"),
        ("torn.jsonl", "line 1"),
    ):
        with pytest.raises(ReplayError, match=cause), replay(source):
            pass
    assert "No such file" in cli.refusal("run", "--replay", "gone.jsonl.zst", "true")
    done = run_python(CALL, "call()", status=1, OTEL_AGENT_REPLAY="nobody")
    assert 'ReplayError: There is no session "nobody"' in done.stderr


def test_load_messages(provider, recorded):
    with recorded:
        agent = runaway(Agent(provider), greps=2)
    cli.command("export", "-o", "run.jsonl")

    assert load_messages("recorded") == load_messages(Path("run.jsonl")) == agent.messages


def test_a_tool_request_without_its_result_is_left_out(provider, recorded):
    provider.call_tool("grep", {})
    with recorded:
        provider.ask()

    assert load_messages("recorded") == [HELLO]


@pytest.mark.parametrize(
    ("way", "answer"),
    [
        ("anthropic_stream", {"role": "assistant", "content": "ok"}),
        ("gemini", {"role": "model", "parts": [{"text": "ok"}]}),
        ("bedrock_stream", {"role": "assistant", "content": [{"text": "ok"}]}),
    ],
)
@pytest.mark.sqlite_only
def test_each_provider_gets_its_own_format(provider, recorded, way, answer):
    with recorded:
        WAYS[way](provider)

    sent = json.loads(provider.requests[0].body)
    assert load_messages("recorded") == [*sent.get("messages", sent.get("contents")), answer]


def test_a_chain_of_responses_is_spelled_out(provider, recorded):
    create, result = (
        provider.openai().responses.create,
        {"type": "function_call_output", "call_id": "call_1", "output": "x"},
    )
    provider.call_tool("grep", {})
    provider.reply("Found.", id="reply-2")
    with recorded:
        create(
            model="gpt-5",
            previous_response_id=create(model="gpt-5", input="hello").id,
            input=[result],
        )

    request = {"type": "function_call", "call_id": "call_1", "name": "grep", "arguments": "{}"}
    assert load_messages("recorded") == [
        HELLO,
        request,
        result,
        {"role": "assistant", "content": "Found."},
    ]


def test_neither_init_nor_shutdown_lets_a_call_out(provider, store, recorded):
    with recorded:
        provider.ask(), provider.ask()
    otel_agent.shutdown()

    with replay("recorded"):
        otel_agent.init(db="other.sqlite")
        provider.ask()
        otel_agent.shutdown()
        provider.ask()

    assert len(provider.requests) == 2
    assert cli.data("report", "--db", "other.sqlite")["replayed_calls"] == 1


@pytest.mark.slow
def test_run_tells_of_a_difference_that_the_program_hides():
    run(BIN / "otel-agent", "run", "--session", "old", sys.executable, script(CALL, "call('one')"))
    program = script(CALL, "try: call('two')\nexcept Exception: pass")

    done = run(BIN / "otel-agent", "run", "--replay", "old", sys.executable, program, status=1)

    assert "the replay failed: this call differs" in done.stderr


SECRET_LINE = "DATABASE_URL=postgresql://app:devpassword@db:5432/app"


@pytest.mark.parametrize("options", [{}, WITH_USAGE], ids=["whole", "streamed"])
@pytest.mark.parametrize(
    "reply", [{"text": SECRET_LINE}, {"tools": [("t", "write", {"text": SECRET_LINE})]}]
)
def test_a_replay_stops_at_a_reply_that_was_redacted(provider, recorded, reply, options):
    provider.reply(**reply)
    with recorded:
        list(provider.ask(**options))

    with (
        replay("recorded"),
        pytest.raises(ReplayError, match=r"call 1 .* was redacted \(url-password\)"),
    ):
        provider.ask(**options)


def test_a_secret_in_the_request_does_not_stop_it_even_under_a_newer_rule(provider, recorded):
    with recorded:
        provider.ask(f"{SECRET_LINE} of CUST-123456")
    otel_agent.shutdown()
    Path("otel-agent.toml").write_text("[redact]\ncustomer = 'CUST-\\d+'")

    with replay("recorded"):
        assert provider.ask(f"{SECRET_LINE} of CUST-123456").choices[0].message.content == "ok"

    assert len(provider.requests) == 1


def test_load_messages_hands_over_redacted_text_only_on_request(provider, recorded):
    provider.reply(SECRET_LINE)
    with recorded:
        provider.ask()

    with pytest.raises(
        ReplayError, match=r"message 2 of recorded held a secret.*allow_redacted=True"
    ):
        load_messages("recorded")
    assert (
        "app:[REDACTED:url-password]@"
        in load_messages("recorded", allow_redacted=True)[1]["content"]
    )
