import asyncio
import os
import sys

import dspy


def weather(city: str) -> str:
    """Today's weather."""
    return f"rain in {city}"


dspy.configure(lm=dspy.LM("openai/gpt-5", api_base=os.environ["OPENAI_BASE_URL"], cache=False))
agent, question = (
    dspy.ReAct("question -> answer", tools=[weather], max_iters=30),
    "Where is it dry?",
)
print(
    (
        asyncio.run(agent.acall(question=question))
        if sys.argv[1] == "async"
        else agent(question=question)
    ).answer
)
