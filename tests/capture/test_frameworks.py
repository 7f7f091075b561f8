"""Real frameworks against a local server. One run is one chat."""

import asyncio
import json
import sys
from pathlib import Path

import agents
import anthropic
import langchain.agents
import langchain_core.tools
import mcp
import openai
import pydantic
import pydantic_ai
import pytest
from agents.mcp import MCPServerStdio
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.config import get_stream_writer
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, interrupt
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

import otel_agent
from otel_agent.base import patching
from support.provider import HELLO

MCP_SERVER = {
    "command": sys.executable,
    "args": [str(Path(__file__).parents[1] / "support" / "mcp_server.py")],
}

agents.set_trace_processors([])  # or it uploads its traces


def weather(city: str) -> str:
    """The weather in a city."""
    return f"sunny in {city}"


def chat_openai(url):
    return ChatOpenAI(model="gpt-5", base_url=url, api_key="mock", stream_usage=True)


def with_langgraph(url, tool, stream):
    graph = langchain.agents.create_agent(
        chat_openai(url), [tool], system_prompt="rules", name="forecaster"
    )

    async def streamed():
        return [item async for item in graph.astream({"messages": [HELLO]}, stream_mode="messages")]

    return asyncio.run(streamed()) if stream else graph.invoke({"messages": [HELLO]})


def pydantic_model(url):
    return OpenAIChatModel("gpt-5", provider=OpenAIProvider(base_url=url, api_key="mock"))


def with_pydantic_ai(url, tool, stream):
    agent = pydantic_ai.Agent(
        pydantic_model(url), tools=[tool], instructions="rules", name="forecaster"
    )

    async def streamed():
        async with agent.run_stream("hello") as run:
            return await run.get_output()

    return asyncio.run(streamed() if stream else agent.run("hello"))


def agents_model(url):
    return agents.OpenAIResponsesModel("gpt-5", openai.AsyncOpenAI(base_url=url, api_key="mock"))


def with_openai_agents(url, tool, stream):
    agent = agents.Agent(
        "forecaster",
        instructions="rules",
        model=agents_model(url),
        tools=[agents.function_tool(tool)],
    )

    async def streamed():
        return [event async for event in agents.Runner.run_streamed(agent, "hello").stream_events()]

    return asyncio.run(streamed() if stream else agents.Runner.run(agent, "hello"))


FRAMEWORKS = pytest.mark.parametrize("run", [with_langgraph, with_pydantic_ai, with_openai_agents])


@pytest.fixture
def url(provider):
    provider.reply(
        "", tools=[("c1", "weather", {"city": "Paris"}), ("c2", "weather", {"city": "Rome"})]
    )
    provider.reply("Sunny in both.")
    return provider.serve()


def assert_one_run(store, helper="forecaster", inferred=0):
    chat = store.only_chat()
    assert chat.helper_name == helper
    assert chat.status == "ok"
    assert chat.llm_calls_count == 2
    assert chat.estimated_cost_usd == 0.00065
    assert chat.system_message == "rules"
    assert chat.user_message == "hello"
    assert chat.assistant_message == "Sunny in both."
    assert sorted(
        (t.tool_call_id, t.tool_name, t.args_json, t.result_json, t.inferred) for t in store.tools()
    ) == [
        ("c1", "weather", '{"city":"Paris"}', '"sunny in Paris"', inferred),
        ("c2", "weather", '{"city":"Rome"}', '"sunny in Rome"', inferred),
    ]
    assert {tool.parent_span_id for tool in store.tools()} == {chat.span_id}


@FRAMEWORKS
@pytest.mark.parametrize("stream", [False, True])
def test_one_run_is_one_chat(url, store, run, stream):
    run(url, weather, stream)
    assert_one_run(store)


@FRAMEWORKS
def test_with_our_decorators_too_nothing_is_doubled(url, store, run):
    otel_agent.traced_chat(helper="mine")(
        lambda: run(url, otel_agent.traced_tool(weather), False) and None
    )()
    assert_one_run(store, "mine")


@FRAMEWORKS
def test_without_its_hooks_the_traffic_still_tells(url, default_store, monkeypatch, run):
    monkeypatch.setattr("otel_agent.capture.frameworks.FRAMEWORKS", ())
    otel_agent.init()
    run(url, weather, False)
    assert_one_run(default_store, None, inferred=1)


