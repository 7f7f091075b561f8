"""`@traced_chat` and `@traced_tool`."""

import inspect
from collections.abc import Callable
from inspect import Parameter
from typing import Any, overload

from otel_agent.base.patching import Arguments, Function
from otel_agent.rules.limits import Limits, checked
from otel_agent.tracing import invocations
from otel_agent.tracing.chat_runs import ChatRun
from otel_agent.tracing.state import Recorder
from otel_agent.tracing.steps import Retrieval
from otel_agent.tracing.tool import begin_tool
from otel_agent.tracing.wrappers import Begin, F, Nested, Operation, with_limits, wrap

_RECEIVERS = ("self", "cls")  # the parameter that takes the object that a method runs on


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
    """Record each run of a function as a chat, with all its model calls and tool calls.

    It goes on functions, methods, coroutines and generators, with or without arguments. `helper`
    names the agent, and is the function's name by default. `limits` apply to the chat together with
    its sub-agents.
    """

    def make_begin(function: Function) -> Begin:
        parameters = _Parameters(function)
        target = invocations.target_of(function)
        fields: dict[str, object] = {
            "helper": helper or _name_of(function),
            "prompt_version": prompt_version,
            "mode": mode,
            "workflow_key": workflow_key,
            "workflow_node_id": workflow_node_id,
            "session_id": session_id,
        }

        def begin(recorder: Recorder, given: Arguments) -> ChatRun:
            arguments = parameters.by_name(*given)
            message_parameter = invocations.message_name(arguments)
            message = arguments[message_parameter] if message_parameter else None
            invocation = invocations.describe_invocation(
                target,
                arguments,
                message_parameter=message_parameter,
                first_parameter=parameters.first,
            )
            return ChatRun.begin(
                recorder, fields | {"user_message": message}, limits=limits, invocation=invocation
            )

        return with_limits(begin, checked(limits))

    return _decorate(function, make_begin, usage="traced_chat(helper=...)", follow_generators=True)


@overload
def traced_tool(function: F, /) -> F: ...
@overload
def traced_tool(*, name: str | None = None, retrieval: bool = False) -> Callable[[F], F]: ...
def traced_tool(
    function: Function | None = None, /, *, name: str | None = None, retrieval: bool = False
) -> Any:
    """Record each run of a function as a tool call, with its arguments and result.

    `name` is the tool's name as the model knows it, and is the function's name by default. With
    `retrieval`, the function returns documents, and they are shown in order with their scores.
    """

    def make_begin(function: Function) -> Begin:
        parameters = _Parameters(function)
        tool_name = name or _name_of(function)

        def begin(recorder: Recorder, given: Arguments) -> Operation:
            arguments = parameters.by_name(*given)
            tool = begin_tool(recorder, tool_name, arguments)
            if not retrieval:
                return tool
            query = arguments.get(invocations.message_name(arguments) or "")
            candidates = arguments.get("documents", arguments.get("candidates"))
            return Nested(tool, lambda: Retrieval(recorder, tool_name, query, candidates))

        return begin

    return _decorate(function, make_begin, usage="traced_tool(name=...)")


def _decorate(
    function: Function | None,
    make_begin: Callable[[Function], Begin],
    *,
    usage: str,
    follow_generators: bool = False,
) -> Any:
    """Wrap the function. If there is none, as in `@traced_tool(name=...)`, return the decorator."""

    def decorator(function: Any) -> Any:
        if isinstance(function, staticmethod | classmethod):
            return type(function)(decorator(function.__func__))
        if not callable(function):
            raise TypeError(
                f"expected a function, not a {type(function).__name__}; "
                f"give options by name: @{usage}"
            )
        return wrap(function, make_begin(function), follow_generators=follow_generators)

    if function is None:
        return decorator
    return decorator(function)


def _name_of(function: Function) -> str:
    """Return the name of a function, of the function in a partial, or of a callable's class."""
    function = getattr(function, "func", function)
    return getattr(function, "__name__", type(function).__name__)


class _Parameters:
    """The names of a function's parameters, which are read once, when it is decorated."""

    def __init__(self, function: Function) -> None:
        self._positional: list[str] = []
        self._variadic = "args"
        self.first: str | None = None  # the first that is not `self` or `cls`
        try:
            signature = inspect.signature(function)
        except (ValueError, TypeError, NameError):  # some built-in functions have no signature
            return
        for name, parameter in signature.parameters.items():
            if parameter.kind is Parameter.VAR_POSITIONAL:
                self._variadic = name
            elif parameter.kind in (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD):
                self._positional.append(name)
                if self.first is None and name not in _RECEIVERS:
                    self.first = name

    def by_name(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """Return a call's arguments by name, without the object that a method runs on."""
        arguments = dict(zip(self._positional, args, strict=False))
        if self._positional and self._positional[0] in _RECEIVERS:
            arguments.pop(self._positional[0], None)
        extra = args[len(self._positional) :]
        if extra:
            arguments[self._variadic] = extra
        return arguments | kwargs
