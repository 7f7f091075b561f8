"""Signals, exits, forks and crowds of real processes: nothing lost, and nothing twice."""

import contextlib
import os
import signal
import subprocess
import sys

import httpx2
import pytest

from support import cli
from support.processes import CALL, eventually, run_python, script

pytestmark = [
    pytest.mark.both_stores,
    pytest.mark.skipif(sys.platform == "win32", reason="needs signals and fork"),
]

ON = {"OTEL_AGENT_ENABLED": "1"}


def count(store, table):
    (row,) = store.query(f"SELECT COUNT(*) AS n, COUNT(DISTINCT span_id) AS spans FROM {table}")
    assert row.n == row.spans
    return row.n


@pytest.mark.slow
@pytest.mark.parametrize("name", ["SIGKILL", "SIGTERM"])
def test_a_killed_run_keeps_what_had_ended_and_reads_as_interrupted(default_store, name):
    program = f"""
        import os, signal, sys, time, otel_agent
        with otel_agent.chat():
            call(), otel_agent.flush(60), call()
            otel_agent.traced_tool(name="grep")(lambda: [])()
            time.sleep(1)
            os.kill(os.getpid(), signal.{name})
    """
    run_python(CALL, program, status=-getattr(signal, name), **ON)

    (chat,) = cli.data("report")["chats"]
    assert chat["status"] == "interrupted"
    assert chat["llm_calls"] == 2
    assert chat["tool_calls"] == 1
    assert chat["cost_usd"] == 0.00065
    assert default_store.only_chat().total_tokens == 240


def test_the_programs_own_signal_handlers_are_left_alone(default_store):
    program = """
        import os, signal, sys, otel_agent
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))
        before = [signal.getsignal(number) for number in signal.valid_signals()]
        otel_agent.init()
        with otel_agent.chat():
            call()
            assert before == [signal.getsignal(number) for number in signal.valid_signals()]
            os.kill(os.getpid(), signal.SIGTERM)
    """
    run_python(CALL, program, status=7)

    assert default_store.only_chat().total_tokens == 120


@pytest.mark.sqlite_only
def test_a_signal_handler_may_flush_whatever_it_interrupts(default_store):
    program = """
        import otel_agent
        from otel_agent import bootstrap
        call()
        with bootstrap._recording.outputs.store_queue._lock:  # as when the signal comes while a span ends
            otel_agent.flush(5)
        assert otel_agent.flush(60)
    """
    run_python(CALL, program, **ON)

    assert default_store.only_chat().total_tokens == 120


@pytest.mark.sqlite_only
@pytest.mark.parametrize("error", ["KeyboardInterrupt", "TimeoutError"])
def test_a_signal_during_our_first_imports_reaches_the_program_and_breaks_nothing(
    default_store, error
):
    program = f"""
        import signal, sys, threading, time

        def handler(*_): raise {error}
        def at_an_import(event, arguments):
            if event == "import" and arguments[0] == "sqlalchemy.sql.compiler" and once:
                signal.pthread_kill(once.pop(), signal.SIGUSR1), time.sleep(0.2)

        once = [threading.get_ident()]
        signal.signal(signal.SIGUSR1, handler), sys.addaudithook(at_an_import)
        try: call("interrupted")
        except {error}: call("again")
        import sqlalchemy.orm
    """
    run_python(CALL, program, **ON)

    assert default_store.only_chat().user_message == "again"


@pytest.mark.parametrize(
    ("ending", "status", "recorded"),
    [
        ("raise ValueError", 1, "error"),
        ("raise SystemExit(0)", 0, "ok"),
        ("raise SystemExit(5)", 5, "error"),
    ],
)
def test_an_exception_or_an_exit_at_top_level(default_store, ending, status, recorded):
    run_python(
        CALL, f"import otel_agent\nwith otel_agent.chat():\n call()\n {ending}", status=status, **ON
    )

    assert default_store.only_chat().status == recorded
    assert default_store.only_chat().total_tokens == 120