@FRAMEWORKS
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("limit", ["max_tool_calls", "max_llm_calls"])
def test_a_limit_arrives_as_itself(url, provider, default_store, run, stream, limit):
    otel_agent.init(limits=otel_agent.Limits(**{limit: 1}))

    with pytest.raises(otel_agent.LimitExceeded, match=limit):
        run(url, weather, stream)

    chat = default_store.only_chat()
    assert chat.status == "limited"
    assert len(provider.requests) == 1
    assert chat.tool_calls_count == 1 + (limit == "max_llm_calls")


@FRAMEWORKS
@pytest.mark.parametrize("stream", [False, True])
def test_replay(url, provider, store, run, stream):
    with otel_agent.session("recorded"):
        run(url, weather, stream)

    with otel_agent.replay("recorded"):
        run(url, weather, stream)

    again = store.chats()[1]
    assert again.assistant_message == "Sunny in both."
    assert again.tool_calls_count == 2
    assert len(provider.requests) == 2


def test_every_hook_finds_its_target(store):
    packages = ("langgraph", "langchain_core", "pydantic_ai", "agents", "mcp", "anthropic")
    wanted = [
        (module, target) for package in packages for module, target, _ in patching.wanted(package)
    ]
    for module, _ in wanted:
        __import__(module)
    assert len(wanted) == 39
    assert [pair for pair in wanted if not patching.is_applied(*pair)] == []


@FRAMEWORKS
def test_a_failure_that_the_framework_hands_to_the_model(url, store, run):
    kinds = {
        with_langgraph: langchain_core.tools.ToolException,
        with_pydantic_ai: pydantic_ai.ModelRetry,
    }

    def weather(city: str) -> str:
        """The weather in a city."""
        if city == "Rome":
            raise kinds.get(run, ValueError)("no station")
        return "sunny"

    if run is with_langgraph:
        weather = langchain_core.tools.StructuredTool.from_function(weather, handle_tool_error=True)
    run(url, weather, False)

    fine, failed = sorted(store.tools(), key=lambda tool: tool.tool_call_id)
    assert store.only_chat().status == "ok"
    assert fine.success == 1
    assert failed.success == 0
    assert "no station" in failed.error


def test_a_graph_with_several_prompts_is_one_chat_and_one_without_a_model_is_none(provider, store):
    model = chat_openai(provider.serve())

    def graph(*nodes):
        named = [(str(n), node) for n, node in enumerate(nodes)]
        return StateGraph(MessagesState).add_sequence(named).add_edge(START, "0").compile()

    graph(lambda state: {}).invoke({"messages": [HELLO]})
    inner = graph(lambda state: {"messages": [model.invoke("now criticise it")]})
    graph(lambda state: {"messages": [model.invoke(state["messages"])]}, inner).invoke(
        {"messages": [HELLO]}
    )

    assert store.only_chat().user_message == "hello"
    assert store.only_chat().llm_calls_count == 2


def test_structured_output_ends_the_chat(provider, store):
    class Forecast(pydantic.BaseModel):
        sunny: bool

    provider.call_tool("final_result", {"sunny": True})

    result = asyncio.run(
        pydantic_ai.Agent(pydantic_model(provider.serve()), output_type=Forecast).run("hello")
    )

    assert result.output.sunny
    assert store.only_chat().status == "ok"
    assert store.only_chat().llm_calls_count == 1


def test_an_agent_used_as_a_tool_is_a_sub_agent(provider, store):
    provider.call_tool("research", {"input": "look it up"})
    model = agents_model(provider.serve())
    helper = agents.Agent("researcher", model=model).as_tool("research", "Looks things up")

    asyncio.run(agents.Runner.run(agents.Agent("lead", model=model, tools=[helper]), "hello"))

    lead, researcher = store.chats()
    assert lead.llm_calls_count == 2
    assert lead.tool_calls_count == 1
    assert lead.user_message == "hello"
    assert researcher.parent_chat_id == lead.id
    assert researcher.llm_calls_count == 1
    assert researcher.user_message == "look it up"


def test_anthropics_tool_runner(url, store):
    client = anthropic.Anthropic(base_url=url, api_key="mock")
    options = {"model": "claude-haiku-4-5", "max_tokens": 9, "messages": [HELLO]}

    client.beta.messages.tool_runner(tools=[anthropic.beta_tool(weather)], **options).until_done()

    assert store.only_chat().status == "ok"
    assert store.only_chat().llm_calls_count == 2
    assert [(tool.tool_call_id, tool.inferred) for tool in store.tools()] == [("c1", 0), ("c2", 0)]


