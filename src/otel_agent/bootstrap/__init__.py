"""`init`, `flush` and `shutdown`: the one place that wires the parts together."""

import atexit
import contextlib
import dataclasses
import functools
import importlib
import os
import sys
import time
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING

from opentelemetry import trace

from otel_agent import capture, settings
from otel_agent.base import native, patching
from otel_agent.base.guard import configure_log, guard, logger, warn_once
from otel_agent.base.import_hooks import after_import
from otel_agent.capture import exits
from otel_agent.outputs.span_queue import Batching, SpanQueue
from otel_agent.rules.limits import Limits, checked
from otel_agent.rules.replay import RecordedAnswer, Replay
from otel_agent.settings import values
from otel_agent.spans import SpanData
from otel_agent.tracing import admission, state
from otel_agent.tracing.budgets import run_budgets
from otel_agent.tracing.budgets.period_budgets import PeriodBudgets, Reader
from otel_agent.tracing.implicit_chats import ImplicitChats
from otel_agent.tracing.state import Recorder

if TYPE_CHECKING:
    from otel_agent.outputs.otlp.processor import OtlpProcessor

log = logger("bootstrap")

# How long an output may stand still before we stop waiting for it
_STORE_PATIENCE = 12.0
_EXPORT_PATIENCE = 1.5
_WORKER_PATIENCE = 1.0
_LOCK_SECONDS = 3  # the queue tries again, but a program that is exiting should hear of it soon
_LINGER_UNDER_BUDGETS = 0.01
# A program that imports one of these is about to call a model.
_MODEL_LIBRARIES = (
    *(
        "openai",
        "anthropic",
        "google.genai",
        "groq",
        "mistralai",
        "ollama",
        "litellm",
        "cohere",
        "together",
    ),
    *(
        "cerebras.cloud.sdk",
        "langchain_core",
        "llama_index.core",
        "pydantic_ai",
        "smolagents",
        "dspy",
        "strands",
    ),
)


class _Recording:
    def __init__(
        self, chosen: settings.Settings, provider: trace.TracerProvider | None, automatic: bool
    ) -> None:
        self.settings, self.provider, self.automatic = chosen, provider, automatic
        periods = PeriodBudgets(chosen.budgets, self._open_spending) if chosen.budgets else None
        recorder = self.recorder = Recorder(chosen, provider, self._connect, self._join, periods)
        recorder.implicit = ImplicitChats(chosen.idle_seconds, recorder.note_lost_tool_call)
        self.recorder.load_outputs = self._load_outputs
        self.store: SpanQueue | None = None
        self.events: SpanQueue | None = None
        self.otlp: OtlpProcessor | None = None
        self.opened = self.only_hooks = False

    def _load_outputs(self) -> None:
        if db := self.settings.db:
            importlib.import_module("otel_agent.outputs.store_output")
            importlib.import_module("otel_agent.store.db.database").open_database(
                db
            )  # its driver, but no file
        if self.settings.events:
            importlib.import_module("otel_agent.outputs.events_output")
        if self.settings.exports_otlp:
            importlib.import_module("otel_agent.outputs.otlp.processor")
            importlib.import_module("otel_agent.outputs.otlp.transports").preload(self.settings)

    def _open_spending(self) -> Reader:
        from otel_agent.analysis.reports.budgets import LiveSpending

        return LiveSpending(self.settings.db, self.settings.budgets, _LOCK_SECONDS)

    def _connect(self, active: Recorder) -> None:
        chosen = self.settings
        setup = (chosen, active.redactor)
        # Other programs learn from the store what this one has spent of the budgets.
        batching = Batching(linger_seconds=_LINGER_UNDER_BUDGETS) if chosen.budgets else Batching()
        queue = functools.partial(SpanQueue, batching=batching, on_thread_start=self._in_worker)
        if db := chosen.db:
            from otel_agent.outputs.store_output import StoreOutput

            self.store = queue(
                "store", lambda: StoreOutput(db, *setup, active.session, _LOCK_SECONDS)
            )
            active.count_loss = self.store.count_loss
            # Python's finalizers fail at exit if another thread adds one meanwhile, as connecting does.
            weakref.finalize(self, int).detach()  # which registers them, so that we come first
            atexit.register(self.store.settle, _WORKER_PATIENCE)
        if path := chosen.events:
            from otel_agent.outputs.events_output import EventsOutput

            self.events = queue(
                "events file", lambda: EventsOutput(path, *setup, active.session), tries=1
            )
        if outputs := [output for output in (self.store, self.events) if output]:

            def put(span: SpanData, size: int) -> None:
                for output in outputs:
                    output.put(span, size, span.content.size if span.content else 0)

            active.store = put
        if chosen.exports_otlp:
            from otel_agent.outputs.otlp.processor import OtlpProcessor

            self.otlp = OtlpProcessor(chosen, self._in_worker)
            active.own_tracer = self.otlp.own_tracer(chosen)

    def _join(self, provider: trace.TracerProvider) -> None:
        log.info("joined the application's tracer provider")
        if add_span_processor := getattr(provider, "add_span_processor", None):
            from opentelemetry.sdk.trace import SpanProcessor

            from otel_agent.tracing.application_spans import ApplicationSpans

            class FlushWithProvider(SpanProcessor):
                """Serverless handlers end by flushing their provider."""

                def force_flush(self, timeout_millis: int = 30000) -> bool:
                    return flush(timeout_millis / 1000)

            add_span_processor(FlushWithProvider())
            if self.settings.db:
                add_span_processor(ApplicationSpans(self.recorder))
            if self.otlp:
                self.otlp.provider = provider
                add_span_processor(self.otlp)

    @property
    def queues(self) -> list[SpanQueue]:
        return [
            queue for queue in (self.store, self.events, self.otlp and self.otlp.queue) if queue
        ]

    def _in_worker(self) -> None:
        """A child process runs no atexit handlers, and a Pool kills its own once it has their results."""
        multiprocessing = sys.modules.get("multiprocessing")
        if multiprocessing and multiprocessing.parent_process():
            sys.modules["multiprocessing.util"].Finalize(None, _stop, exitpriority=-100)
            if multiprocessing.current_process().daemon:
                self.recorder.settle = self._settle

    def _settle(self) -> None:
        for queue in self.queues:
            queue.secure(_WORKER_PATIENCE)

    def open_store(self) -> None:
        """A program that flushes expects a store, even with nothing in it."""
        self.recorder.warm_up()
        if self.store and not self.opened:
            self.opened = True
            self.store.put(None)

    def close(self) -> None:
        self.recorder.interrupt_all()
        if self.store:
            atexit.unregister(self.store.settle)
            self.store.close(_STORE_PATIENCE)
        if self.events:
            self.events.close(_EXPORT_PATIENCE)
        if self.otlp:
            self.otlp.queue.close(_EXPORT_PATIENCE)


