"""Carrying the session and the chat into threads and thread pools. asyncio's tasks copy them by themselves."""

import functools
import threading
from typing import Any

from opentelemetry import baggage
from opentelemetry.context import Context

from otel_agent.base.attributes import SCENARIO_ID
from otel_agent.base.patching import Function, Wrap, patch
from otel_agent.tracing import scope
from otel_agent.tracing.chat import Chat
from otel_agent.tracing.scope import NOWHERE, Ambient, latest_implicit_chat


def install() -> None:
    patch("threading", "Thread.start", _start, optional=True)
    patch("concurrent.futures.thread", "ThreadPoolExecutor.submit", _submit(None), optional=True)
    for method in ("apply_async", "_map_async", "imap", "imap_unordered"):
        patch("multiprocessing.pool", f"ThreadPool.{method}", _submit("func"), optional=True)


def _is_worth_carrying() -> bool:
    is_in_a_scenario = baggage.get_baggage(SCENARIO_ID) is not None
    return scope.current() != NOWHERE or is_in_a_scenario or _limited_implicit_chat() is not None


def _limited_implicit_chat() -> Chat | None:
    """Return the implicit chat whose tool may be starting this work, if it has a budget to hand down."""
    chat = latest_implicit_chat.get()
    return chat if chat and chat.budgets and not chat.ended else None


def _run_in(
    ambient: Ambient, chat: Chat | None, function: Function, /, *args: Any, **kwargs: Any
) -> Any:
    previous, previous_chat = ambient.enter(), latest_implicit_chat.get()
    if chat:
        latest_implicit_chat.set(chat)
    try:
        return function(*args, **kwargs)
    finally:
        previous.enter()
        if chat:
            latest_implicit_chat.set(previous_chat)


def _start(original: Function) -> Function:
    def start(thread: threading.Thread, /, *args: Any, **kwargs: Any) -> Any:
        if _is_worth_carrying() and thread.ident is None:
            ambient, run, own = Ambient.here(), thread.run, vars(thread).get("run")
            ambient = ambient._replace(
                scope=ambient.scope._replace(in_daemon=thread.daemon or ambient.scope.in_daemon)
            )
            chat = _limited_implicit_chat()

            def run_in_scope() -> None:
                if own:
                    vars(thread)["run"] = own
                else:
                    vars(thread).pop("run", None)
                _run_in(ambient, chat, run)

            vars(thread)["run"] = run_in_scope
        return original(thread, *args, **kwargs)

    return start


def _submit(keyword: str | None) -> Wrap:
    def wrap(original: Function) -> Function:
        def submit(pool: object, /, *args: Any, **kwargs: Any) -> Any:
            # Even a job from outside any chat gets its ambient, as the pool may have been made inside one.
            ambient, chat = Ambient.here(), _limited_implicit_chat()
            if args:
                args = (functools.partial(scope.as_new_worker, args[0]), *args[1:])
            if not _is_worth_carrying() and not keyword:
                return original(pool, *args, **kwargs)
            if ambient.scope == NOWHERE and not _is_worth_carrying():
                ambient = Ambient(NOWHERE, Context())
            if args:
                args = (functools.partial(_run_in, ambient, chat, args[0]), *args[1:])
            elif keyword in kwargs:
                kwargs[keyword] = functools.partial(_run_in, ambient, chat, kwargs[keyword])
            # A worker that starts now must not keep this chat for other people's jobs.
            nowhere = Ambient(NOWHERE, baggage.remove_baggage(SCENARIO_ID))
            return _run_in(nowhere, None, original, pool, *args, **kwargs)

        return submit

    return wrap
