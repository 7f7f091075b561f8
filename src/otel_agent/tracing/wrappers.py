"""Running a function of any kind inside a chat or a tool call, with no change in how it behaves.

An `Operation` is what is recorded, and a `Begin` makes one for each call of a function. An
`Execution` keeps that operation current for as long as the function's own code runs.
"""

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
    """A chat, a tool call or a phase, which the program's code runs inside."""

    def open(self) -> Ambient:
        """Start the operation, and return the ambient for the code inside it."""

    def yielded(self, item: object) -> None:
        """Note an item that the code has yielded."""
        return

    def finish(self, result: object = None, error: BaseException | None = None) -> None:
        """End the operation, with what the code returned or raised."""
        return


# Makes the operation for one call of a function, or returns None if it is not to be recorded
Begin = Callable[[Recorder, Arguments], Operation | None]


class Execution:
    """One run of a function or a block inside an operation.

    A generator runs in several stretches, and its consumer runs between them. So `with execution:`
    goes around each stretch, and between stretches nothing of the operation is current. Code that
    runs in one piece uses `enter` and `end` instead.
    """

    __slots__ = ("_inside", "_operation", "_outside")

    def __init__(self, operation: Operation) -> None:
        self._operation = operation
        self._inside = operation.open()

    def __enter__(self) -> None:
        self._outside = self._inside.enter()

    def __exit__(self, *_: object) -> None:
        self._inside = self._outside.enter()

    def enter(self) -> None:
        """Make the operation current until `end`."""
        self._outside = self._inside.enter()

    def end(self, result: object = None, error: BaseException | None = None) -> None:
        """Undo `enter`, and finish. The garbage collector can do this in another task or thread."""
        self._inside.leave(self._outside)
        self.finish(result, error)

    def yielded(self, item: object) -> None:
        with guard:
            self._operation.yielded(item)

    def finish(self, result: object = None, error: BaseException | None = None) -> None:
        with guard:
            self._operation.finish(result, error)

    def call(self, function: Callable[[], Any]) -> Any:
        """Call a function as one stretch, and return its result.

        Only an exception finishes the operation, as the result may stand for work still to come.
        """
        outside = Ambient.here()
        try:
            with self:
                return function()
        except BaseException as error:
            outside.enter()  # again, in case Ctrl-C came between the two halves of `with`
            self.finish(error=error)
            raise

    async def wait(self, function: Callable[[], Awaitable[Any]]) -> Any:
        """Await a function's result inside the operation, and then finish it."""
        self.enter()
        try:
            result = await function()
        except BaseException as error:
            self.end(error=error)
            raise
        self.end(result)
        return result

    def finish_if_dropped(self, continuation: object) -> None:
        """Finish if the coroutine or generator that is to go on is collected before it starts."""
        outside = self._outside

        def finish_unless_started() -> None:
            if self._outside is outside:  # each stretch replaces it
                self.finish()

        weakref.finalize(continuation, finish_unless_started).atexit = False


class _Unrecorded(Execution):
    """An execution that does nothing.

    Async generators have no `yield from`, so with recording off they go through the same loop.
    """

    def __init__(self) -> None: ...
    def __enter__(self) -> None: ...
    def __exit__(self, *_: object) -> None: ...
    def yielded(self, item: object) -> None: ...
    def finish(self, result: object = None, error: BaseException | None = None) -> None: ...


@dataclass
class _LimitedBegin:
    """A `Begin` that comes with limits."""

    begin: Begin
    limits: Limits

    def __call__(self, recorder: Recorder, given: Arguments) -> Operation | None:
        admission.require_hooks(self.limits)
        return self.begin(recorder, given)


def with_limits(begin: Begin, limits: Limits | None) -> Begin:
    """Return a `Begin` that is called even while recording is off, so that its limits hold."""
    if limits:
        return _LimitedBegin(begin, limits)
    return begin


