"""We live in other people's environments: we upgrade nothing there, and work with the oldest that we allow."""

import json
import sys
import tomllib
import venv
from pathlib import Path

import pytest

from support.processes import CALL, ROOT, run, script
from support.store import Store
from support.web import serve

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

# OpenTelemetry's releases of the past year, as programs have them: the API alone, the SDK, or an exporter too
HOSTS = [
    "opentelemetry-api==1.39.0",
    "opentelemetry-exporter-otlp==1.40.*",
    "opentelemetry-sdk==1.41.*",
    "opentelemetry-exporter-otlp-proto-http==1.42.*",
    "opentelemetry-api==1.43.*",
    "opentelemetry-exporter-otlp==1.44.*",
    "opentelemetry-sdk==1.45.*",
    "opentelemetry-sdk==1.46.*",
]
FOR_THE_TESTS = """aiohttp anthropic boto3 brotli fastapi google-genai groq httpx ollama openai
opentelemetry-exporter-otlp opentelemetry-propagator-b3 playwright pytest pytest-timeout"""
# Their frameworks and instrumentations ask for newer versions, or they have only slow tests.
NEED_MORE = ("capture/test_frameworks", "capture/test_alongside_others", "store/test_senders", "server/test_mcp")


def environment():
    venv.create("env")
    python = Path("env/bin/python").absolute()
    return python, lambda *arguments: run(sys.executable, "-m", "pip", "--python", python, *arguments).stdout


def test_beside_opentelemetry_and_protobuf_5_nothing_is_upgraded_and_spans_go_out_and_in():
    def installed():
        return {one["name"]: one["version"] for one in json.loads(pip("list", "--format=json"))}

    python, pip = environment()
    for number, host in enumerate(HOSTS):
        if earlier := [name for name in installed() if name.startswith(("opentelemetry", "otel", "googleapis"))]:
            pip("uninstall", "--yes", *earlier)
        pip("install", "--no-compile", host, "protobuf==5.29.*")
        before = installed()

        # As the manual says: left alone, pip takes the newest SDK, and with it the newest API.
        pip("install", "--no-compile", ROOT, *[host] * host.startswith("opentelemetry-api"))

        assert before.items() <= installed().items(), host
        pip("check")
        with serve("--db", received := f"{number}.sqlite", command=(python.with_name("otel-agent"), "serve")) as url:
            # At exit it would wait only briefly, and this server has yet to compile its code.
            program = script(CALL, "import otel_agent; call(); assert otel_agent.flush(60)")
            done = run(python, program, OTEL_AGENT_ENABLED="1", OTEL_AGENT_DB="none", OTEL_EXPORTER_OTLP_ENDPOINT=url)
        assert (done.stderr, Store(received).only_chat().total_tokens) == ("", 120), host


def test_the_quick_tests_pass_with_every_lower_bound():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    needed = [*project["dependencies"], *project["optional-dependencies"]["postgres"]]
    python, pip = environment()
    oldest = [requirement.replace(">=", "==", 1) for requirement in needed]

    pip("install", *oldest, "protobuf==5.*", *FOR_THE_TESTS.split(), "--editable", ROOT)
    # It asks for newer OpenTelemetry packages than it needs.
    pip("install", "--no-deps", "mistralai>=3", "eval-type-backport", "jsonpath-python")

    left_out = [f"--ignore={ROOT}/tests/{name}.py" for name in NEED_MORE]
    run(
        python,
        "-m",
        "pytest",
        ROOT / "tests",
        "-q",
        "-m",
        "not slow",
        "-p",
        "no:cacheprovider",
        *left_out,
        PYTHONPATH="",
    )
