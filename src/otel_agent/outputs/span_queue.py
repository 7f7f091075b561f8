"""A queue and a thread in front of an output.

OpenTelemetry's BatchSpanProcessor drops spans when it is full, never retries, ignores the timeout
of a flush, and loses the spans of a `multiprocessing` child. Each of those would lose a run.
"""

import math
import time
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

from opentelemetry import context

from otel_agent.base import native
from otel_agent.base.guard import guard, warn_once
from otel_agent.outputs.output import Output
from otel_agent.outputs.waiting_spans import Capacity, Entry, WaitingSpans, has_ended, spans_in

_MAX_SPAN_BYTES = 256 << 20
_MAX_CONTENT_BYTES = 128 << 20
_MAX_UNSHARED_CONTENT_BYTES = 16 << 20
_RETRY_SECONDS = 2.0
_SHRINK_FACTOR = 8  # for the next batch, after the output refused one

# The two signals that wake the queue's thread
_SEND_NOW = True
_SEND_AFTER_LINGERING = False


class Batching(NamedTuple):
    """How large batches and the queue may get, and how long a batch waits to fill up."""

    batch_bytes: int = 16 << 20
    batch_spans: int = 1000
    queue_spans: float = math.inf
    # Larger batches are cheaper, but a span is to be committed within a second.
    linger_seconds: float = 0.2


