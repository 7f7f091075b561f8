"""Carrying the session and the chat into threads and thread pools. asyncio's tasks copy them by themselves."""

import functools
import threading
from typing import Any

from opentelemetry import baggage
from opentelemetry.context import Context

from otel_agent.base.attributes import SCENARIO_ID
from otel_agent.base.patching import Function, Wrap, patch
from otel_agent.tracing import scope
from otel_agent.tracing.scope import NOWHERE, Frame


def install() -> None:
    patch("threading", "Thread.start", _start)
    patch("concurrent.futures.thread", "ThreadPoolExecutor.submit", _submit(None))
    for method in ("apply_async", "_map_async", "imap", "imap_unordered"):
        patch("multiprocessing.pool", f"ThreadPool.{method}", _submit("func"))


def _is_worth_carrying() -> bool:
    return scope.current() != NOWHERE or baggage.get_baggage(SCENARIO_ID) is not None


def _run_in(frame: Frame, function: Function, /, *args: Any, **kwargs: Any) -> Any:
    previous = frame.enter()
    try:
        return function(*args, **kwargs)
    finally:
        previous.enter()


def _start(original: Function) -> Function:
    def start(thread: threading.Thread) -> Any:
        if _is_worth_carrying() and thread.ident is None:
            frame, run, own = Frame.here(), thread.run, vars(thread).get("run")
            frame = frame._replace(scope=frame.scope._replace(in_daemon=thread.daemon or frame.scope.in_daemon))

            def run_in_scope() -> None:
                if own:
                    vars(thread)["run"] = own
                else:
                    vars(thread).pop("run", None)
                _run_in(frame, run)

            vars(thread)["run"] = run_in_scope
        return original(thread)

    return start


def _submit(keyword: str | None) -> Wrap:
    def wrap(original: Function) -> Function:
        def submit(pool: object, /, *args: Any, **kwargs: Any) -> Any:
            # Even a job from outside any chat gets its frame, as the pool may have been made inside one.
            frame = Frame.here()
            if not _is_worth_carrying() and not keyword:
                return original(pool, *args, **kwargs)
            if frame.scope == NOWHERE and not _is_worth_carrying():
                frame = Frame(NOWHERE, Context())
            if args:
                args = (functools.partial(_run_in, frame, args[0]), *args[1:])
            elif keyword in kwargs:
                kwargs[keyword] = functools.partial(_run_in, frame, kwargs[keyword])
            # A worker that starts now must not keep this chat for other people's jobs.
            return _run_in(Frame(NOWHERE, baggage.remove_baggage(SCENARIO_ID)), original, pool, *args, **kwargs)

        return submit

    return wrap
