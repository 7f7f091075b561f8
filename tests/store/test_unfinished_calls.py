"""A call that has not ended, or whose row was lost, has an unknown cost. It is never shown as $0."""

import subprocess
import sys
import threading

import pytest

import otel_agent
from support import cli
from support.processes import CALL, eventually, script
from support.provider import WITH_USAGE
from support.replies import Reply

pytestmark = pytest.mark.both_stores


def test_a_call_has_its_row_and_its_request_while_the_model_thinks(provider, store, site):
    may_answer = threading.Event()
    provider.model = lambda _: may_answer.wait() and Reply()
    thread = threading.Thread(target=provider.ask, args=("what takes so long",))
    thread.start()
    try:
        (call,) = eventually(store.calls)

        assert call.outcome == "running"
        assert call.request_model == "gpt-5"
        assert call.latency_ms is None
        assert b"what takes so long" in store.bodies(call)[0]
        assert cli.data("report")["total"]["cost_usd"] is None
        assert "running" in site.words("/chats/1", step=f"call-{call.id}")
        assert cli.kinds() == []
        assert cli.lines("events") == []
    finally:
        may_answer.set()
        thread.join()

    assert store.only_call().outcome == "completed"
    assert store.only_chat().unpriced_calls == 0
    assert store.only_chat().estimated_cost_usd == 0.000325


def test_a_stream_that_outlasts_its_chat_is_running(provider, store):
    with otel_agent.chat():
        stream = provider.ask(**WITH_USAGE)
    assert [call["outcome"] for call in cli.data("calls")["calls"]] == ["running"]

    list(stream)

    assert store.only_chat().estimated_cost_usd == 0.000325


@pytest.mark.slow
def test_a_run_that_is_killed_in_its_first_call(default_store):
    program = """
        import time, otel_agent
        otel_agent.init()
        def hang(request):
            print(otel_agent.flush(60), flush=True)
            time.sleep(600)
        body = {"model": "gpt-5", "messages": [{"role": "user", "content": "hello"}]}
        httpx2.Client(transport=httpx2.MockTransport(hang)).post("http://model.invalid/v1/chat/completions", json=body)
    """
    with subprocess.Popen(
        [sys.executable, script(CALL, program)], stdout=subprocess.PIPE
    ) as process:
        assert process.stdout.readline() == b"True\n"
        process.kill()

    total = cli.data("report")["total"]
    assert total["llm_calls"] == 1
    assert total["cost_usd"] is None
    assert total["unpriced_calls"] == 1
    assert total["ai_ms"] is None
    assert [call["outcome"] for call in cli.data("calls")["calls"]] == ["interrupted"]
    assert "the program ended while it waited for the model" in cli.findings()[0]["message"]
    otel_agent.init()
    assert default_store.only_call().outcome == "interrupted"


@pytest.mark.sqlite_only
def test_a_chat_whose_calls_were_lost_has_an_unknown_cost(provider, store, faults, site):
    store.query(
        "CREATE TRIGGER refuse BEFORE INSERT ON llm_calls BEGIN SELECT RAISE(ABORT, 'no room'); END"
    )
    with otel_agent.chat():
        provider.ask()
        provider.ask("again")
    otel_agent.shutdown()
    faults.clear()  # the refusals

    chat, total = store.only_chat(), cli.data("report")["total"]
    assert chat.llm_calls_count == 2
    assert chat.unpriced_calls == 2
    assert chat.estimated_cost_usd is None
    assert total["llm_calls"] == 2
    assert total["unpriced_calls"] == 2
    assert total["cost_usd"] is None
    assert cli.data("usage")["total"]["cost_usd"] is None
    assert "the cost of 2 calls is unknown" in cli.findings()[0]["message"]
    assert "$0" not in site.words("/chats/1")
