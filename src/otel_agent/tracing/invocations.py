"""What a decorated chat function was given: the user's message, and the other arguments.

They are kept so that a scenario can call the function again.
"""

import inspect
import math
import re
import sys
from pathlib import Path
from typing import Any

from otel_agent.base.patching import Function
from otel_agent.spans import Invocation
from otel_agent.tracing.values import clean, fits_64_bits

# The usual names of the parameter that takes the user's message, the surest first
_MESSAGE_NAMES = (
    "user_message",
    "user_input",
    "user_prompt",
    "user_query",
    "message",
    "question",
    "query",
    "prompt",
    "request",
    "task",
    "input",
    "text",
    "msg",
)
_SECRET_WORDS = "key|token|secret|password|cookie|auth|authorization"
# The name of a secret, such as "api_key", "extra_headers" or "accessToken"
_SECRET_NAME = re.compile(
    f"(^|_)({_SECRET_WORDS}|headers)(_|$)|(key|token|secret|passw(or)?d|credentials?|cookies)$",
    re.IGNORECASE,
)
# The name of a text that is not the user's message, such as "user_id" or "system_prompt"
_NOT_A_MESSAGE = re.compile(
    "(^|_)(id|uuid|user|name|username|email|model|provider|session|thread|tenant|system"
    f"|instructions|{_SECRET_WORDS}"
    "|path|file|filename|dir|url|mode|role|lang|language|locale|version|format)(_|$)"
)
_MAX_CHARACTERS = 4000
_ITEM_CHARACTERS = 16  # what an item counts for, besides its text
_MAX_DEPTH = 10


def target_of(function: Function) -> str | None:
    """Return the function's `module:name`.

    Return None if it cannot be imported by name, like a method or an inner function.
    """
    if not inspect.isfunction(function) or not function.__qualname__.isidentifier():
        return None
    module = function.__module__
    if module == "__main__":
        module = _name_of_main_module()
    if not module:
        return None
    return f"{module}:{function.__name__}"


def _name_of_main_module() -> str:
    """Return the name under which the running script can be imported, or "" if there is none."""
    main = sys.modules.get("__main__")
    spec = getattr(main, "__spec__", None)  # it has one under `python -m`
    return getattr(spec, "name", None) or Path(getattr(main, "__file__", "")).stem


def message_name(arguments: dict[str, Any]) -> str | None:
    """Return the name of the argument that holds the user's message, if one clearly does."""
    text_names = [name for name, value in arguments.items() if isinstance(value, str)]
    for name in _MESSAGE_NAMES:
        if name in text_names:
            return name
    if isinstance(arguments.get("messages"), list):
        return None
    candidates = [name for name in text_names if not _NOT_A_MESSAGE.search(name)]
    if len(candidates) == 1:
        return candidates[0]
    return None


def describe_invocation(
    target: str | None,
    arguments: dict[str, Any],
    *,
    message_parameter: str | None,
    first_parameter: str | None,
) -> Invocation:
    """Describe how a function was called. Only small, plain values that are no secrets are kept."""
    if len(arguments) == 1 and message_parameter and message_parameter == first_parameter:
        return Invocation(target, message="")
    invocation = Invocation(target, message=message_parameter)
    for name, value in arguments.items():
        if name == message_parameter:
            continue
        size_before = invocation.size
        try:
            invocation.arguments[name] = _copy(invocation, name, value)
        except (ValueError, RuntimeError):  # the latter if another thread changed it
            invocation.left_out.append(name)
            invocation.size = size_before
    return invocation


def _copy(invocation: Invocation, name: str, value: Any, depth: int = 0) -> Any:
    """Copy a value, and add to the invocation's size. Raise ValueError if it cannot be kept.

    Unlike `PlainCopy`, it runs none of the value's code.
    """
    kind = type(value)
    invocation.size += _ITEM_CHARACTERS + len(name)
    if kind is str:
        invocation.size += len(value)
    if invocation.size > _MAX_CHARACTERS or depth > _MAX_DEPTH:
        raise ValueError("it is too large")
    if kind in (str, dict) and _SECRET_NAME.search(name):
        raise ValueError("it may be a secret")

    if kind is str:
        return clean(value)
    if _is_json_scalar(value):
        return value
    if kind in (list, tuple):
        return [_copy(invocation, name, item, depth + 1) for item in value]
    if kind is dict and all(type(key) is str for key in value):
        return {clean(key): _copy(invocation, key, item, depth + 1) for key, item in value.items()}
    raise ValueError("it is not plain data")


def _is_json_scalar(value: object) -> bool:
    """Whether it is None, a bool, or a number that JSON can hold."""
    if type(value) is int:
        return fits_64_bits(value)
    if type(value) is float:
        return math.isfinite(value)
    return value is None or type(value) is bool
