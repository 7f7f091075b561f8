"""What a decorated chat function was given: the user's message, and the arguments that a scenario would need."""

import inspect
import math
import re
import sys
from pathlib import Path
from typing import Any

from otel_agent.base.patching import Function
from otel_agent.spans import Invocation
from otel_agent.tracing.values import clean

# In order of how sure a sign each is
_MESSAGE_NAMES = (
    *(
        "user_message",
        "user_input",
        "user_prompt",
        "user_query",
        "message",
        "question",
        "query",
        "prompt",
    ),
    *("request", "task", "input", "text", "msg"),
)
_SECRETS = "key|token|secret|password|cookie|auth|authorization"
_SECRET = re.compile(
    f"(^|_)({_SECRETS}|headers)(_|$)|(key|token|secret|passw(or)?d|credentials?|cookies)$", re.I
)
_NO_MESSAGE = re.compile(
    rf"(^|_)(id|uuid|user|name|username|email|model|provider|session|thread|tenant|system|instructions|{_SECRETS}"
    r"|path|file|filename|dir|url|mode|role|lang|language|locale|version|format)(_|$)"
)
_MAX_CHARACTERS, _ITEM_CHARACTERS, _MAX_DEPTH = 4000, 16, 10


def target_of(function: Function) -> str | None:
    """None if it cannot be imported by name, as a method or an inner function."""
    if not inspect.isfunction(function) or not function.__qualname__.isidentifier():
        return None
    module: str | None = function.__module__
    if module == "__main__":
        main = sys.modules.get(module)
        module = (
            getattr(getattr(main, "__spec__", None), "name", None)
            or Path(getattr(main, "__file__", "")).stem
        )
    return f"{module}:{function.__name__}" if module else None


def message_name(arguments: dict[str, Any]) -> str | None:
    texts = [name for name, value in arguments.items() if isinstance(value, str)]
    if name := next((name for name in _MESSAGE_NAMES if name in texts), None):
        return name
    if isinstance(arguments.get("messages"), list):
        return None
    possible = [name for name in texts if not _NO_MESSAGE.search(name)]
    return possible[0] if len(possible) == 1 else None


def invocation(
    target: str | None, arguments: dict[str, Any], message: str | None, first: str | None
) -> Invocation:
    """`first` is the function's first parameter. Only small, plain values that are no secrets are kept."""
    if len(arguments) == 1 and message and message == first:
        return Invocation(target, "")
    found = Invocation(target, message)
    for name, value in arguments.items():
        if name == message:
            continue
        size = found.size
        try:
            found.arguments[name] = _copy(found, value, name)
        except (ValueError, RuntimeError):  # or another thread changed it
            found.left_out.append(name)
            found.size = size
    return found


def _copy(found: Invocation, value: Any, name: str, depth: int = 0) -> Any:
    """Unlike `PlainCopy`, it runs none of the value's code. Raises ValueError."""
    kind = type(value)
    found.size += _ITEM_CHARACTERS + len(name) + (len(value) if kind is str else 0)
    if (
        found.size > _MAX_CHARACTERS
        or depth > _MAX_DEPTH
        or (kind in (str, dict) and _SECRET.search(name))
    ):
        raise ValueError
    if kind is str:
        return clean(value)
    if (
        value is None
        or kind is bool
        or (kind is int and abs(value) < 1 << 63)
        or (kind is float and math.isfinite(value))
    ):
        return value
    if kind in (list, tuple):
        return [_copy(found, item, name, depth + 1) for item in value]
    if kind is dict and all(type(key) is str for key in value):
        return {clean(key): _copy(found, item, key, depth + 1) for key, item in value.items()}
    raise ValueError
