"""The demo, the examples and the package, as a newcomer meets them."""

import re
import shutil
import sys
import venv
from pathlib import Path

import pytest

from otel_agent import settings
from otel_agent.cli import demo_agent
from support.processes import BIN, ROOT, run, run_python, script


def assert_demo_ran(command, store):
    output = run(command, "demo", "--no-serve").stdout

    assert "The model is scripted" in output
    assert [(chat.status, chat.tool_calls_count) for chat in store.chats()] == [("ok", 2), ("ok", 1), ("ok", 24)]
    assert f"{sum(chat.total_tokens for chat in store.chats()):,}" in output


def test_the_demo(default_store):
    assert_demo_ran(BIN / "otel-agent", default_store)


@pytest.mark.parametrize("sdk", ["openai", "anthropic"])
def test_the_examples(provider, default_store, sdk):
    provider.call_tool("count_letters", {"word": "telemetry"})
    provider.reply("Nine letters.")
    variables = {f"{sdk.upper()}_BASE_URL": provider.serve(), f"{sdk.upper()}_API_KEY": "mock"}

    done = run(sys.executable, ROOT / "examples" / f"{sdk}_agent.py", **variables)

    assert (done.stdout, done.stderr) == ("Nine letters.\n", "")
    chat, tool = default_store.only_chat(), default_store.only_tool()
    assert (chat.assistant_message, chat.llm_calls_count, chat.unpriced_calls) == ("Nine letters.", 2, 0)
    assert (tool.result_json, tool.tool_call_id) == ("9", "call_1")


def test_the_example_that_acts_in_text(provider, default_store):
    provider.reply("Action: count_letters[telemetry]")
    provider.reply("Nine letters.")
    example = (sys.executable, ROOT / "examples" / "text_agent.py")

    done = run(BIN / "otel-agent", "run", *example, OPENAI_BASE_URL=provider.serve(), OPENAI_API_KEY="mock")

    tool = default_store.only_tool()
    assert (done.stdout, default_store.only_chat().llm_calls_count) == ("Nine letters.\n", 2)
    assert (tool.tool_name, tool.args_json, tool.result_json) == ("count_letters", '{"input":"telemetry"}', '"9"')


@pytest.mark.timeout(900)
def test_a_bare_install_of_the_wheel_runs_the_demo(default_store):
    ignored = shutil.ignore_patterns(".*", "logs", "__pycache__")
    run(sys.executable, "-m", "build", "--outdir", "dist", shutil.copytree(ROOT, "source", ignore=ignored))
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
    assert Path(run(python, "-c", check, OTEL_AGENT_ENABLED="1").stdout.strip(), "py.typed").exists()


def blocks(language):
    pages = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    found = [code for page in pages for code in re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.S)]
    assert found
    return found


def test_the_docs_python_runs():
    for code in blocks("python"):
        assert run_python(code).stderr == ""


def test_the_docs_toml_is_valid():
    for text in blocks("toml"):
        Path("otel-agent.toml").write_text(text)
        assert settings.load().problems == []


def test_the_docs_sql_finds_something_in_the_demo(store):
    demo_agent.run()
    for query in filter(str.strip, "".join(blocks("sql")).split(";")):
        assert store.query(query)


def test_the_docs_scenarios_pass(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "examples" / "shop"))
    for text in blocks("yaml"):
        Path("scenarios.yaml").write_text(text)
        assert "1 of 1 scenario passed" in run(BIN / "otel-agent", "evals", "scenarios.yaml").stdout
    (test,) = (code for code in blocks("python") if "agent_trace" in code)
    assert "1 passed" in run(sys.executable, "-m", "pytest", script(test)).stdout
