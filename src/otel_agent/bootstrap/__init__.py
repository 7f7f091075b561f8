"""`init`, `flush` and `shutdown`: the one place that wires the parts together.

At most one recording is current. It joins a `Recorder`, which makes spans, to the outputs in
`queued_outputs`, and keeps our hooks installed in other libraries.
"""

import atexit
import contextlib
import dataclasses
import os
import time
from collections.abc import Iterator

from opentelemetry import trace

from otel_agent import capture, settings
from otel_agent.base import native, patching
from otel_agent.base.guard import configure_log, guard, logger, warn_once
from otel_agent.base.import_hooks import after_import
from otel_agent.bootstrap.queued_outputs import STORE_LOCK_SECONDS, QueuedOutputs
from otel_agent.capture import exits
from otel_agent.rules.limits import Limits, checked
from otel_agent.rules.replay import RecordedAnswer, Replay, ReplayMode
from otel_agent.settings import Settings, values
from otel_agent.tracing import admission, state
from otel_agent.tracing.budgets import run_budgets
from otel_agent.tracing.budgets.period_budgets import PeriodBudgets, SpendingReader
from otel_agent.tracing.state import Recorder

log = logger("bootstrap")

# A program that imports one of these is about to call a model.
_MODEL_LIBRARIES = (
    "openai",
    "anthropic",
    "google.genai",
    "groq",
    "mistralai",
    "ollama",
    "litellm",
    "cohere",
    "together",
    "cerebras.cloud.sdk",
    "langchain_core",
    "llama_index.core",
    "pydantic_ai",
    "smolagents",
    "dspy",
    "strands",
)


class _Recording:
    """A recorder with its outputs, and how it was started."""

    def __init__(
        self,
        chosen: Settings,
        provider: trace.TracerProvider | None,
        *,
        is_automatic: bool,
        is_hooks_only: bool = False,
    ) -> None:
        self.settings = chosen
        self.provider = provider
        self.is_automatic = is_automatic  # no `init` asked for it, so an `init` may replace it
        self.is_hooks_only = is_hooks_only  # it has no outputs, and only serves limits or a replay
        self.outputs = QueuedOutputs(chosen, flush=flush, stop=_stop)
        periods = None
        if chosen.budgets:
            periods = PeriodBudgets(chosen.budgets, self._open_spending_reader)
        self.recorder = Recorder(chosen, self.outputs, provider=provider, periods=periods)

    def _open_spending_reader(self) -> SpendingReader:
        from otel_agent.analysis.usage.budgets import LiveSpending

        return LiveSpending(self.settings.db, self.settings.budgets, STORE_LOCK_SECONDS)

    def open_store(self) -> None:
        """Create the store. A program that flushes expects one, even with nothing in it."""
        self.recorder.warm_up()
        self.outputs.open_store()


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

    An argument overrides the environment, and the environment overrides otel-agent.toml.
    `db="none"` keeps no store. `limits` apply to each request. Pass `tracer_provider` only if yours
    is not the global one.

    A second call can add limits or switch `content` off. It changes nothing else, and warns if its
    arguments differ.

    It raises RuntimeError if a limit that you set cannot be read. With limits or a replay, it
    raises RuntimeError or ReplayError if an HTTP client's version cannot be hooked.
    """
    arguments = {
        "db": db,
        "otlp_endpoint": otlp_endpoint,
        "service_name": service_name,
        "session": session,
        "content": content,
    }
    chosen = settings.load(arguments)
    chosen.own_limits = checked(limits)
    with guard, _lock:
        current = _recording
        if current and current.settings == chosen and current.provider == tracer_provider:
            current.is_automatic = False
        elif current is None or current.is_automatic:
            _stop()
            _start(chosen, tracer_provider, is_automatic=False)
        elif tracer_provider or limits or "argument" in chosen.sources.values():
            _apply_second_init(current.recorder, chosen)
    admission.require_hooks()
    if state.active:
        admission.require_readable_limits(state.active)
    _load_heavy_parts()


def _apply_second_init(recorder: Recorder, later: Settings) -> None:
    """Apply the part of a second `init` that protects the user, and warn of the rest."""
    warn_once(
        "of a second init(), only limits and content=False apply; "
        "for the rest, call shutdown() first"
    )
    if later.own_limits:
        recorder.ledger.add_for_each_chat(later.own_limits)
    if not later.content:
        recorder.settings.content = False
        recorder.settings.export_content = False


def flush(timeout: float = 10.0) -> bool:
    """Wait until every span that has ended is in the store, for at most `timeout` seconds.

    It returns False at the timeout, or if the store cannot be written. It also gives OTLP up to
    1.5 seconds to send what it has queued. That decides the result only when there is no store.
    """
    with guard:
        deadline = time.monotonic() + timeout
        current = _recording
        if current is None:
            return True
        current.open_store()
        return current.outputs.flush(deadline)
    return False


def shutdown() -> None:
    """Stop recording, write what is left and remove the hooks. This also happens at exit."""
    with guard, _lock:
        if _recording:
            _recording.open_store()
        _stop()
        if state.replay:  # no call may get out of it
            _start_hooks_only()


def start_automatically(*, anew: bool = False) -> None:
    """Start recording without `init`, for the `.pth` file and `opentelemetry-instrument`.

    A later `init` with other settings takes over. With `anew`, this replaces any recording.
    """
    with guard, _lock:
        if anew or _recording is None or _recording.is_hooks_only:
            _stop()
            _start(settings.load(), None, is_automatic=True)
    admission.require_hooks()
    for name in _MODEL_LIBRARIES:
        after_import(name, _load_heavy_parts)


class Instrumentor:
    """What `opentelemetry-instrument` loads.

    It does not inherit from OpenTelemetry's class, which would pin the version of the user's SDK.
    """

    def instrument(self, **_: object) -> None:
        if os.environ.get("OTEL_AGENT_ENABLED", "").strip().lower() not in values.NO:
            start_automatically()

    def uninstrument(self, **_: object) -> None:
        shutdown()


@contextlib.contextmanager
def separate_recording(chosen: Settings) -> Iterator[None]:
    """Record with these settings for a while. Whatever was recording goes on afterwards."""
    with _lock:
        earlier = _recording
        _start(chosen, None, is_automatic=False)
    try:
        yield
    finally:
        with _lock:
            _stop()
            if earlier:
                _activate(earlier)


@contextlib.contextmanager
def replaying(player: Replay) -> Iterator[None]:
    """Answer the model calls in this block from a replay, even while recording is off."""
    with _lock:
        needs_own_hooks = _recording is None
        if needs_own_hooks:
            _start_hooks_only()
        earlier = state.replay
        state.replay = player
    try:
        admission.require_hooks()
        yield
    finally:
        with _lock:
            state.replay = earlier
            if needs_own_hooks and _recording and _recording.is_hooks_only:
                _stop()


def replay_of(source: str, db: str | None, mode: ReplayMode) -> Replay:
    """Return the replay of a file or a session. Its answers are read when they are first needed."""

    def load() -> list[RecordedAnswer]:
        from otel_agent.analysis.files import recorded_answers

        return recorded_answers.answers(source, db, mode)

    name = os.path.basename(source) if os.path.isfile(source) else f"session {source}"
    return Replay(name, load, mode)


def _replay_mode(chosen: Settings) -> ReplayMode:
    """Return the mode that the settings and `otel-agent run` ask for."""
    live_from = os.environ.get(settings.LIVE_FROM_VARIABLE)
    if live_from:
        session = os.environ.get(settings.VARIABLES["session"][0])
        return ReplayMode(by_order=True, live_from=int(live_from), new_session=session)
    resumes = bool(os.environ.get(settings.RESUME_VARIABLE))
    return ReplayMode(by_order=chosen.replay_by_order, resumes=resumes)


def _load_heavy_parts(_imported_module: object = None) -> None:
    with guard:
        recorder = state.active
        if recorder:
            recorder.load()


def _start(chosen: Settings, provider: trace.TracerProvider | None, *, is_automatic: bool) -> None:
    """Start a recording. If OTEL_SDK_DISABLED forbids that, limits and a replay still hold."""
    configure_log(chosen.log or {}, chosen.log_file)
    if chosen.replay and state.replay is None:
        state.replay = replay_of(chosen.replay, chosen.db, _replay_mode(chosen))
    if not settings.sdk_disabled():
        _log_settings(chosen)
        _activate(_Recording(chosen, provider, is_automatic=is_automatic))
        return
    log.info("not recording: OTEL_SDK_DISABLED is true")
    if chosen.has_limits or state.replay or run_budgets.inherited():
        _start_hooks_only(chosen)


def _start_hooks_only(chosen: Settings | None = None) -> None:
    """Follow the program's calls for the sake of limits or a replay, and record them nowhere."""
    if chosen is None:
        chosen = settings.load()
        chosen.budgets = []  # they are for programs that record
    unrecorded = dataclasses.replace(chosen, db=None, otlp_endpoint=None, events=None)
    _log_settings(unrecorded)
    provider = trace.NoOpTracerProvider()
    _activate(_Recording(unrecorded, provider, is_automatic=True, is_hooks_only=True))


