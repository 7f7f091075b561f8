"""Copy the body of an httpx or httpx2 response to its exchange, as the program reads it."""

import functools
import sys
from collections.abc import AsyncGenerator, Iterator
from typing import Any, ClassVar

from otel_agent.capture.exchange import Exchange
from otel_agent.capture.stream_usage import UsageFilter


class _Tee:
    """Stands in for a response's stream. With a filter, it also hides the stream's usage."""

    base_class_name: ClassVar[str]  # of the library's class for this kind of stream

    def __init__(self, stream: Any, exchange: Exchange, usage_filter: UsageFilter | None) -> None:
        self._stream = stream
        self._exchange = exchange
        self._usage_filter = usage_filter

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_stream"), name)


class SyncTee(_Tee):
    base_class_name = "SyncByteStream"

    def __iter__(self) -> Iterator[bytes]:
        for chunk in self._exchange.tee(self._stream):
            if self._usage_filter:
                yield self._usage_filter.feed(chunk)
            else:
                yield chunk
        if self._usage_filter:
            yield self._usage_filter.finish()

    def close(self, *args: Any, **kwargs: Any) -> Any:
        self._exchange.close()
        return self._stream.close(*args, **kwargs)


class AsyncTee(_Tee):
    base_class_name = "AsyncByteStream"

    def __aiter__(self) -> "_AsyncTeeIterator":
        return _AsyncTeeIterator(self._stream.__aiter__(), self._exchange, self._usage_filter)

    async def aclose(self, *args: Any, **kwargs: Any) -> Any:
        self._exchange.close()
        return await self._stream.aclose(*args, **kwargs)


class _AsyncTeeIterator(AsyncGenerator[bytes, None]):
    """Yields the chunks of an `AsyncTee`.

    A real asynchronous generator would be one more thing for the event loop to finalize.
    """

    def __init__(self, chunks: Any, exchange: Exchange, usage_filter: UsageFilter | None) -> None:
        self._chunks = chunks
        self._exchange = exchange
        self._usage_filter = usage_filter

    async def __anext__(self) -> bytes:
        self._exchange.note_reading()
        try:
            chunk: bytes = await self._chunks.__anext__()
        except StopAsyncIteration:
            self._exchange.end()
            if self._usage_filter:
                last_event = self._usage_filter.finish()
                if last_event:
                    return last_event
            raise
        except BaseException as error:
            self._exchange.fail(error)
            raise
        self._exchange.chunk(chunk)
        if self._usage_filter:
            return self._usage_filter.feed(chunk)
        return chunk

    def asend(self, value: None) -> Any:
        return self.__anext__()

    def athrow(self, *error: Any) -> Any:
        return self._chunks.athrow(*error)

    async def aclose(self) -> None:
        if isinstance(self._chunks, AsyncGenerator):
            await self._chunks.aclose()


def follow(exchange: Exchange, request: Any, response: Any, tee: type) -> None:
    """Give the response to the exchange, and have its body copied there.

    `tee` is `SyncTee` or `AsyncTee`.
    """
    # A mock or a cache gives the whole body at once, and decompressed.
    is_already_read = hasattr(response, "_content")
    encoding = ""
    if not is_already_read:
        encoding = response.headers.get("content-encoding", "")
    usage_filter = None
    if exchange.hides_usage:
        usage_filter = _hide_edit(request, response, encoding)

    if is_already_read:
        exchange.respond_in_full(response.status_code, response.content, response.headers)
        if usage_filter:
            response._content = usage_filter.feed(response.content) + usage_filter.finish()
        return
    exchange.respond(response.status_code, encoding, response.headers)
    stream_class: type = type(response.stream)
    tee_class = _accepted_class(tee, stream_class)
    response.stream = tee_class(response.stream, exchange, usage_filter)
    exchange.end_when_collected(response.stream)


def _hide_edit(request: Any, response: Any, encoding: str) -> UsageFilter | None:
    """Make the response look like one to the program's own request. Return its body's filter."""
    response.request = request
    if response.status_code != 200:
        return None
    usage_filter = UsageFilter(encoding)
    response.headers.pop("content-encoding", None)
    response.headers.pop("content-length", None)
    return usage_filter


@functools.cache
def _accepted_class(tee: type[_Tee], stream_class: type) -> type:
    """Return a subclass of `tee` that passes the `isinstance` checks of the stream's library."""
    return type(tee.__name__, (tee, _base_class(stream_class, tee.base_class_name)), {})


def _base_class(stream_class: type, name: str) -> Any:
    """Return the class of this name among the stream's bases, or else in the stream's library."""
    for base in stream_class.__mro__:
        if base.__name__ == name:
            return base
    library = sys.modules[stream_class.__module__.partition(".")[0]]
    return getattr(library, name)
