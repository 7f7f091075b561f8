"""The hook into httpx2 and httpx, which nearly every provider's SDK sends through."""

import functools
import sys
from collections.abc import AsyncGenerator, Awaitable, Iterator
from typing import Any

from otel_agent import protocols
from otel_agent.capture import exchange
from otel_agent.capture.exchange import Exchange
from otel_agent.diagnostics import guard
from otel_agent.patching import Function, patch


def install() -> None:
    # Not `send`: openai notices when that is wrapped, and retries differently.
    for module in ("httpx2", "httpx"):
        patch(module, "Client._send_single_request", _wrap_sync)
        patch(module, "AsyncClient._send_single_request", _wrap_async)


def _wrap_sync(original: Function) -> Function:
    def send(client: Any, request: Any) -> Any:
        if request.method != "POST" or (started := _begin(request)) is None:
            return original(client, request)
        with started:
            response = original(client, request)
        return _follow(started, response, _Tee, "SyncByteStream")

    return send


def _wrap_async(original: Function) -> Function:
    async def send(client: Any, request: Any) -> Any:
        if request.method != "POST" or (started := _begin(request)) is None:
            return await original(client, request)
        with started:
            response = await original(client, request)
        return _follow(started, response, _AsyncTee, "AsyncByteStream")

    return send


def _begin(request: Any) -> Exchange | None:
    with guard:
        url = request.url
        path = url.path
        if protocol := protocols.for_path(path):
            # A redirect has its bytes only in its stream. Any other stream can be read just once, and not by us.
            whole = type(request.stream).__name__ == "ByteStream"
            body = b"".join(request.stream) if whole else b""
            return exchange.begin(protocol, url.host, path, url.query, request.headers.raw, body)
    return None


def _follow(started: Exchange, response: Any, tee: type, interface: str) -> Any:
    with guard:
        if hasattr(response, "_content"):  # a mock or a cache gave it whole, and decompressed
            started.respond(response.status_code)
            started.chunk(response.content)
            started.end()
        else:
            started.respond(response.status_code, response.headers.get("content-encoding", ""))
            stream: type = type(response.stream)
            response.stream = _tee_class(tee, stream, interface)(response.stream, started)
            started.watch(response.stream)
    return response


@functools.cache
def _tee_class(tee: type, stream: type, interface: str) -> type:
    """Each library checks streams against a base class of its own."""
    library = sys.modules[stream.__module__.partition(".")[0]]
    base = next((base for base in stream.__mro__ if base.__name__ == interface), None) or getattr(library, interface)
    return type(tee.__name__, (tee, base), {})


class _Stream:
    def __init__(self, stream: Any, started: Exchange) -> None:
        self._stream, self._exchange = stream, started

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_stream"), name)


class _Tee(_Stream):
    def __iter__(self) -> Iterator[bytes]:
        seen = self._exchange.chunk
        try:
            for chunk in self._stream:
                seen(chunk)
                yield chunk
        except GeneratorExit:
            raise
        except BaseException as error:
            self._exchange.fail(error)
            raise
        self._exchange.end()

    def close(self) -> None:
        self._exchange.close()
        self._stream.close()


class _AsyncTee(_Stream):
    def __aiter__(self) -> "_Chunks":
        return _Chunks(self._stream.__aiter__(), self._exchange)

    async def aclose(self) -> None:
        self._exchange.close()
        await self._stream.aclose()


class _Chunks(AsyncGenerator[bytes, None]):
    """Not a real async generator, which would be one more thing for the event loop to finalize."""

    def __init__(self, chunks: Any, started: Exchange) -> None:
        self._chunks, self._exchange = chunks, started

    async def __anext__(self) -> bytes:
        try:
            chunk: bytes = await self._chunks.__anext__()
        except StopAsyncIteration:
            self._exchange.end()
            raise
        except BaseException as error:
            self._exchange.fail(error)
            raise
        self._exchange.chunk(chunk)
        return chunk

    def asend(self, value: None) -> Any:
        return self.__anext__()

    def athrow(self, *error: Any) -> Any:
        return self._chunks.athrow(*error)

    async def aclose(self) -> None:
        close: Awaitable[None] | None = self._chunks.aclose() if isinstance(self._chunks, AsyncGenerator) else None
        if close:
            await close
