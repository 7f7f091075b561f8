"""The hook into aiohttp, which asynchronous google-genai uses whenever it is installed."""

import asyncio
import functools
import socket
import sys
from typing import Any

import wrapt

from otel_agent.base.guard import guard
from otel_agent.base.patching import Arguments, Function, patch
from otel_agent.capture import exchange
from otel_agent.capture.exchange import Exchange
from otel_agent.rules.replay import RecordedAnswer

LIBRARIES = {"aiohttp": "aiohttp"}


def install() -> None:
    patch("aiohttp.client", "ClientSession._request", _wrap)


def _wrap(original: Function) -> Function:
    async def request(*args: Any, **options: Any) -> Any:
        started, given = None, Arguments(args, options)
        with guard:
            if str(given.get(1, "method")).upper() == "POST":
                started = _begin(session := given.self, given.get(2, "str_or_url"), options)
        if started is None:
            return await original(*args, **options)
        with started:
            try:
                if answer := started.recorded_answer():
                    raises = options.get("raise_for_status")
                    raises = session._raise_for_status if raises is None else raises
                    response = await _replayed(answer, original, raises)
                else:
                    response = await original(*args, **options)
            except Exception as error:
                if isinstance(status := getattr(error, "status", None), int) and status >= 400:  # raise_for_status
                    started.whole(status, b"")
                raise
        with guard:
            decompressed = options.get("auto_decompress")
            decompressed = session.auto_decompress if decompressed is None else decompressed
            started.respond(response.status, "" if decompressed else response.headers.get("content-encoding", ""))
            response.content = _Tee(response.content, started)
            started.watch(response.content)
        return response

    return request


def _begin(session: Any, url: Any, options: dict[str, Any]) -> Exchange | None:
    def body() -> object:
        return options.get("data") if options.get("json") is None else session.json_serialize(options["json"])

    if getattr(session, "_base_url", None) and "://" not in str(url):
        url = session._build_url(url)
    given = options.get("headers")
    headers = {**session.headers, **(dict(given) if isinstance(given, list | tuple) or hasattr(given, "keys") else {})}  # type: ignore[arg-type]
    return exchange.begin_at(str(url), headers, body, options.get("params"))


async def _replayed(answer: RecordedAnswer, original: Function, raise_for_status: object) -> Any:
    """A response is hard to make by hand, so aiohttp reads this one from a pair of sockets."""
    aiohttp, (ours, theirs) = sys.modules["aiohttp"], socket.socketpair()
    head = "".join(f"{name}: {value}\r\n" for name, value in answer.headers.items())
    loop, reply = asyncio.get_running_loop(), f"HTTP/1.1 {answer.status} \r\n{head}\r\n".encode() + (answer.body or b"")

    class Server(asyncio.Protocol):
        def connection_made(self, transport: Any) -> None:
            self.transport = transport

        def data_received(self, data: bytes) -> None:
            self.transport.write(reply)
            self.transport.close()

    async def connect(*_: object) -> Any:
        await loop.connect_accepted_socket(Server, ours)
        return (await loop.create_connection(connector._factory, sock=theirs))[1]

    connector = aiohttp.BaseConnector(force_close=True)
    connector._create_connection = connect
    session = aiohttp.ClientSession(connector=connector, raise_for_status=raise_for_status)
    try:
        return await original(session, "GET", "http://replay.invalid/", allow_redirects=False)
    finally:
        session.detach()


class _Tee(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """In place of a response's StreamReader."""

    def __init__(self, reader: Any, started: Exchange) -> None:
        super().__init__(reader)
        self._self_exchange = started

    async def _self_read(self, method: str, *args: Any, **kwargs: Any) -> Any:
        try:
            return self._self_seen(await getattr(self.__wrapped__, method)(*args, **kwargs))
        except EOFError as error:  # readexactly, at the end
            self._self_seen(getattr(error, "partial", b""))
            raise
        except BaseException as error:
            self._self_exchange.fail(error)
            raise

    def _self_seen(self, result: Any) -> Any:
        self._self_exchange.chunk(result[0] if isinstance(result, tuple) else result)
        if self.__wrapped__.at_eof():
            self._self_exchange.end()
        return result

    def _self_iterate(self, method: str, *args: Any, **kwargs: Any) -> Any:
        """The reader's own iterators, reading through us."""
        return getattr(type(self.__wrapped__), method)(self, *args, **kwargs)

    read = functools.partialmethod(_self_read, "read")
    readany = functools.partialmethod(_self_read, "readany")
    readchunk = functools.partialmethod(_self_read, "readchunk")
    readexactly = functools.partialmethod(_self_read, "readexactly")
    readline = functools.partialmethod(_self_read, "readline")
    readuntil = functools.partialmethod(_self_read, "readuntil")
    iter_any = functools.partialmethod(_self_iterate, "iter_any")
    iter_chunked = functools.partialmethod(_self_iterate, "iter_chunked")
    iter_chunks = functools.partialmethod(_self_iterate, "iter_chunks")
    __aiter__ = functools.partialmethod(_self_iterate, "__aiter__")

    def read_nowait(self, *args: Any, **kwargs: Any) -> Any:
        return self._self_seen(self.__wrapped__.read_nowait(*args, **kwargs))

    def set_exception(self, *args: Any, **kwargs: Any) -> None:
        """How a response tells its reader that it is closed."""
        self._self_exchange.close()
        self.__wrapped__.set_exception(*args, **kwargs)
