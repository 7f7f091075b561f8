"""The steps that the hooks into frameworks share."""

import functools
from collections.abc import Iterable

from otel_agent.base.patching import Arguments, patch, patch_subclasses
from otel_agent.capture.frameworks.runs import Conversation, FrameworkRun
from otel_agent.tracing import scope
from otel_agent.tracing.state import Recorder
from otel_agent.tracing.steps import Retrieval
from otel_agent.tracing.wrappers import Begin, Nested, Operation, wrap


def hook(module: str, targets: list[str], begin: Begin, *, follow_generators: bool = False) -> None:
    """Run each target inside the operation that `begin` returns, if it returns one."""
    wrap_target = functools.partial(wrap, begin=begin, follow_generators=follow_generators)
    for target in targets:
        patch(module, target, wrap_target, optional=True)


def hook_subclasses(module: str, base: str, methods: list[str], begin: Begin) -> None:
    """Do as `hook` does, for methods that each subclass of `base` implements."""
    patch_subclasses(module, base, methods, functools.partial(wrap, begin=begin))


def begin_agent(
    recorder: Recorder,
    agent: object,
    *,
    task: object = None,
    conversation: Conversation | None = None,
    resume_keys: Iterable[object] = (),
) -> FrameworkRun:
    """Begin an agent's run, in a new chat or in the paused one that has one of `resume_keys`.

    Right inside a chat that the user declared, it is only a part of that. In a tool or a node it is
    a sub-agent.
    """
    run = FrameworkRun(recorder, conversation)
    here = scope.current()
    if here.chat and here.chat.declared and not here.tool and not here.step:
        if resume_keys:
            here.chat.end_pause()
    elif not run.resume_chat(resume_keys):
        run.begin_chat(getattr(agent, "name", None), task)
    return run


def begin_task(recorder: Recorder, arguments: Arguments) -> Operation:
    """Begin a run for a method that takes the user's task as its first argument.

    The prompt may not show the task, since the framework wraps it in instructions.
    """
    return begin_agent(recorder, arguments.self, task=arguments.get(1, "task"))


def is_outside_any_chat(recorder: Recorder) -> bool:
    """Whether the running code is in no chat, and is no part of a task that the traffic shows."""
    here = scope.current()
    if here.chat or here.tool:
        return False
    return recorder.implicit.running_tools_here(recorder.owner_in(here)) is None


def begin_retrieval(
    recorder: Recorder, name: str, query: object, candidates: object = None
) -> Operation:
    """Begin a retriever's or a reranker's step. Outside any chat, it begins one."""
    run = FrameworkRun(recorder)
    run.result = ""  # its documents are no answer
    if not is_outside_any_chat(recorder):
        run.join_waiting_chat()
    elif not run.resume_retrieval(query):
        run.begin_chat(None, query)
    return Nested(run, lambda: Retrieval(recorder, name, query, candidates))


def begin_reranking(
    recorder: Recorder, name: str, query: object, candidates: object
) -> Operation | None:
    """Begin a reranker's step, unless its asynchronous method has, and now calls the other one."""
    step = scope.current().step
    if step and step.kind == "retrieval" and step.name == name:
        return None
    return begin_retrieval(recorder, name, query, candidates)
