"""How the commands behave at a terminal, in a pipe, and without a store."""

import contextlib
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from wcwidth import wcswidth

import otel_agent
from otel_agent.base.errors import Damaged
from otel_agent.cli.terminal import wrapped
from support import cli
from support.agent import runaway
from support.processes import BIN

READING = [
    "sessions",
    "info",
    "report",
    "context",
    "diagnose",
    "calls",
    "calls 1",
    "usage",
    "usage --by tool",
    "profile",
]
# A count of our own, which shows on a slow machine and is then wiped
PROGRESS = re.compile(r"(\r\w+ chats: [\d,]+ of [\d,]+)+\r +\r")
HOSTILE = "\x1b]0;owned\x07\x1b[2J\x9b31m\r\u202e 宽字符" + "很长" * 60


def at_a_terminal(*arguments, **variables):
    pty = pytest.importorskip("pty")
    assert otel_agent.flush(60)
    ours, theirs = pty.openpty()
    environment = {name: value for name, value in os.environ.items() if name != "NO_COLOR"}
    environment |= {"COLUMNS": "80", "TERM": "xterm", **variables}
    with subprocess.Popen(
        [BIN / "otel-agent", *arguments], stdout=theirs, stderr=theirs, env=environment
    ) as process:
        os.close(theirs)
        output = b""
        with contextlib.suppress(OSError):
            while chunk := os.read(ours, 65536):
                output += chunk
    os.close(ours)
    assert process.returncode == 0, output
    return PROGRESS.sub("", output.decode()).replace("\r\n", "\n")


@pytest.fixture
def hostile(agent):
    with otel_agent.session(HOSTILE), otel_agent.chat(HOSTILE):
        agent.user(HOSTILE)
        for _ in range(4):
            agent.use(HOSTILE, {"q": HOSTILE}, HOSTILE, model=HOSTILE)
        agent.answer(HOSTILE)


@pytest.mark.parametrize("name", [*READING, "calls --raw", "events", "report --json"])
def test_recorded_text_does_nothing_to_a_terminal(hostile, name):
    output = at_a_terminal(*name.split(), NO_COLOR="1")

    assert "owned" in output
    assert not re.search("[\0-\x09\x0b-\x1f\x7f-\x9f\u202e]", output)
    if name in READING:
        assert max(map(wcswidth, output.splitlines())) <= 80


def test_colour_is_for_terminals(agent):
    runaway(agent)
    assert "\x1b[" in at_a_terminal("diagnose")
    assert at_a_terminal("diagnose", NO_COLOR="1") == cli.text("diagnose")


@pytest.mark.parametrize("name", ["calls --raw", "events", "export -o -", "report"])
def test_a_closed_pipe_is_no_error(agent, name):
    runaway(agent)
    assert otel_agent.flush(60)
    reader, writer = os.pipe()
    os.close(reader)

    done = subprocess.run(
        [BIN / "otel-agent", *name.split()], stdout=writer, stderr=subprocess.PIPE
    )

    os.close(writer)
    assert done.returncode == 0
    assert done.stderr == b""


@pytest.mark.parametrize("name", [*READING, "events", "export", "prune --keep 1"])
def test_a_missing_store_gets_one_sentence_and_no_file(name):
    assert cli.refusal(*name.split()) == (
        "Error: There is no store at logs/evals.sqlite; "
        "record a run with `otel-agent run -- python app.py`, or name a store with --db.\n"
    )
    assert os.listdir() == []


def test_a_file_that_is_no_store_is_left_alone():
    Path("notes.txt").write_text("not a database, but long enough to have a header" * 9)

    why = Damaged("file is not a database")
    assert cli.refusal("report", "--db", "notes.txt") == f"Error: Cannot use notes.txt: {why}.\n"
    assert os.listdir() == ["notes.txt"]


def test_reading_loads_nothing_that_only_recording_needs(agent):
    runaway(agent)
    assert otel_agent.flush(60)
    check = "import sys, otel_agent.cli as c; c.main(['diagnose'], standalone_mode=False); print(*sys.modules)"

    loaded = subprocess.run(
        [sys.executable, "-c", check], capture_output=True, text=True, check=True
    ).stdout.split()

    assert "loop" in loaded
    assert not {"genai_prices", "opentelemetry.sdk.trace", "httpx2", "starlette"} & set(loaded)


@pytest.mark.parametrize(
    ("text", "lines"),
    [
        ("café au lait for two", ["café au", "lait for", "two"]),
        ("a 宽字符 很长", ["a 宽字符", "很长"]),
        ("ab 很长很长很长很长 x", ["ab 很长很", "长很长很长", "x"]),
        ("123456789 很长很长很长", ["123456789", "很长很长很", "长"]),
        ("e\u0301" * 11, ["e\u0301" * 10, "e\u0301"]),
    ],
)
def test_text_is_wrapped_by_the_columns_that_it_takes(text, lines):
    assert wrapped(text, 10) == lines


def test_a_table_says_agent_where_json_and_csv_keep_the_released_name(provider, store):
    provider.ask()

    assert cli.text("usage").startswith("agent ")
    assert cli.text("usage", "--by", "helper").startswith("agent ")
    assert cli.text("trends", "--by", "helper").startswith("agent ")
    assert "helper" not in cli.text("usage", "--help")
    assert cli.data("usage")["by"] == "helper"
    assert cli.text("usage", "--csv").startswith("helper,")
