"""The demo, the examples and the package, as a newcomer meets them."""

import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest

import otel_agent
from support import cli
from support.processes import BIN, ROOT, run, script


def assert_demo_ran(command, store):
    output = run(command, "demo", "--no-serve").stdout

    assert "The model is scripted" in output
    assert [(chat.status, chat.tool_calls_count) for chat in store.chats()] == [
        ("ok", 2),
        ("ok", 1),
        ("ok", 24),
    ]
    assert f"{sum(chat.total_tokens for chat in store.chats()):,}" in output


@pytest.mark.slow
def test_the_demo(default_store):
    assert_demo_ran(BIN / "otel-agent", default_store)


@pytest.mark.slow
@pytest.mark.parametrize("sdk", ["openai", "anthropic"])
def test_the_examples(provider, default_store, sdk):
    provider.call_tool("count_letters", {"word": "telemetry"})
    provider.reply("Nine letters.")
    variables = {f"{sdk.upper()}_BASE_URL": provider.serve(), f"{sdk.upper()}_API_KEY": "mock"}

    done = run(sys.executable, ROOT / "examples" / f"{sdk}_agent.py", **variables)

    assert done.stdout == "Nine letters.\n"
    assert done.stderr == ""
    chat, tool = default_store.only_chat(), default_store.only_tool()
    assert chat.assistant_message == "Nine letters."
    assert chat.llm_calls_count == 2
    assert chat.unpriced_calls == 0
    assert tool.result_json == "9"
    assert tool.tool_call_id == "call_1"


@pytest.mark.slow
def test_the_example_that_acts_in_text(provider, default_store):
    provider.reply("Action: count_letters[telemetry]")
    provider.reply("Nine letters.")
    example = (sys.executable, ROOT / "examples" / "text_agent.py")

    done = run(
        BIN / "otel-agent", "run", *example, OPENAI_BASE_URL=provider.serve(), OPENAI_API_KEY="mock"
    )

    tool = default_store.only_tool()
    assert done.stdout == "Nine letters.\n"
    assert default_store.only_chat().llm_calls_count == 2
    assert tool.tool_name == "count_letters"
    assert tool.args_json == '{"input":"telemetry"}'
    assert tool.result_json == '"9"'


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_bare_install_of_the_wheel_runs_the_demo(default_store):
    ignored = shutil.ignore_patterns(".*", "logs", "__pycache__")
    run(
        sys.executable,
        "-m",
        "build",
        "--outdir",
        "dist",
        shutil.copytree(ROOT, "source", ignore=ignored),
    )
    venv.create("bare")
    python = Path("bare/bin/python").absolute()
    wheel = next(Path("dist").glob("*.whl"))
    run(
        sys.executable,
        "-m",
        "pip",
        "--python",
        python,
        "install",
        "--no-compile",
        "-c",
        ROOT / "constraints.txt",
        wheel,
    )
    shutil.rmtree("source")

    assert_demo_ran(python.with_name("otel-agent"), default_store)
    check = "import sys; print(sys.modules['otel_agent'].__path__[0])"
    assert Path(
        run(python, "-c", check, OTEL_AGENT_ENABLED="1").stdout.strip(), "py.typed"
    ).exists()


def test_a_fault_that_the_guard_hides_in_another_process_is_noted():
    program = script("from otel_agent.base.guard import guard\nwith guard: 1 / 0")

    subprocess.run([sys.executable, program], check=True, capture_output=True)

    noted = Path(os.environ["FAULTS_FILE"])
    assert "internal ZeroDivisionError" in noted.read_text()
    noted.write_text("")  # or `conftest.faults` would fail this test


def test_the_demo_adds_no_made_up_cost_to_a_real_store(provider, store):
    provider.ask()
    otel_agent.shutdown()

    assert "no week was added" in cli.text("demo", "--week", "--no-serve")
    assert len(store.chats()) == 4
