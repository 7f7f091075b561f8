"""The hook into the HTTP client that DSPy brings with it."""

import sys
from collections.abc import AsyncIterator
from typing import Any

from otel_agent.base.guard import guard
from otel_agent.base.patching import Arguments, Function, patch
from otel_agent.capture import exchange
from otel_agent.capture.exchange import AsyncChunks, Exchange
from otel_agent.rules.replay import RecordedAnswer

_PACKAGE = "dspy._vendor.lm15.transports"
LIBRARIES: dict[str, str] = {}  # it is part of DSPy, which `frameworks` lists


def install() -> None:
    patch(f"{_PACKAGE}._sync", "StdlibTransport.stream", _wrap_sync)
    patch(f"{_PACKAGE}._async", "StdlibAsyncTransport._do_stream", _wrap_async)


def _begin(given: Arguments) -> Exchange | None:
    with guard:
        if (request := given.get(1, "request")).method == "POST":
            return exchange.begin_at(request.url, dict(request.headers), lambda: request.body)
    return None


def _wrap_sync(original: Function) -> Function:
    def stream(*args: Any, **kwargs: Any) -> Any:
        if (started := _begin(Arguments(args, kwargs))) is None:
            return original(*args, **kwargs)
        started.start()
        with started:
            if answer := started.recorded_answer():
                response = _replayed(
                    "TransportResponse", answer, iter([answer.body]), lambda _: None
                )
            else:
                response = original(*args, **kwargs)
        with guard:
            response._chunks = started.tee(response._chunks)
            _follow(started, response)
        return response

    return stream


def _wrap_async(original: Function) -> Function:
    async def stream(*args: Any, **kwargs: Any) -> Any:
        if (started := _begin(Arguments(args, kwargs))) is None:
            return await original(*args, **kwargs)
        await started.start_async()
        with started:
            if answer := started.recorded_answer():
                response = _replayed(
                    "AsyncTransportResponse",
                    answer,
                    AsyncChunks([answer.body or b""]),
                    _release_nothing,
                )
            else:
                response = await original(*args, **kwargs)
        with guard:
            response._chunks = _tee(started, response._chunks)
            _follow(started, response)
        return response

    return stream


def _follow(started: Exchange, response: Any) -> None:
    """Its chunks are decompressed already."""
    release = response._release

    def close(*args: Any, **kwargs: Any) -> Any:
        started.close()
        return release(*args, **kwargs)

    started.respond(response.status)
    started.watch(response)
    response._release = close


async def _tee(started: Exchange, chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    try:
        started.await_chunk()
        async for chunk in chunks:
            started.chunk(chunk)
            yield chunk
            started.await_chunk()
    except GeneratorExit:
        raise
    except BaseException as error:
        started.fail(error)
        raise
    started.end()


def _replayed(kind: str, answer: RecordedAnswer, chunks: object, release: Function) -> Any:
    response, headers = (
        getattr(sys.modules[f"{_PACKAGE}._types"], kind),
        list(answer.headers.items()),
    )
    line = {"status": answer.status, "reason": "", "http_version": "HTTP/1.1"}
    return response(**line, headers=headers, chunks=chunks, release=release)


async def _release_nothing(_: bool) -> None:
    pass