def start(begin: Begin, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Execution | None:
    """Open the operation for a call with these arguments. Return None if nothing is recorded."""
    has_limits = type(begin) is _LimitedBegin
    if state.active is None and not has_limits:
        return None
    with guard:
        recorder = state.ready_for_limits() if has_limits else state.ready()
        if recorder is None:
            return None
        operation = begin(recorder, Arguments(args, kwargs))
        if operation:
            return Execution(operation)
    return None


class Block:
    """An operation as a `with` block, or as a decorator.

    This is a class because `contextlib.contextmanager` writes to the program's exception, which may
    be frozen.
    """

    def __init__(self, begin: Begin) -> None:
        self._begin = begin
        self._executions: list[Execution | None] = []  # a block may be entered inside itself

    def _start(self) -> Execution | None:
        return start(self._begin, (), {})

    def __enter__(self) -> None:
        execution = self._start()
        self._executions.append(execution)
        if execution:
            execution.enter()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        execution = self._executions.pop()
        if execution:
            execution.end(error=error)

    async def __aenter__(self) -> None:
        self.__enter__()

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.__exit__(kind, error, traceback)

    def __call__(self, function: F) -> F:
        return cast(F, wrap(function, self._begin))


# Starts the execution for a generator, given its positional and keyword arguments
_Start = Callable[[tuple[Any, ...], dict[str, Any]], Execution | None]


def wrap(function: Function, begin: Begin, *, follow_generators: bool = False) -> Function:
    """Return a function of the same kind, each call of which runs inside an operation.

    With `follow_generators`, a generator that the function returns is part of its work.
    """
    if inspect.isasyncgenfunction(function):
        wrapper = _wrap_async_generator(function, functools.partial(start, begin))
    elif inspect.isgeneratorfunction(function):
        wrapper = _wrap_generator(function, functools.partial(start, begin))
    elif inspect.iscoroutinefunction(function):
        wrapper = _wrap_coroutine(function, begin)
    else:
        follows = follow_generators or _is_decorated_generator(function)
        wrapper = _wrap_plain(function, begin, follow_generators=follows)
    return functools.wraps(function)(wrapper)


def _is_decorated_generator(function: Function) -> bool:
    """Whether this is a generator function under somebody else's decorator."""
    inner = inspect.unwrap(function)
    return inspect.isgeneratorfunction(inner) or inspect.isasyncgenfunction(inner)


def _wrap_plain(function: Function, begin: Begin, *, follow_generators: bool) -> Function:
    def traced(*args: Any, **kwargs: Any) -> Any:
        execution = start(begin, args, kwargs)
        if execution is None:
            return function(*args, **kwargs)
        result = execution.call(lambda: function(*args, **kwargs))
        continuation = _continuation_of(execution, result, follow_generators=follow_generators)
        if continuation is None:
            execution.finish(result)
            return result
        execution.finish_if_dropped(continuation)
        return continuation

    return traced


def _continuation_of(execution: Execution, result: Any, *, follow_generators: bool) -> Any:
    """Wrap a result that has yet to run, so that it runs in the same execution.

    Return None for an ordinary result.
    """
    if type(result) is CoroutineType:  # of an async function under another decorator
        return execution.wait(lambda: result)
    if not follow_generators:
        return None
    if type(result) is GeneratorType and not result.gi_suspended:
        return _wrap_generator(lambda: result, lambda *_: execution)()
    if type(result) is AsyncGeneratorType:
        return _wrap_async_generator(lambda: result, lambda *_: execution)()
    return None


def _wrap_coroutine(function: Function, begin: Begin) -> Function:
    async def traced(*args: Any, **kwargs: Any) -> Any:
        execution = start(begin, args, kwargs)
        if execution is None:
            return await function(*args, **kwargs)
        return await execution.wait(lambda: function(*args, **kwargs))

    return traced


def _wrap_generator(function: Function, start_execution: _Start) -> Function:
    """Wrap a generator function. The loop is `yield from`, with each step inside the execution."""

    def traced(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        generator = function(*args, **kwargs)
        execution = start_execution(args, kwargs)
        if execution is None:
            return (yield from generator)
        resume = generator.send
        value = None
        while True:
            try:
                with execution:
                    item = resume(value)
            except StopIteration as stop:
                execution.finish(stop.value)
                return stop.value
            except BaseException as error:
                execution.finish(error=error)
                raise
            execution.yielded(item)
            try:
                value = yield item
                resume = generator.send
            except BaseException as error:  # GeneratorExit too, so that its clean-up runs inside
                value = error
                resume = generator.throw

    return traced


def _wrap_async_generator(function: Function, start_execution: _Start) -> Function:
    """Wrap an async generator function, in the same way as `_wrap_generator`."""

    async def traced(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        generator = function(*args, **kwargs)
        execution = start_execution(args, kwargs) or _Unrecorded()
        step = _first_step_hidden_from_the_loop(generator)
        while True:
            try:
                with execution:
                    item = await step
            except StopAsyncIteration:
                execution.finish()
                return
            except BaseException as error:
                execution.finish(error=error)
                raise
            execution.yielded(item)
            try:
                step = generator.asend((yield item))
            except BaseException as error:
                step = generator.athrow(error)

    return traced


def _first_step_hidden_from_the_loop(generator: AsyncGenerator[Any, Any]) -> Awaitable[Any]:
    """Return a generator's first step, without the event loop hearing of the generator.

    The loop would otherwise close the generator and its wrapper at the same time.
    """
    hooks = sys.get_asyncgen_hooks()
    sys.set_asyncgen_hooks(firstiter=None, finalizer=lambda _: None)
    step = generator.asend(None)
    sys.set_asyncgen_hooks(*hooks)
    return step


class Nested(Operation):
    """Runs one operation inside another. The inner one is made once the outer one is current."""

    def __init__(self, outer: Operation, begin_inner: Callable[[], Operation]) -> None:
        self._outer = outer
        self._begin_inner = begin_inner

    def open(self) -> Ambient:
        with self._outer.open().entered():
            self._inner = self._begin_inner()
            return self._inner.open()

    def yielded(self, item: object) -> None:
        self._outer.yielded(item)

    def finish(self, result: object = None, error: BaseException | None = None) -> None:
        with guard:
            self._inner.finish(result, error)
        self._outer.finish(result, error)
