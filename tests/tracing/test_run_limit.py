"""`run --max-cost-usd` bounds the whole run."""

import sys
import time
from pathlib import Path

import pytest

from support import cli
from support.processes import BIN, CALL, run, script
from support.replies import Reply

pytestmark = pytest.mark.slow

RUN = (BIN / "otel-agent", "run")
COST = 0.000325  # of one call

SEPARATE_REQUESTS = "for number in range(100): call(f'question {number}')"
CHILDREN = {
    "threads": """
        import concurrent.futures
        list(concurrent.futures.ThreadPoolExecutor(8).map(call, map(str, range(100))))
    """,
    "a forked pool": """
        import multiprocessing
        call("in the parent")
        multiprocessing.get_context("fork").Pool(4).map(call, map(str, range(100)))
    """,
    "one process after another": """
        import subprocess, sys
        if sys.argv[1:]:
            for number in range(4): call(str(number))
        else:
            for _ in range(5): subprocess.run([sys.executable, __file__, "child"])
    """,
}


def test_separate_requests_share_it(default_store):
    done = run(
        *RUN, "--max-cost-usd", 10 * COST, sys.executable, script(CALL, SEPARATE_REQUESTS), status=3
    )

    assert len(default_store.calls()) == 10
    assert "the run has cost $0.00325 (max_cost_usd is 0.00325)" in " ".join(done.stderr.split())
    assert (
        "it ended as limited" in cli.command("check", "--max-cost-usd", 10 * COST, status=1).stdout
    )


@pytest.mark.parametrize("children", CHILDREN)
def test_threads_and_processes_share_it(default_store, children):
    run(
        *RUN,
        "--max-cost-usd",
        10 * COST,
        sys.executable,
        script(CALL, CHILDREN[children]),
        status=3,
    )

    assert len(default_store.calls()) == 10


def test_processes_share_a_sessions_limit_too(default_store):
    program = script(CALL, CHILDREN["one process after another"])

    run(*RUN, "--max-session-cost-usd", 10 * COST, sys.executable, program, status=3)

    assert len(default_store.calls()) == 10


def test_a_last_call_that_goes_over_fails_the_run():
    program = (sys.executable, script(CALL, "call(), call('again')"))

    assert (
        "a limit was passed"
        in run(*RUN, "--db", "none", "--max-cost-usd", 1.5 * COST, *program, status=3).stderr
    )
    run(*RUN, "--max-cost-usd", 2 * COST, *program)
    assert (
        "the run has cost $0.00065"
        in run(*RUN, "--max-cost-usd", 1.5 * COST, "--warn-only", *program).stderr
    )


def test_the_setting_still_bounds_each_request(default_store):
    program = script(CALL, "for number in range(5): call(str(number))")

    run(*RUN, "--max-cost-usd", 1, sys.executable, program, OTEL_AGENT_MAX_COST_USD=str(2 * COST))

    assert len(default_store.calls()) == 5


def test_a_run_inside_a_run_counts_for_both(default_store):
    inner = (*RUN, "--max-cost-usd", 1, sys.executable, script(CALL, SEPARATE_REQUESTS))

    run(*RUN, "--max-cost-usd", 3 * COST, *inner, status=3)

    assert len(default_store.calls()) == 3


def test_a_process_that_was_killed_in_a_call_holds_nobody_up(default_store):
    program = """
        import os, signal
        if not (child := os.fork()):
            die = httpx2.MockTransport(lambda request: os.kill(os.getpid(), signal.SIGKILL))
            body = {"model": "gpt-5", "messages": [{"role": "user", "content": "hello"}]}
            httpx2.Client(transport=die).post("http://model.invalid/v1/chat/completions", json=body)
        os.waitpid(child, 0)
        call()
    """
    run(*RUN, "--max-cost-usd", 0.05, sys.executable, script(CALL, program))

    assert [call.outcome for call in default_store.calls()][-1] == "completed"


def test_a_child_does_not_wait_for_a_stream_that_its_parent_reads_afterwards(
    provider, default_store
):
    program = f"""
        import os
        body = {{"model": "gpt-5", "stream": True, "messages": [{{"role": "user", "content": "hello"}}]}}
        with httpx2.stream("POST", "{provider.serve()}/chat/completions", json=body) as response:
            if not os.fork():
                call()
                os._exit(0)
            os.wait()
            response.read()
    """
    run(*RUN, "--max-cost-usd", 0.05, sys.executable, script(CALL, program))

    assert [call.outcome for call in default_store.calls()] == ["completed"] * 2


def test_a_child_waits_for_its_parents_slow_call(provider, default_store):
    provider.model = lambda _: Path("asked").touch() or time.sleep(6) or Reply(output=8000)
    program = f"""
        import os, time, otel_agent
        otel_agent.flush(60)
        if not os.fork():
            while not os.path.exists("asked"): time.sleep(0.05)
            call()
            os._exit(0)
        body = {{"model": "gpt-5", "messages": [{{"role": "user", "content": "hello"}}]}}
        httpx2.post("{provider.serve()}/chat/completions", json=body, timeout=60)
        os.wait()
    """
    run(*RUN, "--max-cost-usd", 0.05, sys.executable, script(CALL, program), status=3)

    assert default_store.only_call().output_tokens == 8000


def test_it_holds_while_the_sdk_is_disabled():
    program = script(CALL, SEPARATE_REQUESTS)

    done = run(
        *RUN,
        "--max-cost-usd",
        3 * COST,
        sys.executable,
        program,
        status=3,
        OTEL_SDK_DISABLED="true",
    )

    assert "the run has cost $0.000975" in " ".join(done.stderr.split())


def test_a_child_in_another_directory_has_the_runs_settings(default_store):
    Path("otel-agent.toml").write_text("max_llm_calls = 0")
    Path("elsewhere").mkdir()

    run(*RUN, "sh", "-c", f"cd elsewhere && {sys.executable} ../{script(CALL, 'call()')}", status=3)

    assert default_store.only_chat().status == "limited"
