"""Running a function of any kind inside a chat or a tool call, with no change in how it behaves."""

import functools
import inspect
import sys
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from typing import Any, Protocol

from otel_agent.diagnostics import guard
from otel_agent.tracing import recorder
from otel_agent.tracing.recorder import Recorder
from otel_agent.tracing.scope import Frame

Function = Callable[..., Any]


class Operation(Protocol):
    def open(self) -> Frame: ...
    def yielded(self, item: object) -> None: ...
    def finish(self, result: object = None, error: BaseException | None = None) -> None: ...


Begin = Callable[[Recorder, tuple[Any, ...], dict[str, Any]], Operation]


class _Run:
    """`with run:` is one stretch of the function's own code. Between stretches nothing of it is current."""

    __slots__ = ("_inside", "_operation", "_outside")

    def __init__(self, operation: Operation) -> None:
        self._operation = operation
        self._inside = operation.open()

    def __enter__(self) -> None:
        self._outside = self._inside.enter()

    def __exit__(self, *_: object) -> None:
        self._inside = self._outside.enter()

    def yielded(self, item: object) -> None:
        with guard:
            self._operation.yielded(item)

    def finish(self, result: object = None, error: BaseException | None = None) -> None:
        with guard:
            self._operation.finish(result, error)

    async def wait(self, start: Callable[[], Awaitable[Any]]) -> Any:
        self.__enter__()
        try:
            result = await start()
        except BaseException as error:
            self.finish(error=error)
            raise
        finally:
            # The garbage collector can close a coroutine from within another task.
            self._inside.leave(self._outside)
        self.finish(result)
        return result


def _start(begin: Begin, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Run | None:
    with guard:
        if active := recorder.ready():
            return _Run(begin(active, args, kwargs))
    return None


def wrap(function: Function, begin: Begin) -> Function:
    if inspect.isasyncgenfunction(function):
        wrapper = _async_generator(function, begin)
    elif inspect.isgeneratorfunction(function):
        wrapper = _generator(function, begin)
    elif inspect.iscoroutinefunction(function):
        wrapper = _coroutine(function, begin)
    else:
        wrapper = _plain(function, begin)
    return functools.wraps(function)(wrapper)


def _plain(function: Function, begin: Begin) -> Function:
    def traced(*args: Any, **kwargs: Any) -> Any:
        if recorder.active is None or (run := _start(begin, args, kwargs)) is None:
            return function(*args, **kwargs)
        try:
            with run:
                result = function(*args, **kwargs)
        except BaseException as error:
            run.finish(error=error)
            raise
        if inspect.iscoroutine(result):  # an async function under another decorator, whose work is still to come
            return run.wait(lambda: result)
        run.finish(result)
        return result

    return traced


def _coroutine(function: Function, begin: Begin) -> Function:
    async def traced(*args: Any, **kwargs: Any) -> Any:
        if recorder.active is None or (run := _start(begin, args, kwargs)) is None:
            return await function(*args, **kwargs)
        return await run.wait(lambda: function(*args, **kwargs))

    return traced


def _generator(function: Function, begin: Begin) -> Function:
    def traced(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        generator = function(*args, **kwargs)
        if (run := _start(begin, args, kwargs)) is None:
            return (yield from generator)
        step, value = generator.send, None
        while True:
            try:
                with run:
                    item = step(value)
            except StopIteration as stop:
                run.finish(stop.value)
                return stop.value
            except BaseException as error:
                run.finish(error=error)
                raise
            run.yielded(item)
            try:
                step, value = generator.send, (yield item)
            except BaseException as error:  # GeneratorExit too, so that its clean-up runs inside
                step, value = generator.throw, error

    return traced


class _Untraced(_Run):
    """Async generators have no `yield from`, so with recording off they go through the same loop."""

    def __init__(self) -> None: ...
    def __enter__(self) -> None: ...
    def __exit__(self, *_: object) -> None: ...
    def yielded(self, item: object) -> None: ...
    def finish(self, result: object = None, error: BaseException | None = None) -> None: ...


def _async_generator(function: Function, begin: Begin) -> Function:
    async def traced(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        generator = function(*args, **kwargs)
        run = _start(begin, args, kwargs) or _Untraced()
        # Hidden from the event loop, which would otherwise close it and this wrapper at the same time.
        hooks = sys.get_asyncgen_hooks()
        sys.set_asyncgen_hooks(None, lambda _: None)
        step = generator.asend(None)
        sys.set_asyncgen_hooks(*hooks)
        while True:
            try:
                with run:
                    item = await step
            except StopAsyncIteration:
                run.finish()
                return
            except BaseException as error:
                run.finish(error=error)
                raise
            run.yielded(item)
            try:
                step = generator.asend((yield item))
            except BaseException as error:
                step = generator.athrow(error)

    return traced
