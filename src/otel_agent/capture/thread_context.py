"""Carrying the session and the chat into threads and thread pools. asyncio's tasks copy them by themselves."""

import functools
import threading
from typing import Any

from opentelemetry import baggage
from opentelemetry.context import Context

from otel_agent.base.attributes import SCENARIO_ID
from otel_agent.base.patching import Function, Wrap, patch
from otel_agent.tracing import scope
from otel_agent.tracing.scope import NOWHERE, Ambient


def install() -> None:
    patch("threading", "Thread.start", _start, optional=True)
    patch("concurrent.futures.thread", "ThreadPoolExecutor.submit", _submit(None), optional=True)
    for method in ("apply_async", "_map_async", "imap", "imap_unordered"):
        patch("multiprocessing.pool", f"ThreadPool.{method}", _submit("func"), optional=True)


def _is_worth_carrying() -> bool:
    return scope.current() != NOWHERE or baggage.get_baggage(SCENARIO_ID) is not None


def _run_in(ambient: Ambient, function: Function, /, *args: Any, **kwargs: Any) -> Any:
    previous = ambient.enter()
    try:
        return function(*args, **kwargs)
    finally:
        previous.enter()


def _start(original: Function) -> Function:
    def start(thread: threading.Thread, /, *args: Any, **kwargs: Any) -> Any:
        if _is_worth_carrying() and thread.ident is None:
            ambient, run, own = Ambient.here(), thread.run, vars(thread).get("run")
            ambient = ambient._replace(scope=ambient.scope._replace(in_daemon=thread.daemon or ambient.scope.in_daemon))

            def run_in_scope() -> None:
                if own:
                    vars(thread)["run"] = own
                else:
                    vars(thread).pop("run", None)
                _run_in(ambient, run)

            vars(thread)["run"] = run_in_scope
        return original(thread, *args, **kwargs)

    return start


def _submit(keyword: str | None) -> Wrap:
    def wrap(original: Function) -> Function:
        def submit(pool: object, /, *args: Any, **kwargs: Any) -> Any:
            # Even a job from outside any chat gets its ambient, as the pool may have been made inside one.
            ambient = Ambient.here()
            if not _is_worth_carrying() and not keyword:
                return original(pool, *args, **kwargs)
            if ambient.scope == NOWHERE and not _is_worth_carrying():
                ambient = Ambient(NOWHERE, Context())
            if args:
                args = (functools.partial(_run_in, ambient, args[0]), *args[1:])
            elif keyword in kwargs:
                kwargs[keyword] = functools.partial(_run_in, ambient, kwargs[keyword])
            # A worker that starts now must not keep this chat for other people's jobs.
            return _run_in(Ambient(NOWHERE, baggage.remove_baggage(SCENARIO_ID)), original, pool, *args, **kwargs)

        return submit

    return wrap
