"""Hooks into agent frameworks, for what the wire cannot tell.

That is where a run starts and ends, how long a tool took, whether it failed, and which model calls it made.
Without a hook, as in a version that lacks its target, chats and tool calls are still inferred from the traffic.
"""

import asyncio
import contextlib
import functools
import sys
from typing import Any

from otel_agent.base import patching
from otel_agent.base.guard import guard
from otel_agent.base.patching import Function
from otel_agent.protocols import lenient_json
from otel_agent.rules.limits import LimitExceeded
from otel_agent.tracing import scope, wrappers
from otel_agent.tracing.chat import Chat
from otel_agent.tracing.state import Recorder
from otel_agent.tracing.tool import ToolOutcome, begin_tool
from otel_agent.tracing.wrappers import Operation

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]

_patch = functools.partial(patching.patch, optional=True)


def install() -> None:
    for module, targets, begin in (
        ("langgraph.pregel.main", ("Pregel.stream", "Pregel.astream"), _graph_run),
        ("langchain_core.tools.base", ("BaseTool.run", "BaseTool.arun"), _langchain_tool),
        ("pydantic_ai.tool_manager", ("ToolManager.execute_tool_call",), _pydantic_tool),
        ("agents.run", ("AgentRunner.run",), _agents_run),
        ("anthropic.lib.tools._beta_functions", ("BetaFunctionTool.call", "BetaAsyncFunctionTool.call"), _runner_tool),
        ("mcp.client.session", ("ClientSession.call_tool",), _mcp_tool),
        ("smolagents.agents", ("MultiStepAgent._run_stream",), _agent_run),
        ("smolagents.agents", ("ToolCallingAgent.execute_tool_call",), _smolagents_tool),
        ("minisweagent.agents.default", ("DefaultAgent.run",), _agent_run),
        ("dspy.predict.react", ("ReAct.forward", "ReAct.aforward"), _agent_run),
        ("dspy.adapters.types.tool", ("Tool.__call__", "Tool.acall"), _dspy_tool),
    ):
        for target in targets:
            _patch(module, target, functools.partial(wrappers.wrap, begin=begin))
    _patch("pydantic_ai.agent", "Agent.iter", _pydantic_run)
    _patch("agents.run", "AgentRunner.run_streamed", _agents_streamed_run)
    _patch("agents.run_internal.tool_execution", "_invoke_function_tool_with_metadata", _agents_tool_run)
    _patch("agents.tool", "maybe_invoke_function_tool_failure_error_function", _agents_tool_failure)


def _argument(args: Arguments, kwargs: Keywords, position: int, name: str) -> Any:
    return args[position] if len(args) > position else kwargs.get(name)


def _run(recorder: Recorder, agent: object, *, is_graph: bool = False, task: object = None) -> Chat | None:
    """A run is a chat, unless it is a step of the user's chat or a graph's sub-graph. In a tool it is a sub-agent."""
    here = scope.current()
    if here.chat and not here.tool and (is_graph or here.chat.declared):
        return None
    return Chat(recorder, {"helper": getattr(agent, "name", None), "user_message": task or None}, declared=False)


def _agent_run(recorder: Recorder, args: Arguments, kwargs: Keywords) -> Chat | None:
    """The messages wrap the task in instructions, or begin with a request for a plan."""
    return _run(recorder, args[0], task=_argument(args, kwargs, 1, "task"))


def _graph_run(recorder: Recorder, args: Arguments, kwargs: Keywords) -> Chat | None:
    return _run(recorder, args[0], is_graph=True)


def _agents_run(recorder: Recorder, args: Arguments, kwargs: Keywords) -> Chat | None:
    return _run(recorder, _argument(args, kwargs, 1, "starting_agent"))


def _pydantic_run(original: Function) -> Function:
    def iterate(self: object, /, *args: Any, **kwargs: Any) -> _PydanticRun:
        return _PydanticRun(self, original(self, *args, **kwargs))

    return iterate


class _PydanticRun(contextlib.AbstractAsyncContextManager[Any]):
    def __init__(self, agent: object, run: Any) -> None:
        self._agent, self._run = agent, run
        self._block = wrappers.Block(lambda recorder, *_: _run(recorder, agent))

    def __aenter__(self) -> Any:
        return _enter(self._agent, self._block, self._run)

    async def __aexit__(self, *exception: Any) -> Any:
        error = exception[1]
        try:
            if handled := await self._run.__aexit__(*exception):
                error = None
            return handled
        except BaseException as raised:
            error = raised
            raise
        finally:
            self._block.__exit__(None, error, None)


async def _enter(self: object, block: wrappers.Block, run: Any) -> Any:
    """An agent takes its name from its caller's variable, looking past frames in which it is `self`."""
    block.__enter__()
    try:
        return await run.__aenter__()
    except BaseException as error:
        block.__exit__(None, error, None)
        raise


