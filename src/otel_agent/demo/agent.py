"""A small support agent, and the scripted model that it talks to in `otel-agent demo`.

The agent is traced like any other, but its HTTP requests never leave the process.
"""

import itertools
import json
import time
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

import httpx2

from otel_agent.tracing.decorators import traced_chat, traced_tool

MODEL = "gpt-5-mini"
_SECONDS_PER_CALL = 0.02
_BYTES_PER_TOKEN = 4
_CACHE_BLOCK_TOKENS = 128  # a provider caches a prompt in whole blocks

_POLICY = (
    "Returns are free within 30 days of delivery. "
    "Refunds reach the original card within five working days. "
)
_SYSTEM_PROMPT = (
    "You answer customers of a bicycle shop. "
    "Look things up before you answer, and keep it short.\n\n" + _POLICY * 40
)
_WARRANTY_WORDS = ("warranty", "guarantee", "coverage", "claim")
_BATTERY_WORDS = (
    "e-bike battery",
    "battery pack",
    "lithium cell",
    "battery replacement",
    "charger",
    "electric parts",
)
_FRUITLESS_QUERIES = [
    " ".join(words) for words in itertools.product(_WARRANTY_WORDS, _BATTERY_WORDS)
]


class _ToolCall(NamedTuple):
    name: str
    arguments: dict[str, str]


class _Script(NamedTuple):
    """How the model deals with a question: it asks for tools, one at a time, and then answers."""

    tool_calls: list[_ToolCall]
    answer: str


_SCRIPTS = {
    "Where is order 1042?": _Script(
        [_ToolCall("find_order", {"number": "1042"}), _ToolCall("track_parcel", {"code": "PX-77"})],
        "Order 1042 has shipped, and is due on Thursday.",
    ),
    "Can I still return the helmet?": _Script(
        [_ToolCall("search_help", {"query": "returns"})],
        "Yes. Returns are free within 30 days of delivery.",
    ),
    "Is my battery under warranty?": _Script(
        [_ToolCall("search_help", {"query": query}) for query in _FRUITLESS_QUERIES],
        "I could not find anything about battery warranties.",
    ),
}


def _script_for(question: str) -> _Script:
    """Return the script of a question. At any other, the model searches in circles too."""
    if question in _SCRIPTS:
        return _SCRIPTS[question]
    queries = [f"{question} {word}" for word in ("policy", "terms", "faq", "help", "rules", "info")]
    searches = [_ToolCall("search_help", {"query": query}) for query in queries]
    return _Script(searches, "I could not find anything.")


class _ScriptedModel:
    """Answers HTTP requests in the Chat Completions protocol, by following the scripts."""

    def __init__(self, cached_tokens: int) -> None:
        self._calls = 0
        self._last_prompt_tokens = cached_tokens

    def __call__(self, request: httpx2.Request) -> httpx2.Response:
        time.sleep(_SECONDS_PER_CALL)
        self._calls += 1
        message = self._next_message(json.loads(request.content)["messages"])
        finish_reason = "tool_calls" if "tool_calls" in message else "stop"
        reply = {
            "id": f"scripted-{self._calls}",
            "model": MODEL,
            "choices": [{"index": 0, "message": message, "finish_reason": finish_reason}],
            "usage": self._usage(request.content, message),
        }
        return httpx2.Response(200, json=reply)

    def _next_message(self, messages: list[dict[str, Any]]) -> dict[str, Any]:
        """Return the next step in the script of the latest question."""
        roles = [message["role"] for message in messages]
        question_index = max(index for index, role in enumerate(roles) if role == "user")
        script = _script_for(messages[question_index]["content"])
        tools_done = roles[question_index:].count("tool")
        if tools_done >= len(script.tool_calls):
            return {"role": "assistant", "content": script.answer}

        tool = script.tool_calls[tools_done]
        function = {"name": tool.name, "arguments": json.dumps(tool.arguments)}
        call = {"id": f"call_{self._calls}", "type": "function", "function": function}
        return {"role": "assistant", "content": None, "tool_calls": [call]}

    def _usage(self, request_body: bytes, message: dict[str, Any]) -> dict[str, Any]:
        """Count the tokens of a call. The prompt of the call before it is in the cache."""
        cached_tokens = self._last_prompt_tokens // _CACHE_BLOCK_TOKENS * _CACHE_BLOCK_TOKENS
        prompt_tokens = len(request_body) // _BYTES_PER_TOKEN
        self._last_prompt_tokens = prompt_tokens
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": len(json.dumps(message)) // _BYTES_PER_TOKEN,
            "prompt_tokens_details": {"cached_tokens": cached_tokens},
        }


@traced_tool
def find_order(number: str) -> dict[str, str]:
    return {"number": number, "item": "helmet", "state": "shipped", "parcel": "PX-77"}


@traced_tool
def track_parcel(code: str) -> str:
    return f"{code}: in transit, due on Thursday"


@traced_tool
def search_help(query: str) -> list[str]:
    if query.lower() in _POLICY.lower():
        return [_POLICY]
    return []


_TOOLS: dict[str, Callable[..., object]] = {
    "find_order": find_order,
    "track_parcel": track_parcel,
    "search_help": search_help,
}


class _Conversation:
    """One customer's messages, and a client of the scripted model."""

    def __init__(self, *, is_cached: bool) -> None:
        """`is_cached` says that an earlier conversation has left the system prompt in the cache."""
        cached_tokens = len(_SYSTEM_PROMPT) // _BYTES_PER_TOKEN if is_cached else 0
        self.history: list[dict[str, Any]] = [{"role": "system", "content": _SYSTEM_PROMPT}]
        transport = httpx2.MockTransport(_ScriptedModel(cached_tokens))
        self.client = httpx2.Client(base_url="http://scripted.invalid", transport=transport)


_conversation: ContextVar[_Conversation | None] = ContextVar("conversation", default=None)


@traced_chat(helper="demo")
def ask(question: str) -> str:
    """Call the model, and run the tools that it asks for, until it answers.

    It takes only the question, so that a scenario can call it.
    """
    conversation = _conversation.get() or _Conversation(is_cached=True)
    history = conversation.history
    history.append({"role": "user", "content": question})
    while True:
        body = {"model": MODEL, "messages": history}
        response = conversation.client.post("/v1/chat/completions", json=body)
        message = response.json()["choices"][0]["message"]
        history.append(message)
        if "tool_calls" not in message:
            return str(message["content"])
        for call in message["tool_calls"]:
            tool = _TOOLS[call["function"]["name"]]
            arguments = json.loads(call["function"]["arguments"])
            result = json.dumps(tool(**arguments))
            history.append({"role": "tool", "tool_call_id": call["id"], "content": result})


def run() -> None:
    """Ask the agent each scripted question, in one conversation."""
    token = _conversation.set(_Conversation(is_cached=False))
    try:
        for question in _SCRIPTS:
            ask(question)
    finally:
        _conversation.reset(token)
