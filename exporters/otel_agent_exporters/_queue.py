"""A queue and a thread in front of an exporter.

OpenTelemetry's BatchSpanProcessor drops spans silently when it is full, never retries, ignores the timeout of a
flush, and loses the spans of a `multiprocessing` child. Each of those would lose a run.
"""

import contextlib
import queue
import threading
import time
from collections import deque
from collections.abc import Callable

from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult

from otel_agent.content import RecordedSpan
from otel_agent.diagnostics import guard, warn_once

THREAD_PREFIX = "otel-agent-"

_SPAN_BYTES = 1000
_MOST_CONTENT_BYTES = 128 << 20
_MOST_BYTES = 256 << 20
_MOST_BATCH_SPANS = 1000
_LINGER_SECONDS = 0.2  # batches are cheaper, but a span is to be committed within a second
_RETRY_SECONDS = 2.0


class SpanQueue:
    def __init__(
        self,
        name: str,
        make_exporter: Callable[[], SpanExporter],
        batch_bytes: int,
        *,
        tries: int | None = None,
        on_thread_start: Callable[[], None] = lambda: None,
    ) -> None:
        """A batch that fails is given up after `tries`; by default it waits for better times."""
        self._name, self._make_exporter, self._batch_bytes, self._tries = name, make_exporter, batch_bytes, tries
        self._on_thread_start = on_thread_start
        self.after_fork()
        self._exporter: SpanExporter | None = make_exporter()

    def after_fork(self) -> None:
        """The parent process writes what was queued, and keeps the exporter's connections."""
        self._exporter = None
        self._spans: deque[tuple[ReadableSpan | None, int]] = deque()  # None only asks for an export
        self._bytes = self._added = self._done = self._failures = self._lost = 0
        # Both are reentrant: the garbage collector can end a span at any point, also in here.
        self._lock = threading.RLock()
        self._wake: queue.SimpleQueue[bool] = queue.SimpleQueue()  # True: do not linger
        self._progress = threading.Condition()
        self._thread: threading.Thread | None = None
        self._closed = False
        self._exported, self._stuck_at = 0, -1  # in batches

    def put(self, span: ReadableSpan | None, size: int = 0) -> None:
        """Never waits."""
        with self._lock:
            if self._closed:
                return
            full = self._bytes > _MOST_BYTES
            too_much_content = self._bytes > _MOST_CONTENT_BYTES and isinstance(span, RecordedSpan)
            if too_much_content and isinstance(span, RecordedSpan):
                span.content, size = None, 0
            if full:
                self._lost += 1
            else:
                self._spans.append((span, size + _SPAN_BYTES))
                self._bytes += size + _SPAN_BYTES
                self._added += 1
                if len(self._spans) == 1:
                    self._wake.put(False)
            thread = None
            if self._thread is None:
                thread = self._thread = threading.Thread(
                    target=self._work, name=THREAD_PREFIX + self._name, daemon=True
                )
        if thread:
            self._on_thread_start()
            thread.start()
        if full or too_much_content:
            warn_once(f"the {self._name} queue is full, so {'spans are' if full else 'text is'} being dropped")

    def flush(self, timeout: float, *, while_moving: bool = False) -> bool:
        """True if everything put so far was exported. With `while_moving`, each batch renews the timeout."""
        with self._progress:
            target, failures, deadline = self._added, self._failures, time.monotonic() + timeout
            while self._done < target and self._failures == failures:
                done = self._done
                self._wake.put(True)
                if (left := deadline - time.monotonic()) <= 0:
                    return False
                self._progress.wait(min(left, 3600))
                if while_moving and self._done > done:
                    deadline = time.monotonic() + timeout
            return self._failures == failures and not self._lost

    def settle(self, timeout: float) -> None:
        """Flush, unless that has been in vain since the last export: a stuck output must not hold up every call."""
        if self._stuck_at != self._exported and not self.flush(timeout):
            self._stuck_at = self._exported

    def close(self, patience: float) -> None:
        self.flush(patience, while_moving=True)
        with self._lock:
            self._closed = True
            left = sum(span is not None and span.end_time is not None for span, _ in self._spans)
            idle = not self._spans
        self._wake.put(True)
        if self._thread and idle:
            self._thread.join(patience)
        if lost := left + self._lost:
            warn_once(f"{lost} span{'s' * (lost > 1)} did not reach the {self._name}")

    def _work(self) -> None:
        failed = 0
        while not self._closed:
            if not self._spans:
                if not self._wake.get():
                    self._pause(_LINGER_SECONDS)
                continue
            batch = self._batch()
            exported = self._export([span for span, _ in batch if span is not None])
            failed = 0 if exported else failed + 1
            with self._progress:
                if exported or failed == self._tries:
                    with self._lock:
                        for _ in batch:
                            self._bytes -= self._spans.popleft()[1]
                        self._done += len(batch)
                        self._lost += 0 if exported else len(batch)
                    failed = 0
                self._exported += exported
                self._failures += not exported
                self._progress.notify_all()
            if failed:
                self._pause(_RETRY_SECONDS)
            elif 0 < len(self._spans) < _MOST_BATCH_SPANS and self._bytes < self._batch_bytes:
                self._pause(_LINGER_SECONDS)
            del batch
        with guard:
            if self._exporter:
                self._exporter.shutdown()

    def _pause(self, seconds: float) -> None:
        """Until somebody is waiting for us."""
        with contextlib.suppress(queue.Empty):
            while not self._wake.get(timeout=seconds):
                pass

    def _batch(self) -> list[tuple[ReadableSpan | None, int]]:
        """It stays in the queue until it is exported."""
        batch: list[tuple[ReadableSpan | None, int]] = []
        size = 0
        for index in range(min(len(self._spans), _MOST_BATCH_SPANS)):
            size += self._spans[index][1]
            if batch and size > self._batch_bytes:
                break
            batch.append(self._spans[index])
        return batch

    def _export(self, spans: list[ReadableSpan]) -> bool:
        with guard:
            self._exporter = self._exporter or self._make_exporter()
            return self._exporter.export(spans) is SpanExportResult.SUCCESS
        return False