def assert_mcp_tools(store):
    assert store.only_chat().status == "ok"
    assert store.only_chat().llm_calls_count == 2
    good, bad = sorted(store.tools(), key=lambda tool: tool.tool_call_id)
    assert good.tool_name == "divide"
    assert good.server == "arithmetic"
    assert good.args_json == '{"a":1,"b":2}'
    assert good.inferred == 0
    assert "0.5" in good.result_json
    assert good.success == 1
    assert bad.success == 0
    assert bad.server == "arithmetic"


@pytest.mark.slow
def test_an_mcp_client(provider, store):
    provider.reply(
        "", tools=[("c1", "divide", {"a": 1, "b": 2}), ("c2", "divide", {"a": 1, "b": 0})]
    )

    async def main():
        async with mcp.Client(mcp.StdioServerParameters(**MCP_SERVER)) as client:
            messages = [HELLO, provider.ask().choices[0].message]
            for call in messages[1].tool_calls:
                result = await client.call_tool(
                    call.function.name, json.loads(call.function.arguments)
                )
                messages.append(
                    {"role": "tool", "tool_call_id": call.id, "content": result.content[0].text}
                )
            provider.ask(*messages)

    asyncio.run(main())
    assert_mcp_tools(store)


@pytest.mark.slow
def test_mcp_under_a_framework(provider, store):
    provider.reply(
        "", tools=[("c1", "divide", {"a": 1, "b": 2}), ("c2", "divide", {"a": 1, "b": 0})]
    )

    async def main():
        async with MCPServerStdio(MCP_SERVER, client_session_timeout_seconds=60) as server:
            await agents.Runner.run(
                agents.Agent("a", model=agents_model(provider.serve()), mcp_servers=[server]),
                "hello",
            )

    asyncio.run(main())
    assert_mcp_tools(store)


@pytest.mark.slow
def test_an_mcp_tool_with_its_servers_name_in_front(provider, store):
    provider.call_tool("arithmetic__divide", {"a": 1, "b": 2})

    async def main():
        async with mcp.Client(mcp.StdioServerParameters(**MCP_SERVER)) as client:
            asked = provider.ask().choices[0].message
            result = await client.call_tool("divide", {"a": 1, "b": 2})
            provider.ask(
                HELLO,
                asked,
                {"role": "tool", "tool_call_id": "call_1", "content": str(result.content)},
            )

    asyncio.run(main())
    assert store.only_tool().tool_call_id == "call_1"
    assert store.only_tool().inferred == 0


@pytest.mark.slow
def test_an_mcp_call_inside_another_tool_has_its_own_row(provider, store):
    provider.call_tool("ratio", {"a": 1, "b": 2})

    async def main():
        async with mcp.Client(mcp.StdioServerParameters(**MCP_SERVER)) as client:

            async def ratio(a: int, b: int) -> str:
                return str(await client.call_tool("divide", {"a": a, "b": b}))

            await pydantic_ai.Agent(pydantic_model(provider.serve()), tools=[ratio]).run("hello")

    asyncio.run(main())
    assert [(tool.tool_name, tool.server) for tool in store.tools()] == [
        ("ratio", None),
        ("divide", "arithmetic"),
    ]


async def trip(context, agent, given):
    await asyncio.sleep(0.2)
    return agents.GuardrailFunctionOutput(None, True)


@pytest.mark.parametrize(
    ("guardrails", "turns", "error"),
    [
        ([], 1, agents.MaxTurnsExceeded),
        ([agents.input_guardrail(trip)], 9, agents.InputGuardrailTripwireTriggered),
    ],
)
def test_a_streamed_run_that_fails(url, store, guardrails, turns, error):
    tools = [agents.function_tool(weather)]
    agent = agents.Agent("a", model=agents_model(url), tools=tools, input_guardrails=guardrails)

    async def main():
        return [
            event
            async for event in agents.Runner.run_streamed(
                agent, "hello", max_turns=turns
            ).stream_events()
        ]

    with pytest.raises(error):
        asyncio.run(main())
    assert store.only_chat().status == "error"
    assert store.only_chat().error.partition(":")[0] == error.__name__


def test_a_guardrails_agent_is_a_sub_agent(provider, store):
    provider.reply("the answer")
    provider.reply("SAFE")
    model = agents_model(provider.serve())

    @agents.output_guardrail
    async def check(context, agent, output):
        await agents.Runner.run(agents.Agent("checker", model=model), "is it safe?")
        return agents.GuardrailFunctionOutput(None, False)

    asyncio.run(
        agents.Runner.run(agents.Agent("lead", model=model, output_guardrails=[check]), "hello")
    )

    lead, checker = store.chats()
    assert lead.assistant_message == "the answer"
    assert checker.assistant_message == "SAFE"
    assert checker.parent_chat_id == 1


