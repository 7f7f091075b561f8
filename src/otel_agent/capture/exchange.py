"""One HTTP exchange with a model, whichever client made it. Only `start` waits, and only a Refusal is raised."""

import contextlib
import re
import sys
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple
from urllib.parse import unquote, urlencode, urlsplit

from otel_agent import protocols
from otel_agent.base import attributes as attr
from otel_agent.base.guard import Refusal, guard, logger, warn_once
from otel_agent.capture import credentials, other_tracers, stream_usage, waiting
from otel_agent.protocols.interface import Protocol
from otel_agent.protocols.reader import BodyReader, reader_for
from otel_agent.protocols.types import Request, Response
from otel_agent.rules.replay import RecordedAnswer, ReplayError
from otel_agent.spans import CallContent
from otel_agent.tracing import admission, notices, scope, state
from otel_agent.tracing.call import Call, Ending, Outcome
from otel_agent.tracing.fetches import Fetch
from otel_agent.tracing.state import Recorder

log = logger("capture")

# By name, since every client has classes of its own
_NEVER_SENT = frozenset(
    {"ConnectError", "ConnectTimeout", "PoolTimeout", "ProxyError", "UnsupportedProtocol"}
    | {"EndpointConnectionError", "ConnectTimeoutError", "ProxyConnectionError"}
    | {"ClientConnectorError", "ClientConnectorDNSError", "ConnectionTimeoutError", "ReplayError"}
)
_NO_USAGE = (
    'a stream came without usage, so its tokens and cost are unknown; pass stream_options={"include_usage": True} '
    "(in LangChain, stream_usage=True), or set OTEL_AGENT_STREAM_USAGE=1 to have that done for you"
)

_OF_A_RESPONSE = re.compile(r"/responses/(resp_[^/]+)(/cancel)?$")
_PROXY_CALL = re.compile(r"[0-9a-f]{32}(-[0-9a-f]{16}){2}")
_sending: ContextVar["list[scope.Scope] | None"] = ContextVar("otel_agent.sending", default=None)


class HttpRequest(NamedTuple):
    host: str
    port: int | None
    path: str
    query: bytes
    headers: Sequence[tuple[bytes, bytes]]
    body: bytes
    scheme: str


def is_sending() -> bool:
    """Whether the running code is sending a request that is being recorded."""
    return bool(_sending.get())


@contextlib.contextmanager
def unrecorded() -> Iterator[None]:
    """For a model call of our own, which must not be recorded, limited or replayed."""
    token = _sending.set([scope.current()])
    try:
        yield
    finally:
        _sending.reset(token)


def begin_at(
    url: str, headers: Mapping[str, Any], body: Callable[[], object], params: object = None
) -> "Exchange | None":
    """For clients that keep their URL and headers as text. `params` is more of the query."""
    if not (protocol := protocols.for_path(url.partition("?")[0].partition("#")[0])):
        return None
    parts, content = urlsplit(url), body()
    query = "&".join((parts.query, urlencode(params) if isinstance(params, dict) else ""))
    pairs = [(_bytes(name), _bytes(value)) for name, value in headers.items()]
    sent = HttpRequest(
        parts.hostname or "",
        parts.port,
        unquote(parts.path),
        _bytes(query),
        pairs,
        _bytes(content),
        parts.scheme,
    )
    return begin(protocol, sent)


def _bytes(value: object) -> bytes:
    """Nothing for a file or an iterator, which can be read just once, and not by us."""
    if isinstance(value, str):
        return value.encode(errors="replace")
    return bytes(value) if isinstance(value, bytes | bytearray) else b""


def begin(protocol: Protocol, sent: HttpRequest, *, can_edit: bool = False) -> "Exchange | None":
    """None if this request is not to be recorded. With `can_edit`, the caller sends `edited_body` if there is one."""
    outer = _sending.get()
    if (active := state.active) is None or (outer and outer[0] is scope.current()):
        return None  # a transport that passes the same request on through another client
    request = protocol.read_request(sent.path, sent.body)
    if request is None:
        log.debug("skipped a POST to %s: its body is not a %s request", sent.host, protocol.name)
        return None
    admission.require_readable_limits(active)
    try:
        return _begin(state.ready() or active, request, sent, can_edit)
    except Refusal:
        raise
    except Exception as error:
        if state.replay and not state.replay.goes_live:
            raise ReplayError(
                f"the request could not be read ({type(error).__name__}), and was not sent"
            ) from error
        raise


