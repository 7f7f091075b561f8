"""Frameworks that need an environment of their own, unchanged under `otel-agent run`. See .ci/install-frameworks."""

import itertools
import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import pytest

from support import cli
from support.processes import BIN, missing_service, run
from support.replies import Reply

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent
OFFLINE = {
    "OPENAI_API_KEY": "mock",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_TELEMETRY": "False",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "MSWEA_COST_TRACKING": "ignore_errors",
    "MSWEA_GLOBAL_CONFIG_DIR": "mini-swe-agent",
    "DSPY_CACHEDIR": "dspy",
}
_ids = itertools.count(1)


class Framework(NamedTuple):
    environment: str
    argument: str
    tool: str
    act: Callable[[str], Reply]  # for a city
    finish: Callable[[], Reply]


def tool_call(name, **arguments):
    return Reply("", [(f"call_{next(_ids)}", name, arguments)])


def dspy_call(name, **arguments):
    return Reply(
        "[[ ## next_thought ## ]]\nLook.\n\n[[ ## completed ## ]]",
        tool_call(name, **arguments).tools,
    )


SUBMIT = "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT && echo Nowhere"
DSPY = (
    "weather",
    lambda city: dspy_call("weather", city=city),
    lambda: dspy_call("submit", answer="Nowhere"),
)
FRAMEWORKS = {
    "smolagents CodeAgent": Framework(
        *("smolagents", "code", "python"),
        lambda city: Reply(f"Thought: look.\n<code>\nprint(weather('{city}'))\n"),
        lambda: Reply("Thought: done.\n<code>\nfinal_answer('Nowhere')\n</code>"),
    ),
    "smolagents ToolCallingAgent": Framework(
        *("smolagents", "tools", "weather"),
        lambda city: tool_call("weather", city=city),
        lambda: tool_call("final_answer", answer="Nowhere"),
    ),
    "mini-swe-agent with tool calls": Framework(
        *("mini-swe-agent", "tools", "bash"),
        lambda city: tool_call("bash", command=f"echo rain in {city}"),
        lambda: tool_call("bash", command=SUBMIT),
    ),
    "mini-swe-agent in text": Framework(
        *("mini-swe-agent", "text", "bash"),
        lambda city: Reply(f"THOUGHT: look.\n\n```mswea_bash_command\necho rain in {city}\n```"),
        lambda: Reply(f"THOUGHT: done.\n\n```mswea_bash_command\n{SUBMIT}\n```"),
    ),
    "LlamaIndex ReActAgent": Framework(
        *("llama-index", "", "weather"),
        lambda city: Reply(f'Thought: look.\nAction: weather\nAction Input: {{"city": "{city}"}}'),
        lambda: Reply("Thought: I can answer.\nAnswer: Nowhere"),
    ),
    "DSPy ReAct": Framework("dspy", "sync", *DSPY),
    "DSPy ReAct, async": Framework("dspy", "async", *DSPY),
}


@pytest.fixture(params=FRAMEWORKS)
def framework(request):
    return FRAMEWORKS[request.param]


@pytest.fixture
def run_agent(framework, provider):
    if not (folder := os.environ.get("FRAMEWORK_ENVIRONMENTS")):
        missing_service("set FRAMEWORK_ENVIRONMENTS=$(bash .ci/install-frameworks)")
    python, url = Path(folder, framework.environment, "bin", "python"), f"{provider.serve()}/v1"
    program = (
        python,
        HERE / f"run_{framework.environment.replace('-', '_')}.py",
        framework.argument,
    )
    variables = OFFLINE | {"OPENAI_BASE_URL": url, "OPENAI_API_BASE": url}
    return lambda *flags, status=0: run(
        BIN / "otel-agent", "run", *flags, "--", *program, status=status, **variables
    )


def test_a_task_is_one_chat_and_replays_without_sending(
    framework, run_agent, provider, default_store
):
    provider.script += [framework.act("Oslo"), framework.act("Bergen"), framework.finish()]

    done = run_agent("--session", "first")

    chat, tools = default_store.only_chat(), default_store.tools()
    assert "Nowhere" in done.stdout
    assert "not recorded" not in done.stderr
    assert chat.status == "ok"
    assert chat.llm_calls_count == 3
    assert "Where is it dry?" in chat.user_message
    assert "Nowhere" in chat.assistant_message
    assert [(tool.tool_name, tool.success) for tool in tools] == [(framework.tool, 1)] * 2
    assert "Bergen" in tools[1].args_json
    assert "rain in Bergen" in tools[1].result_json
    assert set(cli.kinds()) <= {"unknown_cost"}  # LlamaIndex does not ask for usage

    assert "Nowhere" in run_agent("--replay", "first").stdout
    assert len(provider.requests) == 3
    assert default_store.chats()[1].replayed_calls == 3


@pytest.mark.parametrize(
    ("flag", "value", "calls"), [("--max-repeats", 3, 4), ("--max-cost-usd", 0.0015, 5)]
)
def test_a_runaway_is_stopped(framework, run_agent, provider, default_store, flag, value, calls):
    provider.model = lambda _: framework.act("Oslo")

    run_agent(flag, value, status=3)

    assert len(provider.requests) == calls
    assert default_store.only_chat().status == "limited"
    # Once the money is spent, a tool that we measure is refused too.
    assert re.search(
        f"{framework.tool} ran (4|{calls}) times with the same arguments",
        cli.findings()[0]["message"],
    )


def test_a_streamed_run_of_openai_agents_0_6_ends_its_chat(provider, default_store):
    if not (
        python := Path(os.environ.get("FRAMEWORK_ENVIRONMENTS", ""), "openai-agents-0.6/bin/python")
    ).exists():
        missing_service(
            "FRAMEWORK_ENVIRONMENTS does not name the folder that .ci/install-frameworks prints"
        )

    run(
        python,
        HERE / "run_openai_agents.py",
        OTEL_AGENT_ENABLED="1",
        OPENAI_BASE_URL=provider.serve(),
        **OFFLINE,
    )

    assert [(chat.user_message, chat.status) for chat in default_store.chats()] == [
        ("one", "ok"),
        ("two", "ok"),
    ]


@pytest.mark.parametrize("way", ["query", "stream", "chat"])
def test_a_llama_index_query_is_one_chat_with_its_documents(provider, default_store, way):
    folder = os.environ.get("FRAMEWORK_ENVIRONMENTS")
    if not folder:
        missing_service("set FRAMEWORK_ENVIRONMENTS=$(bash .ci/install-frameworks)")
    provider.reply("In 5 days.")
    program = (Path(folder, "llama-index", "bin", "python"), HERE / "run_llama_index_query.py", way)

    variables = OFFLINE | {"OPENAI_API_BASE": f"{provider.serve()}/v1"}
    done = run(BIN / "otel-agent", "run", "--", *program, **variables)

    assert "In 5 days." in done.stdout
    chat = default_store.only_chat()
    assert (chat.user_message, chat.assistant_message) == ("When is my refund due?", "In 5 days.")
    steps = default_store.query("SELECT * FROM spans WHERE kind = 'retrieval' ORDER BY id")
    assert [step.name for step in steps] == ["VectorIndexRetriever", "SimilarityPostprocessor"]
    filtered = json.loads(steps[1].attributes_json)
    (kept,) = filtered["gen_ai.retrieval.documents"]
    (dropped,) = filtered["otel_agent.retrieval.dropped_documents"]
    assert (kept["source"], dropped["source"]) == ("refunds.md", "shipping.md")
    assert kept["score"] > 0.5 > dropped["score"]