def test_progress_from_a_graph_is_not_its_answer(url, store):
    def weather(city: str) -> str:
        """The weather in a city."""
        get_stream_writer()("looking")
        return "sunny"

    graph = langchain.agents.create_agent(chat_openai(url), [weather])

    assert list(graph.stream({"messages": [HELLO]}, stream_mode="custom")) == ["looking", "looking"]
    assert store.only_chat().assistant_message == "Sunny in both."


def test_a_tool_that_waits_for_approval_has_neither_succeeded_nor_failed(provider, store):
    def pay() -> str:
        raise pydantic_ai.ApprovalRequired

    provider.call_tool("pay", {})
    outputs = [str, pydantic_ai.DeferredToolRequests]
    asyncio.run(
        pydantic_ai.Agent(pydantic_model(provider.serve()), tools=[pay], output_type=outputs).run(
            "hello"
        )
    )

    assert store.only_chat().status == "ok"
    assert store.only_tool().success is None
    assert store.only_tool().error is None


def test_an_agent_still_takes_its_name_from_its_variable(provider, store):
    async def main():
        my_agent = pydantic_ai.Agent(pydantic_model(provider.serve()))
        async with my_agent.iter("hello") as run:
            assert [node async for node in run]
        return my_agent.name

    assert asyncio.run(main()) == "my_agent"
    assert store.only_chat().status == "ok"


def pause_in_langgraph(url):
    def weather(city: str) -> str:
        """The weather in a city."""
        return interrupt("May I?")

    graph = langchain.agents.create_agent(chat_openai(url), [weather], checkpointer=InMemorySaver())
    graph.invoke({"messages": [HELLO]}, config := {"configurable": {"thread_id": 1}})
    return lambda: graph.invoke(Command(resume="sunny"), config)


def stop_before_the_tools_in_langgraph(url):
    graph = langchain.agents.create_agent(chat_openai(url), [weather], checkpointer=InMemorySaver())
    graph.invoke(
        {"messages": [HELLO]},
        config := {"configurable": {"thread_id": 1}},
        interrupt_before=["tools"],
    )
    return lambda: graph.invoke(None, config)


def pause_in_pydantic_ai(url):
    tool, outputs = (
        pydantic_ai.Tool(weather, requires_approval=True),
        [str, pydantic_ai.DeferredToolRequests],
    )
    agent = pydantic_ai.Agent(pydantic_model(url), tools=[tool], output_type=outputs)
    history = asyncio.run(agent.run("hello")).all_messages()
    approved = pydantic_ai.DeferredToolResults(approvals={"call_1": True})
    agent.model = pydantic_model(url)  # for another event loop
    return lambda: asyncio.run(agent.run(message_history=history, deferred_tool_results=approved))


def pause_in_openai_agents(url):
    def model():
        return agents.OpenAIChatCompletionsModel(
            "gpt-5", openai.AsyncOpenAI(base_url=url, api_key="mock")
        )

    agent = agents.Agent(
        "forecaster", tools=[agents.function_tool(weather, needs_approval=True)], model=model()
    )
    state = asyncio.run(agents.Runner.run(agent, "hello")).to_state()
    state.approve(state.get_interruptions()[0])
    agent.model = model()
    return lambda: asyncio.run(agents.Runner.run(agent, state))


@pytest.mark.parametrize(
    "pause",
    [
        pause_in_langgraph,
        stop_before_the_tools_in_langgraph,
        pause_in_pydantic_ai,
        pause_in_openai_agents,
    ],
)
def test_a_run_that_waits_for_approval_and_resumes_is_one_chat(provider, default_store, pause):
    otel_agent.init(limits=otel_agent.Limits(max_llm_calls=2))
    provider.call_tool("weather", {"city": "Rome"})
    provider.reply("Sunny.")
    resume = pause(provider.serve())
    assert default_store.only_chat().status == "ok"

    resume()

    chat = default_store.only_chat()
    assert chat.status == "ok"
    assert chat.user_message == "hello"
    assert chat.assistant_message == "Sunny."
    assert chat.llm_calls_count == 2
    assert [tool.success for tool in default_store.tools() if tool.success is not None] == [1]
