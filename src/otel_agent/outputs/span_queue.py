"""A queue and a thread in front of an output.

OpenTelemetry's BatchSpanProcessor drops spans silently when it is full, never retries, ignores the timeout of a
flush, and loses the spans of a `multiprocessing` child. Each of those would lose a run.
"""

import math
import time
from collections import Counter, deque
from collections.abc import Callable
from typing import Any, NamedTuple

from msgspec.structs import replace
from opentelemetry import context

from otel_agent.base import native
from otel_agent.base.guard import guard, warn_once
from otel_agent.outputs.output import Output
from otel_agent.outputs.resent import ResentHistories
from otel_agent.spans import CallContent, SpanData

_SPAN_BYTES = 1000
_MAX_CONTENT_BYTES = 128 << 20
_MAX_WHOLE_BYTES = 16 << 20  # of content, beyond which a resent history is kept only once
_MAX_BYTES = 256 << 20  # of spans, without the content beside them
_RETRY_SECONDS = 2.0

# A SpanData, or for OTLP the SDK's span; its bytes; and its content's. None in place of a span only asks for a write.
_Entry = tuple[Any, int, int]


class Batching(NamedTuple):
    batch_bytes: int = 16 << 20
    batch_spans: int = 1000
    queue_spans: float = math.inf
    linger_seconds: float = (
        0.2  # batches are cheaper, but a span is to be committed within a second
    )


