"""The program that sent `traceloop.jsonl`. It needs traceloop-sdk, TRACELOOP_BASE_URL and OPENAI_BASE_URL."""

import json

import openai
from traceloop.sdk import Traceloop
from traceloop.sdk.decorators import agent, tool

Traceloop.init(app_name="weather", disable_batch=True, telemetry_enabled=False)
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}]


@tool(name="weather")
def weather(city):
    return f"rain in {city}"


@agent(name="forecaster")
def forecast(question):
    messages = [{"role": "user", "content": question}]
    while True:
        response = openai.chat.completions.create(model="gpt-5", messages=messages, tools=TOOLS)
        reply = response.choices[0].message
        if not reply.tool_calls:
            return reply.content
        messages.append(reply.model_dump(exclude_none=True))
        for call in reply.tool_calls:
            result = weather(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})


Traceloop.set_association_properties({"session_id": "s1", "user_id": "ann", "plan": "pro"})
forecast("Rain in Oslo?")
