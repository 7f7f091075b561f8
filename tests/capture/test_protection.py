"""Limits and replay never fail silently, whatever the program and its libraries do."""

import json
import sys
from pathlib import Path

import pytest

import otel_agent
from otel_agent import LimitExceeded, Limits
from support import cli
from support.processes import BIN, CALL, run, script
from support.replies import Reply

RUN = (BIN / "otel-agent", "run")


def stream_until_stopped(provider):
    with pytest.raises(LimitExceeded) as caught:
        for _ in range(20):
            assert all(chunk.choices for chunk in provider.ask("word " * 80, stream=True))
    return str(caught.value)


@pytest.mark.parametrize("limits", [Limits(max_cost_usd=0.0009), Limits(max_tokens=350)])
def test_a_limit_asks_a_stream_for_its_usage(provider, store, limits):
    with otel_agent.chat(limits=limits):
        assert "estimate" not in stream_until_stopped(provider)
    with otel_agent.chat(limits=Limits(max_llm_calls=9)):
        list(provider.ask(stream=True))

    assert [b"include_usage" in request.body for request in provider.requests] == [
        True,
        True,
        True,
        False,
    ]
    assert store.chats()[0].estimated_cost_usd == 0.000975


@pytest.mark.parametrize("limits", [Limits(max_cost_usd=0.003), Limits(max_tokens=600)])
def test_without_usage_an_estimate_counts_and_is_not_stored(
    provider, default_store, monkeypatch, limits
):
    monkeypatch.setenv("OTEL_AGENT_STREAM_USAGE", "0")
    otel_agent.init()
    provider.model = lambda _: Reply("word " * 80)  # 100 tokens, for about 120 of input

    with otel_agent.chat(limits=limits):
        assert "by an estimate for calls that came without usage" in stream_until_stopped(provider)

    assert [b"include_usage" in request.body for request in provider.requests] == [False] * 3
    assert {(call.estimated_cost_usd, call.input_tokens) for call in default_store.calls()} == {
        (None, None)
    }


def test_a_server_that_refuses_the_option_is_asked_without_it(provider, store):
    provider.fail(400, "unknown field")
    with otel_agent.chat(limits=Limits(max_cost_usd=5)):
        said = [
            chunk.choices[0].delta.content or ""
            for _ in range(2)
            for chunk in provider.ask(stream=True)
        ]

    assert [b"include_usage" in request.body for request in provider.requests] == [
        True,
        False,
        False,
    ]
    assert "".join(said) == "okok"
    assert [call.outcome for call in store.calls()] == ["completed"] * 2


def test_a_stream_that_was_recorded_under_a_limit_replays_without_it(provider, store):
    with otel_agent.session("limited", limits=Limits(max_tokens=999)):
        recorded = list(provider.ask(stream=True))
    with otel_agent.replay("limited"):
        assert list(provider.ask(stream=True)) == recorded


@pytest.mark.slow
@pytest.mark.parametrize("caught", ["Exception", "BaseException"])
def test_a_stopped_program_that_keeps_trying_is_ended(default_store, caught):
    program = script(
        CALL,
        f"""
        import time
        while True:
            try:
                try: call()
                except Exception: time.sleep(3600)
            except {caught}: pass
        """,
    )

    done = run(
        *RUN,
        "--max-session-cost-usd",
        "0.0005",
        "sh",
        "-c",
        f"{sys.executable} {program}; sleep 3600",
        status=3,
    )

    assert "the program did not exit after that, so it was ended" in done.stderr
    assert [chat.status for chat in default_store.chats()][:3] == ["ok", "ok", "limited"]


@pytest.mark.slow
def test_a_program_that_goes_on_to_its_next_task_is_left_to_finish():
    program = """
        import time, otel_agent
        try:
            with otel_agent.chat(): call(), call()
        except otel_agent.LimitExceeded:
            call("the next task")
        time.sleep(otel_agent.tracing.notices.GRACE_SECONDS + 1)
        print("finished")
    """
    assert (
        run(*RUN, "--max-llm-calls", 1, sys.executable, script(CALL, program), status=3).stdout
        == "finished\n"
    )


