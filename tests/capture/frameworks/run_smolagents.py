import sys

from smolagents import CodeAgent, OpenAIServerModel, ToolCallingAgent, tool


@tool
def weather(city: str) -> str:
    """Today's weather.

    Args:
        city: Where.
    """
    return f"rain in {city}"


kind = {"code": CodeAgent, "tools": ToolCallingAgent}[sys.argv[1]]
print(
    kind(tools=[weather], model=OpenAIServerModel("gpt-5"), max_steps=30, verbosity_level=0).run(
        "Where is it dry?"
    )
)
