"""Stands in for a model: it looks an order up, or searches until it finds something or gives up."""

import json
import re

import httpx2


def _next_step(prompt: str, question: str, results: list[str]) -> str | tuple[str, dict[str, str]]:
    if order := re.search(r"order (\d+)", question):
        if not results:
            return "find_order", {"number": order[1]}
        if results[0] == "no such order" and "does not exist" in prompt:
            return f"I cannot find order {order[1]}. Please check the number."
        return f"{results[1]}." if results[1:] else ("track_parcel", {"code": results[0]})
    if results and results[-1]:
        return f"{results[-1]}."
    return (
        "Sorry, I do not know."
        if len(results) == 8
        else ("search_help", {"query": f"returns {len(results)}"})
    )


def answer(request: httpx2.Request) -> httpx2.Response:
    messages = json.loads(request.content)["messages"]
    prompt = messages.pop(0)["content"] if messages[0]["role"] == "system" else ""
    question, *rest = messages
    step = _next_step(
        prompt,
        question["content"],
        [message["content"] for message in rest if message["role"] == "tool"],
    )
    message = {"role": "assistant", "content": step}
    if isinstance(step, tuple):
        function = {"name": step[0], "arguments": json.dumps(step[1])}
        message |= {
            "content": None,
            "tool_calls": [{"id": f"c{len(rest)}", "type": "function", "function": function}],
        }
    usage = {"prompt_tokens": len(request.content) // 4, "completion_tokens": 20}
    return httpx2.Response(
        200, json={"model": "gpt-5-mini", "choices": [{"message": message}], "usage": usage}
    )