def _agents_streamed_run(original: Function) -> Function:
    def run_streamed(*args: Any, **kwargs: Any) -> Any:
        if (run := wrappers.start(_agents_run, args, kwargs)) is None:
            return original(*args, **kwargs)
        result = run.call(lambda: original(*args, **kwargs))

        def finish(task: "asyncio.Task[Any]") -> None:
            error = asyncio.CancelledError() if task.cancelled() else task.exception()
            with guard:
                error = _raised_to_the_reader(result) or error
            run.finish(error=error)

        with guard:
            result.run_loop_task.add_done_callback(finish)
        return result

    return run_streamed


def _raised_to_the_reader(result: Any) -> BaseException | None:
    """A streamed run's task ends quietly at a limit or a guardrail. Only whoever reads its events gets the error."""
    errors, error = sys.modules["agents.exceptions"], result._stored_exception
    if tripped := [found for found in result.input_guardrail_results if found.output.tripwire_triggered]:
        error = error or errors.InputGuardrailTripwireTriggered(tripped[0])
    if result.max_turns is not None and result.current_turn > result.max_turns and not result._max_turns_handled:
        error = error or errors.MaxTurnsExceeded(f"more than {result.max_turns} turns")
    return error if isinstance(error, BaseException) else None


def _langchain_tool(recorder: Recorder, args: Arguments, kwargs: Keywords) -> Operation:
    def read(result: Any) -> ToolOutcome:
        if type(result).__name__ != "ToolMessage":
            return ToolOutcome(result)
        return ToolOutcome(lenient_json.text_if_plain(result.content), failed=result.status == "error")

    tool, given = args[0], _argument(args, kwargs, 1, "tool_input")
    if isinstance(given, dict):
        # LangGraph adds its state and its runtime, which the model never saw.
        hidden = getattr(tool, "_injected_args_keys", ())
        given = {key: value for key, value in given.items() if key not in hidden}
    return begin_tool(recorder, tool.name, given, "langchain", call_id=kwargs.get("tool_call_id"), read=read)


def _pydantic_tool(recorder: Recorder, args: Arguments, kwargs: Keywords) -> Operation:
    call = _argument(args, kwargs, 1, "validated").call
    return begin_tool(
        recorder, call.tool_name, lenient_json.structure(call.args), "pydantic-ai", call_id=call.tool_call_id
    )


def _agents_tool(recorder: Recorder, args: Arguments, kwargs: Keywords) -> Operation:
    def read(result: Any) -> ToolOutcome:
        return ToolOutcome(result.output, failed=result.is_sdk_generated_error)

    name, call_id = kwargs["function_tool"].name, getattr(kwargs["context"], "tool_call_id", None)
    return begin_tool(recorder, name, lenient_json.structure(kwargs["arguments"]), "agents", call_id=call_id, read=read)


def _agents_tool_run(original: Function) -> Function:
    traced = wrappers.wrap(original, _agents_tool)

    async def invoke(*args: Any, **kwargs: Any) -> Any:
        try:
            return await traced(*args, **kwargs)
        except LimitExceeded as error:  # the SDK would wrap it; from the next model call it arrives as itself
            return sys.modules["agents.tool"]._FunctionToolInvocationResult(str(error), is_sdk_generated_error=True)

    return invoke


def _agents_tool_failure(original: Function) -> Function:
    """The SDK catches a tool's exception, and hands the model a sentence about it."""

    def describe(*args: Any, **kwargs: Any) -> Any:
        with guard:
            if tool := scope.current().tool:
                tool.span.fail_with(kwargs["error"])
        return original(*args, **kwargs)

    return describe


def _runner_tool(recorder: Recorder, args: Arguments, kwargs: Keywords) -> Operation:
    return begin_tool(recorder, args[0].name, _argument(args, kwargs, 1, "input"), "anthropic")


def _smolagents_tool(recorder: Recorder, args: Arguments, kwargs: Keywords) -> Operation | None:
    name, arguments = _argument(args, kwargs, 1, "tool_name"), _argument(args, kwargs, 2, "arguments")
    return None if name == "final_answer" else begin_tool(recorder, name, arguments, "smolagents")


def _dspy_tool(recorder: Recorder, args: Arguments, kwargs: Keywords) -> Operation | None:
    name = args[0].name
    return None if name in ("submit", "finish") else begin_tool(recorder, name, kwargs, "dspy")


def _mcp_tool(recorder: Recorder, args: Arguments, kwargs: Keywords) -> Operation:
    def read(result: Any) -> ToolOutcome:
        fields = result.model_dump(mode="json", by_alias=True, exclude_none=True)
        content = lenient_json.text_if_plain(fields.get("content")) or fields.get("structuredContent") or ""
        return ToolOutcome(content, failed=bool(fields.get("isError")))

    name, arguments = _argument(args, kwargs, 1, "name"), _argument(args, kwargs, 2, "arguments") or {}
    server = getattr(getattr(args[0], "server_info", None), "name", None)
    return begin_tool(recorder, name, arguments, "mcp", server=server, read=read)
