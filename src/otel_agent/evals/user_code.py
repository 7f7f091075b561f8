"""Loading the user's functions, and running a `check`."""

import ast
import asyncio
import inspect
import pkgutil
import textwrap
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct

from otel_agent.analysis.words import excerpt
from otel_agent.evals.errors import SetupError
from otel_agent.evals.recorded_trace import RecordedTrace
from otel_agent.tracing.values import describe

_MAX_ERROR_CHARACTERS = 400


def load(kind: Literal["target", "check"], name: str) -> Callable[..., Any]:
    """Import the function that is named as `module:function`. Raises SetupError."""
    module, colon, _ = name.partition(":")
    if not colon or module.endswith(".py"):
        raise SetupError(f'the {kind} "{name}" should be module:function, such as app.agent:ask')
    try:
        function: Callable[..., Any] = pkgutil.resolve_name(name)
    except (Exception, SystemExit) as error:
        raise SetupError(f"cannot load the {kind} {name}: {describe_error(error)}") from None
    if not callable(function):
        raise SetupError(f"the {kind} {name} is a {type(function).__name__}, not a function")
    return function


def describe_error(error: BaseException) -> str:
    """Describe an error of the user's code, such as `KeyError: 'id' (agent.py:12)`."""
    return f"{type(error).__name__}: {_message_and_place(error)}"


def _message_and_place(error: BaseException) -> str:
    """Return an error's message, and the last line of the user's code that it passed through."""
    message = excerpt(describe(error, str), _MAX_ERROR_CHARACTERS)
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        path = Path(frame.filename)
        if _is_user_file(path):
            return f"{message} ({path.name}:{frame.lineno})"
    return message


def _is_user_file(path: Path) -> bool:
    is_a_library = "site-packages" in path.parts or "otel_agent" in path.parts
    return path.is_relative_to(Path.cwd()) and not is_a_library


class CheckOutcome(Struct):
    """What came of running one of the user's checks."""

    passed: bool | None  # None if the check itself is broken
    summary: str = ""  # what the function did, such as "returned False"
    message: str = ""  # of its exception, which may quote the recorded text


class UserCheck:
    """A function that a `check` expectation names. Loading it raises SetupError."""

    def __init__(self, name: str) -> None:
        self._function = load("check", name.strip())
        self._only_asserts = _only_asserts(self._function)

    def run(self, answer: str, trace: RecordedTrace) -> CheckOutcome:
        """Call the function, which returns a bool or uses `assert`."""
        try:
            result = self._function(answer, trace)
            if inspect.iscoroutine(result):
                result = asyncio.run(result)
        except AssertionError as error:
            message = describe_error(error).removeprefix("AssertionError:").strip()
            return CheckOutcome(passed=False, summary="failed", message=message)
        except BaseException as error:
            summary = f"raised {type(error).__name__}"
            return CheckOutcome(passed=None, summary=summary, message=_message_and_place(error))

        if result is None and self._only_asserts:
            return CheckOutcome(passed=True)
        if type(result).__name__ in ("bool", "bool_"):  # NumPy's too
            return CheckOutcome(passed=bool(result), summary=f"returned {bool(result)}")
        returned = "None" if result is None else f"a {type(result).__name__}"
        summary = f"returned {returned}; return a bool, or use assert"
        return CheckOutcome(passed=None, summary=summary)


def _only_asserts(function: Callable[..., Any]) -> bool:
    """Return whether a function asserts and returns no value, so that None means that it passed.

    From any other function, None may be a forgotten `return`, or a search that found nothing.
    """
    if not __debug__:  # `python -O` skips every assert
        return False
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    except (OSError, TypeError, SyntaxError):
        return False
    nodes = list(ast.walk(tree))
    returns_a_value = any(isinstance(node, ast.Return) and node.value for node in nodes)
    return any(_is_assertion(node) for node in nodes) and not returns_a_value


def _is_assertion(node: ast.AST) -> bool:
    """Return whether a node is an `assert`, a `raise`, or a call such as `assert_equal(...)`."""
    if isinstance(node, ast.Call):
        return "assert" in ast.unparse(node.func)
    return isinstance(node, ast.Assert | ast.Raise)
