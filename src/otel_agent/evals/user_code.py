"""Loading the user's functions, and running a `check`."""

import ast
import asyncio
import contextlib
import inspect
import pkgutil
import textwrap
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from otel_agent.analysis.words import excerpt
from otel_agent.evals.dataset import Mistake
from otel_agent.evals.recorded_trace import RecordedTrace
from otel_agent.tracing.values import describe


def load(kind: str, name: str) -> Callable[..., Any]:
    """Raises Mistake."""
    if ":" not in name or name.partition(":")[0].endswith(".py"):
        raise Mistake(f'the {kind} "{name}" should be module:function, such as app.agent:ask')
    try:
        function: Callable[..., Any] = pkgutil.resolve_name(name)
    except (Exception, SystemExit) as error:
        raise Mistake(f"cannot load the {kind} {name}: {failure(error)}") from None
    if not callable(function):
        raise Mistake(f"the {kind} {name} is a {type(function).__name__}, not a function")
    return function


def failure(error: BaseException) -> str:
    own = (
        f
        for f in reversed(traceback.extract_tb(error.__traceback__))
        if _is_the_users(Path(f.filename))
    )
    place = next((f" ({Path(frame.filename).name}:{frame.lineno})" for frame in own), "")
    return f"{type(error).__name__}: {excerpt(describe(error, str), 400)}{place}"


def _is_the_users(path: Path) -> bool:
    return path.is_relative_to(Path.cwd()) and {"site-packages", "otel_agent"}.isdisjoint(
        path.parts
    )


class UsersCheck:
    def __init__(self, name: str) -> None:
        """Raises Mistake."""
        self._function = load("check", name.strip())
        self._only_asserts = _only_asserts(self._function)

    def __call__(self, answer: str, trace: RecordedTrace) -> tuple[bool | None, str, str]:
        """Whether it passed, or None if it is broken; what it did; and its message."""
        try:
            result = self._function(answer, trace)
            result = asyncio.run(result) if inspect.iscoroutine(result) else result
        except AssertionError as error:
            return False, "failed", failure(error).removeprefix("AssertionError:").strip()
        except BaseException as error:
            return None, f"raised {type(error).__name__}", failure(error).partition(": ")[2]
        if result is None and self._only_asserts:
            return True, "", ""
        if type(result).__name__ in ("bool", "bool_"):  # NumPy's too
            return bool(result), "returned False", ""
        return (
            None,
            f"returned {'None' if result is None else f'a {type(result).__name__}'}; return a bool, or use assert",
            "",
        )


def _only_asserts(function: Callable[..., Any]) -> bool:
    """Otherwise None may be a forgotten `return`, or a search that found nothing."""
    with contextlib.suppress(OSError, TypeError, SyntaxError):
        nodes = list(ast.walk(ast.parse(textwrap.dedent(inspect.getsource(function)))))
        called = (ast.unparse(node.func) for node in nodes if isinstance(node, ast.Call))
        asserts = any(
            isinstance(node, ast.Assert | ast.Raise) for node in nodes
        ) or "assert" in "".join(called)
        return (
            __debug__
            and asserts
            and not any(isinstance(node, ast.Return) and node.value for node in nodes)
        )
    return False
