"""A shop's agent. Its model is scripted, so it needs no key.

`SHOP_PROMPT=v2` gives it a better prompt, and `SHOP_BROKEN=1` breaks its search.
"""

import json
import os

import httpx2
import openai
from scripted_model import answer

from otel_agent import trace_id, traced_chat, traced_tool

client = openai.OpenAI(
    api_key="none", http_client=httpx2.Client(transport=httpx2.MockTransport(answer))
)


@traced_tool
def find_order(number: str) -> str:
    return "PX-77" if number == "1042" else "no such order"


@traced_tool
def track_parcel(code: str) -> str:
    return f"{code} is due on Thursday"


@traced_tool
def search_help(query: str) -> str:
    return "" if os.environ.get("SHOP_BROKEN") else "Returns are free within 30 days"


PROMPTS = {"v1": [], "v2": [{"role": "system", "content": "If an order does not exist, say so."}]}
VERSION = os.environ.get("SHOP_PROMPT", "v1")
TRACE_IDS = {}  # by question; a web page would get the id with the answer
TOOLS = {tool.__name__: tool for tool in (find_order, track_parcel, search_help)}


@traced_chat(helper="shop", prompt_version=VERSION)
def ask(message: str) -> str:
    TRACE_IDS[message] = trace_id()
    history = [*PROMPTS[VERSION], {"role": "user", "content": message}]
    while (
        reply := client.chat.completions.create(model="gpt-5-mini", messages=history)
        .choices[0]
        .message
    ).tool_calls:
        history.append(reply.model_dump(exclude_none=True))
        for call in reply.tool_calls:
            result = TOOLS[call.function.name](**json.loads(call.function.arguments))
            history.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return reply.content
