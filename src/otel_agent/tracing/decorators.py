"""`@traced_chat` and `@traced_tool`."""

import inspect
from collections.abc import Callable
from typing import Any, overload

from otel_agent.base.patching import Arguments, Function
from otel_agent.rules.limits import Limits, checked
from otel_agent.tracing import invocations
from otel_agent.tracing.chat import Chat
from otel_agent.tracing.state import Recorder
from otel_agent.tracing.tool import begin_tool
from otel_agent.tracing.wrappers import Begin, F, with_limits, wrap


@overload
def traced_chat(function: F, /) -> F: ...
@overload
def traced_chat(
    *,
    helper: str | None = None,
    prompt_version: str | None = None,
    mode: str | None = None,
    workflow_key: str | None = None,
    workflow_node_id: int | None = None,
    session_id: str | None = None,
    limits: Limits | None = None,
) -> Callable[[F], F]: ...
def traced_chat(
    function: Function | None = None,
    /,
    *,
    helper: str | None = None,
    prompt_version: str | None = None,
    mode: str | None = None,
    workflow_key: str | None = None,
    workflow_node_id: int | None = None,
    session_id: str | None = None,
    limits: Limits | None = None,
) -> Any:
    """Record each run of a function as a chat: one user request, with all its model calls and tool calls.

    It goes on functions, methods, coroutines and generators, with or without arguments. `helper` names the agent,
    and is the function's name by default. `limits` apply to the chat together with its sub-agents.
    """

    options = dict(locals())

    def prepare(function: Function, parameters: "_Parameters") -> Begin:
        fields = options | {"helper": helper or _name(function)}
        target = invocations.target_of(function)

        def begin(recorder: Recorder, given: Arguments) -> Chat:
            message = invocations.message_name(named := parameters.named(*given))
            called = invocations.invocation(target, named, message, parameters.first)
            return Chat(
                recorder,
                fields | {"user_message": message and named[message]},
                limits=limits,
                invocation=called,
            )

        return with_limits(begin, checked(limits))

    return _decorate(function, prepare, "traced_chat(helper=...)", follow_generators=True)


@overload
def traced_tool(function: F, /) -> F: ...
@overload
def traced_tool(*, name: str | None = None) -> Callable[[F], F]: ...
def traced_tool(function: Function | None = None, /, *, name: str | None = None) -> Any:
    """Record each run of a function as a tool call, with its arguments and result.

    `name` is the tool's name as the model knows it, and is the function's name by default.
    """

    def prepare(function: Function, parameters: "_Parameters") -> Begin:
        tool = name or _name(function)
        return lambda recorder, given: begin_tool(recorder, tool, parameters.named(*given))

    return _decorate(function, prepare, "traced_tool(name=...)")


def _decorate(
    function: Function | None,
    prepare: Callable[[Function, "_Parameters"], Begin],
    usage: str,
    *,
    follow_generators: bool = False,
) -> Any:
    def decorator(function: Any) -> Any:
        if isinstance(function, staticmethod | classmethod):
            return type(function)(decorator(function.__func__))
        if not callable(function):
            raise TypeError(
                f"expected a function, not a {type(function).__name__}; give options by name: @{usage}"
            )
        return wrap(
            function, prepare(function, _Parameters(function)), follow_generators=follow_generators
        )

    return decorator if function is None else decorator(function)


def _name(function: Function) -> str:
    function = getattr(function, "func", function)  # a partial
    return getattr(function, "__name__", type(function).__name__)


class _Parameters:
    def __init__(self, function: Function) -> None:
        try:
            parameters = list(inspect.signature(function).parameters.values())
        except (ValueError, TypeError, NameError):  # some built-in functions have no signature
            parameters = []
        self._positional = [
            p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
        ]
        self.first = next((name for name in self._positional if name not in ("self", "cls")), None)
        self._rest = next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), "args")

    def named(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """What the caller passed, less the object that a method runs on."""
        named = dict(zip(self._positional, args, strict=False))
        if self._positional and self._positional[0] in ("self", "cls"):
            named.pop(self._positional[0], None)
        if rest := args[len(self._positional) :]:
            named[self._rest] = rest
        return named | kwargs