@pytest.mark.parametrize(
    "program",
    [
        "import atexit; atexit.register(call)",
        "import threading as t; t.Thread(target=lambda: (t.main_thread().join(), call())).start()",
        "import threading\ndef start(_): raise RuntimeError('no more threads')\nthreading.Thread.start = start\ncall()",
    ],
    ids=["in atexit", "after the main thread", "out of threads"],
)
def test_a_first_call_when_no_thread_can_be_started(default_store, program):
    assert run_python(CALL, program, **ON).stderr == ""

    assert default_store.only_chat().total_tokens == 120


@pytest.mark.parametrize("leave", ["sys.exit", "os._exit"])
def test_a_fork_in_mid_chat(default_store, leave):
    program = f"""
        import os, sys, otel_agent
        call("alone")
        with otel_agent.chat("parent"):
            call()
            if not (child := os.fork()):
                call("child")
                {leave}(0)
            assert os.waitpid(child, 0)[1] == 0
            call()
    """
    run_python(CALL, program, **ON)

    assert {(c.user_message, c.status, c.llm_calls_count) for c in default_store.chats()} == {
        ("alone", "ok", 1),
        ("hello", "ok", 2),
        ("child", "ok", 1),
    }
    assert count(default_store, "llm_chats") == 3
    assert count(default_store, "llm_calls") == 4


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_worker_processes_store_their_spans_once(default_store, method):
    program = f"""
        import multiprocessing, otel_agent
        otel_agent.init()
        if __name__ == "__main__":
            with otel_agent.chat("parent"):
                call("before")
                workers = [multiprocessing.get_context("{method}").Process(target=call) for _ in range(3)]
                for worker in workers: worker.start()
                for worker in workers: worker.join()
    """
    run_python(CALL, program)

    assert len(default_store.calls()) == 4
    assert [chat.llm_calls_count for chat in default_store.chats()] == [1, 1, 1, 1]
    assert {chat.status for chat in default_store.chats()} == {"ok"}


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_pool_that_kills_its_workers_loses_nothing(default_store, method):
    program = f"""
        import multiprocessing
        if __name__ == "__main__":
            with multiprocessing.get_context("{method}").Pool(2, maxtasksperchild=3) as pool:
                pool.map(call, map(str, range(8)), 1)
    """
    run_python(CALL, program, OTEL_AGENT_ENABLED="1")

    assert sorted((chat.user_message, chat.status) for chat in default_store.chats()) == [
        (str(n), "ok") for n in range(8)
    ]


@pytest.mark.slow
def test_eight_processes_write_while_the_server_reads(default_store, server):
    program = script(
        CALL,
        """
        import otel_agent
        for number in range(25):
            with otel_agent.chat():
                call(f"question {number}"), otel_agent.traced_tool(name="grep")(call)()
            assert number % 3 or otel_agent.flush(120)
        """,
    )
    with (
        contextlib.ExitStack() as stack,
        httpx2.Client(base_url=f"{server}/evals/api", timeout=60) as client,
    ):
        options = {"env": os.environ | ON, "stderr": subprocess.PIPE}
        writers = [
            stack.enter_context(subprocess.Popen([sys.executable, program], **options))
            for _ in range(8)
        ]

        def are_done():
            assert client.get("/chats").status_code == 200
            return all(writer.poll() is not None for writer in writers)

        eventually(are_done, 240)
        assert [(writer.returncode, writer.stderr.read()) for writer in writers] == [(0, b"")] * 8

    assert [count(default_store, table) for table in ("llm_chats", "llm_calls", "tool_calls")] == [
        200,
        400,
        200,
    ]
    assert {(chat.total_tokens, chat.tool_calls_count) for chat in default_store.chats()} == {
        (240, 1)
    }


@pytest.mark.slow
@pytest.mark.sqlite_only
def test_a_burst_of_50000_spans(default_store):
    program = """
        import otel_agent
        echo = otel_agent.traced_tool(name="echo")(lambda number: number)
        for chat in range(100):
            with otel_agent.chat():
                for number in range(499): echo(chat * 499 + number)
    """
    assert run_python(program, **ON).stderr == ""

    assert count(default_store, "llm_chats") == 100
    assert count(default_store, "tool_calls") == 49_900
    assert (
        default_store.query("SELECT COUNT(DISTINCT result_json) AS n FROM tool_calls")[0].n
        == 49_900
    )
    assert {chat.tool_calls_count for chat in default_store.chats()} == {499}
