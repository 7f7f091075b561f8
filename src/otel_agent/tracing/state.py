"""The state of recording. `bootstrap` makes a `Recorder`, and the rest finds it in `active`."""

import contextlib
import importlib
import os
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

from opentelemetry import trace

from otel_agent.base import attributes as attr
from otel_agent.base import native
from otel_agent.base.guard import guard
from otel_agent.rules.replay import Replay
from otel_agent.settings import Settings, new_session_id
from otel_agent.tracing import propagation, scope
from otel_agent.tracing.background import BackgroundCalls
from otel_agent.tracing.budgets.estimates import Estimator
from otel_agent.tracing.budgets.ledger import Ledger
from otel_agent.tracing.budgets.period_budgets import PeriodBudgets
from otel_agent.tracing.chat import Chat
from otel_agent.tracing.id_generator import IdGenerator
from otel_agent.tracing.implicit.chats import ImplicitChats
from otel_agent.tracing.owners import Owner
from otel_agent.tracing.paused_chats import PausedChats
from otel_agent.tracing.scope import Scope
from otel_agent.tracing.sink import Outputs, SpanSink, Unfinished

if TYPE_CHECKING:  # these are slow to import, so `Recorder.load` does it
    from otel_agent.pricing.prices import Prices
    from otel_agent.pricing.providers import Providers
    from otel_agent.tracing.metrics import Metrics

# The importing thread may need a module that our caller is in the middle of importing.
_MAX_IMPORT_SECONDS = 10

ids = IdGenerator()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=ids.random.seed)


class Recorder:
    """Everything that lasts from `init` until `shutdown`.

    It starts in three steps. Making it is cheap. `load` does the heavy imports. `warm_up` connects
    the outputs, when the first span starts.
    """

    # `warm_up` sets these.
    prices: "Prices"
    providers: "Providers"
    metrics: "Metrics"
    estimator: Estimator

    def __init__(
        self,
        settings: Settings,
        outputs: Outputs,
        *,
        provider: trace.TracerProvider | None,
        periods: PeriodBudgets | None,
    ) -> None:
        self.settings = settings
        self.sink = SpanSink(settings, outputs, ids, provider)
        self.redactor = self.sink.redactor
        self.ledger = Ledger(settings, periods)
        self.unreadable_limit = settings.unreadable_limit  # which every call asks for
        self.refused_at: float | None = None  # if no call has gone through since
        # The hosts and ports that reject a request for a stream's usage
        self.servers_refusing_usage_option: set[tuple[str, int | None]] = set()
        self.is_warm = False
        self._is_loaded = False
        self._start_in_this_process()

    def _start_in_this_process(self) -> None:
        """Make the state that a forked child does not share with its parent."""
        idle_seconds = self.settings.idle_seconds
        self.session = self.settings.session or new_session_id()
        self.implicit = ImplicitChats(
            idle_seconds=idle_seconds, process_session=self.session, note_loss=self.sink.note_loss
        )
        self.background = BackgroundCalls(idle_seconds)
        self.paused = PausedChats()
        self._lock = native.RLock()

    def after_fork(self) -> None:
        """Forget what was running. It belongs to the parent process, which will end it."""
        self.sink.after_fork()
        self._start_in_this_process()
        self.ledger.after_fork()

    def load(self) -> None:
        """Import the heavy parts. This belongs at start-up: later it would stall an event loop."""
        if not self._is_loaded:
            self._is_loaded = True
            _run_shielded_from_signals(self._import_heavy_parts)
        if self.ledger.periods:
            self.ledger.periods.start()

    def _import_heavy_parts(self) -> None:
        with contextlib.suppress(Exception):  # it will come up again in `warm_up`
            importlib.import_module("otel_agent.tracing.metrics")
            importlib.import_module("otel_agent.pricing.prices").prepare()
            self.sink.outputs.load()

    def warm_up(self) -> None:
        """Get ready for the first span. By then the program has set its environment variables."""
        self.load()
        with self._lock:
            if self.is_warm:
                return
            from otel_agent.pricing import prices, providers
            from otel_agent.tracing.metrics import Metrics

            self.prices = prices.Prices(self.settings.prices)
            self.estimator = Estimator(self.prices)
            self.providers = providers.Providers(self.settings.providers)
            self.metrics = Metrics()
            self.redactor.learn_environment()
            with guard:
                self.sink.outputs.connect(self.redactor, lambda: self.session)
            self.is_warm = True

    def close(self) -> None:
        """End everything that is running or waiting, because recording stops."""
        for unfinished in reversed(list(self.unfinished)):  # the innermost started last
            with guard:
                unfinished.interrupt()
        self.background.close()
        self.implicit.close()
        if self.ledger.periods:
            self.ledger.periods.close()

    @property
    def unfinished(self) -> dict[Unfinished, None]:
        """The chats, tool calls and HTTP exchanges that are running."""
        return self.sink.unfinished

    def tracer(self) -> trace.Tracer | None:
        """Return the tracer through which spans are exported, if they are."""
        return self.sink.tracer()

    def stored_id(self, identifier: str) -> str:
        """Return a user's or a session's id as it is recorded."""
        return self.sink.stored_id(identifier)

    def session_in(self, here: Scope) -> str:
        """Return the session that the scope or the baggage names, or else the process's own."""
        if replay and replay.mode.new_session:
            return self.stored_id(replay.mode.new_session)
        named = here.session or propagation.carried_session()
        if named:
            return self.stored_id(named)
        return self.session

    def owner_in(self, here: Scope) -> Owner:
        """Return the owner of a chat that starts now in this scope."""
        labels = propagation.block_labels()
        user = labels.get(attr.USER) if labels else None
        return Owner(self.session_in(here), user, here.key)

    def shared_attributes(self, chat: Chat | None) -> dict[str, object]:
        """Return the attributes that every span has in this chat, or here outside any chat."""
        if chat:
            return chat.shared.copy()
        return self.owner_in(scope.current()).attributes()


def _run_shielded_from_signals(imports: Callable[[], None]) -> None:
    """Run imports on a thread that gets no signals, and wait for it.

    Ctrl-C in the middle of an import would leave that library broken, for the program too. Without
    the wait, the imports could collide with a fork or the exit.
    """
    if threading.current_thread() is not threading.main_thread():
        imports()
        return
    thread = threading.Thread(target=imports, name="otel-agent-imports", daemon=True)
    with contextlib.suppress(RuntimeError):  # Python is exiting
        thread.start()
    if thread.ident:
        thread.join(_MAX_IMPORT_SECONDS)


active: Recorder | None = None
# This is not the recorder's, since no `init` or `shutdown` may let a call out of a replay.
replay: Replay | None = None
# `bootstrap` sets this. It starts a recorder that has no outputs, if none is active.
start_for_limits: Callable[[], None] | None = None


def ready() -> Recorder | None:
    """Return the active recorder, warmed up."""
    recorder = active
    if recorder and not recorder.is_warm:
        recorder.warm_up()
    return recorder


def ready_for_limits() -> Recorder | None:
    """Return a warm recorder for code that has limits. They must hold while recording is off."""
    if active is None and start_for_limits:
        start_for_limits()
    return ready()
