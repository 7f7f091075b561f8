"""The hook into httpx2 and httpx, which nearly every provider's SDK sends through."""

import datetime
import functools
import re
import sys
from collections.abc import AsyncGenerator, Awaitable, Iterator
from typing import Any

from otel_agent import protocols
from otel_agent.base.guard import Refusal, guard
from otel_agent.base.patching import Arguments, Function, patch
from otel_agent.capture import exchange
from otel_agent.capture.clients import stainless
from otel_agent.capture.exchange import AsyncChunks, Exchange
from otel_agent.capture.stream_usage import UsageFilter
from otel_agent.protocols.ollama_chat import OllamaChat

_IN_PROCESS = ("ASGITransport", "WSGITransport", "_TestClientTransport")
LIBRARIES = {"httpx2": "httpx2", "httpx": "httpx"}


def install() -> None:
    # Not `send`: openai notices when that is wrapped, and retries differently.
    for module in ("httpx2", "httpx"):
        patch(module, "Client._send_single_request", _wrap_sync)
        patch(module, "AsyncClient._send_single_request", _wrap_async)


def _wrap_sync(original: Function) -> Function:
    def send(*args: Any, **kwargs: Any) -> Any:
        try:
            if (started := _begin(args, kwargs)) is None:
                return original(*args, **kwargs)
            given = Arguments(args, kwargs)
            started.start()
            with started:
                response = _replayed(started, given, iter) or _outgoing(started, given).passed_to(
                    original
                )
                if started.takes_back_edit(response.status_code):
                    response.close()
                    response = original(*args, **kwargs)
        except Refusal as refusal:
            raise stainless.carried(refusal) from None
        return _follow(started, given.get(1, "request"), response, _Tee, "SyncByteStream")

    return send


def _wrap_async(original: Function) -> Function:
    async def send(*args: Any, **kwargs: Any) -> Any:
        try:
            if (started := _begin(args, kwargs)) is None:
                return await original(*args, **kwargs)
            given = Arguments(args, kwargs)
            await started.start_async()
            with started:
                response = _replayed(started, given, AsyncChunks) or await _outgoing(
                    started, given
                ).passed_to(original)
                if started.takes_back_edit(response.status_code):
                    await response.aclose()
                    response = await original(*args, **kwargs)
        except Refusal as refusal:
            raise stainless.carried(refusal) from None
        return _follow(started, given.get(1, "request"), response, _AsyncTee, "AsyncByteStream")

    return send


def _replayed(started: Exchange, given: Arguments, stream: Function) -> Any:
    if (answer := started.recorded_answer()) is None:
        return None
    request = given.get(1, "request")
    library = sys.modules[type(request).__module__.partition(".")[0]]
    events = re.split(rb"(?<=\n\n)", answer.body or b"")
    response = library.Response(answer.status, headers=answer.headers, content=stream(events))
    response.request, response.elapsed = request, datetime.timedelta()
    return response


def _begin(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Exchange | None:
    # The guard and `Arguments`, spelled out: this runs for every request of the program's.
    try:
        request = args[1] if len(args) > 1 else kwargs["request"]
        url = request.url
        path = url.path
        if request.method != "POST" or (protocol := protocols.for_path(path)) is None:
            is_fetch = "/responses/resp_" in path and request.method in ("GET", "POST")
            return exchange.begin_fetch(url.host, url.port, path) if is_fetch else None
        if (
            type(protocol) is OllamaChat
            and type(args[0]._transport_for_url(url)).__name__ in _IN_PROCESS
        ):
            return None  # the application's own /api/chat, under test
        # A redirect has its bytes only in its stream. Any other stream can be read just once, and not by us.
        whole = type(request.stream).__name__ == "ByteStream"
        body = b"".join(request.stream) if whole else b""
        sent = exchange.HttpRequest(
            url.host, url.port, path, url.query, request.headers.raw, body, url.scheme
        )
        return exchange.begin(protocol, sent, can_edit=True)
    except Exception:
        with guard:
            raise
    return None


def _outgoing(started: Exchange, given: Arguments) -> Arguments:
    if started.edited_body is None:
        return given
    request = given.get(1, "request")
    headers = [pair for pair in request.headers.raw if pair[0].lower() != b"content-length"]
    parts = {"headers": headers, "content": started.edited_body, "extensions": request.extensions}
    return given.replacing(1, "request", type(request)("POST", request.url, **parts))


def _follow(started: Exchange, request: Any, response: Any, tee: type, interface: str) -> Any:
    with guard:
        headers, hide = response.headers, None
        whole = hasattr(response, "_content")  # a mock or a cache gave it at once, and decompressed
        encoding = "" if whole else headers.get("content-encoding", "")
        if started.hides_usage:
            response.request = request
            if response.status_code == 200:
                hide = UsageFilter(encoding)
                for name in ("content-encoding", "content-length"):
                    headers.pop(name, None)
        if whole:
            started.whole(response.status_code, response.content, headers)
            if hide:
                response._content = hide.feed(response.content) + hide.finish()
        else:
            started.respond(response.status_code, encoding, headers)
            stream: type = type(response.stream)
            response.stream = _tee_class(tee, stream, interface)(response.stream, started, hide)
            started.watch(response.stream)
    return response


@functools.cache
def _tee_class(tee: type, stream: type, interface: str) -> type:
    """Each library checks streams against a base class of its own."""
    library = sys.modules[stream.__module__.partition(".")[0]]
    base = next((base for base in stream.__mro__ if base.__name__ == interface), None) or getattr(
        library, interface
    )
    return type(tee.__name__, (tee, base), {})


class _Stream:
    def __init__(self, stream: Any, started: Exchange, hide: UsageFilter | None) -> None:
        self._stream, self._exchange, self._hide = stream, started, hide

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_stream"), name)


class _Tee(_Stream):
    def __iter__(self) -> Iterator[bytes]:
        for chunk in self._exchange.tee(self._stream):
            yield self._hide.feed(chunk) if self._hide else chunk
        if self._hide:
            yield self._hide.finish()

    def close(self, *args: Any, **kwargs: Any) -> Any:
        self._exchange.close()
        return self._stream.close(*args, **kwargs)


class _AsyncTee(_Stream):
    def __aiter__(self) -> "_Chunks":
        return _Chunks(self._stream.__aiter__(), self._exchange, self._hide)

    async def aclose(self, *args: Any, **kwargs: Any) -> Any:
        self._exchange.close()
        return await self._stream.aclose(*args, **kwargs)


class _Chunks(AsyncGenerator[bytes, None]):
    """Not a real async generator, which would be one more thing for the event loop to finalize."""

    def __init__(self, chunks: Any, started: Exchange, hide: UsageFilter | None) -> None:
        self._chunks, self._exchange, self._hide = chunks, started, hide

    async def __anext__(self) -> bytes:
        self._exchange.await_chunk()
        try:
            chunk: bytes = await self._chunks.__anext__()
        except StopAsyncIteration:
            self._exchange.end()
            if self._hide and (rest := self._hide.finish()):
                return rest
            raise
        except BaseException as error:
            self._exchange.fail(error)
            raise
        self._exchange.chunk(chunk)
        return self._hide.feed(chunk) if self._hide else chunk

    def asend(self, value: None) -> Any:
        return self.__anext__()

    def athrow(self, *error: Any) -> Any:
        return self._chunks.athrow(*error)

    async def aclose(self) -> None:
        close: Awaitable[None] | None = (
            self._chunks.aclose() if isinstance(self._chunks, AsyncGenerator) else None
        )
        if close:
            await close