_recording: _Recording | None = None
_lock = native.RLock()


def init(
    *,
    db: str | os.PathLike[str] | None = None,
    otlp_endpoint: str | None = None,
    service_name: str | None = None,
    session: str | None = None,
    content: bool | None = None,
    limits: Limits | None = None,
    tracer_provider: trace.TracerProvider | None = None,
) -> None:
    """Start recording. A bad argument raises ValueError.

    An argument overrides the environment, and the environment overrides otel-agent.toml. `db="none"` keeps no store.
    `limits` apply to each request. Pass `tracer_provider` only if yours is not the global one.
    A second call can add limits or switch `content` off. It changes nothing else, and warns if its arguments differ.
    It raises RuntimeError if a limit that you set cannot be read. With limits or a replay, it raises RuntimeError
    or ReplayError if an HTTP client's version cannot be hooked.
    """
    arguments = {"db": db, "otlp_endpoint": otlp_endpoint, "service_name": service_name}
    chosen = settings.load(arguments | {"session": session, "content": content})
    chosen.own_limits = checked(limits)
    with guard, _lock:
        current = _recording
        if current and (current.settings, current.provider) == (chosen, tracer_provider):
            current.automatic = False
        elif current is None or current.automatic:
            _stop()
            _start(chosen, tracer_provider, automatic=False)
        elif tracer_provider or limits or "argument" in chosen.sources.values():
            warn_once(
                "of a second init(), only limits and content=False apply; for the rest, call shutdown() first"
            )
            _add_protection(current.recorder, chosen)
    admission.require_hooks()
    if state.active:
        admission.require_readable_limits(state.active)
    _load()


def _add_protection(recorder: Recorder, later: settings.Settings) -> None:
    """Apply the part of a second `init` that must not be ignored."""
    if later.own_limits:
        recorder.ledger.add_for_each_chat(later.own_limits)
    if not later.content:
        recorder.settings.content = recorder.settings.export_content = False


def flush(timeout: float = 10.0) -> bool:
    """Wait until every span that has ended is in the store, for at most `timeout` seconds.

    It returns False at the timeout, or if the store cannot be written. It also gives OTLP up to 1.5 seconds to send
    what it has queued. That decides the result only when there is no store.
    """
    with guard:
        deadline = time.monotonic() + timeout
        if (current := _recording) is None:
            return True
        current.open_store()
        if current.events:
            current.events.flush(min(deadline - time.monotonic(), _EXPORT_PATIENCE))
        if not current.settings.db:
            return current.otlp is None or current.otlp.queue.flush(deadline - time.monotonic())
        committed = current.store is not None and current.store.flush(deadline - time.monotonic())
        if current.otlp:
            current.otlp.queue.flush(min(deadline - time.monotonic(), _EXPORT_PATIENCE))
        return committed
    return False


def shutdown() -> None:
    """Stop recording, write what is left and remove the hooks. This also happens by itself at exit."""
    with guard, _lock:
        if _recording:
            _recording.open_store()
        _stop()
        if state.replay:
            _only_hooks()


