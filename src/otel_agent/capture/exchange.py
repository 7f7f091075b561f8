"""Follow one HTTP exchange with a model from its start to its end, whichever client makes it.

A client's hook uses it like this:

    exchange.start()            # the only step that can wait
    with exchange:
        response = send(request)
    exchange.respond(status)
    exchange.chunk(data)        # for each chunk that the program reads
    exchange.end()              # or close(), or fail(error)

No step raises anything but a Refusal.
"""

import contextlib
import re
import sys
import time
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextvars import ContextVar
from typing import NamedTuple

from otel_agent.base import attributes as attr
from otel_agent.base.guard import guard, warn_once
from otel_agent.capture import gateway_caches, stream_usage, waiting
from otel_agent.protocols.reader import BodyReader, reader_for
from otel_agent.protocols.types import Request, Response
from otel_agent.rules.replay import RecordedAnswer, ReplayError
from otel_agent.spans import CallContent
from otel_agent.tracing import notices, scope, state
from otel_agent.tracing.call import Call
from otel_agent.tracing.endings import Ending, Outcome
from otel_agent.tracing.fetches import Fetch
from otel_agent.tracing.state import Recorder

# Errors that mean that nothing was sent. They go by name, as every client has classes of its own.
_NEVER_SENT_ERRORS = frozenset(
    {
        # httpx
        "ConnectError",
        "ConnectTimeout",
        "PoolTimeout",
        "ProxyError",
        "UnsupportedProtocol",
        # botocore
        "EndpointConnectionError",
        "ConnectTimeoutError",
        "ProxyConnectionError",
        # aiohttp
        "ClientConnectorError",
        "ClientConnectorDNSError",
        "ConnectionTimeoutError",
        # ours
        "ReplayError",
    }
)
_BAD_REQUEST_STATUSES = (400, 422)
_USAGE_OPTION = b'"include_usage"'
_NO_USAGE_WARNING = (
    "a stream came without usage, so its tokens and cost are unknown; "
    'pass stream_options={"include_usage": True} (in LangChain, stream_usage=True), '
    "or set OTEL_AGENT_STREAM_USAGE=1 to have that done for you"
)
# How our proxy names its record of a call: TRACE_ID-CHAT_SPAN_ID-CALL_SPAN_ID, in hexadecimal
_PROXY_CALL_ID = re.compile(r"[0-9a-f]{32}(-[0-9a-f]{16}){2}")

# While an HTTP request is being sent, this holds the scope that sends it. It is a list so that it
# can be emptied afterwards, also for tasks that started meanwhile and keep a copy of the context.
_sending: ContextVar["list[scope.Scope] | None"] = ContextVar("otel_agent.sending", default=None)


def is_sending() -> bool:
    """Whether the running code is sending an HTTP request that we already know of."""
    return bool(_sending.get())


def is_being_passed_on() -> bool:
    """Whether a transport is passing the HTTP request being sent on through another client."""
    senders = _sending.get()
    if not senders:
        return False
    return senders[0] is scope.current()


@contextlib.contextmanager
def unrecorded() -> Iterator[None]:
    """Keep our own traffic inside the block from being recorded, limited or replayed."""
    token = _sending.set([scope.current()])
    try:
        yield
    finally:
        _sending.reset(token)


class UsageEdit(NamedTuple):
    """Our change to a request body, which asks the stream to report its usage."""

    body: bytes
    original: Request
    server: tuple[str, int | None]


