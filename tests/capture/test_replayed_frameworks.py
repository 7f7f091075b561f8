"""Each framework's run can be replayed at its provider's real address, where SDKs add fields.

Every client has a mock transport, so nothing leaves the process.
"""

import asyncio

import agents
import anthropic
import langchain.agents
import pydantic_ai
import pytest
from google import genai
from langchain_openai import ChatOpenAI
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.google import GoogleModel
from pydantic_ai.models.openai import OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.google import GoogleProvider
from pydantic_ai.providers.openai import OpenAIProvider

import otel_agent

agents.set_trace_processors([])  # or it uploads its traces

QUESTION = "Rain in Oslo?"


def weather(city: str) -> str:
    """The weather in a city."""
    return f"rain in {city}"


def agents_sdk(provider, model_class=agents.OpenAIResponsesModel):
    model = model_class("gpt-5", provider.async_openai())
    agent = agents.Agent("forecaster", model=model, tools=[agents.function_tool(weather)])
    return asyncio.run(agents.Runner.run(agent, QUESTION)).final_output


def agents_sdk_with_chat_completions(provider):
    return agents_sdk(provider, agents.OpenAIChatCompletionsModel)


def langgraph(provider):
    model = ChatOpenAI(model="gpt-5", api_key="mock", http_client=provider.http())
    agent = langchain.agents.create_agent(model, [weather])
    return agent.invoke({"messages": [("user", QUESTION)]})["messages"][-1].text


def _pydantic_ai(model):
    return asyncio.run(pydantic_ai.Agent(model, tools=[weather]).run(QUESTION)).output


def pydantic_ai_at_openai(provider):
    at_openai = OpenAIProvider(openai_client=provider.async_openai())
    return _pydantic_ai(OpenAIResponsesModel("gpt-5", provider=at_openai))


def pydantic_ai_at_anthropic(provider):
    at_anthropic = AnthropicProvider(anthropic_client=provider.async_anthropic())
    return _pydantic_ai(AnthropicModel("claude-haiku-4-5", provider=at_anthropic))


def pydantic_ai_at_google(provider):
    client = genai.Client(
        api_key="mock", http_options={"httpx_async_client": provider.async_http()}
    )
    return _pydantic_ai(GoogleModel("gemini-2.5-flash", provider=GoogleProvider(client=client)))


def anthropics_tool_runner(provider):
    runner = provider.anthropic().beta.messages.tool_runner(
        model="claude-haiku-4-5",
        max_tokens=99,
        messages=[{"role": "user", "content": QUESTION}],
        tools=[anthropic.beta_tool(weather)],
    )
    return runner.until_done().content[0].text


HOSTS = {
    agents_sdk: "api.openai.com",
    agents_sdk_with_chat_completions: "api.openai.com",
    langgraph: "api.openai.com",
    pydantic_ai_at_openai: "api.openai.com",
    pydantic_ai_at_anthropic: "api.anthropic.com",
    pydantic_ai_at_google: "generativelanguage.googleapis.com",
    anthropics_tool_runner: "api.anthropic.com",
}


@pytest.mark.parametrize("ask", HOSTS)
def test_a_default_run_is_replayed(provider, store, ask):
    provider.call_tool("weather", {"city": "Oslo"}, id=None if "google" in HOSTS[ask] else "call_1")
    provider.reply("Yes.", id="reply-2")
    with otel_agent.session("recorded"):
        assert ask(provider) == "Yes."

    with otel_agent.replay("recorded"):
        assert ask(provider) == "Yes."

    assert [HOSTS[ask] in request.url for request in provider.requests] == [True, True]
    assert [(chat.trial, chat.replayed_calls) for chat in store.chats()] == [
        (None, None),
        ("replay", 2),
    ]
