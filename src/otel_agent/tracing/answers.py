"""The answer in what a chat's function or a framework's run has returned."""

import dataclasses
import enum
from collections.abc import Mapping
from typing import Any

from otel_agent.protocols import lenient_json
from otel_agent.tracing.values import PlainCopy, clean, label

# For each framework's package, the attributes in which its result has the answer
_RESULT_FIELDS = {
    "agents": ("final_output",),
    "pydantic_ai": ("output",),
    "smolagents": ("output",),
    "llama_index": ("response", "response_txt", "content"),
    "langchain_core": ("content", "return_values"),
    "langgraph": ("value",),
    "dspy": ("_store",),
    "crewai": ("raw",),
}
# What these return is the envelope of a reply that we have read at the wire.
_PROVIDERS = ("openai", "anthropic", "google", "mistralai", "groq", "cohere", "ollama", "litellm")
# The usual keys for the answer in the state of a graph or a chain, the surest first
_ANSWER_KEYS = (
    "structured_response",
    "final_answer",
    "answer",
    "final_response",
    "response",
    "reply",
    "final_output",
    "output",
    "generation",
    "result",
)
_USER_ROLES = ("user", "human", "system", "developer")
_MAX_DEPTH = 5


def answer_in(result: Any, depth: int = 0) -> str | None:
    """Return the text of a result, or the JSON of structured output. Return None for the rest."""
    kind = type(result)
    if issubclass(kind, enum.Enum):
        return label(result)
    if issubclass(kind, str):
        return clean(str.__str__(result))  # which runs none of a subclass's code
    package = _package_of(result)
    if package in _PROVIDERS or depth > _MAX_DEPTH:
        return None
    if package in _RESULT_FIELDS and not isinstance(result, dict):
        return _answer_in_envelope(result, _RESULT_FIELDS[package], depth)
    return _answer_in_data(result)


def _answer_in_data(result: Any) -> str | None:
    if _is_message(result):
        return _text_of(result)
    if isinstance(result, dict) and _is_conversation(result.get("messages")):
        return answer_in_state(result)
    if type(result) is list and result:
        if _is_conversation(result):
            return _last_reply(result)
        if is_from_a_library(result):
            return None
    if is_structured(result):
        return lenient_json.encode(PlainCopy(result).value)
    return None


def answer_in_state(state: Any, given: Any = None) -> str | None:
    """Return the answer in the final state of a graph or a chain, which also has its workings.

    `given` is the input of the run.
    """
    if not isinstance(state, dict):
        return answer_in(state)
    for key in _ANSWER_KEYS:
        if state.get(key) not in (None, "", [], {}):
            return answer_in(state[key]) or label(state[key])
    if _is_conversation(state.get("messages")):
        reply = _last_reply(state["messages"])
        if reply:
            return reply
    inputs = given if isinstance(given, Mapping) else {}
    outputs = {
        key: value
        for key, value in state.items()
        if key != "messages" and (key not in inputs or inputs[key] is not value)
    }
    if not outputs:
        return None
    return lenient_json.encode(PlainCopy(outputs).value)


def _package_of(value: object) -> str:
    return str(type(value).__module__).partition(".")[0]


def is_from_a_library(result: object) -> bool:
    """Whether a result is, or is a list of, a provider's or a framework's own objects."""
    if type(result) is list and result:
        result = result[0]
    return _package_of(result) in (*_PROVIDERS, *_RESULT_FIELDS)


def is_structured(value: object) -> bool:
    """Whether a value is a dict, a list, a dataclass or a pydantic model."""
    if isinstance(value, dict | list) or hasattr(type(value), "__pydantic_fields__"):
        return True
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def _answer_in_envelope(result: Any, fields: tuple[str, ...], depth: int) -> str | None:
    for field in fields:
        inner = getattr(result, field, None)
        if inner is None:
            continue
        if field == "content":
            return clean(lenient_json.joined_text(inner)) or None
        if field in ("value", "return_values"):
            return answer_in_state(inner)
        if type(inner) in (int, float, bool):
            return str(inner)
        return answer_in(inner, depth + 1)
    return None


def _field(message: Any, name: str) -> Any:
    if isinstance(message, dict):
        return message.get(name)
    return getattr(message, name, None)


def _is_message(value: object) -> bool:
    if isinstance(value, dict):
        return "content" in value and value.get("role") in (*_USER_ROLES, "assistant", "tool")
    return _package_of(value) == "langchain_core" and hasattr(value, "content")


def _is_conversation(value: object) -> bool:
    return isinstance(value, list) and bool(value) and _is_message(value[-1])


def _text_of(message: Any) -> str | None:
    return clean(lenient_json.joined_text(_field(message, "content"))) or None


def _last_reply(messages: list[Any]) -> str | None:
    """Return the last text since the user's message.

    A worker's report may have the user's role, but then it also has the worker's name.
    """
    for message in reversed(messages):
        role = _field(message, "role") or _field(message, "type")
        if role in _USER_ROLES and not _field(message, "name"):
            return None
        text = _text_of(message)
        if text:
            return text
    return None