class Exchange:
    """Reads the response to one HTTP request as it passes, and then finishes the call."""

    is_busy = True  # for the recorder: ending the program now would lose work

    def __init__(
        self, recorder: Recorder, call: Call | Fetch, edit: UsageEdit | None = None
    ) -> None:
        self._recorder = recorder
        self._call = call
        self._edit = edit
        self.edited_body: bytes | None = None  # to be sent in place of the program's
        if edit:
            self.edited_body = edit.body
        self._ending = Ending()
        self._reader: BodyReader | None = None
        self._last_chunk_ns: int | None = None
        self._finalizer: weakref.finalize[..., object] | None = None
        task = scope.task()
        self._task = weakref.ref(task) if task else None

    # Sending

    def start(self) -> None:
        """Return when the limits let the call start. Raises LimitExceeded or CannotEnforce."""
        if self._try_start(blocks_thread=True):
            return
        with waiting.for_room(self._recorder, self._call) as next_pause:
            while not self._try_start(blocks_thread=True):
                time.sleep(next_pause())

    async def start_async(self) -> None:
        """Do as `start` does, but let other tasks run while the call waits."""
        if self._try_start(blocks_thread=False):
            return
        import anyio  # it takes long to import, and few calls ever wait

        with waiting.for_room(self._recorder, self._call) as next_pause:
            while not self._try_start(blocks_thread=False):
                await anyio.sleep(next_pause())

    def _try_start(self, *, blocks_thread: bool) -> bool:
        with guard:
            if not self._call.try_start(blocks_thread=blocks_thread):
                return False
            self._recorder.unfinished[self] = None
        return True

    def __enter__(self) -> None:
        """Mark the block in which the client sends. An error in that block ends the exchange."""
        self._senders = [scope.current()]
        self._outer_senders = _sending.get()
        _sending.set(self._senders)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._senders.clear()
        _sending.set(self._outer_senders)
        if error is not None:
            self.fail(error)

    def recorded_answer(self) -> RecordedAnswer | None:
        """Return the answer to replay in place of sending, if there is one. Raises ReplayError."""
        recorder = self._recorder
        replay = state.replay
        try:
            if replay and isinstance(self._call, Call):
                self._ending.replayed = replay.answer(self._call.request, recorder.redactor.body)
                if replay.went_live:
                    notices.leave_notice("live", replay.went_live)
        except ReplayError as error:
            notices.note_call_refused(recorder, "replay", str(error))
            raise
        notices.note_call_allowed(recorder)
        return self._ending.replayed

    def undo_edit_if_refused(self, status: int) -> bool:
        """Undo our edit if the server may have refused it. Return whether to send again."""
        if self._edit is None or self._ending.replayed:
            return False
        if status not in _BAD_REQUEST_STATUSES:
            return False
        self._call.request = self._edit.original
        self.edited_body = None
        return True

    @property
    def hides_usage(self) -> bool:
        """Whether the stream has usage that the program did not ask for, and must not see.

        A replayed stream can have it without an edit, if it was recorded under a limit.
        """
        if self.edited_body is not None:
            return True
        answer = self._ending.replayed
        if answer is None:
            return False
        return self._did_not_ask_for_usage() and _USAGE_OPTION in answer.request()

    def _did_not_ask_for_usage(self) -> bool:
        request = self._call.request
        if not stream_usage.lacks_usage(request, self._call.provider):
            return False
        return _USAGE_OPTION not in request.body

    # Reading the response

    def respond(
        self, status: int, content_encoding: str = "", headers: Mapping[str, str] = {}
    ) -> None:
        """Take the response's status and headers, and get ready to read its body."""
        self._ending.http_status = status
        self._ending.is_gateway_cache_hit = gateway_caches.is_hit(headers)
        proxy_call = headers.get(attr.PROXY_CALL_HEADER)
        if proxy_call and _PROXY_CALL_ID.fullmatch(proxy_call):
            self._ending.proxy_call = proxy_call
        if self._edit and self.edited_body is None and status == 200:
            # It worked once our edit was undone, so this server is not asked for usage again.
            self._recorder.servers_refusing_usage_option.add(self._edit.server)
        request = self._call.request
        self._reader = reader_for(request.protocol, status, content_encoding, eager=request.stream)
        self._note_not_reading()

    def respond_in_full(self, status: int, body: bytes, headers: Mapping[str, str] = {}) -> None:
        """Take a response that has been read and decompressed already, and end the exchange."""
        self.respond(status, headers=headers)
        self.chunk(body)
        self.end()

    def tee(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        """Yield the body's chunks unchanged, and read each one on the way."""
        try:
            self.note_reading()
            for chunk in chunks:
                self.chunk(chunk)
                yield chunk
                self.note_reading()
        except GeneratorExit:
            raise
        except BaseException as error:
            self.fail(error)
            raise
        self.end()

    def note_reading(self) -> None:
        """Note that the program is reading the response, so other calls may wait for its end."""
        reservation = self._call.reservation
        if reservation:
            reservation.unread_since = None

    def _note_not_reading(self) -> None:
        reservation = self._call.reservation
        if reservation:
            reservation.unread_since = time.monotonic()

    def chunk(self, data: bytes) -> None:
        """Read the next chunk of the body, and time the first chunk and the first token."""
        self._note_not_reading()
        reader = self._reader
        if reader is None:
            return
        now_ns = time.time_ns()
        self._last_chunk_ns = now_ns
        # The guard is entered only after an error, since this runs for every chunk of every stream.
        try:
            reader.feed(data)
        except Exception:
            self._reader = None
            with guard:
                raise
        ending = self._ending
        if ending.first_token_ns is None and reader.streamed and self._call.request.stream:
            if ending.first_chunk_ns is None:
                ending.first_chunk_ns = now_ns
            if reader.builder.has_token:
                ending.first_token_ns = now_ns

    # Ending

    def end(self) -> None:
        """End the exchange, because the body has been read to its end."""
        self._finish("completed")

    def close(self) -> None:
        """End the exchange, because the program has closed the response."""
        if self not in self._recorder.unfinished:
            return
        if scope.is_interruption(sys.exception()) or self._is_task_cancelled():
            self._finish("cancelled")
        else:
            self._finish("closed")

    def fail(self, error: BaseException) -> None:
        """End the exchange, because sending or reading raised this error."""
        if isinstance(error, Exception):
            self._finish("error", error)
        else:
            self._finish("cancelled", error)

    def interrupt(self) -> None:
        """End the exchange, because its response was dropped or recording is about to stop."""
        if self._is_task_cancelled():
            self._finish("cancelled")
        else:
            self._finish("abandoned")

    def end_when_collected(self, holder: object) -> None:
        """End the exchange when `holder` is collected. A body that nobody reads is never closed."""
        self._finalizer = weakref.finalize(holder, self.interrupt)
        self._finalizer.atexit = False

    def _is_task_cancelled(self) -> bool:
        if self._task is None:
            return False
        task = self._task()
        if task is None:
            return False
        return bool(task.cancelled() or task.cancelling())

    def _finish(self, outcome: Outcome, error: BaseException | None = None) -> None:
        """Finish the call. Only the first ending counts, and in a forked child none does."""
        try:
            del self._recorder.unfinished[self]  # in one step, as two threads can get here at once
        except KeyError:
            return
        reader = self._reader
        self._reader = None
        ending = self._ending
        ending.outcome = outcome
        ending.exception = error
        with guard:
            ending.end_ns = time.time_ns()
            if self._finalizer:
                self._finalizer.detach()
        content = CallContent(self._call.request, Response(), b"")
        if reader:
            with guard:
                self._finish_reading(reader, content)
        with guard:
            self._finish_call(content)
        ending.exception = None  # its traceback would keep the program's frames alive

    def _finish_reading(self, reader: BodyReader, content: CallContent) -> None:
        """Put the response into `content`, and correct the outcome by what the body says."""
        ending = self._ending
        content.response = reader.finish(at_end=ending.outcome == "completed")
        reader.protocol.add_request_charges(content.request, content.response)
        content.body = reader.body
        content.streamed = reader.streamed
        content.cut = reader.cut
        if content.response.error:
            ending.outcome = "error"
            ending.exception = None
        elif reader.builder.finished:  # SDKs close a stream at its last event, without reading on
            ending.outcome = "completed"
            ending.exception = None
            ending.end_ns = self._last_chunk_ns

    def _finish_call(self, content: CallContent) -> None:
        ending = self._ending
        if ending.outcome == "abandoned" and self._last_chunk_ns:
            ending.end_ns = self._last_chunk_ns  # it was dropped at some time between then and now
        ending.rejected = _model_never_ran(ending)
        is_complete_stream = ending.outcome == "completed" and content.streamed
        self._call.finish(content, ending)
        if is_complete_stream and not content.response.usage and self._did_not_ask_for_usage():
            warn_once(_NO_USAGE_WARNING)


def _model_never_ran(ending: Ending) -> bool:
    if ending.http_status and ending.http_status >= 300:
        return True
    return type(ending.exception).__name__ in _NEVER_SENT_ERRORS
