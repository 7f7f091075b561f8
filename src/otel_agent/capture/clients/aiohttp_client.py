"""The hook into aiohttp, which asynchronous google-genai uses whenever it is installed."""

import socket
import sys
from typing import Any

from otel_agent.base.guard import guard
from otel_agent.base.patching import Arguments, Function, patch
from otel_agent.capture import exchange
from otel_agent.capture.exchange import Exchange
from otel_agent.rules.replay import RecordedAnswer

LIBRARIES = {"aiohttp": "aiohttp"}


def install() -> None:
    patch("aiohttp.client", "ClientSession._request", _wrap)


def _wrap(original: Function) -> Function:
    from otel_agent.capture.clients.aiohttp_body import Tee  # with wrapt, which is slow to import

    async def request(*args: Any, **options: Any) -> Any:
        started, given = None, Arguments(args, options)
        with guard:
            if str(given.get(1, "method")).upper() == "POST":
                started = _begin(session := given.self, given.get(2, "str_or_url"), options)
        if started is None:
            return await original(*args, **options)
        await started.start_async()
        with started:
            try:
                if answer := started.recorded_answer():
                    raises = options.get("raise_for_status")
                    raises = session._raise_for_status if raises is None else raises
                    response = await _replayed(answer, original, raises)
                else:
                    response = await original(*args, **options)
            except Exception as error:
                if (
                    isinstance(status := getattr(error, "status", None), int) and status >= 400
                ):  # raise_for_status
                    started.whole(status, b"")
                raise
        with guard:
            decompressed = options.get("auto_decompress")
            decompressed = session.auto_decompress if decompressed is None else decompressed
            encoding = "" if decompressed else response.headers.get("content-encoding", "")
            started.respond(response.status, encoding, response.headers)
            response.content = Tee(response.content, started)
            started.watch(response.content)
        return response

    return request


def _begin(session: Any, url: Any, options: dict[str, Any]) -> Exchange | None:
    def body() -> object:
        return (
            options.get("data")
            if options.get("json") is None
            else session.json_serialize(options["json"])
        )

    if getattr(session, "_base_url", None) and "://" not in str(url):
        url = session._build_url(url)
    given = options.get("headers")
    headers = {
        **session.headers,
        **(dict(given) if isinstance(given, list | tuple) or hasattr(given, "keys") else {}),  # type: ignore[arg-type]
    }
    return exchange.begin_at(str(url), headers, body, options.get("params"))


async def _replayed(answer: RecordedAnswer, original: Function, raise_for_status: object) -> Any:
    """A response is hard to make by hand, so aiohttp reads this one from a pair of sockets."""
    import asyncio

    aiohttp, (ours, theirs) = sys.modules["aiohttp"], socket.socketpair()
    head = "".join(f"{name}: {value}\r\n" for name, value in answer.headers.items())
    loop, reply = (
        asyncio.get_running_loop(),
        f"HTTP/1.1 {answer.status} \r\n{head}\r\n".encode() + (answer.body or b""),
    )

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
