"""One HTTP exchange with a model, whichever client made it. Nothing here raises or waits."""

import asyncio
import logging
import sys
import time
import weakref
from collections.abc import Iterable
from contextvars import ContextVar

from otel_agent.capture import credentials, other_tracers
from otel_agent.content import CallContent
from otel_agent.diagnostics import guard
from otel_agent.protocols.reader import BodyReader
from otel_agent.protocols.types import Protocol, Request, Response
from otel_agent.tracing import recorder, scope
from otel_agent.tracing.calls import Call, Ending, Outcome
from otel_agent.tracing.chats import STOPS
from otel_agent.tracing.recorder import Recorder

log = logging.getLogger("otel_agent.capture")

# By name, since every client has classes of its own
_NEVER_SENT = frozenset({"ConnectError", "ConnectTimeout", "PoolTimeout", "ProxyError", "UnsupportedProtocol"})

_sending: ContextVar["list[scope.Scope] | None"] = ContextVar("otel_agent.sending", default=None)


def begin(
    protocol: Protocol, host: str, path: str, query: bytes, headers: Iterable[tuple[bytes, bytes]], body: bytes
) -> "Exchange | None":
    """None if this request is not to be recorded."""
    active = recorder.active
    outer = _sending.get()
    if active is None or (outer and outer[0] is scope.current()):
        return None  # a transport that passes the same request on through another client
    request = protocol.read_request(path, body)
    if request is None:
        log.debug("skipped a POST to %s: its body is not a %s request", host, protocol.name)
        return None
    if not active.ready:
        active.warm_up()
    headers = list(headers)
    credentials.learn(active.redactor, headers, query)
    retries = next((value for name, value in headers if name.lower() == b"x-stainless-retry-count"), b"")
    return Exchange(active, request, host, path, int(retries) + 1 if retries.isdigit() else 1)


class Exchange:
    def __init__(self, active: Recorder, request: Request, host: str, path: str, attempt: int) -> None:
        provider = active.identify_provider(host, path, request.model)
        self._call = Call(active, request, provider, host=host, attempt=attempt, parent=other_tracers.take_over())
        self._recorder = active
        self._ending = Ending()
        self._reader: BodyReader | None = None
        self._last_chunk_ns: int | None = None
        self._finalizer: weakref.finalize[..., object] | None = None
        task = asyncio.current_task() if asyncio._get_running_loop() else None
        self._task = weakref.ref(task) if task else None
        active.unfinished[self] = None

    def __enter__(self) -> None:
        """Around the client's own sending."""
        self._mark = [scope.current()]
        self._outer_mark = _sending.get()
        _sending.set(self._mark)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._mark.clear()  # for tasks that were started meanwhile, and keep a copy of the context
        _sending.set(self._outer_mark)
        if error:
            self.fail(error)

    def respond(self, status: int, content_encoding: str = "") -> None:
        self._ending.http_status = status
        self._reader = BodyReader(self._call.request.protocol, status, content_encoding)

    def watch(self, holder: object) -> None:
        """A body that nobody reads is never closed, so it ends when `holder` is collected."""
        self._finalizer = weakref.finalize(holder, self.interrupt)
        self._finalizer.atexit = False

    def chunk(self, data: bytes) -> None:
        reader, ending = self._reader, self._ending
        if reader is None:
            return
        self._last_chunk_ns = now = time.time_ns()
        # The guard, spelled out: this runs for every chunk of every stream.
        try:
            reader.feed(data)
        except Exception:
            self._reader = None
            with guard:
                raise
        if ending.first_token_ns is None and reader.streamed:
            ending.first_chunk_ns = ending.first_chunk_ns or now
            if reader.fold.has_token:
                ending.first_token_ns = now

    def end(self) -> None:
        """The body has been read to its end."""
        self._finish("completed")

    def close(self) -> None:
        if self in self._recorder.unfinished:
            self._finish("cancelled" if isinstance(sys.exception(), STOPS) or self._cancelled() else "closed")

    def fail(self, error: BaseException) -> None:
        self._finish("error" if isinstance(error, Exception) else "cancelled", error)

    def interrupt(self) -> None:
        self._finish("cancelled" if self._cancelled() else "abandoned")

    def _cancelled(self) -> bool:
        task = self._task and self._task()
        return bool(task and (task.cancelled() or task.cancelling()))

    def _finish(self, outcome: Outcome, error: BaseException | None = None) -> None:
        # Only the first ending counts, and in a forked child none of the parent's does.
        if self._recorder.unfinished.pop(self, False) is not None:
            return
        reader, self._reader, ending = self._reader, None, self._ending
        content = CallContent(self._call.request, Response(), b"")
        with guard:
            if self._finalizer:
                self._finalizer.detach()
            if reader:
                content.response = reader.finish(at_end=outcome == "completed")
                content.body, content.streamed, content.cut = reader.body, reader.streamed, reader.cut
                if content.response.error:
                    outcome, error = "error", None
                elif reader.fold.finished:  # SDKs close a stream at its last event, without reading on
                    outcome, error, ending.end_ns = "completed", None, self._last_chunk_ns
        with guard:
            if outcome == "abandoned":  # at some time between then and now
                ending.end_ns = self._last_chunk_ns
            ending.outcome, ending.exception = outcome, error
            ending.rejected = (ending.http_status or 0) >= 300 or type(error).__name__ in _NEVER_SENT
            self._call.finish(content, ending)
        ending.exception = None