@pytest.mark.slow
def test_one_stopped_worker_does_not_end_the_others():
    program = """
        import contextlib, multiprocessing, time, otel_agent

        def work(calls):
            with contextlib.suppress(otel_agent.LimitExceeded), otel_agent.chat():
                for _ in range(calls): call()
            time.sleep(otel_agent.tracing.notices.GRACE_SECONDS + 2)

        if __name__ == "__main__":
            multiprocessing.Pool(2).map(work, [1, 9], chunksize=1)
            print("finished")
    """
    assert (
        run(*RUN, "--max-llm-calls", 1, sys.executable, script(CALL, program), status=3).stdout
        == "finished\n"
    )


BODY = json.dumps({"model": "gpt-5", "messages": []})
UNHOOKED = {
    "urllib": f"import urllib.request; urllib.request.urlopen(URL + '/chat/completions', b'{BODY}').read()",
    "urllib3": f"import urllib3; urllib3.request('POST', URL + '/chat/completions', body='{BODY}', retries=False)",
    "socket": f"""
        import socket
        with socket.create_connection(("127.0.0.1", int(URL.rpartition(":")[2]))) as one:
            one.sendall(b'POST /chat/completions HTTP/1.1\\r\\ncontent-length: {len(BODY)}\\r\\n\\r\\n{BODY}')
            one.recv(1)
    """,
}


@pytest.fixture(params=UNHOOKED)
def unhooked(request, provider, monkeypatch):
    """A library's name, and a program that makes one call that we record and one through that library."""
    url = provider.serve()
    if request.param == "socket":  # which shows no path, so only the host tells
        monkeypatch.setenv("OPENAI_BASE_URL", url)
    return request.param, script(CALL, f"call(); URL = {url!r}", UNHOOKED[request.param])


@pytest.mark.slow
def test_traffic_that_we_do_not_record_is_named(provider, unhooked):
    library, program = unhooked

    done = run(*RUN, sys.executable, program)

    assert len(provider.requests) == 1
    assert f"the program talked to 127.0.0.1 through {library}, and" in " ".join(
        done.stderr.split()
    )
    assert f"a program talked to it through {library}," in cli.command("doctor", status=1).stdout


@pytest.mark.slow
def test_a_replay_refuses_it(provider, unhooked):
    library, program = unhooked
    run(*RUN, "--session", "first", sys.executable, program)

    said = " ".join(
        run(*RUN, "--replay", "first", sys.executable, program, status=1).stderr.split()
    )

    assert len(provider.requests) == 1
    assert "free" not in said
    assert f"the replay failed: {library} tried to reach 127.0.0.1" in said


def test_a_replay_refuses_a_known_host_before_looking_it_up(provider, monkeypatch):
    monkeypatch.setattr(
        "socket.getaddrinfo", lambda host, port: [host]
    )  # so nothing could leave this machine
    otel_agent.init(session="first")
    provider.ask()
    look_up = sys.modules["socket"].getaddrinfo

    with otel_agent.replay("first"):
        assert look_up("storage.googleapis.com", 443) == ["storage.googleapis.com"]
        with pytest.raises(otel_agent.ReplayError, match=r"tried to reach api\.anthropic\.com"):
            look_up("api.anthropic.com", 443)
    otel_agent.shutdown()


@pytest.mark.slow
def test_another_api_of_a_model_host_is_named_only_if_nothing_was_recorded(provider):
    url = provider.serve()
    Path("otel-agent.toml").write_text(f'[providers]\n"{url}" = "openai"')
    image = f"httpx2.post('{url}/v1/images/generations', json={BODY})"
    provider.fail(400), provider.fail(400)

    assert "talked to" not in run(*RUN, sys.executable, script(CALL, image, "call()")).stderr
    cli.command("doctor")
    assert "talked to 127.0.0.1 through" in run(*RUN, sys.executable, script(CALL, image)).stderr
    assert "through httpx2" in cli.command("doctor", status=1).stdout