class SpanQueue:
    """Takes spans from the program without waiting, and writes them in batches on its own thread.

    A batch that fails is given up after `tries`. By default it is retried until it succeeds.
    """

    def __init__(
        self,
        name: str,
        make_output: Callable[[], Output],
        batching: Batching,
        *,
        tries: int | None = None,
        on_thread_start: Callable[[], None] = lambda: None,
    ) -> None:
        self._name = name
        self._make_output = make_output
        self._batching = batching
        self._max_tries = tries
        self._on_thread_start = on_thread_start
        self.after_fork()
        self._output: Output | None = make_output()

    def after_fork(self) -> None:
        """Start empty. The parent writes what was queued, and keeps the output's connections."""
        self._output = None
        capacity = Capacity(
            spans=self._batching.queue_spans,
            span_bytes=_MAX_SPAN_BYTES,
            content_bytes=_MAX_CONTENT_BYTES,
            unshared_content_bytes=_MAX_UNSHARED_CONTENT_BYTES,
        )
        self._waiting = WaitingSpans(capacity)
        self._has_thread = False
        self._closed = False
        self._lock = native.RLock()
        self._sending = native.RLock()
        self._wake: native.SimpleQueue[bool] = native.SimpleQueue()
        self._thread_ended: native.SimpleQueue[bool] = native.SimpleQueue()
        self._flushes: set[native.SimpleQueue[bool]] = set()  # each gets a signal after each batch

        # Each count has one writer, so the sender never waits for `_lock`. A signal handler that
        # flushes may have interrupted the thread that holds it. The program's threads write these:
        self._spans_queued = 0
        self._spans_dropped = 0
        self._spans_secured = 0
        self._texts_dropped = 0
        self._left_out: Counter[str] = Counter()  # before they reached the queue, by cause
        self._stuck_after_batches: int | None = None

        # The sender writes these:
        self._spans_done = 0  # written or given up
        self._spans_given_up = 0
        self._batches_written = 0
        self._failures = 0
        self._refusals = 0  # the failures that waiting will not mend
        self._failed_tries = 0  # of the current batch
        self._max_batch_spans = self._batching.batch_spans
        self._noted_lost = 0
        self._noted_left_out = 0

    @property
    def may_wait(self) -> bool:
        """Whether a write can take its time, because it runs on our thread and is still wanted."""
        return self._has_thread and not self._closed

    def put(self, span: Any, size: int = 0, content_size: int = 0) -> None:
        """Queue a span, or with None ask for an empty write. It never waits, even when full."""
        with self._lock:
            if self._closed:
                return
            warning = self._add(span, size, content_size)
            needs_thread = not self._has_thread
            self._has_thread = True
        if needs_thread:
            self._on_thread_start()
            self._has_thread = native.start_thread(self._work)  # without one, `flush` does the work
        if warning:
            warn_once(warning)

    def _add(self, span: Any, size: int, content_size: int) -> str | None:
        """Add as much of the span as there is room for. Return a warning if that is not all."""
        if self._waiting.is_full():
            if has_ended(span):
                self._spans_dropped += 1
            return f"the {self._name} queue is full, so spans are being dropped"
        lost_content = self._waiting.add(span, size, content_size)
        self._spans_queued += 1
        count = len(self._waiting)
        if count == self._batching.batch_spans:
            self._wake.put(_SEND_NOW)
        elif count == 1:
            self._wake.put(_SEND_AFTER_LINGERING)
        if not lost_content:
            return None
        if has_ended(span):
            self._texts_dropped += 1
        return f"the {self._name} queue is full, so text is being dropped"

    def count_loss(self, cause: str) -> None:
        """Count something that was dropped before it got here. The next batch reports it."""
        with self._lock:
            self._left_out[cause] += 1

    def flush(self, timeout: float, *, closing: bool = False) -> bool:
        """Wait until all that was put so far is written. Return whether it is, with nothing lost.

        When `closing`, each written batch renews the timeout, and any failure ends the wait.
        """
        target = self._spans_queued
        progress: native.SimpleQueue[bool] = native.SimpleQueue()
        self._flushes.add(progress)
        try:
            is_done = self._wait_until_done(target, timeout, progress, closing=closing)
        finally:
            self._flushes.discard(progress)
        if not is_done or self._spans_lost():
            return False
        return self._output is None or not self._output.is_diverting

    def _wait_until_done(
        self, target: int, timeout: float, progress: "native.SimpleQueue[bool]", *, closing: bool
    ) -> bool:
        """Wait until `target` spans have left the queue. Return whether they have."""
        deadline = time.monotonic() + timeout
        done_before = self._spans_done
        failures_before = self._failures
        refusals_before = self._refusals
        should_wake_thread = True
        while self._spans_done < target:
            if self._refusals > refusals_before:
                break
            if closing and self._failures > failures_before:
                break
            if should_wake_thread:
                self._wake.put(_SEND_NOW)
            if closing and self._spans_done > done_before:
                done_before = self._spans_done
                deadline = time.monotonic() + timeout
            seconds_left = deadline - time.monotonic()
            if seconds_left <= 0:
                return False
            if self._has_thread:
                should_wake_thread = native.wait(
                    progress, seconds_left, yield_to_greenlets=not closing
                )
            else:
                self._send_batch()
        return self._spans_done >= target

    def settle(self, timeout: float) -> None:
        """Flush, unless a flush has failed since the last written batch.

        An output that is stuck must not hold up every call.
        """
        if self._stuck_after_batches == self._batches_written:
            return
        if not self.flush(timeout):
            self._stuck_after_batches = self._batches_written

    def secure(self, timeout: float) -> None:
        """Settle, and set aside a copy of what still waits, as the process may soon be killed."""
        self.settle(timeout)
        with self._lock:
            entries = self._waiting.snapshot()
            queued = self._spans_queued
        new_count = queued - self._spans_secured
        if new_count == 0:
            return
        spans = spans_in(entries[-new_count:])
        if not spans:
            return
        with guard:
            output = self._output or self._make_output()
            if output.set_aside(spans):
                self._spans_secured = queued

    def close(self, patience: float) -> None:
        """Write what waits, until the output stands still for `patience` seconds. Then stop."""
        try:
            if not self._closed:
                self.flush(patience, closing=True)
        finally:  # also after Ctrl-C
            self._stop(patience)

    def _stop(self, patience: float) -> None:
        """End the thread, set aside what still waits if the output can, and report the losses."""
        with self._lock:
            if self._closed:
                return
            self._closed = True
        entries = self._waiting.snapshot()
        self._wake.put(_SEND_NOW)
        if self._has_thread and not entries:
            native.wait(self._thread_ended, patience)
        unwritten = spans_in(entries)
        if unwritten and not self._set_aside(unwritten):
            self._give_up(unwritten)
        self._note_losses()
        self._warn_of_losses()

    def _set_aside(self, spans: list[Any]) -> bool:
        with guard:
            if self._output:
                return self._output.set_aside(spans)
        return False

    def _give_up(self, spans: list[Any]) -> None:
        """Count the finished spans among these as lost."""
        self._spans_given_up += len([span for span in spans if has_ended(span)])

    def _spans_lost(self) -> int:
        lost = self._spans_dropped + self._spans_given_up
        if self._output:
            lost += self._output.refused
        return lost

    def _note_losses(self) -> None:
        """Tell the output of any new losses, so that whoever reads it later learns of them."""
        with guard:
            if self._output is None:
                return
            lost = self._spans_lost()
            if lost > self._noted_lost:
                self._noted_lost = lost
                cause = "the queue was full" if self._spans_dropped else None
                self._output.note_lost(lost, cause)
            left_out = self._left_out.copy()
            if left_out.total() > self._noted_left_out:
                self._noted_left_out = left_out.total()
                self._output.note_left_out(left_out)

    def _warn_of_losses(self) -> None:
        lost = self._spans_lost()
        if lost:
            warn_once(f"{_count_of_spans(lost)} did not reach the {self._name}")
        if self._texts_dropped:
            spans = _count_of_spans(self._texts_dropped)
            warn_once(f"the {self._name} queue had no room for the text of {spans}")

    def _work(self) -> None:
        """Write batches until the queue is closed. This is the queue's thread."""
        # An instrumented HTTP client or database driver would make a span for each of our writes.
        context.attach(context.set_value(context._SUPPRESS_INSTRUMENTATION_KEY, True))
        self._wait_for_spans()
        while not self._closed:
            if not self._waiting:
                self._waiting.forget_histories()
                self._wait_for_spans()
                continue
            self._send_batch()
            if self._failed_tries:
                self._pause(_RETRY_SECONDS)
            elif self._has_partial_batch():
                self._pause(self._batching.linger_seconds)
        with guard:
            if self._output:
                self._output.close()
        self._thread_ended.put(True)

    def _wait_for_spans(self) -> None:
        if self._wake.get() is _SEND_AFTER_LINGERING:
            self._pause(self._batching.linger_seconds)

    def _pause(self, seconds: float) -> None:
        """Sleep for this long, or until a flush or a full batch needs the thread."""
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            if native.wait(self._wake, deadline - time.monotonic()) is _SEND_NOW:
                return

    def _has_partial_batch(self) -> bool:
        if not 0 < len(self._waiting) < self._max_batch_spans:
            return False
        return self._waiting.total_bytes < self._batching.batch_bytes

    def _send_batch(self) -> None:
        """Try once to write the oldest batch, and then wake whoever is flushing."""
        if not self._sending.acquire(blocking=False):  # a flush is sending, for want of a thread
            return
        try:
            batch = self._waiting.oldest(
                max_spans=self._max_batch_spans, max_bytes=self._batching.batch_bytes
            )
            if self._write(spans_in(batch)):
                self._after_success(batch)
            else:
                self._after_failure(batch)
        finally:
            self._sending.release()
            for progress in list(self._flushes):
                progress.put(True)

    def _write(self, spans: list[Any]) -> bool:
        with guard:
            if self._output is None:
                self._output = self._make_output()
            return self._output.write(spans)
        return False

    def _after_success(self, batch: list[Entry]) -> None:
        self._remove(batch)
        self._note_losses()
        self._batches_written += 1
        self._max_batch_spans = min(2 * self._max_batch_spans, self._batching.batch_spans)

    def _after_failure(self, batch: list[Entry]) -> None:
        self._failed_tries += 1
        if self._failed_tries == self._max_tries:
            self._remove(batch, is_lost=True)
        self._note_losses()
        self._failures += 1
        if self._output and self._output.is_busy():
            return
        self._refusals += 1
        if not self._max_tries:  # a disk that is nearly full may still take a smaller batch
            self._max_batch_spans = max(1, len(batch) // _SHRINK_FACTOR)

    def _remove(self, batch: list[Entry], *, is_lost: bool = False) -> None:
        self._waiting.remove(batch)
        if is_lost:  # first, or a flush that sees the batch done could report success
            self._give_up(spans_in(batch))
        self._spans_done += len(batch)
        self._failed_tries = 0


def _count_of_spans(count: int) -> str:
    return "1 span" if count == 1 else f"{count} spans"
