"""Record the runs and the tool calls of OpenAI's Agents SDK."""

import sys
from typing import Any

from otel_agent.base.guard import guard
from otel_agent.base.patching import Arguments, Function, patch
from otel_agent.capture.frameworks.hooks import hook
from otel_agent.capture.frameworks.openai_agents_runs import begin_run, begin_turn
from otel_agent.protocols import lenient_json
from otel_agent.rules.limits import LimitExceeded
from otel_agent.tracing import scope, wrappers
from otel_agent.tracing.state import Recorder
from otel_agent.tracing.tool import ToolOutcome, begin_tool
from otel_agent.tracing.wrappers import Operation

LIBRARIES = {"openai-agents": "agents"}


def install() -> None:
    hook("agents.run", ["AgentRunner.run"], begin_run)
    hook("agents.run", ["run_single_turn"], begin_turn)
    hook("agents.run_internal.run_loop", ["run_single_turn_streamed"], begin_turn)
    patch("agents.run", "AgentRunner.run_streamed", _wrap_streamed_run, optional=True)
    patch(
        "agents.run_internal.tool_execution",
        "_invoke_function_tool_with_metadata",
        _wrap_tool_invocation,
        optional=True,
    )
    patch(
        "agents.tool",
        "maybe_invoke_function_tool_failure_error_function",
        _wrap_tool_failure,
        optional=True,
    )


def _wrap_streamed_run(original: Function) -> Function:
    """Wrap `run_streamed`, which returns at once. Its chat ends when its background task does."""

    def run_streamed(*args: Any, **kwargs: Any) -> Any:
        run = wrappers.start(begin_run, args, kwargs)
        if run is None:
            return original(*args, **kwargs)
        result = run.call(lambda: original(*args, **kwargs))

        def finish(task: Any) -> None:
            error = _error_of_task(task)
            with guard:
                error = _error_for_the_reader(result) or error
            run.finish(result, error)

        with guard:
            task = _background_task(result)
            if task:
                task.add_done_callback(finish)
            else:
                run.finish()
        return result

    return run_streamed


def _background_task(result: Any) -> Any:
    task = getattr(result, "run_loop_task", None)
    return task or getattr(result, "_run_impl_task", None)  # its name until version 0.6


def _error_of_task(task: Any) -> Any:
    if task.cancelled():
        return sys.modules["asyncio"].CancelledError()
    return task.exception()


def _error_for_the_reader(result: Any) -> BaseException | None:
    """Return the error that a streamed run raises to whoever reads its events.

    At a limit or a guardrail the run's task ends quietly, so the task does not tell.
    """
    exceptions = sys.modules["agents.exceptions"]
    error = result._stored_exception
    tripped = [check for check in result.input_guardrail_results if check.output.tripwire_triggered]
    if not error and tripped:
        error = exceptions.InputGuardrailTripwireTriggered(tripped[0])
    if not error and _has_exceeded_max_turns(result):
        error = exceptions.MaxTurnsExceeded(f"more than {result.max_turns} turns")
    if isinstance(error, BaseException):
        return error
    return None


def _has_exceeded_max_turns(result: Any) -> bool:
    """Whether the run took too many turns, and the program has no handler for that."""
    if result.max_turns is None or getattr(result, "_max_turns_handled", False):
        return False
    return bool(result.current_turn > result.max_turns)


def _begin_tool(recorder: Recorder, arguments: Arguments) -> Operation:
    name = arguments.keywords["function_tool"].name
    call_id = getattr(arguments.keywords["context"], "tool_call_id", None)
    tool_arguments = lenient_json.structure(arguments.keywords["arguments"])
    return begin_tool(recorder, name, tool_arguments, "agents", call_id=call_id, read=_read_result)


def _read_result(result: Any) -> ToolOutcome:
    return ToolOutcome(result.output, failed=result.is_sdk_generated_error)


def _wrap_tool_invocation(original: Function) -> Function:
    """Record a tool call, and turn a limit that stops it into a failed result.

    The SDK would wrap LimitExceeded in an error of its own. The next model call raises it again,
    and from there it reaches the program as itself.
    """
    traced = wrappers.wrap(original, _begin_tool)

    async def invoke(*args: Any, **kwargs: Any) -> Any:
        try:
            return await traced(*args, **kwargs)
        except LimitExceeded as error:
            result_class = sys.modules["agents.tool"]._FunctionToolInvocationResult
            return result_class(str(error), is_sdk_generated_error=True)

    return invoke


def _wrap_tool_failure(original: Function) -> Function:
    """Record a tool's exception, which the SDK catches and turns into a sentence for the model."""

    def describe(*args: Any, **kwargs: Any) -> Any:
        with guard:
            tool = scope.current().tool
            if tool:
                tool.span.fail_with(kwargs["error"])
        return original(*args, **kwargs)

    return describe
