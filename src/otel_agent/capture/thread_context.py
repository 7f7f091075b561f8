"""Carry the session and the chat into threads and thread pools.

asyncio's tasks need no hook, because they copy the context by themselves.
"""

import functools
import threading
from typing import Any

from opentelemetry import baggage
from opentelemetry.context import Context

from otel_agent.base.attributes import SCENARIO_ID
from otel_agent.base.patching import Function, patch
from otel_agent.tracing import scope
from otel_agent.tracing.chat import Chat
from otel_agent.tracing.scope import NOWHERE, Ambient, latest_implicit_chat


def install() -> None:
    patch("threading", "Thread.start", _wrap_thread_start, optional=True)
    patch("concurrent.futures.thread", "ThreadPoolExecutor.submit", _wrap_executor, optional=True)
    for method in ("apply_async", "_map_async", "imap", "imap_unordered"):
        patch("multiprocessing.pool", f"ThreadPool.{method}", _wrap_pool, optional=True)


def _has_context_to_carry() -> bool:
    if scope.current() != NOWHERE:
        return True
    if baggage.get_baggage(SCENARIO_ID) is not None:
        return True
    return _limited_implicit_chat() is not None


def _limited_implicit_chat() -> Chat | None:
    """Return the implicit chat whose tool may be starting this work, if it has a budget."""
    chat = latest_implicit_chat.get()
    if chat and chat.budgets and not chat.ended:
        return chat
    return None


def _run_in(
    ambient: Ambient, chat: Chat | None, function: Function, /, *args: Any, **kwargs: Any
) -> Any:
    """Call the function in this ambient, and under the budget of this implicit chat, if any."""
    previous_ambient = ambient.enter()
    previous_chat = latest_implicit_chat.get()
    if chat:
        latest_implicit_chat.set(chat)
    try:
        return function(*args, **kwargs)
    finally:
        previous_ambient.enter()
        if chat:
            latest_implicit_chat.set(previous_chat)


def _wrap_thread_start(original: Function) -> Function:
    def start(thread: threading.Thread, /, *args: Any, **kwargs: Any) -> Any:
        if _has_context_to_carry() and thread.ident is None:
            _carry_context_into(thread)
        return original(thread, *args, **kwargs)

    return start


def _carry_context_into(thread: threading.Thread) -> None:
    """Replace the thread's `run` by one that enters the present context, and puts `run` back."""
    ambient = Ambient.here()
    in_daemon = thread.daemon or ambient.scope.in_daemon
    ambient = ambient._replace(scope=ambient.scope._replace(in_daemon=in_daemon))
    chat = _limited_implicit_chat()
    run = thread.run
    instance_run = vars(thread).get("run")  # another library may have replaced it too

    def run_in_context() -> None:
        if instance_run:
            vars(thread)["run"] = instance_run
        else:
            vars(thread).pop("run", None)
        _run_in(ambient, chat, run)

    vars(thread)["run"] = run_in_context


def _wrap_executor(original: Function) -> Function:
    """Wrap `ThreadPoolExecutor.submit`, which takes the job only as its first argument."""

    def submit(pool: object, /, *args: Any, **kwargs: Any) -> Any:
        if not args:
            return original(pool, **kwargs)
        job: Function = functools.partial(scope.as_new_worker, args[0])
        if not _has_context_to_carry():
            return original(pool, job, *args[1:], **kwargs)
        return _submit_outside_any_chat(original, pool, _in_context(job), *args[1:], **kwargs)

    return submit


def _wrap_pool(original: Function) -> Function:
    """Wrap a method of multiprocessing's `ThreadPool`, which takes the job first or as `func`.

    Even a job from outside any chat is given its context. This pool starts its threads when it is
    made, and that may have been inside a chat.
    """

    def submit(pool: object, /, *args: Any, **kwargs: Any) -> Any:
        if args:
            job = functools.partial(scope.as_new_worker, args[0])
            args = (_in_context(job), *args[1:])
        elif "func" in kwargs:
            kwargs["func"] = _in_context(kwargs["func"])
        return _submit_outside_any_chat(original, pool, *args, **kwargs)

    return submit


def _in_context(job: Function) -> Function:
    """Return a job that runs in the present context, whichever thread runs it."""
    if _has_context_to_carry():
        return functools.partial(_run_in, Ambient.here(), _limited_implicit_chat(), job)
    return functools.partial(_run_in, Ambient(NOWHERE, Context()), None, job)


def _submit_outside_any_chat(submit: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Call `submit`, so that a worker that it starts does not keep this chat for later jobs."""
    outside = Ambient(NOWHERE, baggage.remove_baggage(SCENARIO_ID))
    return _run_in(outside, None, submit, *args, **kwargs)
