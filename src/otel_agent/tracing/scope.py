"""Which session and chat the running code belongs to."""

import sys
import threading
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple

from opentelemetry import context, trace

from otel_agent.base import attributes as attr
from otel_agent.settings import is_made_up
from otel_agent.tracing import propagation

if TYPE_CHECKING:
    import asyncio

    from otel_agent.tracing.budgets.budget import Budget
    from otel_agent.tracing.chat import Chat
    from otel_agent.tracing.tool import ToolCall


class Scope(NamedTuple):
    session: str | None = None
    chat: "Chat | None" = None
    tool: "ToolCall | None" = None  # of that chat
    in_daemon: bool = False  # a thread that is meant to run for ever
    budgets: "tuple[Budget, ...]" = ()  # of the `session` blocks around
    continues: bool = False  # a trace from elsewhere
    key: str | None = None  # the id of the key that the proxy issued to this client


class Owner(NamedTuple):
    """Whom a chat works for. A request joins only a chat with the same owner."""

    session: str
    user: str | None
    key: str | None


NOWHERE = Scope()
_scope = ContextVar("otel_agent.scope", default=NOWHERE)
latest_implicit_chat: "ContextVar[Chat | None]" = ContextVar(
    "otel_agent.latest_implicit_chat", default=None
)


def current() -> Scope:
    scope = _scope.get()
    if scope.chat and scope.chat.has_lapsed(scope.in_daemon):
        return Scope(scope.session, budgets=scope.budgets)
    return scope


def task() -> "asyncio.Task[Any] | None":
    tasks: Any = sys.modules.get("asyncio.tasks")  # a program without asyncio need not import it
    return (
        tasks.current_task()
        if hasattr(tasks, "current_task") and tasks.events._get_running_loop()
        else None
    )


def is_stop(error: BaseException | None) -> bool:
    cancelled = getattr(sys.modules.get("asyncio.exceptions"), "CancelledError", KeyboardInterrupt)
    return isinstance(error, (KeyboardInterrupt, cancelled))


def worker() -> int:
    """The task or thread that is running."""
    running = task()
    return id(running) if running else threading.get_ident()


class _WorkerToken:
    def __init__(self, worker_id: int) -> None:
        self.worker_id = worker_id


_worker_token: ContextVar[_WorkerToken | None] = ContextVar("otel_agent.worker", default=None)


def worker_token() -> object:
    """Return an object that stands for the running task or thread. Unlike an id, a later one never gets the same."""
    token, worker_id = _worker_token.get(), worker()
    if token is None or token.worker_id != worker_id:
        token = _WorkerToken(worker_id)
        _worker_token.set(token)
    return token


def as_new_worker(job: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Run a job of a thread pool. The thread's next job may be for somebody else."""
    _worker_token.set(None)
    return job(*args, **kwargs)


class Ambient(NamedTuple):
    """Our scope and OpenTelemetry's context, which move together.

    They are set and never reset: a token fails in another thread, where a generator may well resume.
    """

    scope: Scope
    context: context.Context

    @staticmethod
    def here() -> "Ambient":
        return Ambient(_scope.get(), context.get_current())

    @staticmethod
    def under(span: trace.Span, scope: Scope) -> "Ambient":
        return Ambient(scope, trace.set_span_in_context(span))

    def enter(self) -> "Ambient":
        """Make this ambient the current one, and return the one that was."""
        previous = Ambient(_scope.get(), context.get_current())
        _scope.set(self.scope)
        context.attach(self.context)
        return previous

    def leave(self, previous: "Ambient") -> None:
        """End a `with` block, which in a generator can happen somewhere else than it began."""
        if _scope.get() is self.scope:
            _scope.set(previous.scope)
        if context.get_current() is self.context:
            context.attach(previous.context)


def parent_in(chat: "Chat | None", span: trace.SpanContext | None = None) -> trace.SpanContext:
    """The parent for a new span: the current span, but never outside its chat's trace."""
    if span is None:
        span = trace.get_current_span().get_span_context()
        scope = _scope.get()
        if chat is None and scope.chat and scope.chat.span.context.trace_id == span.trace_id:
            return trace.INVALID_SPAN_CONTEXT  # the chat has lapsed, and its trace with it
    if chat and (chat is not current().chat or span.trace_id != chat.span.context.trace_id):
        return chat.span.context
    return span


def shared_attributes(session: str, chat: "Chat | None") -> dict[str, object]:
    """What every span carries, so that each one makes sense alone."""
    if chat:
        return chat.shared.copy()
    shared: dict[str, object] = {attr.SESSION: session} | (
        {} if is_made_up(session) else {attr.CONVERSATION: session}
    )
    if (given := propagation.block_labels()) and attr.USER in given:
        shared[attr.USER] = given[attr.USER]
    return shared


def labels(chat: "Chat | None") -> Mapping[str, object]:
    """The user and the attributes that a new chat inherits, from this chat or from a `session` block inside it."""
    block = propagation.block_labels()
    return chat.labels if chat and (block is None or block is chat.block_labels) else block or {}