def start_automatically(*, anew: bool = False) -> None:
    """For the `.pth` file and `opentelemetry-instrument`. A later `init` with other settings takes over."""
    with guard, _lock:
        if anew:
            _stop()
        if _recording is None or _recording.only_hooks:
            _stop()
            _start(settings.load(), None, automatic=True)
    admission.require_hooks()
    for name in _MODEL_LIBRARIES:
        after_import(name, _load)


def _load(_: object = None) -> None:
    with guard:
        if active := state.active:
            active.load()


@contextlib.contextmanager
def apart(chosen: settings.Settings) -> Iterator[None]:
    """Record with these settings for a while. Whatever was recording goes on afterwards."""
    with _lock:
        earlier = _recording
        _start(chosen, None, automatic=False)
    try:
        yield
    finally:
        with _lock:
            _stop()
            if earlier:
                _resume(earlier)


@contextlib.contextmanager
def replaying(player: Replay) -> Iterator[None]:
    with _lock:
        is_hooked_for_it = _recording is None
        if is_hooked_for_it:
            _only_hooks()
        earlier, state.replay = state.replay, player
    try:
        admission.require_hooks()
        yield
    finally:
        with _lock:
            state.replay = earlier
            if is_hooked_for_it and _recording and _recording.only_hooks:
                _stop()


def _only_hooks(chosen: settings.Settings | None = None) -> None:
    """Follow the program's calls for the sake of limits or a replay, and record them nowhere."""
    if chosen is None:
        chosen = settings.load()
        chosen.budgets = []  # they are for programs that record
    unrecorded = dataclasses.replace(chosen, db=None, otlp_endpoint=None, events=None)
    _begin(unrecorded, trace.NoOpTracerProvider(), automatic=True).only_hooks = True


def _hook_for_limits() -> None:
    with _lock:
        if _recording is None:
            _only_hooks()


def replay_of(source: str, db: str | None, by_order: bool, *, goes_live: bool = False) -> Replay:
    def load() -> list[RecordedAnswer]:
        from otel_agent.analysis.files import recordings

        return recordings.answers(source, db, only_whole=goes_live)

    name = os.path.basename(source) if os.path.isfile(source) else f"session {source}"
    return Replay(name, load, by_order=by_order, goes_live=goes_live)


class Instrumentor:
    """What `opentelemetry-instrument` loads. Its base class would pin the version of the user's SDK."""

    def instrument(self, **_: object) -> None:
        if os.environ.get("OTEL_AGENT_ENABLED", "").strip().lower() not in values.NO:
            start_automatically()

    def uninstrument(self, **_: object) -> None:
        shutdown()


def _start(
    chosen: settings.Settings, provider: trace.TracerProvider | None, *, automatic: bool
) -> None:
    configure_log(chosen.log or {}, chosen.log_file)
    if chosen.replay and state.replay is None:
        resumes = bool(os.environ.get(settings.RESUME_VARIABLE))
        state.replay = replay_of(
            chosen.replay, chosen.db, chosen.replay_by_order, goes_live=resumes
        )
    if not settings.sdk_disabled():
        _begin(chosen, provider, automatic=automatic)
        return
    log.info("not recording: OTEL_SDK_DISABLED is true")
    if chosen.has_limits or state.replay or run_budgets.inherited():
        _only_hooks(chosen)


def _begin(
    chosen: settings.Settings, provider: trace.TracerProvider | None, *, automatic: bool
) -> _Recording:
    for problem in chosen.problems:
        warn_once(problem)
    log.info("recording to %s", settings.without_password(chosen.db or "no store"))
    if not chosen.exports_otlp:
        log.info(
            "skipped OTLP: %s",
            "OTEL_TRACES_EXPORTER omits it" if chosen.otlp_endpoint else "no endpoint is set",
        )
    recording = _Recording(chosen, provider, automatic)
    _resume(recording)
    return recording


def _resume(recording: _Recording) -> None:
    global _recording
    _recording, state.active = recording, recording.recorder
    patching.on_missing = admission.require_hooks
    capture.install()
    exits.install(_stopped)
    atexit.register(_stop)


def _stop() -> None:
    """A second signal can bring us here again in the middle. That call finishes the work."""
    global _recording
    with guard, _lock:
        current, state.active = _recording, None
        if current is None:
            return
        try:
            current.close()
        finally:
            _recording = None
            atexit.unregister(_stop)
            patching.unpatch_all()


@contextlib.contextmanager
def _stopped() -> Iterator[None]:
    """The process may live on after all, as the first one in a container does."""
    current = _recording
    with contextlib.suppress(
        KeyboardInterrupt, SystemExit
    ):  # from a second signal, which must not cancel the exit
        _stop()
    try:
        yield
    finally:
        with guard, _lock:
            if current and _recording is None:
                _start(current.settings, current.provider, automatic=current.automatic)


def _after_fork() -> None:
    global _lock
    _lock = native.RLock()
    if current := _recording:
        current.recorder.after_fork()
        for queue in current.queues:
            queue.after_fork()


state.hook_for_limits = _hook_for_limits
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
