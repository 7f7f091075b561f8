"""Real processes, and what they need."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent
SHARED = Path(os.environ.get("SHARED_TEST_DATA") or ROOT.parent / "shared")

# Makes one call with nothing but httpx2, which starts much faster than a provider's SDK.
CALL = """
import httpx2

def call(question="hello"):
    reply = {"model": "gpt-5", "choices": [{"message": {"content": "ok"}, "finish_reason": "stop"}],
             "usage": {"prompt_tokens": 100, "completion_tokens": 20}}
    client = httpx2.Client(transport=httpx2.MockTransport(lambda request: httpx2.Response(200, json=reply)))
    body = {"model": "gpt-5", "messages": [{"role": "user", "content": question}]}
    client.post("http://model.invalid/v1/chat/completions", json=body)
"""


def run(*command, status=0, **variables):
    """Run a command with more environment variables, and check its exit status."""
    done = subprocess.run(
        list(map(str, command)), env=os.environ | variables, capture_output=True, text=True
    )
    assert done.returncode == status, done.stdout + done.stderr
    assert "otel-agent: internal" not in done.stderr
    return done


def script(*parts):
    """Write pieces of source code into one file, and return its name."""
    Path("app.py").write_text("\n".join(map(textwrap.dedent, parts)), encoding="utf-8")
    return "app.py"


def run_python(*parts, **options):
    return run(sys.executable, script(*parts), **options)


@contextlib.contextmanager
def until_ctrl_c(*command, **variables):
    """Run a command during the block. Then send it Ctrl-C, at which it must exit with 0."""
    # A shell's background job ignores the signal, and the command would inherit that.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    process = subprocess.Popen(
        list(map(str, command)), env=os.environ | variables, stdout=subprocess.PIPE, text=True
    )
    signal.signal(signal.SIGINT, before)
    with process:
        try:
            yield process
        finally:
            process.send_signal(signal.SIGINT)
    assert process.returncode == 0


def free_ports(count):
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [listener.getsockname()[1] for listener in sockets]
    for listener in sockets:
        listener.close()
    return ports


def eventually(condition, seconds=60):
    """Wait until `condition()` returns something true, and return that."""
    deadline = time.monotonic() + seconds
    while True:
        result = condition()
        if result:
            return result
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)


def missing_service(reason):
    """Skip the test, or in CI, fail it."""
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


def shared(name):
    """Return the path of data that may not be part of the project, or skip the test without it."""
    if not (SHARED / name).exists():
        pytest.skip(f"{name} is not beside the checkout, in ../shared or SHARED_TEST_DATA")
    return SHARED / name
