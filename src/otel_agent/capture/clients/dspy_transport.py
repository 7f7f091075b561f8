"""Hook into the HTTP client that DSPy brings with it."""

import sys
from collections.abc import AsyncIterator
from typing import Any

from otel_agent.base.guard import guard
from otel_agent.base.patching import Arguments, Function, patch
from otel_agent.capture import intercept
from otel_agent.capture.clients import replayed_failures
from otel_agent.capture.clients.async_chunks import AsyncChunks
from otel_agent.capture.exchange import Exchange
from otel_agent.rules.replay import RecordedAnswer

_PACKAGE = "dspy._vendor.lm15.transports"
LIBRARIES: dict[str, str] = {}  # it is part of DSPy, which `frameworks` lists


def install() -> None:
    patch(f"{_PACKAGE}._sync", "StdlibTransport.stream", _wrap_sync)
    patch(f"{_PACKAGE}._async", "StdlibAsyncTransport._do_stream", _wrap_async)


def _wrap_sync(original: Function) -> Function:
    def stream(*args: Any, **kwargs: Any) -> Any:
        exchange = _begin(Arguments(args, kwargs))
        if exchange is None:
            return original(*args, **kwargs)
        exchange.start()
        with exchange:
            answer = exchange.recorded_answer()
            if answer:
                response = _replayed_response(
                    "TransportResponse",
                    answer,
                    chunks=iter([answer.body]),
                    release=_release_nothing,
                )
            else:
                response = original(*args, **kwargs)
        with guard:
            response._chunks = exchange.tee(response._chunks)
            _follow(exchange, response)
        return response

    return stream


def _wrap_async(original: Function) -> Function:
    async def stream(*args: Any, **kwargs: Any) -> Any:
        exchange = _begin(Arguments(args, kwargs))
        if exchange is None:
            return await original(*args, **kwargs)
        await exchange.start_async()
        with exchange:
            answer = exchange.recorded_answer()
            if answer:
                response = _replayed_response(
                    "AsyncTransportResponse",
                    answer,
                    chunks=AsyncChunks([answer.body or b""]),
                    release=_release_nothing_async,
                )
            else:
                response = await original(*args, **kwargs)
        with guard:
            response._chunks = _tee_async(exchange, response._chunks)
            _follow(exchange, response)
        return response

    return stream


def _begin(arguments: Arguments) -> Exchange | None:
    with guard:
        request = arguments.get(1, "request")
        if request.method == "POST":
            return intercept.begin_from_url(
                request.url, dict(request.headers), get_body=lambda: request.body
            )
    return None


def _follow(exchange: Exchange, response: Any) -> None:
    """Give the exchange the response's status, and end it when the response is released."""
    release = response._release

    def close_and_release(*args: Any, **kwargs: Any) -> Any:
        exchange.close()
        return release(*args, **kwargs)

    exchange.respond(response.status)  # no encoding, as the chunks are decompressed already
    exchange.end_when_collected(response)
    response._release = close_and_release


async def _tee_async(exchange: Exchange, chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """Do as `Exchange.tee` does, for an asynchronous body."""
    try:
        exchange.note_reading()
        async for chunk in chunks:
            exchange.chunk(chunk)
            yield chunk
            exchange.note_reading()
    except GeneratorExit:
        raise
    except BaseException as error:
        exchange.fail(error)
        raise
    exchange.end()


def _replayed_response(
    class_name: str, answer: RecordedAnswer, *, chunks: object, release: Function
) -> Any:
    if answer.failure:
        raise replayed_failures.error_of_dspy(answer.failure, _PACKAGE)
    response_class = getattr(sys.modules[f"{_PACKAGE}._types"], class_name)
    return response_class(
        status=answer.status,
        reason="",
        http_version="HTTP/1.1",
        headers=list(answer.headers.items()),
        chunks=chunks,
        release=release,
    )


def _release_nothing(_: bool) -> None:
    """Do nothing, since a replayed response has no connection."""


async def _release_nothing_async(_: bool) -> None:
    """Do nothing, since a replayed response has no connection."""
