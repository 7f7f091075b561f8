"""Stands in for a model, so that the tutorial needs no key.

It searches until it finds something, or gives up.
"""

import json

import httpx2

GUESSES = [
    f"{thing} {word}"
    for thing in ("battery", "e-bike battery", "lithium cell", "charger", "electric parts")
    for word in ("warranty", "guarantee", "coverage", "claim")
]


def scripted_answer(request: httpx2.Request) -> httpx2.Response:
    question, *rest = json.loads(request.content)["messages"]
    results = [json.loads(message["content"]) for message in rest if message["role"] == "tool"]
    queries = GUESSES if "battery" in question["content"] else ["free"]
    message = {"role": "assistant", "content": "Sorry, I could not find that."}
    if results and results[-1]:
        message["content"] = results[-1][0]
    elif len(results) < len(queries):
        function = {
            "name": "search_help",
            "arguments": json.dumps({"query": queries[len(results)]}),
        }
        message |= {
            "content": None,
            "tool_calls": [{"id": f"c{len(rest)}", "type": "function", "function": function}],
        }
    usage = {"prompt_tokens": 2000 + 60 * len(results), "completion_tokens": 40}
    return httpx2.Response(
        200, json={"model": "gpt-5", "choices": [{"message": message}], "usage": usage}
    )
