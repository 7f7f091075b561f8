"""OpenAI's Agents SDK."""

import sys
from typing import Any

from otel_agent.base.guard import guard
from otel_agent.base.patching import Arguments, Function, patch
from otel_agent.capture.frameworks.hooks import begin_chat, hook
from otel_agent.protocols import lenient_json
from otel_agent.rules.limits import LimitExceeded
from otel_agent.tracing import scope, wrappers
from otel_agent.tracing.state import Recorder
from otel_agent.tracing.tool import ToolOutcome, begin_tool
from otel_agent.tracing.wrappers import Operation

LIBRARIES = {"openai-agents": "agents"}


def install() -> None:
    hook("agents.run", "AgentRunner.run", _run)
    patch("agents.run", "AgentRunner.run_streamed", _streamed_run, optional=True)
    patch(
        "agents.run_internal.tool_execution",
        "_invoke_function_tool_with_metadata",
        _tool_run,
        optional=True,
    )
    patch(
        "agents.tool",
        "maybe_invoke_function_tool_failure_error_function",
        _tool_failure,
        optional=True,
    )


def _run(recorder: Recorder, given: Arguments) -> Operation | None:
    waiting: list[Any] = getattr(
        given.get(2, "input"), "get_interruptions", list
    )()  # of a `RunState`
    return begin_chat(
        recorder, given.get(1, "starting_agent"), resumes=[item.call_id for item in waiting]
    )


def _streamed_run(original: Function) -> Function:
    def run_streamed(*args: Any, **kwargs: Any) -> Any:
        if (run := wrappers.start(_run, args, kwargs)) is None:
            return original(*args, **kwargs)
        result = run.call(lambda: original(*args, **kwargs))

        def finish(task: Any) -> None:
            error = (
                sys.modules["asyncio"].CancelledError() if task.cancelled() else task.exception()
            )
            with guard:
                error = _raised_to_the_reader(result) or error
            run.finish(error=error)

        with guard:
            if task := getattr(result, "run_loop_task", None) or getattr(
                result, "_run_impl_task", None
            ):  # until 0.6
                task.add_done_callback(finish)
            else:
                run.finish()
        return result

    return run_streamed


def _raised_to_the_reader(result: Any) -> BaseException | None:
    """A streamed run's task ends quietly at a limit or a guardrail. Only whoever reads its events gets the error."""
    errors, error = sys.modules["agents.exceptions"], result._stored_exception
    if tripped := [
        found for found in result.input_guardrail_results if found.output.tripwire_triggered
    ]:
        error = error or errors.InputGuardrailTripwireTriggered(tripped[0])
    is_handled = getattr(result, "_max_turns_handled", False)
    if result.max_turns is not None and result.current_turn > result.max_turns and not is_handled:
        error = error or errors.MaxTurnsExceeded(f"more than {result.max_turns} turns")
    return error if isinstance(error, BaseException) else None


def _tool(recorder: Recorder, given: Arguments) -> Operation:
    def read(result: Any) -> ToolOutcome:
        return ToolOutcome(result.output, failed=result.is_sdk_generated_error)

    name, call_id = (
        given.keywords["function_tool"].name,
        getattr(given.keywords["context"], "tool_call_id", None),
    )
    arguments = lenient_json.structure(given.keywords["arguments"])
    return begin_tool(recorder, name, arguments, "agents", call_id=call_id, read=read)


def _tool_run(original: Function) -> Function:
    traced = wrappers.wrap(original, _tool)

    async def invoke(*args: Any, **kwargs: Any) -> Any:
        try:
            return await traced(*args, **kwargs)
        except (
            LimitExceeded
        ) as error:  # the SDK would wrap it; from the next model call it arrives as itself
            return sys.modules["agents.tool"]._FunctionToolInvocationResult(
                str(error), is_sdk_generated_error=True
            )

    return invoke


def _tool_failure(original: Function) -> Function:
    """The SDK catches a tool's exception, and hands the model a sentence about it."""

    def describe(*args: Any, **kwargs: Any) -> Any:
        with guard:
            if tool := scope.current().tool:
                tool.span.fail_with(kwargs["error"])
        return original(*args, **kwargs)

    return describe
