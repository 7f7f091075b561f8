"""A store that is locked, away, full or forbidden. The program runs on."""

import contextlib
import json
import os
import sys
import time
from pathlib import Path

import pytest

import otel_agent
from otel_agent import settings
from otel_agent.base.redaction import Redactor
from otel_agent.outputs import span_queue
from otel_agent.store.write.ingest import Ingest
from support import cli
from support.processes import CALL, run, run_python, script

ON = {"OTEL_AGENT_ENABLED": "1"}
LATE = """
    import otel_agent
    with otel_agent.chat("late"):
        call("meanwhile"), otel_agent.traced_tool(name="grep")(lambda: [])()
"""


@contextlib.contextmanager
def locked(store):
    assert otel_agent.flush(60)
    with store.connect() as other:
        other.execute("BEGIN IMMEDIATE")
        yield


@pytest.mark.slow
def test_a_pools_workers_lose_nothing_when_they_are_killed_during_a_lock(store):
    program = """
        import multiprocessing
        with multiprocessing.get_context("fork").Pool(2) as pool:
            pool.map(call, "abcdef")
    """
    with locked(store):
        run_python(CALL, program, **ON)

    assert cli.data("usage")["total"]["llm_calls"] == 6


@pytest.mark.slow
def test_a_lock_of_30_seconds(provider, store, caplog):
    with locked(store):
        end = time.monotonic() + 30
        calls = 0
        # This loop would never end if a call waited for the lock, which we hold.
        while time.monotonic() < end:
            calls += 1
            provider.ask(str(calls))
            assert not otel_agent.flush(timeout=0.5)

    assert [chat.user_message for chat in store.chats()] == [
        str(number + 1) for number in range(calls)
    ]
    assert caplog.text.count("database is locked") == 1


@pytest.mark.slow
@pytest.mark.parametrize("next_one", ["command", "run", "page"])
def test_a_program_that_exits_under_the_lock_leaves_its_spans_for_the_next(store, site, next_one):
    with locked(store):
        assert "the last spans wait in" in run_python(CALL, LATE, **ON).stderr
        assert "some spans still wait" in cli.command("sessions").stderr
        assert (
            "have not reached the store"
            in cli.command("check", "--max-llm-calls", "9", status=1).stdout
        )

    if next_one == "command":
        cli.command("sessions")
    elif next_one == "run":
        run_python("import otel_agent; otel_agent.flush(60)", **ON)
    else:
        site.requests()

    chat = store.only_chat()
    assert chat.user_message == "meanwhile"
    assert chat.status == "ok"
    assert chat.total_tokens == 120
    assert chat.tool_calls_count == 1
    assert json.loads(store.bodies(store.only_call())[0])["messages"][0]["content"] == "meanwhile"
    assert not list(Path("logs").glob("*pending"))


@pytest.mark.slow
def test_a_chat_whose_start_was_stored_before_the_lock_is_completed(provider, store):
    with contextlib.ExitStack() as stack:
        with otel_agent.chat():
            provider.ask()
            stack.enter_context(locked(store))
            provider.ask()
        otel_agent.shutdown()

    (chat,) = cli.data("report")["chats"]
    assert chat["status"] == "ok"
    assert chat["llm_calls"] == 2
    assert chat["cost_usd"] == 0.00065


def test_a_program_that_exits_while_postgresql_is_away(postgres):
    store = postgres.new_store()
    postgres.stop()
    try:
        assert (
            "the last spans wait in"
            in run_python(CALL, LATE, OTEL_AGENT_DB=store.address, **ON).stderr
        )
    finally:
        postgres.start()

    (chat,) = cli.data("report", "--db", store.address)["chats"]
    assert chat["user_message"] == "meanwhile"
    assert chat["cost_usd"] == 0.000325
    assert chat["tool_calls"] == 1


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on file sizes")
def test_a_full_disk(default_store):
    program = """
        import os, resource, otel_agent
        call("before"); assert otel_agent.flush(60)
        roomy = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (os.path.getsize("logs/evals.sqlite") + 100_000, roomy[1]))
        for _ in range(3):
            call(os.urandom(500_000).hex()); assert not otel_agent.flush()
        if os.environ["ROOM"] == "again":
            resource.setrlimit(resource.RLIMIT_FSIZE, roomy)
    """
    why, how_many = run_python(CALL, program, ROOM="never", **ON).stderr.splitlines()

    assert "cannot write to" in why
    assert "disk" in why
    assert "6 spans did not reach" in how_many
    assert default_store.query("PRAGMA integrity_check")[0].integrity_check == "ok"
    assert default_store.only_chat().user_message == "before"

    run_python(CALL, program, ROOM="again", **ON)

    assert len(default_store.calls()) == 5


@pytest.mark.skipif(sys.platform != "linux", reason="needs setpriv")
@pytest.mark.parametrize("has_store", [False, True])
def test_a_read_only_folder(has_store):
    folder = Path("logs")
    if has_store:
        run_python(CALL, "call()", **ON)
    else:
        folder.mkdir()
    before = {path: path.read_bytes() for path in folder.iterdir()}
    folder.chmod(0o555)
    as_any_user = []
    if os.geteuid() == 0:  # root may write anywhere
        as_any_user = ["setpriv", "--bounding-set=-dac_override"]

    done = run(*as_any_user, sys.executable, script(CALL, "call(), call(), print('done')"), **ON)

    why, how_many = done.stderr.splitlines()
    assert "Permission denied" in why or "readonly" in why
    assert "4 spans did not reach" in how_many
    assert done.stdout == "done\n"
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_a_full_queue_drops_text_first_and_counts_what_it_drops(
    provider, store, caplog, monkeypatch
):
    monkeypatch.setattr(span_queue, "_MAX_CONTENT_BYTES", 50_000)
    with locked(store), otel_agent.chat():
        for _ in range(10):
            provider.ask("hello", {"role": "assistant", "content": "x" * 20_000})
    otel_agent.shutdown()

    assert [call.cut for call in store.calls()] == [0] * 3 + [1] * 7
    assert store.only_chat().total_tokens == 1200
    assert store.only_chat().user_message == "hello"
    assert "no room for the text of 7 spans" in caplog.text

    monkeypatch.setattr(span_queue, "_MAX_SPAN_BYTES", 100_000)
    otel_agent.init()
    with locked(store):
        for _ in range(10):
            otel_agent.event("knowledge", text="x" * 20_000)
    assert not otel_agent.flush()
    otel_agent.shutdown()

    assert len(store.query("SELECT * FROM spans")) == 5
    assert "5 spans did not reach" in caplog.text


@pytest.mark.slow
def test_flush_says_no_when_the_writer_is_dead(provider, store, monkeypatch):
    monkeypatch.setattr(span_queue.SpanQueue, "_work", lambda self: None)
    provider.ask()

    assert not otel_agent.flush(timeout=0.2)


@pytest.mark.parametrize("pattern", ["evals.sqlite*", "evals.sqlite"])
def test_a_store_that_is_deleted_under_two_writers(provider, store, pattern):
    other = Ingest(store.address, settings.load(), Redactor(), None)
    with other.database:
        assert otel_agent.flush(60)
        assert other.write([]) == 0
        for path in Path("logs").glob(pattern):
            path.unlink()
        other.write([])
        provider.ask()

        assert store.only_chat().total_tokens == 120
