"""A tool loop with OpenAI. Needs `pip install openai` and OPENAI_API_KEY."""

import json

import openai

import otel_agent

otel_agent.init()
client = openai.OpenAI()

PARAMETERS = {"type": "object", "properties": {"word": {"type": "string"}}, "required": ["word"]}
TOOLS = [{"type": "function", "function": {"name": "count_letters", "parameters": PARAMETERS}}]


@otel_agent.traced_tool
def count_letters(word: str) -> int:
    return len(word)


@otel_agent.traced_chat(helper="speller")
def ask(question: str) -> str:
    messages = [
        {"role": "system", "content": "Count with the tool."},
        {"role": "user", "content": question},
    ]
    while True:
        reply = (
            client.chat.completions.create(model="gpt-5-mini", messages=messages, tools=TOOLS)
            .choices[0]
            .message
        )
        if not reply.tool_calls:
            return reply.content
        messages.append(reply)
        for call in reply.tool_calls:
            result = count_letters(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": str(result)})


print(ask("How many letters are in 'telemetry'?"))
