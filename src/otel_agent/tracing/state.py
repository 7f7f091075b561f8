"""The state of recording. `bootstrap` makes it, and everything else finds it in `active`."""

import contextlib
import importlib
import os
import random
import threading
import typing
from collections.abc import Callable

from opentelemetry import trace

from otel_agent.base import attributes, native, pseudonyms
from otel_agent.base.guard import guard, warn_once
from otel_agent.base.redaction import Redactor
from otel_agent.rules.replay import Replay
from otel_agent.settings import Settings, is_made_up, new_session_id
from otel_agent.spans import SpanData
from otel_agent.tracing import propagation
from otel_agent.tracing.background import BackgroundCalls
from otel_agent.tracing.budgets.estimates import Estimator
from otel_agent.tracing.budgets.ledger import Ledger
from otel_agent.tracing.budgets.period_budgets import PeriodBudgets
from otel_agent.tracing.exported_content import ExportedContent
from otel_agent.tracing.paused_chats import PausedChats
from otel_agent.tracing.scope import Owner, Scope

if typing.TYPE_CHECKING:
    from otel_agent.pricing.prices import Prices
    from otel_agent.pricing.providers import Providers
    from otel_agent.tracing.implicit_chats import ImplicitChats
    from otel_agent.tracing.metrics import Metrics


class Ids:
    """An IdGenerator apart from the `random` module's: a program may seed that, and counts on its sequence."""

    def __init__(self) -> None:
        self.random = random.Random()

    def generate_span_id(self) -> int:
        return self.random.getrandbits(64) or 1

    def generate_trace_id(self) -> int:
        return self.random.getrandbits(128) or 1

    def is_trace_id_random(self) -> bool:
        return False


ids = Ids()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=ids.random.seed)


_MAX_IMPORT_SECONDS = 10  # in case it needs a module that our caller is in the middle of importing


def _undisturbed(imports: Callable[[], None]) -> None:
    """Ctrl-C in the middle of an import would leave that library broken, for the program too.

    So a thread does it, which gets no signals. We wait, or it could collide with a fork or the exit.
    """

    def load() -> None:
        with contextlib.suppress(Exception):  # it will come up again
            imports()

    if threading.current_thread() is threading.main_thread():
        thread = threading.Thread(target=load, name="otel-agent-imports", daemon=True)
        with contextlib.suppress(RuntimeError):  # Python is exiting
            thread.start()
        if thread.ident:
            thread.join(_MAX_IMPORT_SECONDS)
    else:
        load()


class Unfinished(typing.Protocol):
    @property
    def is_busy(self) -> bool:
        """Whether work is in flight that would be lost if the program were ended."""

    def interrupt(self) -> None:
        """End now, because recording is about to stop."""


