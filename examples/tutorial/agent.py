"""A help desk agent with a bug. It knows nothing of otel-agent. See docs/tutorial.md."""

import json

import httpx2
import openai
from model import scripted_answer

PROMPT = "Answer from the help articles."
ARTICLES = ["Returns: they are free within 30 days.", "Battery Warranty: it lasts two years."]
TOOLS = [
    {"type": "function", "function": {"name": "search_help", "parameters": {"type": "object"}}}
]

# For a real model, this is just `openai.OpenAI()`.
client = openai.OpenAI(
    api_key="none", http_client=httpx2.Client(transport=httpx2.MockTransport(scripted_answer))
)


def search_help(query: str) -> list[str]:
    return [article for article in ARTICLES if query in article]


def ask(question: str) -> str:
    messages = [{"role": "system", "content": PROMPT}, {"role": "user", "content": question}]
    while True:
        reply = (
            client.chat.completions.create(model="gpt-5", messages=messages, tools=TOOLS)
            .choices[0]
            .message
        )
        if not reply.tool_calls:
            return reply.content
        messages.append(reply.model_dump(exclude_none=True))
        for call in reply.tool_calls:
            found = search_help(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": json.dumps(found)})


if __name__ == "__main__":
    print(ask("Are returns free?"))
    print(ask("Is my battery under warranty?"))
