"""The steps that the hooks into frameworks share."""

import functools
from collections.abc import Iterable

from otel_agent.base.patching import Arguments, patch
from otel_agent.tracing import scope
from otel_agent.tracing.chat_runs import ChatRun
from otel_agent.tracing.state import Recorder
from otel_agent.tracing.wrappers import Begin, wrap


def hook(module: str, targets: list[str], begin: Begin) -> None:
    """Run each target inside the chat or the tool call that `begin` returns, if it returns one."""
    for target in targets:
        patch(module, target, functools.partial(wrap, begin=begin), optional=True)


def begin_chat(
    recorder: Recorder,
    agent: object,
    *,
    is_graph: bool = False,
    task: object = None,
    resume_keys: Iterable[object] = (),
) -> ChatRun | None:
    """Begin a chat for an agent's run, or resume the paused chat that has one of `resume_keys`.

    Return None if the run is only a step of a chat that the user declared, or a graph's sub-graph.
    A run inside a tool is a sub-agent, and always gets a chat.
    """
    here = scope.current()
    if here.chat is None:
        paused = recorder.paused.take(recorder.owner_in(here), resume_keys)
        if paused:
            return ChatRun.resume(recorder, paused)
    elif not here.tool:
        is_step_of_chat = is_graph or here.chat.declared
        if is_step_of_chat:
            return None
    fields = {"helper": getattr(agent, "name", None), "user_message": task or None}
    return ChatRun.begin(recorder, fields, declared=False)


def begin_task(recorder: Recorder, arguments: Arguments) -> ChatRun | None:
    """Begin a chat for a method that takes the user's task as its first argument.

    The prompt may not show the task, since the framework wraps it in instructions.
    """
    return begin_chat(recorder, arguments.self, task=arguments.get(1, "task"))