def begin_fetch(host: str, port: int | None, path: str) -> "Exchange | None":
    """For a request that may get, resume or cancel a background response."""
    found, outer = _OF_A_RESPONSE.search(path), _sending.get()
    if not found or (outer and outer[0] is scope.current()) or (active := state.ready()) is None:
        return None
    request = Request(protocols.BY_NAME["openai-responses"], b"")
    return Exchange(active, Fetch(active, request, found[1], host, port), None)


def _begin(active: Recorder, request: Request, sent: HttpRequest, can_edit: bool) -> "Exchange":
    host, port, path, query, headers, _, scheme = sent
    credentials.learn(active.redactor, headers, query)
    provider = active.providers.identify(host, port, path, request.model)
    edited, given, server = None, request, (host, port)
    can_edit = (
        can_edit
        and stream_usage.lacks_usage(request, provider)
        and server not in active.refuse_usage_option
    )
    # A signature covers the body.
    if can_edit and _wants_usage(active):
        signed = any(value.startswith(b"AWS4-") for _, value in headers)
        edited = None if signed else stream_usage.asking_for_usage(request.body)
        request = (edited and request.protocol.read_request(path, edited)) or request
    by_name = dict(headers)
    retries = by_name.get(b"x-stainless-retry-count") or by_name.get(
        b"X-Stainless-Retry-Count", b""
    )
    parent, has_metrics = other_tracers.take_over(active)
    attempt = int(retries) + 1 if retries.isdigit() else 1
    address = (host, port or (80 if scheme == "http" else 443))
    call = Call(
        active,
        request,
        provider,
        server=address,
        attempt=attempt,
        parent=parent,
        has_metrics=has_metrics,
    )
    return Exchange(active, call, _Edit(edited, given, server) if edited else None)


def _wants_usage(active: Recorder) -> bool:
    chosen = active.settings
    return (
        chosen.stream_usage if "stream_usage" in chosen.sources else admission.needs_usage(active)
    )


class AsyncChunks:
    """A recorded body, for an asynchronous client."""

    def __init__(self, chunks: list[bytes]) -> None:
        self._chunks = iter(chunks)

    def __aiter__(self) -> "AsyncChunks":
        return self

    async def __anext__(self) -> bytes:
        for chunk in self._chunks:
            return chunk
        raise StopAsyncIteration


class _Edit(NamedTuple):
    body: bytes  # which asks for usage
    given: Request
    server: tuple[str, int | None]


