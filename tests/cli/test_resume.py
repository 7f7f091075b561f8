"""`run --resume`: answers from the recording while it matches, and from the model after that."""

import json
import sys

import pytest

from support import cli
from support.processes import BIN, run, script, shared
from support.replies import Reply

RUN = (BIN / "otel-agent", "run")
PROGRAM = """
    import sys, httpx2
    for question in sys.argv[2:]:
        body = {"model": "gpt-5", "messages": [{"role": "user", "content": question}]}
        httpx2.post(sys.argv[1] + "/chat/completions", json=body).raise_for_status()
"""


def asked(provider):
    return "".join(
        json.loads(request.body)["messages"][0]["content"] for request in provider.requests
    )


@pytest.mark.slow
def test_the_story_goes_on_where_it_was_killed(default_store):
    story = (sys.executable, shared("tools/story.py"))
    run(*RUN, *story, "--kill", 9, status=137)
    paid = sum(call.estimated_cost_usd for call in default_store.calls())

    done = run(*RUN, "--resume-recent", *story)

    said = " ".join(done.stderr.split())
    assert (
        f"the recording answered 47 calls, which saved ${paid:.4f}. It went live at call 48" in said
    )
    assert sum(not call.replayed for call in default_store.calls()) == 92
    assert len({chat.session_id for chat in default_store.chats()}) == 1


@pytest.mark.slow
def test_the_error_that_ended_the_run_is_not_replayed_and_a_second_resumption_has_both_runs(
    provider,
):
    program = (sys.executable, script(PROGRAM), provider.serve())
    provider.reply()
    provider.fail(500)
    run(*RUN, "--session", "nightly", *program, *"abc", status=1)

    run(*RUN, "--resume", "night", *program, *"abc")
    done = run(*RUN, "--resume", "nightly", *program, *"abc")

    assert asked(provider) == "abbc"
    assert "It never went live." in done.stderr


@pytest.mark.slow
def test_once_it_differs_it_stays_live(provider):
    program = (sys.executable, script(PROGRAM), provider.serve())
    run(*RUN, *program, *"abc")

    said = " ".join(run(*RUN, "--resume-recent", *program, *"axc").stderr.split())

    assert asked(provider) == "abcxc"
    assert "It went live at call 2, since this call differs from call 2" in said


@pytest.mark.slow
def test_by_order_again_and_again(provider, default_store):
    program = (sys.executable, script(PROGRAM), provider.serve())
    provider.model = lambda _: Reply(f"answer {len(provider.requests)}")
    run(*RUN, *program, *"ab")

    for questions in ("cdef", "ghijk"):
        run(*RUN, "--resume-recent", "--by-order", *program, *questions)

    assert [chat.assistant_message for chat in default_store.chats()[-5:]] == [
        f"answer {n}" for n in range(1, 6)
    ]


@pytest.mark.slow
def test_it_goes_live_at_a_reply_that_was_redacted(provider):
    program = (sys.executable, script(PROGRAM), provider.serve())
    provider.reply()
    provider.reply("postgresql://app:devpassword@db/app")
    run(*RUN, *program, *"abc")

    said = " ".join(run(*RUN, "--resume-recent", *program, *"abc").stderr.split())

    assert asked(provider) == "abcbc"
    assert "It went live at call 2, since the reply to call 2" in said


def test_mistakes(provider, store):
    provider.ask()
    assert 'There is no session "nope"' in cli.refusal("run", "--resume", "nope", "true")
    assert "Give only one of" in cli.refusal("run", "--resume-recent", "--session", "other", "true")
