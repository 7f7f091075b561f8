"""Which session, chat and tool the running code belongs to, and which worker runs it."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple

from opentelemetry import context, trace

from otel_agent.tracing.budgets.budget import Budget
from otel_agent.tracing.chat import Chat
from otel_agent.tracing.running_step import RunningStep
from otel_agent.tracing.running_tool import RunningTool

if TYPE_CHECKING:  # a program without asyncio need not import it
    import asyncio


class Scope(NamedTuple):
    """What the running code is inside."""

    session: str | None = None
    chat: Chat | None = None
    tool: RunningTool | None = None  # of that chat
    in_daemon: bool = False  # in a thread that is meant to run for ever
    budgets: tuple[Budget, ...] = ()  # of the `session` blocks around
    continues_trace: bool = False  # in a `continue_trace` block
    key: str | None = None  # the id of the key that the proxy issued to this client
    step: RunningStep | None = None  # the innermost of that chat or tool


NOWHERE = Scope()
_scope = ContextVar("otel_agent.scope", default=NOWHERE)
# The implicit chat in which this thread or task last made a call
latest_implicit_chat: ContextVar[Chat | None] = ContextVar(
    "otel_agent.latest_implicit_chat", default=None
)


def current() -> Scope:
    """Return the scope of the running code, without a chat that it no longer works for."""
    scope = _scope.get()
    if scope.chat and scope.chat.has_lapsed(scope.in_daemon):
        return Scope(scope.session, budgets=scope.budgets)
    return scope


def parent_in(chat: Chat | None, proposed: trace.SpanContext | None = None) -> trace.SpanContext:
    """Return the parent for a new span: the `proposed` one, or else the current span.

    The span never leaves its chat's trace. Where it would, the chat's own span is the parent.
    """
    parent = proposed
    if parent is None:
        parent = trace.get_current_span().get_span_context()
    if chat:
        is_inside = chat is current().chat and parent.trace_id == chat.span.context.trace_id
        return parent if is_inside else chat.span.context

    lapsed_chat = _scope.get().chat
    if proposed is None and lapsed_chat and lapsed_chat.span.context.trace_id == parent.trace_id:
        return trace.INVALID_SPAN_CONTEXT  # the chat's trace has lapsed with it
    return parent


class Ambient(NamedTuple):
    """Our scope and OpenTelemetry's context, which move together.

    They are set and never reset: a token fails in another thread, where a generator may resume.
    """

    scope: Scope
    context: context.Context

    @staticmethod
    def here() -> "Ambient":
        """Return the current ambient."""
        return Ambient(_scope.get(), context.get_current())

    @staticmethod
    def under(span: trace.Span, scope: Scope) -> "Ambient":
        """Return an ambient with this scope, in which this span is the current one."""
        return Ambient(scope, trace.set_span_in_context(span))

    def enter(self) -> "Ambient":
        """Make this ambient the current one, and return the one that was."""
        previous = Ambient(_scope.get(), context.get_current())
        _scope.set(self.scope)
        context.attach(self.context)
        return previous

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Make this ambient the current one during a block that neither yields nor awaits."""
        previous = self.enter()
        try:
            yield
        finally:
            previous.enter()

    def leave(self, previous: "Ambient") -> None:
        """Go back to the previous ambient, if this one is still current.

        It may not be: in a generator, a `with` block can end somewhere else than it began.
        """
        if _scope.get() is self.scope:
            _scope.set(previous.scope)
        if context.get_current() is self.context:
            context.attach(previous.context)


def task() -> "asyncio.Task[Any] | None":
    """Return the running asyncio task, if there is one, without importing asyncio."""
    tasks: Any = sys.modules.get("asyncio.tasks")
    if not hasattr(tasks, "current_task") or not tasks.events._get_running_loop():
        return None
    running: asyncio.Task[Any] | None = tasks.current_task()
    return running


def is_interruption(error: BaseException | None) -> bool:
    """Whether this is Ctrl-C, or the cancellation of a task."""
    cancelled = getattr(sys.modules.get("asyncio.exceptions"), "CancelledError", KeyboardInterrupt)
    return isinstance(error, (KeyboardInterrupt, cancelled))


def current_worker_id() -> int:
    """Return the id of the running task, or else of the running thread."""
    running = task()
    if running:
        return id(running)
    return threading.get_ident()


class _WorkerToken:
    """Stands for one task, thread or job of a thread pool. Only its identity matters."""

    def __init__(self, worker_id: int) -> None:
        self.worker_id = worker_id


_worker_token: ContextVar[_WorkerToken | None] = ContextVar("otel_agent.worker", default=None)


def worker_token() -> object:
    """Return an object that stands for the running task or thread.

    A later task or thread may get the same id, but never the same token.
    """
    token = _worker_token.get()
    worker_id = current_worker_id()
    if token is None or token.worker_id != worker_id:
        token = _WorkerToken(worker_id)
        _worker_token.set(token)
    return token


def as_new_worker(job: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Run a job of a thread pool under a new token, as each job may be for somebody else."""
    _worker_token.set(None)
    return job(*args, **kwargs)
