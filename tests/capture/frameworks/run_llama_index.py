import asyncio

from llama_index.core.agent.workflow import ReActAgent
from llama_index.llms.openai import OpenAI


def weather(city: str) -> str:
    """Today's weather."""
    return f"rain in {city}"


async def main():
    print(
        await ReActAgent(tools=[weather], llm=OpenAI("gpt-5")).run(
            "Where is it dry?", max_iterations=30
        )
    )


asyncio.run(main())
