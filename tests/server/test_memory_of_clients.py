"""Replies that are small until they are decompressed, to the commands that call other servers."""

import gzip
import sys
from pathlib import Path

import pytest

from support.memory import MIB
from support.processes import run_python
from support.provider import Provider, Raw

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")]

NOTE_PEAK_AT_EXIT = """
import atexit, pathlib

atexit.register(lambda: pathlib.Path("status").write_text(pathlib.Path("/proc/self/status").read_text()))
"""


@pytest.fixture
def server():
    server = Provider()
    yield server
    server.close()


def answer_with_600_mib(server, status):
    start = gzip.compress('{"choices":[{"message":{"content":"😀'.encode())
    body = start + gzip.compress(b"x" * 20 * MIB) * 30 + gzip.compress(b'"}}]}')
    server.model = lambda _: Raw([body], status, {"content-encoding": "gzip"})
    return server.serve()


def run_under_500_mb(code, status):
    done = run_python(NOTE_PEAK_AT_EXIT, code, status=status)
    peak_kb = int(Path("status").read_text().partition("VmHWM:")[2].split()[0])
    print(f"peak: {peak_kb * 1024 // 10**6} MB")
    assert peak_kb * 1024 < 500_000_000
    return done.stdout + done.stderr


def command(*arguments):
    return f"from otel_agent.cli import main\nmain({list(arguments)!r})"


@pytest.mark.parametrize(
    ("status", "said"),
    [(200, "the judge's reply is over the limit of 1 MiB"), (403, "the judge answered 403")],
)
def test_the_judge(status, said, server, provider, store):
    provider.ask()
    Path("otel-agent.toml").write_text(
        f'[judge]\nmodel = "gpt-5"\nurl = "{answer_with_600_mib(server, status)}/v1"'
    )
    assert store.only_chat().assistant_message == "ok"

    assert said in run_under_500_mb(command("judge", "polite", "It is polite"), status=1)


def test_a_scenarios_application(server):
    Path("scenarios.yaml").write_text(
        "dataset_id: shop\nscenarios:\n- {id: hello, input: Hello, expectations: {max_llm_calls: 1}}"
    )

    said = run_under_500_mb(
        command("evals", "scenarios.yaml", "--url", answer_with_600_mib(server, 500)), status=1
    )

    assert "the application answered 500" in said


def test_a_webhook(server):
    code = f"""
    from otel_agent.cli.webhook import Webhook

    assert Webhook({answer_with_600_mib(server, 200)!r})._send({{"text": "a loop"}}) is None
    """
    run_under_500_mb(code, status=0)