class Exchange:
    is_busy = True

    def __init__(self, active: Recorder, call: Call | Fetch, edit: _Edit | None) -> None:
        self._edit, self.edited_body = edit, edit.body if edit else None
        self._call, self._recorder = call, active
        self._ending = Ending()
        self._reader: BodyReader | None = None
        self._last_chunk_ns: int | None = None
        self._finalizer: weakref.finalize[..., object] | None = None
        task = scope.task()
        self._task = weakref.ref(task) if task else None

    def start(self) -> None:
        """Return when the limits let the call start. Raises LimitExceeded or CannotEnforce."""
        if not self._try_start(blocks_thread=True):
            with waiting.for_room(self._recorder, self._call) as pause:
                while not self._try_start(blocks_thread=True):
                    time.sleep(pause())

    async def start_async(self) -> None:
        """Like `start`, but other tasks run while the call waits."""
        if not self._try_start(blocks_thread=False):
            import anyio  # it takes long to import, and few calls ever wait

            with waiting.for_room(self._recorder, self._call) as pause:
                while not self._try_start(blocks_thread=False):
                    await anyio.sleep(pause())

    def _try_start(self, *, blocks_thread: bool) -> bool:
        with guard:
            if not self._call.try_start(blocks_thread=blocks_thread):
                return False
            self._recorder.unfinished[self] = None
        return True

    def await_chunk(self) -> None:
        """Note that the program is reading the response, so other calls may wait for this one to end."""
        if reservation := self._call.reservation:
            reservation.unread_since = None

    def _await_program(self) -> None:
        if reservation := self._call.reservation:
            reservation.unread_since = time.monotonic()

    def __enter__(self) -> None:
        """Around the client's own sending."""
        self._mark = [scope.current()]
        self._outer_mark = _sending.get()
        _sending.set(self._mark)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._mark.clear()  # for tasks that were started meanwhile, and keep a copy of the context
        _sending.set(self._outer_mark)
        if error is not None:
            self.fail(error)

    def recorded_answer(self) -> RecordedAnswer | None:
        """Under replay, what to hand back in place of sending. Raises ReplayError."""
        active = self._recorder
        try:
            if (replay := state.replay) and isinstance(self._call, Call):
                self._ending.replayed = replay.answer(self._call.request, active.redactor.body)
                if replay.went_live:
                    notices.tell("live", replay.went_live)
        except ReplayError as error:
            notices.refused(active, "replay", str(error))
            raise
        notices.went_on(active)
        return self._ending.replayed

    def takes_back_edit(self, status: int) -> bool:
        """True if the server may have refused our option, so that the request is to be sent again without it."""
        if self._edit is None or self._ending.replayed or status not in (400, 422):
            return False
        self._call.request, self.edited_body = self._edit.given, None
        return True

    @property
    def hides_usage(self) -> bool:
        """The program did not ask for it. A recording may have it all the same, if it was made under a limit."""
        if (answer := self._ending.replayed) and self.edited_body is None:
            return self._did_not_ask_for_usage() and b'"include_usage"' in answer.request()
        return self.edited_body is not None

    def _did_not_ask_for_usage(self) -> bool:
        request = self._call.request
        return (
            stream_usage.lacks_usage(request, self._call.provider)
            and b'"include_usage"' not in request.body
        )

    def respond(
        self, status: int, content_encoding: str = "", headers: Mapping[str, str] = {}
    ) -> None:
        self._ending.http_status, request = status, self._call.request
        if (named := headers.get(attr.PROXY_CALL_HEADER)) and _PROXY_CALL.fullmatch(named):
            self._ending.proxy_call = named
        if self._edit and self.edited_body is None and status == 200:
            self._recorder.refuse_usage_option.add(self._edit.server)
        self._reader = reader_for(request.protocol, status, content_encoding, eager=request.stream)
        self._await_program()

    def whole(self, status: int, body: bytes, headers: Mapping[str, str] = {}) -> None:
        """For a response that has been read and decompressed already."""
        self.respond(status, "", headers)
        self.chunk(body)
        self.end()

    def tee(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        try:
            self.await_chunk()
            for chunk in chunks:
                self.chunk(chunk)
                yield chunk
                self.await_chunk()
        except GeneratorExit:
            raise
        except BaseException as error:
            self.fail(error)
            raise
        self.end()

    def watch(self, holder: object) -> None:
        """A body that nobody reads is never closed, so it ends when `holder` is collected."""
        self._finalizer = weakref.finalize(holder, self.interrupt)
        self._finalizer.atexit = False

    def chunk(self, data: bytes) -> None:
        self._await_program()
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
        if ending.first_token_ns is None and reader.streamed and self._call.request.stream:
            ending.first_chunk_ns = ending.first_chunk_ns or now
            if reader.fold.has_token:
                ending.first_token_ns = now

    def end(self) -> None:
        """The body has been read to its end."""
        self._finish("completed")

    def close(self) -> None:
        if self in self._recorder.unfinished:
            self._finish(
                "cancelled" if scope.is_stop(sys.exception()) or self._cancelled() else "closed"
            )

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
        with guard:
            ending.end_ns = time.time_ns()
            if self._finalizer:
                self._finalizer.detach()
        self._record(reader, outcome, error)

    def _record(
        self, reader: BodyReader | None, outcome: Outcome, error: BaseException | None
    ) -> None:
        content, ending = CallContent(self._call.request, Response(), b""), self._ending
        with guard:
            if reader:
                content.response = reader.finish(at_end=outcome == "completed")
                content.body, content.streamed, content.cut = (
                    reader.body,
                    reader.streamed,
                    reader.cut,
                )
                if content.response.error:
                    outcome, error = "error", None
                elif (
                    reader.fold.finished
                ):  # SDKs close a stream at its last event, without reading on
                    outcome, error, ending.end_ns = "completed", None, self._last_chunk_ns
        with guard:
            if outcome == "abandoned":  # at some time between then and now
                ending.end_ns = self._last_chunk_ns or ending.end_ns
            ending.outcome, ending.exception = outcome, error
            ending.rejected = (ending.http_status or 0) >= 300 or type(
                error
            ).__name__ in _NEVER_SENT
            self._call.finish(content, ending)
            came_without_usage = (
                outcome == "completed" and content.streamed and not content.response.usage
            )
            if came_without_usage and self._did_not_ask_for_usage():
                warn_once(_NO_USAGE)
        ending.exception = None
