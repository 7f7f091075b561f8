"""`run --replay SESSION --live-from N`, and the replay of a run that had several sessions."""

import sys

import pytest

from support import cli
from support.processes import BIN, run, script
from support.replies import Reply

PROGRAM = """
    import os, sys, httpx2, otel_agent

    for session, question in (("ann", "one"), ("bob", "two"), ("bob", "three")):
        messages = [{"role": "system", "content": sys.argv[1]}, {"role": "user", "content": question}]
        with otel_agent.session(session):
            body = {"model": "gpt-5", "messages": messages}
            reply = httpx2.post(os.environ["MODEL_URL"] + "/chat/completions", json=body).json()
        print(reply["choices"][0]["message"]["content"])
"""


@pytest.fixture
def program(provider, default_store):
    """Run the program with a prompt. Its first run, with the prompt "old", is recorded already."""
    provider.model = lambda body: Reply(" ".join(one["content"] for one in body["messages"]))
    url = provider.serve()

    def run_it(prompt, *flags):
        command = (sys.executable, script(PROGRAM), prompt)
        return run(BIN / "otel-agent", "run", *flags, "--", *command, MODEL_URL=url)

    run_it("old")
    return run_it


def test_it_goes_live_at_a_call_in_a_new_session(program, provider, default_store):
    done = program("new", "--replay", "bob", "--live-from", 2)

    assert done.stdout.splitlines() == ["old one", "old two", "new three"]
    assert len(provider.requests) == 4
    rows = [" ".join(line.split()) for line in done.stderr.splitlines()]
    assert "cost $0.000975 $0.000975" in rows
    assert "answer 3 old three new three" in rows
    new_chats = default_store.chats()[3:]
    assert len({chat.session_id for chat in new_chats} - {"ann", "bob"}) == 1
    assert {chat.trial for chat in new_chats} == {"replay"}
    assert cli.data("usage")["tests"]["cost_usd"] == 0.000325

    assert program("old", "--replay", "bob").stdout.splitlines()[-1] == "old three"
    assert len(provider.requests) == 4


def test_mistakes_stop_it_before_the_program_starts(program):
    def refusal(*flags):
        return cli.refusal("run", *flags, "--", "no-such-program")

    assert "needs --replay" in refusal("--live-from", 2)
    assert "has 2 calls" in refusal("--replay", "bob", "--live-from", 4)
    assert "new session" in refusal("--replay", "bob", "--live-from", 1, "--session", "bob")


def test_two_plain_runs_of_one_session_are_not_mixed(provider, default_store):
    provider.model = lambda body: Reply("Yes.")
    url = provider.serve()
    program = script(
        PROGRAM.replace('"ann"', '"bob"').replace(
            "    for session", "    otel_agent.init()\n    for session"
        )
    )
    for _ in range(2):
        run(sys.executable, program, "old", MODEL_URL=url)

    flags = ("--replay", "bob", "--live-from", 5)
    run(BIN / "otel-agent", "run", *flags, "--", sys.executable, program, "old", MODEL_URL=url)

    assert len(provider.requests) == 6 + 2