class Recorder:
    prices: "Prices"
    implicit: "ImplicitChats"  # `bootstrap` sets it, since that module imports this one
    providers: "Providers"
    metrics: "Metrics"
    estimator: Estimator

    def __init__(
        self,
        settings: Settings,
        provider: trace.TracerProvider | None,
        connect: Callable[["Recorder"], None],
        join: Callable[[trace.TracerProvider], None],
        periods: PeriodBudgets | None,
    ) -> None:
        """`connect` sets up the outputs on first use; `join` is told of each provider of the application's."""
        self.settings = settings
        self.redactor = Redactor(settings.redact)
        self.exported_content = ExportedContent(self.redactor)
        self.session = settings.session or new_session_id()
        self.ledger = Ledger(settings, periods)
        self.store: Callable[[SpanData, int], None] = lambda span, size: None
        self.count_loss: Callable[[str], None] = lambda cause: None
        self.own_tracer: trace.Tracer | None = (
            None  # for OTLP while the application has no provider
        )
        self.unfinished: dict[Unfinished, None] = {}
        self.background, self.paused = BackgroundCalls(settings.idle_seconds), PausedChats()
        self.load_outputs: Callable[[], None] = lambda: None  # what `connect` will need
        self.ready = self._is_loaded = False
        self.settle: Callable[[], None] | None = None  # called whenever nothing is running any more
        self.refused_at: float | None = None  # if no call has gone through since
        self.refuse_usage_option: set[tuple[str, int | None]] = set()  # hosts and ports
        self.root_chats = 0  # begun so far
        self.forks = 0  # between the process that started recording and this one
        self._given_provider, self._found_none = provider, False
        self._app_tracer: trace.Tracer | None = None
        self._connect, self._join = connect, join
        self._lock = native.RLock()

    def load(self) -> None:
        """Import the heavy parts. This belongs at start-up, since later it would stall an event loop."""

        def imports() -> None:
            importlib.import_module("otel_agent.tracing.metrics")
            importlib.import_module("otel_agent.pricing.prices").prepare()
            self.load_outputs()

        if not self._is_loaded:
            self._is_loaded = True
            _undisturbed(imports)
        if self.ledger.periods:
            self.ledger.periods.start()

    def warm_up(self) -> None:
        """When the first span starts. By then the program has set its environment variables."""
        self.load()
        with self._lock:
            if self.ready:
                return
            from otel_agent.pricing import prices, providers
            from otel_agent.tracing.metrics import Metrics

            self.prices = prices.Prices(self.settings.prices)
            self.estimator = Estimator(self.prices)
            self.providers = providers.Providers(self.settings.providers)
            self.metrics = Metrics()
            self.redactor.learn_environment()
            with guard:
                self._connect(self)
            self.ready = True

    def tracer(self) -> trace.Tracer | None:
        """Where else spans go. We never set the global provider, so the application still can, at any time."""
        if self._app_tracer is None:
            # The public way searches the environment each time, which once is enough for.
            if self._found_none and getattr(trace, "_TRACER_PROVIDER", True) is None:
                return self.own_tracer
            provider = self._given_provider or trace.get_tracer_provider()
            if type(provider) in (trace.ProxyTracerProvider, trace.NoOpTracerProvider):
                self._found_none = True
                return self.own_tracer
            with self._lock:
                if self._app_tracer is None:
                    self._join(provider)
                    tracer = provider.get_tracer(attributes.SCOPE)
                    # With a seeded program, the SDK's ids would repeat and a second run would pass for the first.
                    if type(getattr(tracer, "id_generator", None)).__name__ == "RandomIdGenerator":
                        vars(tracer)["id_generator"] = ids
                    self._app_tracer = tracer
        return self._app_tracer

    def stored_id(self, identifier: str) -> str:
        """Return a user's or a session's id as it is recorded: without secrets, and yet apart from all others."""
        return pseudonyms.stored_id(identifier, self.redactor.text)

    def session_in(self, scope: Scope) -> str:
        named = scope.session or propagation.carried_session()
        return self.stored_id(named) if named else self.session

    def owner_in(self, scope: Scope) -> Owner:
        labels = propagation.block_labels()
        return Owner(
            self.session_in(scope), labels.get(attributes.USER) if labels else None, scope.key
        )

    def is_named(self, owner: Owner) -> bool:
        """Whether the program has said whose work this is. Strangers may share a process's session, or a key."""
        has_own_session = owner.session != self.session and not is_made_up(owner.session)
        return has_own_session or owner.user is not None

    def note_loss(self, cause: str) -> None:
        """Count a span or an attribute that there was no room for, so that `doctor` and `check` report it."""
        warn_once(f"a part of the trace is not stored, because {cause}")
        self.count_loss(cause)

    def note_lost_tool_call(self) -> None:
        self.note_loss("too many tool calls were waiting for their results")

    def interrupt_all(self) -> None:
        for unfinished in reversed(list(self.unfinished)):  # the innermost started last
            with guard:
                unfinished.interrupt()
        self.background.close()
        self.implicit.close()
        if self.ledger.periods:
            self.ledger.periods.close()

    def after_fork(self) -> None:
        """What was running belongs to the parent process, which will end it."""
        self._lock = native.RLock()
        self.unfinished = {}
        self.background, self.paused = BackgroundCalls(self.settings.idle_seconds), PausedChats()
        self.forks += 1
        self.settle = None
        self.session = self.settings.session or new_session_id()
        self.implicit = type(self.implicit)(self.settings.idle_seconds, self.note_lost_tool_call)
        self.ledger.after_fork()


active: Recorder | None = None
# Not the recorder's, since no `init` or `shutdown` may let a call out
replay: Replay | None = None
# `bootstrap` sets it. It makes a recorder that has no outputs, if there is none.
hook_for_limits: Callable[[], None] | None = None


def ready() -> Recorder | None:
    """The active recorder, warmed up."""
    recorder = active
    if recorder and not recorder.ready:
        recorder.warm_up()
    return recorder


def ready_for_limits() -> Recorder | None:
    """Like `ready`, for code that has limits. They must hold while recording is off too."""
    if active is None and hook_for_limits:
        hook_for_limits()
    return ready()
