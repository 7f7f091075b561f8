"""pydantic-ai."""

import contextlib
from typing import Any

from otel_agent.base.patching import Arguments, Function, patch
from otel_agent.capture.frameworks.hooks import begin_chat, hook
from otel_agent.protocols import lenient_json
from otel_agent.tracing import wrappers
from otel_agent.tracing.state import Recorder
from otel_agent.tracing.tool import begin_tool
from otel_agent.tracing.wrappers import Operation

LIBRARIES = {"pydantic-ai-slim": "pydantic_ai"}


def install() -> None:
    hook("pydantic_ai.tool_manager", "ToolManager.execute_tool_call", _tool)
    patch("pydantic_ai.agent", "Agent.iter", _iter, optional=True)


def _tool(recorder: Recorder, given: Arguments) -> Operation:
    call = given.get(1, "validated").call
    arguments = lenient_json.structure(call.args)
    return begin_tool(recorder, call.tool_name, arguments, "pydantic-ai", call_id=call.tool_call_id)


def _answered(results: Any) -> list[str]:
    return [*results.approvals, *results.calls] if results else []


def _iter(original: Function) -> Function:
    def iterate(self: object, /, *args: Any, **kwargs: Any) -> _AgentRun:
        return _AgentRun(self, original(self, *args, **kwargs), kwargs.get("deferred_tool_results"))

    return iterate


class _AgentRun(contextlib.AbstractAsyncContextManager[Any]):
    def __init__(self, agent: object, run: Any, results: Any) -> None:
        self._agent, self._run = agent, run
        self._block = wrappers.Block(
            lambda recorder, *_: begin_chat(recorder, agent, resumes=_answered(results))
        )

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
