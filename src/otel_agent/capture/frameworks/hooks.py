"""What the hooks into frameworks share."""

import functools
from collections.abc import Iterable

from otel_agent.base.patching import Arguments, patch
from otel_agent.tracing import scope
from otel_agent.tracing.chat_runs import ChatRun
from otel_agent.tracing.state import Recorder
from otel_agent.tracing.wrappers import Begin, wrap


def hook(module: str, targets: str, begin: Begin) -> None:
    """Run each of these functions or methods inside the chat or the tool call that `begin` returns, if any."""
    for target in targets.split():
        patch(module, target, functools.partial(wrap, begin=begin), optional=True)


def begin_chat(
    recorder: Recorder,
    agent: object,
    *,
    is_graph: bool = False,
    task: object = None,
    resumes: Iterable[object] = (),
) -> ChatRun | None:
    """A run is a chat, unless it is a step of the user's chat or a graph's sub-graph. In a tool it is a sub-agent.

    `resumes` has the keys of a paused chat that this run goes on with.
    """
    here = scope.current()
    if here.chat and not here.tool and (is_graph or here.chat.declared):
        return None
    if here.chat is None and (paused := recorder.paused.take(recorder.owner_in(here), resumes)):
        return ChatRun.resume(recorder, paused)
    fields = {"helper": getattr(agent, "name", None), "user_message": task or None}
    return ChatRun.begin(recorder, fields, declared=False)


def begin_task(recorder: Recorder, given: Arguments) -> ChatRun | None:
    """For a method that takes the task first. The messages may not show it, as they wrap it in instructions."""
    return begin_chat(recorder, given.self, task=given.get(1, "task"))
