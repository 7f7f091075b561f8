"""Running a function of any kind inside a chat or a tool call, with no change in how it behaves."""

import functools
import inspect
import sys
import weakref
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from dataclasses import dataclass
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any, Protocol, TypeVar, cast

from otel_agent.base.guard import guard
from otel_agent.base.patching import Arguments, Function
from otel_agent.rules.limits import Limits
from otel_agent.tracing import admission, state
from otel_agent.tracing.scope import Ambient
from otel_agent.tracing.state import Recorder

F = TypeVar("F", bound=Function)


class Operation(Protocol):
    """A chat, a tool call or a phase, as the code that runs inside it sees it."""

    def open(self) -> Ambient: ...

    def yielded(self, item: object) -> None:
        return None

    def finish(self, result: object = None, error: BaseException | None = None) -> None:
        return None


Begin = Callable[[Recorder, Arguments], Operation | None]


class Execution:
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

    def unless_resumed(self, rest: object) -> None:
        """End the run if `rest`, which is to carry it on, is dropped before it starts."""
        outside = self._outside
        weakref.finalize(
            rest, lambda: self.finish() if self._outside is outside else None
        ).atexit = False

    def call(self, function: Callable[[], Any]) -> Any:
        """Its result may stand for work that is still to come, so only an exception ends the run."""
        outside = Ambient.here()
        try:
            with self:
                return function()
        except BaseException as error:
            outside.enter()  # again, in case Ctrl-C came between the two halves of `with`
            self.finish(error=error)
            raise

    def last_stretch(self) -> None:
        self._outside = self._inside.enter()

    def end(self, result: object = None, error: BaseException | None = None) -> None:
        """After `last_stretch`. The garbage collector can do this from within another task or thread."""
        self._inside.leave(self._outside)
        self.finish(result, error)

    async def wait(self, function: Callable[[], Awaitable[Any]]) -> Any:
        self.last_stretch()
        try:
            result = await function()
        except BaseException as error:
            self.end(error=error)
            raise
        self.end(result)
        return result


_Start = Callable[[tuple[Any, ...], dict[str, Any]], Execution | None]


@dataclass
class _Limited:
    """A `Begin` that comes with limits."""

    begin: Begin
    limits: Limits

    def __call__(self, recorder: Recorder, given: Arguments) -> Operation | None:
        admission.require_hooks(self.limits)
        return self.begin(recorder, given)


def with_limits(begin: Begin, limits: Limits | None) -> Begin:
    """Return a `Begin` whose limits hold even while recording is off."""
    return _Limited(begin, limits) if limits else begin


def start(begin: Begin, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Execution | None:
    with guard:
        active = state.ready_for_limits() if type(begin) is _Limited else state.ready()
        if active and (operation := begin(active, Arguments(args, kwargs))):
            return Execution(operation)
    return None


class Block:
    """An operation as a `with` block, or as a decorator.

    A class, because `contextlib.contextmanager` writes to the program's exception, which may be frozen.
    """

    def __init__(self, begin: Begin) -> None:
        self._begin = begin
        self._executions: list[Execution | None] = []

    def __enter__(self) -> None:
        self._executions.append(run := start(self._begin, (), {}))
        if run:
            run.last_stretch()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if run := self._executions.pop():
            run.end(error=error)

    async def __aenter__(self) -> None:
        self.__enter__()

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.__exit__(kind, error, traceback)

    def __call__(self, function: F) -> F:
        return cast(F, wrap(function, self._begin))


def wrap(function: Function, begin: Begin, *, follow_generators: bool = False) -> Function:
    """With `follow_generators`, a generator that the function returns is part of its work."""
    if inspect.isasyncgenfunction(function):
        wrapper = _async_generator(function, functools.partial(start, begin))
    elif inspect.isgeneratorfunction(function):
        wrapper = _generator(function, functools.partial(start, begin))
    elif inspect.iscoroutinefunction(function):
        wrapper = _coroutine(function, begin)
    else:
        inner = inspect.unwrap(function)
        hidden = inspect.isgeneratorfunction(inner) or inspect.isasyncgenfunction(
            inner
        )  # under another decorator
        wrapper = _plain(function, begin, follow_generators or hidden)
    return functools.wraps(function)(wrapper)


def _plain(function: Function, begin: Begin, follow_generators: bool) -> Function:
    def traced(*args: Any, **kwargs: Any) -> Any:
        if (state.active is None and type(begin) is not _Limited) or (
            run := start(begin, args, kwargs)
        ) is None:
            return function(*args, **kwargs)
        result = run.call(lambda: function(*args, **kwargs))
        if type(result) is CoroutineType:  # an async function under another decorator
            rest: Any = run.wait(lambda: result)
        elif follow_generators and type(result) is GeneratorType and not result.gi_suspended:
            rest = _generator(lambda: result, lambda *_: run)()
        elif follow_generators and type(result) is AsyncGeneratorType:
            rest = _async_generator(lambda: result, lambda *_: run)()
        else:
            run.finish(result)
            return result
        run.unless_resumed(rest)
        return rest

    return traced


def _coroutine(function: Function, begin: Begin) -> Function:
    async def traced(*args: Any, **kwargs: Any) -> Any:
        if (state.active is None and type(begin) is not _Limited) or (
            run := start(begin, args, kwargs)
        ) is None:
            return await function(*args, **kwargs)
        return await run.wait(lambda: function(*args, **kwargs))

    return traced


def _generator(function: Function, start_run: _Start) -> Function:
    def traced(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        generator = function(*args, **kwargs)
        if (run := start_run(args, kwargs)) is None:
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


class _Untraced(Execution):
    """Async generators have no `yield from`, so with recording off they go through the same loop."""

    def __init__(self) -> None: ...
    def __enter__(self) -> None: ...
    def __exit__(self, *_: object) -> None: ...
    def yielded(self, item: object) -> None: ...
    def finish(self, result: object = None, error: BaseException | None = None) -> None: ...


def _async_generator(function: Function, start_run: _Start) -> Function:
    async def traced(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        generator = function(*args, **kwargs)
        run = start_run(args, kwargs) or _Untraced()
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
