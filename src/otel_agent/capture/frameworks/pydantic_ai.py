"""Record the runs and the tool calls of pydantic-ai."""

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
    hook("pydantic_ai.tool_manager", ["ToolManager.execute_tool_call"], _begin_tool)
    patch("pydantic_ai.agent", "Agent.iter", _wrap_iter, optional=True)


def _begin_tool(recorder: Recorder, arguments: Arguments) -> Operation:
    call = arguments.get(1, "validated").call
    tool_arguments = lenient_json.structure(call.args)
    return begin_tool(
        recorder, call.tool_name, tool_arguments, "pydantic-ai", call_id=call.tool_call_id
    )


def _wrap_iter(original: Function) -> Function:
    """Wrap `Agent.iter`, which every way to run an agent goes through."""

    def iterate(self: object, /, *args: Any, **kwargs: Any) -> _RunInChat:
        run = original(self, *args, **kwargs)
        return _RunInChat(self, run, deferred_results=kwargs.get("deferred_tool_results"))

    return iterate


def _answered_call_ids(deferred_results: Any) -> list[str]:
    """Return the ids of the tool calls that a paused run was waiting for, and now gets."""
    if not deferred_results:
        return []
    return [*deferred_results.approvals, *deferred_results.calls]


class _RunInChat(contextlib.AbstractAsyncContextManager[Any]):
    """Enters and exits an agent's run, with a chat around it."""

    def __init__(self, agent: object, run: Any, deferred_results: Any) -> None:
        def begin(recorder: Recorder, *_: object) -> Operation | None:
            return begin_chat(recorder, agent, resume_keys=_answered_call_ids(deferred_results))

        self._agent = agent
        self._run = run
        self._chat_block = wrappers.Block(begin)

    def __aenter__(self) -> Any:
        return _enter(self._agent, self._chat_block, self._run)

    async def __aexit__(self, *exception_info: Any) -> Any:
        _, error, _ = exception_info
        try:
            is_handled = await self._run.__aexit__(*exception_info)
            if is_handled:
                error = None
            return is_handled
        except BaseException as raised:
            error = raised
            raise
        finally:
            self._chat_block.__exit__(None, error, None)


async def _enter(self: object, chat_block: wrappers.Block, run: Any) -> Any:
    """Enter the chat and then the run.

    The agent must be called `self` here. It takes its name from its caller's variable, and looks
    past the frames in which it is `self`.
    """
    chat_block.__enter__()
    try:
        return await run.__aenter__()
    except BaseException as error:
        chat_block.__exit__(None, error, None)
        raise
