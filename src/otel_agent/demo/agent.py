"""A small support agent and a scripted model, for `otel-agent demo`. The HTTP requests never leave the process."""

import json
import time
from collections.abc import Callable
from typing import Any

import httpx2

from otel_agent.tracing.decorators import traced_chat, traced_tool

MODEL = "gpt-5-mini"
_POLICY = "Returns are free within 30 days of delivery. Refunds reach the original card within five working days. "
_SYSTEM = (
    "You answer customers of a bicycle shop. Look things up before you answer, and keep it short.\n\n"
    + _POLICY * 40
)
_GUESSES = [f"{what} {how}" for what in ("warranty", "guarantee", "coverage", "claim") for how in (
    "e-bike battery", "battery pack", "lithium cell", "battery replacement", "charger", "electric parts"
)]  # fmt: skip

# Question: (the tools that the model asks for, one at a time; its answer)
_SCRIPT: dict[str, tuple[list[tuple[str, dict[str, str]]], str]] = {
    "Where is order 1042?": (
        [("find_order", {"number": "1042"}), ("track_parcel", {"code": "PX-77"})],
        "Order 1042 has shipped, and is due on Thursday.",
    ),
    "Can I still return the helmet?": (
        [("search_help", {"query": "returns"})],
        "Yes. Returns are free within 30 days of delivery.",
    ),
    "Is my battery under warranty?": (
        [("search_help", {"query": guess}) for guess in _GUESSES],
        "I could not find anything about battery warranties.",
    ),
}


class _ScriptedModel:
    """Speaks Chat Completions, and counts four bytes to a token."""

    def __init__(self) -> None:
        self._calls = self._last_prompt = 0

    def __call__(self, request: httpx2.Request) -> httpx2.Response:
        time.sleep(0.02)
        self._calls += 1
        messages = json.loads(request.content)["messages"]
        asked = max(index for index, message in enumerate(messages) if message["role"] == "user")
        steps, answer = _SCRIPT[messages[asked]["content"]]
        step = sum(message["role"] == "tool" for message in messages[asked:])
        message: dict[str, Any] = {"role": "assistant", "content": answer}
        if step < len(steps):
            function = {"name": steps[step][0], "arguments": json.dumps(steps[step][1])}
            call = {"id": f"call_{self._calls}", "type": "function", "function": function}
            message |= {"content": None, "tool_calls": [call]}
        cached, self._last_prompt = self._last_prompt // 128 * 128, len(request.content) // 4
        usage = {
            "prompt_tokens": self._last_prompt,
            "completion_tokens": len(json.dumps(message)) // 4,
            "prompt_tokens_details": {"cached_tokens": cached},
        }
        choice = {
            "index": 0,
            "message": message,
            "finish_reason": "tool_calls" if step < len(steps) else "stop",
        }
        reply = {
            "id": f"scripted-{self._calls}",
            "model": MODEL,
            "choices": [choice],
            "usage": usage,
        }
        return httpx2.Response(200, json=reply)


@traced_tool
def find_order(number: str) -> dict[str, str]:
    return {"number": number, "item": "helmet", "state": "shipped", "parcel": "PX-77"}


@traced_tool
def track_parcel(code: str) -> str:
    return f"{code}: in transit, due on Thursday"


@traced_tool
def search_help(query: str) -> list[str]:
    return [_POLICY] if query.lower() in _POLICY.lower() else []


_TOOLS: dict[str, Callable[..., object]] = {
    tool.__name__: tool for tool in (find_order, track_parcel, search_help)
}


@traced_chat(helper="demo")
def _ask(client: httpx2.Client, history: list[dict[str, Any]], question: str) -> str:
    history.append({"role": "user", "content": question})
    while True:
        reply = client.post(
            "/v1/chat/completions", json={"model": MODEL, "messages": history}
        ).json()
        message = reply["choices"][0]["message"]
        history.append(message)
        if "tool_calls" not in message:
            return str(message["content"])
        for call in message["tool_calls"]:
            result = _TOOLS[call["function"]["name"]](**json.loads(call["function"]["arguments"]))
            history.append(
                {"role": "tool", "tool_call_id": call["id"], "content": json.dumps(result)}
            )


def run() -> None:
    history: list[dict[str, Any]] = [{"role": "system", "content": _SYSTEM}]
    transport = httpx2.MockTransport(_ScriptedModel())
    with httpx2.Client(base_url="http://scripted.invalid", transport=transport) as client:
        for question in _SCRIPT:
            _ask(client, history, question)