class SpanQueue:
    def __init__(
        self,
        name: str,
        make_output: Callable[[], Output],
        batching: Batching,
        *,
        tries: int | None = None,
        on_thread_start: Callable[[], None] = lambda: None,
    ) -> None:
        """A batch that fails is given up after `tries`; by default it waits for better times."""
        self._name, self._make_output, self._batching, self._tries = (
            name,
            make_output,
            batching,
            tries,
        )
        self._on_thread_start = on_thread_start
        self.before_batch: Callable[[], object] = lambda: None
        self.after_fork()
        self._output: Output | None = make_output()

    def after_fork(self) -> None:
        """The parent process writes what was queued, and keeps the output's connections."""
        self._output = None
        self._spans: deque[_Entry] = deque()
        self._resent = ResentHistories()
        # Each count has one writer, so the sender never waits for `_lock`, which a signal handler's thread may hold.
        self._queued = self._bytes_in = self._content_in = self._dropped = self._lost_texts = 0
        self._done = self._bytes_out = self._content_out = self._given_up = self._noted = 0
        self._failures = self._refusals = self._failed_tries = (
            0  # a refusal is a failure that waiting will not mend
        )
        self._left_out: Counter[str] = Counter()  # before they reached the queue, by cause
        self._noted_left_out = 0
        self._lock, self._sending = native.RLock(), native.RLock()
        self._wake: native.SimpleQueue[bool] = native.SimpleQueue()  # True: do not linger
        self._ended: native.SimpleQueue[bool] = native.SimpleQueue()
        self._waiters: set[native.SimpleQueue[bool]] = set()  # each gets a signal after each batch
        self._has_thread = self._closed = False
        self._exported, self._stuck_at = 0, -1  # in batches
        self._secured = 0  # of the spans that were queued
        self._at_once = self._batching.batch_spans

    @property
    def may_wait(self) -> bool:
        """Whether a write can take its time, because it runs on our own thread and is still wanted."""
        return self._has_thread and not self._closed

    def put(self, span: Any, size: int = 0, content_size: int = 0) -> None:
        """Never waits. Content goes first when there is no room."""
        dropped = None
        with self._lock:
            if self._closed:
                return
            held = self._bytes_in - self._bytes_out
            if held > _MAX_BYTES or len(self._spans) >= self._batching.queue_spans:
                self._dropped += bool(span and span.end_time)
                dropped = "spans are"
            else:
                if content_size and self._is_too_early_for(span, content_size):
                    span, content_size = replace(span, content=None), 0
                if content_size and (
                    self._resent or self._content_in - self._content_out > _MAX_WHOLE_BYTES
                ):
                    span = self._resent.shortened(span)
                    content_size = span.content.size
                is_tight = (
                    self._content_in - self._content_out > _MAX_CONTENT_BYTES
                    or held > _MAX_BYTES * 0.75
                )
                if (
                    is_tight and content_size > _SPAN_BYTES and isinstance(span, SpanData)
                ):  # less is not worth it
                    span, content_size, dropped = span.without_content(), 0, "text is"
                    self._lost_texts += bool(span.end_time)
                self._bytes_in += size + _SPAN_BYTES
                self._content_in += content_size
                self._spans.append((span, size + _SPAN_BYTES, content_size))
                self._queued += 1
                if (waiting := len(self._spans)) in (1, self._batching.batch_spans):
                    self._wake.put(waiting == self._batching.batch_spans)
            needs_thread, self._has_thread = not self._has_thread, True
        if needs_thread:
            self._on_thread_start()
            self._has_thread = native.start_thread(self._work)  # without one, `flush` does the work
        if dropped:
            warn_once(f"the {self._name} queue is full, so {dropped} being dropped")

    def _is_too_early_for(self, span: Any, content_size: int) -> bool:
        """Whether a running call should go without its request, which comes again at its end and needs the room."""
        is_running_call = span.end_time is None and isinstance(span.content, CallContent)
        return (
            is_running_call
            and self._content_in - self._content_out + content_size > _MAX_CONTENT_BYTES // 16
        )

    def count_loss(self, cause: str) -> None:
        """Count something that was dropped before it reached the queue. It is reported with the next batch."""
        with self._lock:
            self._left_out[cause] += 1

    def nudge(self) -> None:
        """Have `before_batch` called soon."""
        if not self._spans:
            self._wake.put(False)

    def flush(self, timeout: float, *, closing: bool = False) -> bool:
        """True if everything put so far was exported. When `closing`, each batch renews the timeout."""
        target, deadline = self._queued, time.monotonic() + timeout
        done, failures, refusals = self._done, self._failures, self._refusals
        progress: native.SimpleQueue[bool] = native.SimpleQueue()
        self._waiters.add(progress)
        try:
            has_moved = True
            while (
                self._done < target
                and self._refusals == refusals
                and not (closing and self._failures > failures)
            ):
                if has_moved:
                    self._wake.put(True)
                if closing and self._done > done:
                    done, deadline = self._done, time.monotonic() + timeout
                if (left := deadline - time.monotonic()) <= 0:
                    return False
                if self._has_thread:
                    has_moved = native.wait(progress, left, politely=not closing)
                else:
                    self._send()
        finally:
            self._waiters.discard(progress)
        return self._done >= target and not (
            self._lost() or (self._output and self._output.is_diverting)
        )

    def settle(self, timeout: float) -> None:
        """Flush, unless that has been in vain since the last export: a stuck output must not hold up every call."""
        if self._stuck_at != self._exported and not self.flush(timeout):
            self._stuck_at = self._exported

    def secure(self, timeout: float) -> None:
        """Settle, and set aside a copy of what has still not gone out. The process may be killed at any moment."""
        self.settle(timeout)
        with self._lock:
            waiting, queued = list(self._spans), self._queued
        new = queued - self._secured
        spans = [span for span, _, _ in waiting[-new:] if span] if new else []
        with guard:
            if spans and (self._output or self._make_output()).set_aside(spans):
                self._secured = queued

    def close(self, patience: float) -> None:
        try:
            if not self._closed:
                self.flush(patience, closing=True)
        finally:  # also after Ctrl-C
            self._give_up(patience)

    def _give_up(self, patience: float) -> None:
        with self._lock:
            was_closed, self._closed = self._closed, True
        if was_closed:
            return
        waiting = self._spans.copy()
        left = [span for span, _, _ in waiting if span]
        self._wake.put(True)
        if self._has_thread and not waiting:
            native.wait(self._ended, patience)
        with guard:
            if left and self._output and self._output.set_aside(left):
                left = []
        self._given_up += sum(span.end_time is not None for span in left)
        self._note_losses()
        if lost := self._lost():
            warn_once(f"{lost} span{'s' * (lost > 1)} did not reach the {self._name}")
        if bare := self._lost_texts:
            warn_once(
                f"the {self._name} queue had no room for the text of {bare} span{'s' * (bare > 1)}"
            )

    def _lost(self) -> int:
        return self._dropped + self._given_up + (self._output.refused if self._output else 0)

    def _note_losses(self) -> None:
        with guard:
            if self._output and (lost := self._lost()) > self._noted:
                self._noted = lost
                self._output.note_lost(lost, "the queue was full" if self._dropped else None)
            left_out = self._left_out.copy()
            if self._output and left_out.total() > self._noted_left_out:
                self._noted_left_out = left_out.total()
                self._output.note_left_out(left_out)

    def _work(self) -> None:
        # An instrumented HTTP client or database driver would make a span for each of our writes.
        context.attach(context.set_value(context._SUPPRESS_INSTRUMENTATION_KEY, True))
        most_bytes, _, _, linger = self._batching
        if not self._wake.get():
            self._pause(linger)
        while not self._closed:
            self.before_batch()
            if not self._spans:
                self._resent.forget()
                if not self._wake.get():
                    self._pause(linger)
                continue
            self._send()
            if self._failed_tries:
                self._pause(_RETRY_SECONDS)
            elif 0 < len(self._spans) < self._at_once and self._waiting_bytes() < most_bytes:
                self._pause(linger)
        with guard:
            if self._output:
                self._output.close()
        self._ended.put(True)

    def _send(self) -> None:
        if not self._sending.acquire(blocking=False):  # a flush is at it, for want of a thread
            return
        try:
            batch = self._batch()
            exported = self._export([span for span, _, _ in batch if span is not None])
            self._failed_tries = 0 if exported else self._failed_tries + 1
            if exported or self._failed_tries == self._tries:
                self._take(batch, exported)
            self._note_losses()
            self._exported += exported
            self._failures += not exported
            if exported:
                self._at_once = min(2 * self._at_once, self._batching.batch_spans)
            elif not (self._output and self._output.is_busy()):
                self._refusals += 1
                self._at_once = (
                    self._at_once if self._tries else max(1, len(batch) // 8)
                )  # a disk may take a part
        finally:
            self._sending.release()
            for waiter in list(self._waiters):
                waiter.put(True)

    def _waiting_bytes(self) -> int:
        return self._bytes_in - self._bytes_out + self._content_in - self._content_out

    def _take(self, batch: list[_Entry], exported: bool) -> None:
        for _, size, content_size in batch:
            self._spans.popleft()
            self._bytes_out += size
            self._content_out += content_size
        self._given_up += (
            0 if exported else sum(bool(span and span.end_time) for span, _, _ in batch)
        )
        self._done += len(batch)
        self._failed_tries = 0

    def _pause(self, seconds: float) -> None:
        """Until somebody is waiting for us."""
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0 and not native.wait(self._wake, left):
            pass

    def _batch(self) -> list[_Entry]:
        """It stays in the queue until it is exported."""
        batch: list[_Entry] = []
        size = 0
        for index in range(min(len(self._spans), self._at_once)):
            entry = self._spans[index]
            size += entry[1] + entry[2]
            if batch and size > self._batching.batch_bytes:
                break
            batch.append(entry)
        return batch

    def _export(self, spans: list[Any]) -> bool:
        with guard:
            self._output = self._output or self._make_output()
            return self._output.write(spans)
        return False
