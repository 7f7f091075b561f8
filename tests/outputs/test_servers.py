"""Under uvicorn, gunicorn, gevent and Celery: every request is answered, and every finished call is stored."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx2
import pytest

import otel_agent
from support.processes import BIN, CALL, eventually, run_python, script
from support.replies import Reply

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs signals and fork")

ON = {"OTEL_AGENT_ENABLED": "1"}
SERVICE = """
import asyncio, os
import otel_agent

if os.environ.get("INIT"):
    otel_agent.init()
if os.environ.get("WARM_UP"):
    call("warm-up")

def ask():
    body = {"model": "gpt-5", "messages": [{"role": "user", "content": "request"}]}
    return httpx2.post(os.environ["MODEL"] + "/v1/chat/completions", json=body, timeout=60).content

def wsgi(environ, start_response):
    answer = ask()
    start_response("200 OK", [])
    return [answer]

async def asgi(scope, receive, send):
    if scope["type"] == "http":
        answer = await asyncio.to_thread(ask)
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body", "body": answer})
"""
UVICORN = "uvicorn app:asgi --lifespan off --fd {fd}"
GUNICORN = "gunicorn --bind fd://{fd} --no-control-socket"


@contextlib.contextmanager
def started(command, *, log="server.log", pass_fds=(), **variables):
    program, *arguments = command.split()
    with open(log, "w") as file:
        options = {"stdout": file, "stderr": file, "pass_fds": pass_fds, "start_new_session": True}
        process = subprocess.Popen(
            [BIN / program, *arguments], env=os.environ | variables, **options
        )
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@contextlib.contextmanager
def serving(command, provider, **variables):
    script(CALL, SERVICE)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command, url = (
            command.format(fd=listener.fileno()),
            f"http://127.0.0.1:{listener.getsockname()[1]}",
        )
        with started(
            command, pass_fds=[listener.fileno()], MODEL=provider.serve(), **variables
        ) as process:
            yield process, lambda _=None: httpx2.get(url, timeout=60).status_code


def held_back(provider):
    """The model answers only once this is set."""
    release = threading.Event()
    provider.model = lambda _: release.wait(60) and Reply()
    return release


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "in_flight", "status"),
    [
        (UVICORN, 4, -signal.SIGTERM),
        (f"{UVICORN} --workers 2", 4, 0),
        (f"{GUNICORN} --workers 2 app:wsgi", 2, 0),
        (f"{GUNICORN} --threads 4 app:wsgi", 4, 0),
        (f"{GUNICORN} --workers 2 -k gevent app:wsgi", 8, 0),
        (f"{GUNICORN} --workers 2 -k uvicorn.workers.UvicornWorker app:asgi", 4, 0),
    ],
)
def test_a_graceful_stop_stores_the_calls_that_were_finishing(
    provider, default_store, command, in_flight, status
):
    release = held_back(provider)
    with (
        serving(command, provider, **ON) as (server, request),
        ThreadPoolExecutor(in_flight) as pool,
    ):
        answers = [pool.submit(request) for _ in range(in_flight)]
        eventually(lambda: len(provider.requests) == in_flight)
        server.terminate()
        eventually(
            lambda: any(
                word in Path("server.log").read_text() for word in ("Shutting down", "signal: term")
            )
        )
        release.set()

        assert [answer.result() for answer in answers] == [200] * in_flight
        assert server.wait(60) == status

    assert [(chat.status, chat.total_tokens) for chat in default_store.chats()] == [
        ("ok", 120)
    ] * in_flight


@pytest.mark.slow
@pytest.mark.parametrize(
    ("pool", "variables"), [("prefork", ON), ("prefork", {}), ("threads", ON), ("gevent", ON)]
)
def test_a_warm_shutdown_of_celery(provider, default_store, pool, variables):
    tasks = """
        import celery.signals
        folders = {f"data_folder_{way}": "broker" for way in ("in", "out")}
        app = celery.Celery(broker="filesystem://", broker_transport_options=folders)
        task = app.task(name="ask")(ask)
        celery.signals.worker_process_init.connect(lambda **_: otel_agent.init(), weak=False)
    """
    Path("broker").mkdir()
    run_python(CALL, SERVICE, tasks, "if __name__ == '__main__': task.delay(), task.delay()")
    release = held_back(provider)

    with started(
        f"celery -A app worker -c 2 -P {pool}", MODEL=provider.serve(), **variables
    ) as worker:
        eventually(lambda: len(provider.requests) == 2)
        worker.terminate()
        eventually(lambda: "Warm shutdown" in Path("server.log").read_text())
        release.set()

        assert worker.wait(60) == 0

    assert [(chat.status, chat.total_tokens) for chat in default_store.chats()] == [("ok", 120)] * 2


@pytest.mark.slow
@pytest.mark.parametrize("variables", [ON, {"INIT": "1"}], ids=["variable", "init"])
@pytest.mark.parametrize("preload", ["--preload", ""])
def test_gevent_workers_answer_while_the_store_is_locked(provider, store, variables, preload):
    command = f"{GUNICORN} --workers 2 -k gevent {preload} app:wsgi"
    assert otel_agent.flush(60)
    with (
        serving(command, provider, WARM_UP="1", **variables) as (server, request),
        ThreadPoolExecutor(8) as pool,
    ):
        assert set(pool.map(request, range(20))) == {200}
        with store.connect() as other:
            other.execute("BEGIN IMMEDIATE")
            assert set(pool.map(request, range(20))) == {200}
        server.terminate()

        assert server.wait(60) == 0

    assert [chat.user_message for chat in store.chats()].count("request") == 40
    assert "Traceback" not in Path("server.log").read_text()


PATCH = "import gevent.monkey; gevent.monkey.patch_all()"
FIRST_CALL = "import otel_agent; otel_agent.init(); call()"


@pytest.mark.slow
@pytest.mark.parametrize(
    "start", [(PATCH, CALL, FIRST_CALL), (CALL, FIRST_CALL, PATCH)], ids=["before", "after"]
)
def test_under_gevent_the_writer_is_a_real_thread_and_a_flush_lets_others_run(default_store, start):
    program = """
        import os, sqlite3, sys, gevent

        def stored():
            return other.execute("SELECT COUNT(*) FROM llm_calls").fetchone()[0]

        assert otel_agent.flush(60)
        if child := os.fork():
            sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        other = sqlite3.connect("logs/evals.sqlite", isolation_level=None)
        call()
        while stored() < 2:  # which lets no greenlet run
            pass
        other.execute("BEGIN IMMEDIATE")
        call()
        gevent.spawn_later(0.1, other.execute, "ROLLBACK")
        assert otel_agent.flush(60)
    """
    run_python(*start, program)

    assert len(default_store.calls()) == 3


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("signal.raise_signal(signal.SIGTERM)", -signal.SIGTERM),
        ("os.kill(os.getpid(), signal.SIGTERM); time.sleep(60)", -signal.SIGTERM),
        ("os._exit(5)", 5),
        (
            "signal.signal(signal.SIGTERM, lambda *_: call()); signal.raise_signal(signal.SIGTERM)",
            0,
        ),
        (
            "signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM]); signal.raise_signal(signal.SIGTERM); call()",
            0,
        ),
    ],
)
def test_a_program_that_ends_itself(default_store, ending, status):
    imports = "import os, pickle, signal, time; pickle.dumps(os._exit)"
    run_python(CALL, imports, "call()", ending, status=status, **ON)

    assert len(default_store.calls()) == 1 + ending.count("call()")
