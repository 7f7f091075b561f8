"""The outputs of one recording: the store, the events file and OTLP, each behind its queue.

Each output is imported only if it is switched on, since they are slow to import.
"""

import atexit
import importlib
import sys
import time
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING

from opentelemetry import trace

from otel_agent.base.guard import logger
from otel_agent.base.redaction import Redactor
from otel_agent.outputs.span_queue import Batching, SpanQueue
from otel_agent.settings import Settings
from otel_agent.spans import SpanData

if TYPE_CHECKING:
    from otel_agent.outputs.otlp.processor import OtlpProcessor

log = logger("bootstrap")

# How many seconds an output may stand still before we stop waiting for it
_STORE_PATIENCE = 12.0
_EXPORT_PATIENCE = 1.5
_WORKER_PATIENCE = 1.0
# The queue tries a locked store again, but a program that is exiting should hear of it soon.
STORE_LOCK_SECONDS = 3
# Other programs learn from the store what this one has spent of the budgets.
_LINGER_SECONDS_UNDER_BUDGETS = 0.01


class QueuedOutputs:
    """Implements `tracing.sink.Outputs`. Until `connect`, it has no queues and drops every span."""

    def __init__(
        self, settings: Settings, *, flush: Callable[[float], bool], stop: Callable[[], None]
    ) -> None:
        """`flush` and `stop` act on whichever recording is current when they are called."""
        self.own_tracer: trace.Tracer | None = None
        self.store_queue: SpanQueue | None = None
        self._events_queue: SpanQueue | None = None
        self._otlp: OtlpProcessor | None = None
        self._settings = settings
        self._flush_recording = flush
        self._stop_recording = stop
        self._has_opened_store = False
        self._may_be_killed_when_idle = False

    # What the recorder calls

    def load(self) -> None:
        """Import the modules that `connect` will need."""
        settings = self._settings
        if settings.db:
            importlib.import_module("otel_agent.outputs.store_output")
            # This imports the database's driver, but makes no file.
            importlib.import_module("otel_agent.store.db.database").open_database(settings.db)
        if settings.events:
            importlib.import_module("otel_agent.outputs.events_output")
        if settings.exports_otlp:
            importlib.import_module("otel_agent.outputs.otlp.processor")
            importlib.import_module("otel_agent.outputs.otlp.transports").preload(settings)

    def connect(self, redactor: Redactor, process_session: Callable[[], str]) -> None:
        """Make a queue for each output that is switched on."""
        self._connect_store(redactor, process_session)
        self._connect_events_file(redactor, process_session)
        self._connect_otlp()

    def _connect_store(self, redactor: Redactor, process_session: Callable[[], str]) -> None:
        settings = self._settings
        db = settings.db
        if not db:
            return
        from otel_agent.outputs.store_output import StoreOutput

        self.store_queue = SpanQueue(
            "store",
            lambda: StoreOutput(db, settings, redactor, process_session(), STORE_LOCK_SECONDS),
            self._batching(),
            on_thread_start=self._prepare_for_worker_exit,
        )
        # Python's finalizers fail at exit if another thread adds one meanwhile, as connecting does.
        # Making one registers them with atexit, so that our later handler runs before them.
        weakref.finalize(self, int).detach()
        atexit.register(self.store_queue.settle, _WORKER_PATIENCE)

    def _connect_events_file(self, redactor: Redactor, process_session: Callable[[], str]) -> None:
        settings = self._settings
        path = settings.events
        if not path:
            return
        from otel_agent.outputs.events_output import EventsOutput

        self._events_queue = SpanQueue(
            "events file",
            lambda: EventsOutput(path, settings, redactor, process_session()),
            self._batching(),
            tries=1,
            on_thread_start=self._prepare_for_worker_exit,
        )

    def _connect_otlp(self) -> None:
        if not self._settings.exports_otlp:
            return
        from otel_agent.outputs.otlp.processor import OtlpProcessor

        self._otlp = OtlpProcessor(self._settings, self._prepare_for_worker_exit)
        self.own_tracer = self._otlp.own_tracer(self._settings)

    def _batching(self) -> Batching:
        if self._settings.budgets:
            return Batching(linger_seconds=_LINGER_SECONDS_UNDER_BUDGETS)
        return Batching()

    def join(self, provider: trace.TracerProvider) -> None:
        """Add our span processors to the application's provider, if it takes any."""
        log.info("joined the application's tracer provider")
        add_span_processor = getattr(provider, "add_span_processor", None)
        if not add_span_processor:
            return
        from otel_agent.bootstrap.provider_flush import FlushWithProvider
        from otel_agent.tracing.application_spans import ApplicationSpans

        add_span_processor(FlushWithProvider(self._flush_recording))
        if self._settings.db:
            add_span_processor(ApplicationSpans(self))
        if self._otlp:
            self._otlp.provider = provider
            add_span_processor(self._otlp)

    def store(self, span: SpanData, size: int) -> None:
        """Queue a span for the store and the events file. OTLP gets its twin from the provider."""
        content_size = span.content.size if span.content else 0
        if self.store_queue:
            self.store_queue.put(span, size, content_size)
        if self._events_queue:
            self._events_queue.put(span, size, content_size)

    def count_loss(self, cause: str) -> None:
        if self.store_queue:
            self.store_queue.count_loss(cause)

    def note_idle(self) -> None:
        """In a pool's worker, write everything now. The pool may kill it once it has its result."""
        if self._may_be_killed_when_idle:
            for queue in self._queues():
                queue.secure(_WORKER_PATIENCE)

    def _prepare_for_worker_exit(self) -> None:
        """In a child of `multiprocessing`, see to it that the spans are written before it ends.

        A child runs no atexit handlers, and a pool kills its own once it has their results.
        """
        multiprocessing = sys.modules.get("multiprocessing")
        if multiprocessing is None or not multiprocessing.parent_process():
            return
        sys.modules["multiprocessing.util"].Finalize(None, self._stop_recording, exitpriority=-100)
        if multiprocessing.current_process().daemon:
            self._may_be_killed_when_idle = True

    # What `bootstrap` calls

    def open_store(self) -> None:
        """Have the store created, even if no span is ever written to it."""
        if self.store_queue and not self._has_opened_store:
            self._has_opened_store = True
            self.store_queue.put(None)

    def flush(self, deadline: float) -> bool:
        """Wait for the queues until a time of `time.monotonic`. Return whether all was written.

        The store decides the result. Only if there is none does OTLP.
        """
        if self._events_queue:
            self._events_queue.flush(min(deadline - time.monotonic(), _EXPORT_PATIENCE))
        if not self._settings.db:
            return self._otlp is None or self._otlp.queue.flush(deadline - time.monotonic())
        is_committed = False
        if self.store_queue:
            is_committed = self.store_queue.flush(deadline - time.monotonic())
        if self._otlp:
            self._otlp.queue.flush(min(deadline - time.monotonic(), _EXPORT_PATIENCE))
        return is_committed

    def close(self) -> None:
        """Write what is left, and end the queues' threads."""
        if self.store_queue:
            atexit.unregister(self.store_queue.settle)
            self.store_queue.close(_STORE_PATIENCE)
        if self._events_queue:
            self._events_queue.close(_EXPORT_PATIENCE)
        if self._otlp:
            self._otlp.queue.close(_EXPORT_PATIENCE)

    def after_fork(self) -> None:
        self._may_be_killed_when_idle = False
        for queue in self._queues():
            queue.after_fork()

    def _queues(self) -> list[SpanQueue]:
        queues = [queue for queue in (self.store_queue, self._events_queue) if queue]
        if self._otlp:
            queues.append(self._otlp.queue)
        return queues
