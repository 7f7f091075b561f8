"""Stands in for Claude: it reads a log and twelve files, and answers. It has a prompt cache."""

import json

import httpx2

PATHS = ["build.log", *(f"module_{number}.py" for number in range(12))]
MIN_CACHED_TOKENS = 1024


def _tokens(tools: list, messages: list) -> int:
    return len(json.dumps([tools, messages])) // 4


def _usage(request: dict) -> dict[str, int]:
    """Count the tokens of a call. With the cache, it reads what the call before it sent."""
    tokens = _tokens(request["tools"], request["messages"])
    if "cache_control" not in request or tokens < MIN_CACHED_TOKENS:
        return {"input_tokens": tokens, "output_tokens": 30}
    read = _tokens(request["tools"], request["messages"][:-2])
    if read < MIN_CACHED_TOKENS:
        read = 0
    return {
        "input_tokens": 0,
        "cache_read_input_tokens": read,
        "cache_creation_input_tokens": tokens - read,
        "output_tokens": 30,
    }


def answer(http_request: httpx2.Request) -> httpx2.Response:
    request = json.loads(http_request.content)
    step = len(request["messages"]) // 2
    block = {"type": "text", "text": "A module imports a package that is not installed."}
    if step < len(PATHS):
        block = {"type": "tool_use", "id": f"t{step}", "name": "read"}
        block["input"] = {"path": PATHS[step]}
    reply = {"id": f"m{step}", "type": "message", "role": "assistant", "model": request["model"]}
    return httpx2.Response(200, json=reply | {"content": [block], "usage": _usage(request)})
