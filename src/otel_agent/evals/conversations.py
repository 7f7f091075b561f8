"""Telling the agent which conversation a turn of a scenario belongs to."""

import copy
from typing import Any

from otel_agent.evals.dataset import HISTORY_PLACEHOLDER, SESSION_PLACEHOLDER
from otel_agent.protocols import lenient_json
from otel_agent.tracing.invocations import message_name

Message = dict[str, Any]


def fill_placeholders(value: Any, session: str, history: list[Message]) -> Any:
    """Return a turn's input with `$session` and `$history` replaced, at any depth.

    In a list, the earlier messages take the place of `$history` one by one.
    """
    if type(value) is dict:
        return {name: fill_placeholders(item, session, history) for name, item in value.items()}
    if type(value) is list:
        filled = []
        for item in value:
            if item == HISTORY_PLACEHOLDER:
                filled.extend(copy.deepcopy(history))
            else:
                filled.append(fill_placeholders(item, session, history))
        return filled
    if value == SESSION_PLACEHOLDER:
        return session
    if value == HISTORY_PLACEHOLDER:
        return copy.deepcopy(history)
    return value


def as_messages(turn_input: Any, answer: str | None) -> list[Message]:
    """Return a turn as the two messages that it adds to the history."""
    content = turn_input
    if type(content) is dict:
        content = _user_message_among(content)
    if type(content) is dict:
        content = lenient_json.encode(content)
    return [{"role": "user", "content": content}, {"role": "assistant", "content": answer or ""}]


def _user_message_among(arguments: dict[str, Any]) -> Any:
    """Pick the user's message out of the named arguments of a turn.

    It is the argument that is named like a message, or else the last user message in a list of
    messages. Failing both, it is all the arguments that are not placeholders.
    """
    placeholders = (SESSION_PLACEHOLDER, HISTORY_PLACEHOLDER)
    literals = {name: value for name, value in arguments.items() if value not in placeholders}
    name = message_name(literals)
    if name:
        return literals[name]
    for value in reversed(literals.values()):
        for message in reversed(lenient_json.objects(value)):
            if message.get("role") == "user":
                return message.get("content")
    return literals