def _start_for_limits() -> None:
    """Install the hooks for a chat or a session that has limits, if nothing is recording."""
    with _lock:
        if _recording is None:
            _start_hooks_only()


def _log_settings(chosen: Settings) -> None:
    """Warn of mistakes in the settings, and log where the spans will go."""
    for problem in chosen.problems:
        warn_once(problem)
    log.info("recording to %s", settings.without_password(chosen.db or "no store"))
    if chosen.exports_otlp:
        return
    if chosen.otlp_endpoint:
        log.info("skipped OTLP: OTEL_TRACES_EXPORTER omits it")
    else:
        log.info("skipped OTLP: no endpoint is set")


def _activate(recording: _Recording) -> None:
    """Make a recording the current one, and install the hooks."""
    global _recording
    _recording = recording
    state.active = recording.recorder
    patching.on_missing = admission.require_hooks
    capture.install()
    exits.install(_stopped_for_exit)
    atexit.register(_stop)


def _stop() -> None:
    """End the current recording, write what is left and remove the hooks.

    A second signal can bring us here again in the middle. That call then finishes the work.
    """
    global _recording
    with guard, _lock:
        current = _recording
        state.active = None
        if current is None:
            return
        try:
            current.recorder.close()
            current.outputs.close()
        finally:
            _recording = None
            atexit.unregister(_stop)
            patching.unpatch_all()


@contextlib.contextmanager
def _stopped_for_exit() -> Iterator[None]:
    """Stop recording around a call that should end the process, and start again if it does not.

    The process may live on after all, as the first one in a container does.
    """
    current = _recording
    # These come from a second signal, which must not cancel the exit.
    with contextlib.suppress(KeyboardInterrupt, SystemExit):
        _stop()
    try:
        yield
    finally:
        with guard, _lock:
            if current and _recording is None:
                _start(current.settings, current.provider, is_automatic=current.is_automatic)


def _after_fork() -> None:
    global _lock
    _lock = native.RLock()
    if _recording:
        _recording.recorder.after_fork()
        _recording.outputs.after_fork()


state.start_for_limits = _start_for_limits
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
