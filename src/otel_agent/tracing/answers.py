"""The answer in what a chat's function or a framework's run has returned."""

import dataclasses
import enum
import itertools
import sys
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
_ANSWER_KEYS = ("structured_response", "final_answer", "answer", "final_response", "final_output")
# These may as well hold a step's result, or one field of structured output.
_VAGUE_KEYS = ("response", "reply", "output", "generation", "result")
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
    return _answer_in_data(result) if is_structured(result) else None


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
    return lenient_json.encode(PlainCopy(result).value)


def answer_in_state(state: Any, given: Any = None) -> str | None:
    """Return the answer in the final state of a graph or a chain, which also has its workings.

    `given` is the input of the run.
    """
    if not isinstance(state, dict):
        return answer_in(state)
    messages = state["messages"] if _is_conversation(state.get("messages")) else []
    reply = _last_reply(messages)
    answer = _first_filled(state, _ANSWER_KEYS)
    if answer and not (reply and _is_of_an_earlier_turn(answer, reply, messages)):
        return answer
    if reply:
        return reply
    if _has_workings(state, given):
        answer = _first_filled(state, _VAGUE_KEYS)
        if answer:
            return answer
    inputs = given if isinstance(given, Mapping) else {}
    outputs = {
        key: value
        for key, value in state.items()
        if key != "messages" and (key not in inputs or inputs[key] is not value)
    }
    if not outputs:
        return None
    return lenient_json.encode(PlainCopy(outputs).value)


def reply_at_the_end(state: Any) -> str | None:
    """Return the last message of a graph's state, if it is a reply that asks for no tool."""
    if not isinstance(state, dict) or not _is_conversation(state.get("messages")):
        return None
    last = state["messages"][-1]
    if _role_of(last) not in ("assistant", "ai") or _field(last, "tool_calls"):
        return None
    return _text_of(last)


def _first_filled(state: dict[Any, Any], keys: tuple[str, ...]) -> str | None:
    for key in keys:
        value = state.get(key)
        is_empty = value is None or (isinstance(value, str | list | dict) and not value)
        if not is_empty:
            return answer_in(value) or label(value)
    return None


def _is_of_an_earlier_turn(answer: str, reply: str, messages: list[Any]) -> bool:
    """Whether a checkpoint has kept an answer that was given before the user's last message."""
    if answer == reply:
        return False
    earlier = itertools.dropwhile(lambda message: not _is_the_users(message), reversed(messages))
    return any(_text_of(message) == answer for message in earlier)


def _has_workings(state: dict[Any, Any], given: Any) -> bool:
    """Whether a dict is a run's state, and not structured output. A state keeps the input."""
    if isinstance(given, str):
        keeps_the_input = any(value is given for value in state.values())
    elif isinstance(given, Mapping) and given:
        keeps_the_input = not state.keys().isdisjoint(given)
    else:
        return True
    return keeps_the_input or len(state) == 1


def _package_of(value: object) -> str:
    package = str(type(value).__module__).partition(".")[0]
    if package == "agents" and not hasattr(sys.modules.get(package), "RunResultStreaming"):
        return ""  # it is not OpenAI's; many programs give that name to a package of their own
    return package


def is_from_a_library(result: object) -> bool:
    """Whether a result is, or is a list of, a provider's or a framework's own objects."""
    if type(result) is list and result:
        result = result[0]
    return _package_of(result) in (*_PROVIDERS, *_RESULT_FIELDS)


def is_structured(value: object) -> bool:
    """Whether a value is a dict, a list, a dataclass or a pydantic model."""
    kind = type(value)  # `isinstance` would wake a lazy object, and raises for a dead proxy
    if issubclass(kind, dict | list) or hasattr(kind, "__pydantic_fields__"):
        return True
    return dataclasses.is_dataclass(kind)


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


def _role_of(message: Any) -> Any:
    return _field(message, "role") or _field(message, "type")


def _is_the_users(message: Any) -> bool:
    """Whether the user wrote a message. A worker's report in that role has the worker's name."""
    return _role_of(message) in _USER_ROLES and not _field(message, "name")


def _last_reply(messages: list[Any]) -> str | None:
    """Return the last text since the user's message."""
    for message in reversed(messages):
        if _is_the_users(message):
            return None
        text = _text_of(message)
        if text:
            return text
    return None
