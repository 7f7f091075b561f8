"""The pytest plugin, in a real pytest."""

import sys

import pytest

from support.processes import CALL, run, script

SUITE = """
    import asyncio, contextlib, pytest, otel_agent

    otel_agent.init(db="own.sqlite")
    grep = otel_agent.traced_tool(name="grep")(lambda pattern: [])

    @otel_agent.traced_chat
    def ask(message, greps=1):
        call(message)
        return str([grep(number) for number in range(greps)])

    @pytest.mark.parametrize("question", ["one", "two"])
    def test_alone(agent_trace, question):
        ask(question)
        assert [chat.user_message for chat in agent_trace.chats] == [question]
        assert agent_trace.calls[0].output_tokens == 20
        assert agent_trace.cost_usd == 0.000325
        assert agent_trace.findings == []
        assert [(tool.name, tool.arguments) for tool in agent_trace.tool_calls] == [("grep", {"pattern": 0})]

    @pytest.mark.asyncio
    @pytest.mark.agent_limits(max_tool_calls=1)
    async def test_async(agent_trace):
        await asyncio.gather(*(asyncio.to_thread(ask, "hi") for _ in range(2)))
        assert len(agent_trace.chats) == 2

    def test_a_loop(agent_trace):
        ask("why", greps=12)
        assert not agent_trace.findings

    @pytest.mark.agent_limits(otel_agent.Limits(max_tool_calls=2))
    def test_a_hidden_stop():
        with contextlib.suppress(Exception):
            ask("go on", greps=9)

    def test_without_it():
        ask("recorded as before", greps=3)
"""


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["-n", "2"]], ids=["one process", "xdist"])
def test_a_suite(default_store, flags):
    output = run(
        sys.executable, "-m", "pytest", "--basetemp", "tmp", script(CALL, SUITE), *flags, status=1
    ).stdout

    assert "2 failed, 4 passed" in output
    assert "! loop, request 1: grep ran 12 times" in output
    assert "has made 2 tool calls (max_tool_calls is 2)" in output
    assert "[limited] go on" in output
    assert type(default_store)("own.sqlite").only_chat().user_message == "recorded as before"


@pytest.mark.slow
def test_a_suite_that_does_not_use_it_loads_nothing_more():
    check = """
        import sys
        def test_modules():
            loaded = {name for name in sys.modules if name.startswith("otel_agent")}
            assert loaded == {"otel_agent", "otel_agent.pytest_plugin"}
    """
    assert "1 passed" in run(sys.executable, "-m", "pytest", script(check)).stdout
