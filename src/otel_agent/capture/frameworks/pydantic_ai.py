"""Record the runs and the tool calls of pydantic-ai."""

import contextlib
from typing import Any

from otel_agent.base.guard import guard
from otel_agent.base.patching import Arguments, Function, patch
from otel_agent.capture.frameworks.hooks import begin_agent, hook
from otel_agent.capture.frameworks.runs import Conversation, FrameworkRun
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
        return _RunInChat(self, run, kwargs)

    return iterate


def _answered_call_ids(deferred_results: Any) -> list[str]:
    """Return the ids of the tool calls that a paused run was waiting for, and now gets."""
    if not deferred_results:
        return []
    return [*deferred_results.approvals, *deferred_results.calls]


class _RunInChat(contextlib.AbstractAsyncContextManager[Any]):
    """Enters and exits an agent's run, with a chat around it."""

    def __init__(self, agent: object, run: Any, options: dict[str, Any]) -> None:
        self.chat_block = wrappers.Block(self._begin)
        self.run = run
        self.agent_run: Any = None  # once it has been entered
        self._agent = agent
        self._options = options
        self._recorded: FrameworkRun | None = None

    def _begin(self, recorder: Recorder, *_: object) -> Operation:
        options = self._options
        conversation_id = options.get("conversation_id")
        conversation = Conversation.of(
            options.get("metadata"),
            session=None if conversation_id == "new" else conversation_id,
            user=options.get("user_id"),
        )
        resume_keys = _answered_call_ids(options.get("deferred_tool_results"))
        self._recorded = begin_agent(
            recorder, self._agent, conversation=conversation, resume_keys=resume_keys
        )
        return self._recorded

    def __aenter__(self) -> Any:
        return _enter(self._agent, self)

    def _note_result(self) -> None:
        result = getattr(self.agent_run, "result", None)
        if self._recorded is None or result is None:
            return
        self._recorded.is_paused = type(result.output).__name__ == "DeferredToolRequests"
        if not self._recorded.is_paused:
            self._recorded.result = result

    async def __aexit__(self, *exception_info: Any) -> Any:
        _, error, _ = exception_info
        try:
            is_handled = await self.run.__aexit__(*exception_info)
            if is_handled:
                error = None
            return is_handled
        except BaseException as raised:
            error = raised
            raise
        finally:
            with guard:
                self._note_result()
            self.chat_block.__exit__(None, error, None)


async def _enter(self: object, wrapped: _RunInChat) -> Any:
    """Enter the chat and then the run.

    The agent must be called `self` here. It takes its name from its caller's variable, and looks
    past the frames in which it is `self`.
    """
    wrapped.chat_block.__enter__()
    try:
        wrapped.agent_run = await wrapped.run.__aenter__()
    except BaseException as error:
        wrapped.chat_block.__exit__(None, error, None)
        raise
    return wrapped.agent_run
